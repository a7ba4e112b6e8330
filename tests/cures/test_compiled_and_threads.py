import shutil
import threading

import pytest
import torch
from torch import nn

from precision_guard import PrecisionGuard, apply_policy
from tests.training import FIRST, LOUD, Evaluated, Layer, assert_cured, assert_untouched, batches, fit, is_finite

needs_compiler = pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler")


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch._dynamo.reset()


def compiled(layers, **options):
    def make():
        torch._dynamo.reset()
        task = Evaluated(lambda: nn.Sequential(*layers()))
        task.net = torch.compile(task.net, fullgraph=True, **options)
        return task

    return make


def normed():
    return nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=needs_compiler)])
def test_a_model_that_is_one_graph_is_cured(backend):
    assert_cured(compiled(normed, backend=backend), batches(5, loud=[LOUD]), FIRST)


def test_the_scalers_skips_of_a_compiled_model_are_left_to_it():
    data = [(x, 1000 * y) for x, y in batches(6)]
    run = assert_untouched(compiled(normed, backend="aot_eager"), data)
    assert run.trainer.precision_plugin.scaler.get_scale() < 256


def test_a_backward_overflow_of_a_compiled_model_is_cured():
    def steep():
        return nn.Linear(8, 16), Layer(lambda x: (x / 1000 / 1000).tanh() * 1000 * 1000), nn.Linear(16, 1)

    guard = PrecisionGuard()
    run = fit(compiled(steep, backend="aot_eager")(), batches(12), guard)
    assert (guard.policy, is_finite(run.model)) == ({"net.1": "fp32"}, True)


def test_a_compiled_model_that_runs_once_is_cured_on_the_next_fault():
    guard = PrecisionGuard(replay=False)
    run = fit(compiled(normed, backend="aot_eager")(), batches(loud=[LOUD, LOUD + 1, LOUD + 2]), guard)
    assert (guard.policy, is_finite(run.model)) == (FIRST, True)
    assert run.trainer.callback_metrics["precision/max_drift"] > 0


def test_the_evaluation_of_a_compiled_model_is_cured():
    guard = PrecisionGuard()
    run = fit(compiled(normed, backend="aot_eager")(), batches(2), guard, validation=batches(4, loud=[LOUD]))
    assert (guard.policy, bool(run.trainer.callback_metrics["val_loss"].isfinite())) == (FIRST, True)


@needs_compiler
def test_an_overflow_that_only_eager_mode_has_is_not_cured():
    def norm(x):
        x = 400 * x
        return x * (x * x).mean(-1, keepdim=True).rsqrt()

    run = assert_untouched(compiled(lambda: (nn.Linear(8, 16), Layer(norm), nn.Linear(16, 1))), batches(3))
    assert run.model.calls == 3


class Casting(nn.Linear):
    def forward(self, x):
        return {"scaled": (1e5 * super().forward(x)).half() / 1e5}


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("policy", [{"0": "fp32"}, {"0.0": "bf16", "1": "fp32"}, {"": "fp32"}])
def test_dynamo_traces_a_promotion_and_computes_what_eager_mode_does(policy, mixed):
    torch.manual_seed(0)
    inner = nn.Sequential(Casting(8, 8), Layer(lambda found: found["scaled"]), nn.BatchNorm1d(8))
    model, x = nn.Sequential(inner, nn.Linear(8, 1)), 10 * torch.randn(4, 8)
    model, x = (model, x) if mixed else (model.half(), x.half())
    with apply_policy(model, policy), torch.autocast("cpu", torch.float16, enabled=mixed):
        found, expected = torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x)
    assert expected.isfinite().all()
    assert torch.equal(found, expected)
    assert inner[2].num_batches_tracked == 2
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}


def test_threads_that_overlap_in_any_order_share_a_promoted_model():
    entered, left, results = threading.Barrier(3), threading.Event(), []

    class Meeting(nn.Linear):
        def forward(self, x):
            if len(x) > 1:
                entered.wait(30)
                assert len(x) == 2 or left.wait(30)  # One thread leaves while the others are still inside.
            return super().forward(x)

    def serve(rows):
        with torch.inference_mode(rows < 4):
            results.append(model(torch.ones(rows, 8).half()))
        left.set()

    model = nn.Sequential(Meeting(8, 8), nn.Linear(8, 1)).half()
    with apply_policy(model, {"0": "fp32"}):
        threads = [threading.Thread(target=serve, args=(rows,)) for rows in (2, 3, 4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        alone = model(torch.ones(1, 8).half())
    assert [torch.equal(result[:1], alone) for result in results] == [True] * 3
    max(results, key=len).sum().backward()
    assert all(type(p) is nn.Parameter and p.grad.dtype is torch.float16 for p in model.parameters())
