"""Optimizers of all kinds under the cure, against themselves on fp32 weights."""

import math
from functools import partial

import optimi
import pytest
import torch
from torch import nn, optim

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import (
    Combined,
    Handwritten,
    Lookahead,
    assert_resumes,
    cure,
    error_of,
    exact_values,
    progress_of,
    slow_as_a_copy,
    slow_in_place,
    stochastic,
    train,
    unseen,
    weights,
)
from tests.training import assert_identical


class Subclass(optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def through_data(weight, step, _):
    weight.data = weight.data + step


def by_rows(weight, step, _):
    for row, part in zip(weight, step, strict=True):
        row += part


WRITES = {
    "in place": lambda weight, step, _: weight.data.add_(step),
    "a copy": lambda weight, step, _: weight.copy_(0.99999 * weight + step),
    "through fp32": lambda weight, step, _: weight.copy_((weight.float() + step).to(weight.dtype)),
    "out": lambda weight, step, _: torch.add(weight, step, out=weight),
    "transposed": lambda weight, step, _: weight.T.add_(step.T),
    "broadcast": lambda weight, step, _: weight.add_(step[0]),
    "indexed": lambda weight, step, _: weight.index_add_(0, torch.arange(3, device=weight.device), step[:3]),
    "through data": through_data,
    "by rows": by_rows,
    "projected": lambda weight, step, _: weight.copy_(weight.add_(step).renorm(2, 0, 100)),
}
TORCHS = {
    "Adam": {"weight_decay": 0.1, "amsgrad": True, "maximize": True},
    "AdamW": {"weight_decay": 1.0},
    "SGD": {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True},
    "Adagrad": {},
    "RMSprop": {"centered": True},
    "NAdam": {},
    "RAdam": {},
    "Adamax": {},
    "ASGD": {},
    "Adafactor": {},
}
FOR_MATRICES = partial(optim.Muon, lr=2e-4) if hasattr(optim, "Muon") else partial(optim.RMSprop, lr=2e-5)
OPTIMIZERS = {
    **{
        f"{name} {way}": partial(getattr(optim, name), lr=2e-5, **options, **({} if way == "default" else {way: True}))
        for name, options in TORCHS.items()
        for way in ("default", "foreach", "fused")
        if way != "fused" or name in ("Adam", "AdamW", "SGD", "Adagrad")
    },
    **{name: partial(Handwritten, write=write) for name, write in WRITES.items()},
    "a subclass": partial(Subclass, lr=2e-5),
    "a tensor for the rate": lambda weights: optim.AdamW(weights, torch.tensor(2e-5)),
    "Kahan": partial(optimi.AdamW, lr=2e-5, triton=False),
    "two in one": lambda w: Combined(FOR_MATRICES(w[:1]), optim.AdamW(w[1:], 2e-5)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_bf16_weights_move_as_fp32_ones_do(name):
    guard = cure()
    assert error_of(OPTIMIZERS[name], guard) < 0.015 < 0.3 < error_of(OPTIMIZERS[name], None)
    assert (guard.policy, guard.incidents) == ({"": "fp32-updates"}, [])


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name.startswith(("Adam ", "AdamW", "RMS", "a sub"))])
def test_fp16_weights_do_so_where_the_squares_of_their_gradients_underflow(name):
    assert error_of(OPTIMIZERS[name], cure(), torch.float16, scale=2**-13) < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["AdamW default", "AdamW fused", "RMSprop foreach", "through data", "two in one"])
def test_a_resumed_run_is_identical(name, dtype):
    assert_resumes(OPTIMIZERS[name], dtype=dtype)


@pytest.mark.parametrize("meet", [slow_in_place, slow_as_a_copy])
def test_slow_weights_that_a_wrapper_keeps_move_too(meet):
    make = partial(Lookahead, meet=meet)
    assert progress_of(make, None, 100) < 0.6
    assert progress_of(make, PrecisionGuard(), 100) == pytest.approx(1, abs=0.04)
    assert_resumes(make)


def odd_weights(dtype):
    model = weights(dtype, [(), (1,), (0, 3), (4, 6, 3, 3), (40, 30), (20, 9), (11,)])
    model[3].data = model[3].data.contiguous(memory_format=torch.channels_last)
    model[4].data = model[4].data.T.contiguous().T
    shared = torch.cat([model[5].data.flatten(), model[6].data])
    model[5].data, model[6].data = shared[:180].view(20, 9), shared[180:]
    return model


@pytest.mark.parametrize("name", ["AdamW default", "AdamW foreach", "SGD foreach", "NAdam default", "a copy"])
def test_weights_of_any_shape_and_layout(name):
    guard = cure()
    assert error_of(OPTIMIZERS[name], guard, make_weights=odd_weights) < 0.015
    assert guard.incidents == []


@pytest.mark.parametrize("rows", [[1, 4], [4, 1, 4], []])
@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam, partial(optim.SGD, momentum=0.9, foreach=True)])
def test_sparse_gradients(kind, rows):
    def moved(dtype, guard):
        table = nn.Embedding(10, 4, sparse=True, _weight=torch.ones(10, 4, dtype=dtype))
        with guard.loop(table, optimizer := kind(list(table.parameters()), lr=1e-5)) as loop:
            for _ in range(5):
                loop.backward(lambda rows: table(rows).sum(), torch.tensor(rows, dtype=torch.long))
                loop.step()
        return exact_values(table.parameters(), optimizer) - 1

    torch.testing.assert_close(moved(torch.bfloat16, cure()), moved(torch.float32, cure()), rtol=0.02, atol=0)


def test_a_sparse_update_widens_only_its_rows():
    table = nn.Embedding(2**14, 64, sparse=True, dtype=torch.bfloat16)
    with cure(shadow_layers=()).loop(table, optim.SGD(table.parameters(), 1e-5)) as loop:
        for _ in range(2):
            loop.backward(lambda rows: table(rows).sum(), torch.tensor([1, 4]))
            with torch.profiler.profile(profile_memory=True) as profile:
                loop.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < table.weight.nbytes


@pytest.mark.parametrize("name", ["AdamW default", "AdamW fused", "a subclass"])
def test_the_second_moment_goes_on_decaying(name):
    def share_left(guard):
        model = weights(torch.bfloat16)
        train(model, optimizer := OPTIMIZERS[name](list(model)), guard, range(1))
        first = optimizer.state[model[0]]["exp_avg_sq"].float()
        train(model, optimizer, guard, range(100), scale=0.0)
        return float((optimizer.state[model[0]]["exp_avg_sq"] / first).nanmean())

    assert share_left(None) == 1
    assert share_left(cure()) == pytest.approx(0.999**100, abs=0.002)


def test_the_state_keeps_its_own_keys_and_types_and_uncured_weights_their_bits():
    plain, cured = weights(torch.bfloat16), weights(torch.bfloat16)
    train(plain, first := optim.AdamW(plain, 1e-3))
    guard = PrecisionGuard(policy={"": "fp32-updates(1)"}, shadow_layers=())
    train(cured, second := optim.AdamW(cured, 1e-3), guard)
    assert_identical((plain[0], first.state[plain[0]]), (cured[0], second.state[cured[0]]))
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]
    expected = {key: value.dtype for key, value in first.state[plain[1]].items()}
    found = {key: value.dtype for key, value in second.state[cured[1]].items()}
    assert found == expected
    saved = {key: value.dtype for key, value in second.state_dict()["state"][1].items()}
    assert saved == expected | {"precision_guard.weight.remainder": torch.uint8}
    assert vars(first).keys() == vars(second).keys()


def test_an_infinite_weight_stays_so():
    model = weights(torch.bfloat16)
    model[1].data[0] = -math.inf
    with cure().loop(model, optim.AdamW(model, 1e-3)) as loop:
        for _ in range(3):
            loop.backward(lambda _: model[1].float().exp().sum(), None)
            loop.step()
    assert model[1][0].tolist() == [-math.inf] * 5


def test_an_optimizer_that_runs_its_closure_twice():
    class SharpnessAware(optim.SGD):
        def step(self, closure):
            closure()
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["before"] = weight.data.clone()
                weight.data.add_(weight.grad.sign(), alpha=0.05)
            closure()
            for weight in self.param_groups[0]["params"]:
                weight.data = self.state[weight]["before"]
            super().step()

    def moved(dtype):
        def closure():
            model[0].grad = torch.ones_like(model[0])

        model = nn.ParameterList([torch.ones(4, dtype=dtype)])
        with cure().loop(model, optimizer := SharpnessAware(model, 1e-4)):
            for _ in range(5):
                optimizer.step(closure)
        return exact_values(model, optimizer)

    assert torch.equal(moved(torch.bfloat16), moved(torch.float32))


def unseen_after_a_decay(weight, step, state):
    unseen(weight.mul_(1), step, state)


def test_a_weight_that_seldom_trains_is_given_up_too():
    model, guard = weights(torch.bfloat16), cure(shadow_layers=())
    with guard.loop(model, Combined(Handwritten([model[0]], unseen), optim.AdamW([model[1]]))) as loop:
        for step in range(24):
            loop.backward(lambda index: model[index].float().sum(), int(step % 5 < 4))
            loop.step()
    assert guard.policy == {"": "fp32-updates(1)"}


@pytest.mark.parametrize("write", [unseen, unseen_after_a_decay, stochastic])
def test_weights_that_the_cure_cannot_reach_leave_the_policy(write):
    def make(model):
        torch.manual_seed(0)
        return Combined(Handwritten([model[0]], write, lr=1e-3), optim.AdamW([model[1]], 2e-5))

    guard, plain, guarded = cure(shadow_layers=()), weights(torch.bfloat16), weights(torch.bfloat16)
    train(plain, make(plain))
    train(guarded, optimizer := make(guarded), guard)
    assert guard.policy == {"": "fp32-updates(1)"}
    assert [(i.action, "cannot reach 1 of the weights" in i.message) for i in guard.incidents] == [("warned", True)]
    assert_identical((guarded[0], optimizer.optimizers[0].state.get(guarded[0], {})), (plain[0], {}))


def test_a_kernel_that_refuses_fp32_runs_as_it_is():
    @torch.library.custom_op("tests::narrow_add", mutates_args=["weight"])
    def narrow_add(weight: torch.Tensor, step: torch.Tensor) -> None:
        if weight.dtype is not torch.bfloat16:
            raise RuntimeError("only bf16")
        weight.add_(step)

    make = partial(Handwritten, write=lambda weight, step, _: narrow_add(weight, step), lr=1e-3)
    guard, plain, guarded = cure(shadow_layers=()), weights(torch.bfloat16), weights(torch.bfloat16)
    train(plain, make(plain))
    train(guarded, make(guarded), guard)
    assert_identical(list(guarded), list(plain))
    assert guard.policy == {}
