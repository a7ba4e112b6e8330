"""`promote` and `apply_policy`, on a model that has left the Trainer."""

import contextlib
import copy
import json
import pickle
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from precision_guard import apply_policy, promote

X = torch.linspace(-1, 1, 32).reshape(4, 8)
BLOCK = {"0": "fp32"}


def loud():
    """Its first layer overflows fp16, and the norm after it brings the values back."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), nn.Linear(8, 2))
    model[0][0].weight.data *= 1e4
    return model


def in_fp16(model):
    with torch.autocast("cpu", torch.float16):
        return model(100 * X)


def depth(layer):
    """How many stand-ins a call passes through."""
    count, forward = 0, vars(layer).get("forward")
    while forward is not None:
        count, forward = count + 1, forward.replaced
    return count


def test_promote_is_apply_policy_for_good():
    model = loud()
    assert not in_fp16(model).isfinite().all()
    with apply_policy(model, BLOCK):
        expected = in_fp16(model)
    Path("policy.json").write_text(json.dumps({"version": 1, "policy": BLOCK}))
    assert promote(model, "policy.json") is model
    assert expected.isfinite().all()
    assert torch.equal(in_fp16(model), expected)
    assert list(model.state_dict()) == list(loud().state_dict())


def test_a_promoted_model_may_be_cast():
    x = 100 * X.half()
    found = promote(loud(), BLOCK).half()(x)
    assert found.isfinite().all()
    assert torch.equal(found, promote(loud().half(), BLOCK)(x))


def test_a_promoted_model_may_be_moved():
    model = promote(loud().to("meta"), BLOCK)
    assert model(X.to("meta")).shape == (4, 2)
    model.to_empty(device="cpu").load_state_dict(loud().state_dict())
    assert torch.equal(in_fp16(model), in_fp16(promote(loud(), BLOCK)))


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_second_call_adds_to_the_first(duplicate):
    model = duplicate(promote(promote(loud(), BLOCK), BLOCK))
    promote(model, {"0": "bf16", "1": "fp32"})
    assert [depth(layer) for layer in model] == [1, 1]
    assert torch.equal(in_fp16(model), loud()(100 * X))


def test_it_outlasts_a_block_of_apply_policy():
    model = loud()
    with apply_policy(model, {"": "fp32"}):
        promote(model, BLOCK)
    assert [depth(layer) for layer in (model, *model)] == [0, 1, 0]
    assert torch.equal(in_fp16(model), in_fp16(promote(loud(), BLOCK)))


def test_a_refused_call_changes_nothing():
    with pytest.raises(ValueError, match=r"must be an nn\.Module, got str"):
        promote("model", BLOCK)
    model = loud()
    with pytest.raises(ValueError, match="no module of this model"):
        promote(model, BLOCK | {"7": "fp32"})
    assert depth(model[0]) == 0


@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_that_does_not_fit_16_bit_weights_warns_once(sign):
    model = loud()
    model[0][0].weight.data.fill_(sign * 1e3)
    promote(model.half(), {"0.0": "fp32"})
    with pytest.warns(UserWarning, match=r"'0\.0' overflows when it is cast back to fp16.*torch\.autocast") as seen:
        outputs = [model(100 * X.abs().half()) for _ in range(2)]
    assert len(seen) == 1
    assert outputs[0].isnan().all()
    assert promote(model, {"": "fp32"})(100 * X.abs().half()).isfinite().all()


@pytest.mark.filterwarnings("error")
def test_an_output_that_fits_and_a_mask_do_not_warn():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    promote(loud().half(), BLOCK)(100 * X.half())
    assert promote(nn.Sequential(Mask()), BLOCK)(X.half()).isneginf().any()
    assert torch.vmap(promote(nn.Linear(8, 2).half(), {"": "fp32"}))(X.half()).shape == (4, 2)


def test_apply_policy_without_with_warns():
    with pytest.warns(UserWarning, match=r"did nothing.*`promote\(model, policy\)`") as seen:
        apply_policy(loud(), BLOCK)
    assert [warning.filename for warning in seen] == [__file__]


def test_apply_policy_as_a_decorator_and_on_a_stack():
    model, expected = loud(), in_fp16(promote(loud(), BLOCK))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        decorated = apply_policy(model, BLOCK)(in_fp16)
        found = [decorated(model), decorated(model)]
        with contextlib.ExitStack() as stack:
            found.append(in_fp16(stack.enter_context(apply_policy(model, BLOCK))))
        with pytest.raises(KeyError), apply_policy(model, BLOCK):
            raise KeyError
    assert seen == []
    assert [torch.equal(output, expected) for output in found] == [True] * 3
    assert depth(model[0]) == 0
