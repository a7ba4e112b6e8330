"""Runs that work without the guard, though they do something unusual."""

import math
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from precision_guard import DriftMonitor, PrecisionGuard
from tests.training import (
    LOUD,
    Evaluated,
    Gan,
    Layer,
    Task,
    assert_identical,
    assert_untouched,
    batches,
    fit,
    is_finite,
    loader,
    make_trainer,
    net,
    only_without_modes,
)


class MeanOverNothing(Task):
    def loss(self, batch):
        prediction = self.net(batch[0]).float()
        labels = torch.full((16,), -100 if batch[1][0] > 0 else 0, device=self.device)
        return F.mse_loss(prediction, batch[1]) + F.cross_entropy(prediction, labels)


@pytest.mark.parametrize(
    ("precision", "scale", "replay"),
    [("16-mixed", 2.0**19, True), ("16-mixed", 256.0, False), ("bf16-mixed", None, True), ("bf16-mixed", None, False)],
)
def test_a_nan_loss_with_sound_gradients_goes_ahead(precision, scale, replay):
    guard, run = PrecisionGuard(patience=2, replay=replay), partial(fit, precision=precision, scale=scale)
    data = batches(80)
    guarded, plain = run(MeanOverNothing(), data, guard), run(MeanOverNothing(), data)
    torch.testing.assert_close(guarded.state, plain.state, rtol=0, atol=0, equal_nan=True)
    assert {(incident.kind, incident.action) for incident in guard.incidents} == {("not_precision", "warned")}
    assert guarded.model.calls < 80 + 25


def test_a_nan_loss_that_poisons_a_buffer_is_dropped():
    class Averaging(MeanOverNothing):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(()))

        def loss(self, batch):
            self.average = 0.9 * self.average + 0.1 * (loss := super().loss(batch)).detach()
            return loss

    guard = PrecisionGuard()
    assert is_finite(fit(Averaging(), batches(), guard).model)
    assert {incident.action for incident in guard.incidents} == {"dropped"}


def test_an_interrupt_during_a_diagnosis_leaves_a_clean_checkpoint():
    guard = PrecisionGuard()

    class Interrupted(Task):
        def loss(self, batch):
            if guard.replaying and self.global_step == LOUD:
                raise KeyboardInterrupt
            return super().loss(batch)

    with pytest.raises(SystemExit):
        fit(Interrupted(), batches(loud=[LOUD]), guard, OnExceptionCheckpoint("."), enable_checkpointing=True)
    saved = torch.load("on_exception.ckpt", weights_only=True)["state_dict"]
    assert_identical(saved, fit(Task(), batches()[:LOUD]).state["model"])


@pytest.mark.parametrize(
    "convert", [lambda y: np.ma.masked_less(y.cpu().numpy(), 0), lambda y: y.to(torch.float8_e4m3fn)]
)
def test_predictions_of_odd_types_are_checked(convert, console):
    class Converting(Evaluated):
        def predict_step(self, batch, batch_idx):
            return convert(self.net(batch[0]))

    guard = PrecisionGuard()
    assert (
        len(
            make_trainer(guard).predict(
                Converting(lambda: nn.Sequential(nn.Linear(8, 4), nn.LayerNorm(4))), loader(batches(3, loud=[2]))
            )
        )
        == 3
    )
    assert [incident.module for incident in guard.incidents] == ["net.0"]
    assert not [message for message in console() if "failed" in message]


def test_layers_inside_vmap_are_left_alone(console):
    class Mapped(Task):
        def loss(self, batch):
            return F.mse_loss(torch.func.vmap(self.net)(batch[0]), batch[1])

    assert_untouched(lambda: Mapped(lambda: nn.Sequential(nn.Linear(8, 1), nn.Tanh())), batches(3))
    assert console() == []


def test_without_replay_no_step_runs_twice():
    guard = PrecisionGuard(replay=False, every_n_steps=1)
    assert fit(Task(), batches(), guard, precision="bf16-true").model.calls == 8


def test_fp16_updates_stay_protected_once_the_list_of_incidents_is_full(monkeypatch):
    class Overshooting(torch.optim.SGD):
        def step(self, closure):
            closure()
            self.param_groups[0]["params"][0].data += 1e5 * (model.global_step == 70)

    monkeypatch.setattr("precision_guard._reporting.journal.KEPT_IN_ALL", 1)
    data, model = batches(71), Task(optimizer=Overshooting)
    data[0][0][0, 0] = data[69][0][0, 0] = math.nan
    assert is_finite(fit(model, data, PrecisionGuard(shadow_layers=()), precision="16-true").model)


def in_a_process(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.slow
def test_a_cell_that_is_called_33000_times():
    in_a_process("""
import torch
from precision_guard import PrecisionGuard

cell, x = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.ones(1, 2)

def unrolled(h):
    for _ in range(33000):
        h = (cell(h) + x).tanh()
    return h.sum()

with PrecisionGuard(shadow_layers=()).loop(cell, torch.optim.SGD(cell.parameters())) as loop:
    loop.backward(unrolled, x)
""")


@pytest.mark.slow
def test_a_recorded_graph_that_is_60000_nodes_deep_can_be_freed():
    in_a_process("""
import torch
from precision_guard._model.layers import Layers
from precision_guard._tape.recording import Recorder

h = torch.ones(2, requires_grad=True)
for _ in range(60000):
    h = -h
with Recorder(Layers(torch.nn.Identity())):
    h.sum().backward()
del h
""")


CHECK = "assert issubclass(precision_guard.Fingerprint, pytorch_lightning.Callback)"


@pytest.mark.parametrize(
    "code",
    [
        "import lightning.pytorch; log = rank_zero.log; import precision_guard; assert rank_zero.log is log;"
        f"assert 'pytorch_lightning' not in sys.modules; import pytorch_lightning; {CHECK}",
        f"import pytorch_lightning; log = rank_zero.log; import precision_guard; assert rank_zero.log is log; {CHECK}",
    ],
    ids=["lightning", "pytorch_lightning"],
)
def test_importing_the_package_leaves_lightnings_logger_alone(code):
    in_a_process(f"import sys; from lightning_utilities.core import rank_zero; {code}")


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_traced_layer_is_compared_with_fp32(console):
    def layers():
        return nn.Sequential(nn.Linear(8, 4), torch.jit.trace(nn.Tanh(), torch.ones(2, 4)), nn.Linear(4, 1))

    run = assert_untouched(lambda: Task(layers), batches(2))
    assert (console(), run.trainer.callback_metrics["precision/gradient_error"] < 0.01) == ([], True)


def test_a_lazy_layer_with_16_bit_weights_is_compared_with_fp32(console):
    def model():
        return Task(lambda: nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 1)))

    run = assert_untouched(model, batches(1), precision="bf16-true")
    assert (console(), run.trainer.callback_metrics["precision/gradient_error"] < 0.05) == ([], True)


@pytest.mark.parametrize(
    "layer",
    [nn.RReLU(), nn.FractionalMaxPool2d(1, output_size=(3, 7)), nn.FractionalMaxPool3d(1, output_size=(3, 3, 7))],
    ids=lambda layer: type(layer).__name__,
)
def test_the_shadow_of_a_layer_that_draws_leaves_the_generators_alone(layer):
    class Pooling(Task):
        def loss(self, batch):
            return self.net(batch[0]).float().square().mean()

    model = lambda: Pooling(lambda: nn.Sequential(nn.Linear(8, 8), layer))  # noqa: E731
    assert_untouched(model, batches(2, shape=(4, 4, 4, 8)), precision="bf16-mixed")


def unwatchable(kind=Evaluated):
    model = kind()
    model.net = nn.Sequential(*net(), Layer(only_without_modes))
    return model


@pytest.mark.parametrize("guard", [PrecisionGuard, DriftMonitor])
@pytest.mark.parametrize(
    ("kind", "arguments"), [(Task, {}), (Task, {"accumulate_grad_batches": 2}), (Gan, {"precision": "bf16-mixed"})]
)
def test_a_step_that_raises_only_while_it_is_watched_runs_unwatched(kind, arguments, guard, console):
    assert_untouched(partial(unwatchable, kind), batches(6), guard=guard(every_n_steps=1), **arguments)
    assert sum("`training_step` raises only while it is measured" in message for message in console()) == 1


def test_an_evaluation_that_raises_only_while_it_is_watched_runs_unwatched(console):
    assert_untouched(unwatchable, batches(2), validation=batches(2), precision="bf16-mixed")
    assert sum("`validation_step` raises only while it is measured" in message for message in console()) == 1


def test_a_bad_batch_of_an_unwatched_step_is_still_dropped():
    data, guard = batches(4), PrecisionGuard()
    data[3][0][0, 0] = math.nan
    guarded = fit(unwatchable(Task), data, guard, precision="bf16-mixed")
    assert_identical(guarded.state["model"], fit(unwatchable(Task), data[:3], precision="bf16-mixed").state["model"])
    assert [incident.action for incident in guard.incidents] == ["dropped"]


def test_an_overflow_of_an_unwatched_step_is_dropped_and_blamed_on_nothing():
    run = fit(unwatchable(Task), batches(loud=[LOUD]), guard := PrecisionGuard())
    (incident,) = guard.incidents
    assert (incident.action, incident.module, is_finite(run.model)) == ("dropped", None, True)
    assert "The diagnosis failed (RuntimeError" in incident.message


@pytest.mark.parametrize("guard", [PrecisionGuard, DriftMonitor])
@pytest.mark.parametrize("times", [1, math.inf])
def test_an_error_of_the_users_on_a_watched_step_still_ends_the_run(guard, times):
    class Failing(Task):
        def loss(self, batch):
            if self.calls <= times:
                raise TimeoutError(f"pass {self.calls}")
            return super().loss(batch)

    with pytest.raises(TimeoutError, match=r"pass 1$"):
        fit(Failing(), batches(2), guard())
