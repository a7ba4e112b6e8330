from dataclasses import dataclass
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_guard import PrecisionGuard
from tests.training import LOUD, Chain, Task, assert_cured, assert_untouched, batches, fit, net, scalars


class Around(nn.Module):
    """A layer that overflows on a loud batch, and then the code under test."""

    def __init__(self, first, inner=None):
        super().__init__()
        self.first, self.norm, self.inner, self.head = first, nn.LayerNorm(16), inner or nn.Identity(), nn.Linear(16, 1)

    def forward(self, x):
        hidden = self.inner(self.norm(self.first(x).float()))
        return self.head(hidden[0] if isinstance(hidden, tuple) else hidden)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down.weight = self.up.weight

    def forward(self, x):
        return self.up(x) + self.down(x.tanh())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(8, 16)

    def forward(self, x):
        return self.shared(x.tanh()) + self.shared(x)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return Doubling.apply(x.half().repeat(1, 1, 2)) * self.gain


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant, self.gain = reentrant, nn.Parameter(torch.ones(8))
        self.block = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.2), nn.Linear(16, 16))

    def forward(self, x):
        return checkpoint(self.block, x * self.gain, use_reentrant=self.reentrant)


@dataclass
class Pair:
    values: torch.Tensor
    extra: dict


class Structured(nn.Linear):
    def forward(self, x):
        values = super().forward(x)
        return Pair(values, {"index": values.argmax(), "mean": (values.mean(), None)})


class Unpacking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Structured(8, 16)

    def forward(self, x):
        return self.layer(x).values


def linear():
    return nn.Linear(8, 16)


def scripted(module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("torch 2.16 has no TorchScript")
    return torch.jit.script(module)


def lora():
    config = peft.LoraConfig(r=2, target_modules=["0"], lora_dropout=0.1)
    return peft.inject_adapter_in_model(config, nn.Sequential(linear()))


class WithCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.GPT2Model(transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, vocab_size=4))

    def forward(self, x):
        cache = self.model(inputs_embeds=x[:, :2], use_cache=True).past_key_values
        return self.model(inputs_embeds=x, past_key_values=cache, use_cache=True).last_hidden_state


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        return self.layer(x).repeat(1, 1, 2)


MODELS = {
    "tied": (lambda: Around(Tied()), "net.first.up"),
    "called twice": (lambda: Around(Twice()), "net.first.shared"),
    "lstm": (lambda: Around(linear(), nn.LSTM(16, 16, 2, dropout=0.1, batch_first=True)), "net.first"),
    "transformer layer": (lambda: Around(Attention()), "net.first.layer.self_attn"),
    "weight norm": (lambda: Around(nn.utils.parametrizations.weight_norm(linear())), "net.first"),
    "spectral norm": (
        lambda: Around(linear(), nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))),
        "net.first",
    ),
    "torchscript": (lambda: Around(linear(), scripted(nn.Sequential(nn.Tanh(), nn.Dropout(0.1)))), "net.first"),
    "torchscript at fault": (lambda: Around(scripted(linear())), "net.first"),
    "autograd function": (lambda: Around(Custom()), "net.first"),
    "cache": (lambda: Around(linear(), WithCache()), "net.first"),
    "lora": (lambda: Around(lora()), "net.first.0.base_layer net.first.0.lora_A.default net.first.0.lora_B.default"),
    "dataclass": (lambda: Around(Unpacking()), "net.first.layer"),
    "checkpointing": (lambda: Around(Checkpointed(False)), "net.first.block.0"),
    "reentrant checkpointing": (lambda: Around(Checkpointed(True)), "net.first.block.0"),
}
sequences = partial(batches, 6, shape=(4, 5, 8))


@pytest.fixture(autouse=True)
def _plain_kernels():
    # oneDNN has no 16-bit LSTM for training on most CPUs, and TorchScript changes its arithmetic as it warms up.
    with torch.backends.mkldnn.flags(enabled=False), torch.jit.optimized_execution(False):
        yield


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_is_untouched(name, precision, console):
    run = assert_untouched(lambda: Task(MODELS[name][0]), sequences(), precision=precision)
    assert console() == []
    assert run.trainer.callback_metrics["precision/max_drift"] > 0


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_cured(name):
    model, culprits = MODELS[name]
    assert_cured(lambda: Task(model), sequences(loud=[LOUD]), dict.fromkeys(culprits.split(), "fp32"))


@pytest.mark.parametrize("name", ["lstm", "cache", "weight norm", "transformer layer", "lora", "checkpointing"])
def test_any_module_can_be_shadowed_and_promoted(name, console):
    model = lambda: Task(MODELS[name][0], partial(torch.optim.SGD, lr=0.01))  # noqa: E731
    guard = PrecisionGuard(shadow_layers="net.*", every_n_steps=2)
    assert 0 < assert_untouched(model, sequences(), guard=guard).trainer.callback_metrics["precision/max_drift"] < 0.02
    guard = PrecisionGuard(policy={"net": "fp32"}, shadow_layers="net")
    assert fit(model(), sequences(), guard).trainer.callback_metrics["precision/max_drift"] == 0
    assert not [message for message in console() if "failed" in message]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_counts_nothing_twice(reentrant):
    class Masking(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(16, device=x.device) < 3, -torch.inf)

    def model():
        around = Around(Checkpointed(reentrant))
        around.first.block.extend([Masking(), nn.Softmax(-1)])
        return around

    logged = scalars(fit(Task(model), sequences(), PrecisionGuard(), logger=TensorBoardLogger(".")).trainer)
    assert logged["activation_nonfinite/net.first.block.4"] == {0: 4 * 5 * 3}
    assert logged["gradient_amax/net.first.block.0"][0] > 0


class Compilable(Task):
    log = torch.compiler.disable(Task.log)  # Dynamo cannot trace Lightning's.


def compiled_submodule():
    task = Task()
    task.net = torch.compile(task.net, backend="aot_eager")
    return task


def compiled_in_place():
    task = Task(lambda: Chain(*net()))
    task.net.compile(backend="aot_eager")
    return task


COMPILED = {
    "module": lambda: torch.compile(Compilable(), backend="aot_eager"),
    "submodule": compiled_submodule,
    "in place": compiled_in_place,
}


@pytest.mark.parametrize("model", COMPILED.values(), ids=COMPILED)
def test_a_compiled_model_is_untouched_measured_and_not_recompiled(model):
    def compilations(*callbacks):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        run = fit(model(), batches(), *callbacks, logger=TensorBoardLogger("."))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"], scalars(run.trainer)

    (plain, _), (guarded, logged) = compilations(), compilations(PrecisionGuard(every_n_steps=2))
    assert guarded == plain > 0
    for tag in ("activation_amax", "gradient_amax", "weight_gradient_norm", "drift_relative_error"):
        assert list(logged[f"{tag}/net.0"]) == [0, 2, 4, 6]
    torch._dynamo.reset()
    assert_untouched(model, batches())


@pytest.mark.parametrize("model", COMPILED.values(), ids=COMPILED)
def test_a_compiled_model_is_cured(model):
    def fresh():
        torch._dynamo.reset()
        return model()

    assert_cured(fresh, batches(loud=[LOUD]), {"net.0": "fp32"})


def test_a_frozen_encoder_keeps_its_fused_path():
    class Frozen(Task):
        def __init__(self):
            super().__init__(net, partial(torch.optim.SGD, lr=0.1))
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)

        def loss(self, batch):
            with torch.no_grad():
                features = self.encoder(batch[0])
            return F.mse_loss(self.net(features.flatten(0, 1)), batch[1].flatten(0, 1))

    assert_untouched(Frozen, sequences(), precision="32-true")


@pytest.mark.parametrize("policy", [{"": "bf16"}, {"net": "fp32"}])
def test_a_promotion_around_compiled_code_computes_what_it_does_in_eager_mode(policy):
    torch._dynamo.reset()
    compiled, eager = (fit(model(), batches(), PrecisionGuard(policy=policy)) for model in (compiled_submodule, Task))
    torch.testing.assert_close(compiled.state["logs"], eager.state["logs"], rtol=0.02, atol=0)
