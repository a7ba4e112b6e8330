"""A promotion holds while other code replaces or wraps a module's `forward`, and leaves that code's work in place."""

import copy
import functools
import pickle
from types import MethodType

import pytest
import torch
import transformers
from torch import nn

from precision_guard import PrecisionGuard, apply_policy, promote
from tests.training import FIRST, LOUD, Task, assert_identical, batches, fit

X = torch.full((1, 2), 300.0).half()


class Norm(nn.Module):
    """The squares of `X` overflow fp16, which makes its result zero."""

    def forward(self, x):
        return x * x.square().mean().rsqrt()


def doubled(self, x):
    return 2 * Norm.forward(self, x)


def replace(module):
    module.forward = MethodType(doubled, module)


def wrap(module):
    inner = module.forward
    module.forward = lambda x: 2 * inner(x)


def wrap_and_say_so(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda x: 2 * inner(x))


def value(model):
    return model(X)[0, 0].item()


@pytest.mark.parametrize("change", [replace, wrap, wrap_and_say_so])
def test_the_new_forward_is_promoted_and_outlives_the_policy(change):
    model = nn.Sequential(Norm())
    with apply_policy(model, {"0": "fp32"}):
        change(model[0])
        theirs = model[0].forward
        assert [value(model), value(model)] == [2, 2]
    assert (value(model), model[0].forward) == (0, theirs)
    assert vars(model[0]).keys() - vars(Norm()).keys() == {"forward"}


def test_a_forward_that_only_takes_the_old_ones_signature_is_found_out_by_its_first_call():
    model = promote(nn.Sequential(Norm()), {"0": "fp32"})
    model[0].forward = functools.wraps(model[0].forward)(functools.partial(doubled, model[0]))
    value(model)
    assert value(model) == 2


def test_a_forward_that_is_patched_and_put_back_on_every_step():
    model = nn.Sequential(Norm())
    with apply_policy(model, {"0": "fp32"}):
        for _ in range(1000):
            saved = model[0].forward
            wrap(model[0])
            assert value(model) == 2
            model[0].forward = saved
            assert value(model) == 1
    assert vars(model[0]).keys() == vars(Norm()).keys()


@pytest.mark.parametrize("how", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_keeps_its_own_promotion(how):
    original = promote(nn.Sequential(Norm()), {"0": "fp32"})
    replace((model := how(original))[0])
    assert (value(model), value(original)) == (2, 1)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_graph_has_the_promotion_too(how):
    torch._dynamo.reset()
    replace((model := promote(nn.Sequential(Norm()), {"0": "fp32"}))[0])
    if how == "compile":
        assert value(torch.compile(model, backend="aot_eager", fullgraph=True)) == 2
    else:
        assert value(torch.export.export(model, (X,), strict=False).module()) == 2


@pytest.mark.parametrize("where", ["before the step", "inside the step"])
def test_a_guarded_run_is_as_if_nothing_were_replaced(where):
    class Replacing(Task):
        def replace(self):
            self.net[0].forward = MethodType(nn.Linear.forward, self.net[0])

        def on_train_batch_start(self, *_):
            self.replace()

        def loss(self, batch):
            if where == "inside the step":
                self.replace()
                return super().loss(batch)
            return nn.functional.mse_loss(self.net[1:](self.net[0].forward(batch[0])), batch[1])

    data, guard = batches(loud=range(LOUD, 8)), PrecisionGuard()
    assert_identical(fit(Replacing(), data, guard).state, fit(Task(), data, PrecisionGuard()).state)
    assert (guard.policy, len(guard.incidents)) == (FIRST, 1)


def test_a_model_of_transformers_keeps_its_promotion_through_train_and_eval():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained("llama")
    model = transformers.AutoModelForCausalLM.from_pretrained("llama", dtype=torch.half)
    norm, x = model.model.norm, torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).half()
    norm.weight.data.fill_(1.337)
    plain = norm(x)
    promoted = promote(model, {"model.norm": "fp32"}).model.norm(x)
    assert not torch.equal(promoted, plain)
    for switch in (model.train, model.eval):
        assert torch.equal(switch().model.norm(x), promoted)
