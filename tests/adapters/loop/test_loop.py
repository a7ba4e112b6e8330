import math
from pathlib import Path

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from lightning.pytorch.loggers import TensorBoardLogger as TrainerLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from precision_guard import NumericalError, PrecisionGuard, RangeMonitor
from tests.adapters.loop.loops import parts, scaler, train, with_fabric
from tests.training import LOUD, Task, assert_identical, batches, fit, is_finite, line_of, scalars

CURE = {"0": "fp32"}


@pytest.mark.parametrize(("window", "max_norm"), [(1, None), (3, 0.1)])
@pytest.mark.parametrize(
    ("precision", "loud"), [("16-mixed", []), ("16-mixed", [4]), ("bf16-mixed", []), ("bf16-true", []), ("32-true", [])]
)
def test_a_plain_loop_ends_where_the_trainer_does(precision, loud, window, max_norm):
    data, guard, (model, optimizer) = batches(9, loud=loud), PrecisionGuard(every_n_steps=2), parts()
    with guard.loop(
        model, optimizer, precision=precision, scaler=scaler() if precision == "16-mixed" else None
    ) as loop:
        train(loop, model, data, window, max_norm)
    arguments = {"precision": precision, "accumulate_grad_batches": window, "gradient_clip_val": max_norm}
    run = fit(Task(), data, *([PrecisionGuard()] if loud else []), **arguments)
    assert_identical(model.state_dict(), run.model.net.state_dict())
    assert_identical(optimizer.state_dict()["state"], run.state["optimizers"][0])
    assert guard.policy == (CURE if loud else {})
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed", "bf16-true"])
def test_a_healthy_fabric_run_is_untouched(precision):
    guarded = with_fabric(batches(), PrecisionGuard(every_n_steps=1), precision=precision)
    assert_identical(guarded, with_fabric(batches(), precision=precision))


def test_a_fabric_run_is_cured_exactly_and_logs_to_fabrics_loggers():
    guard, data, logger = PrecisionGuard(), batches(loud=[LOUD]), TensorBoardLogger("logs")
    assert_identical(with_fabric(data, guard, loggers=logger), with_fabric(data, policy_from=(LOUD, CURE)))
    assert [(i.step, i.module, "model(batch[0])" in line_of(i)) for i in guard.incidents] == [(1, "0", True)]
    logger.experiment.flush()
    assert [e.value for e in EventAccumulator(logger.log_dir).Reload().Scalars("precision/replayed_steps")] == [0, 1]
    assert PrecisionGuard(policy=Path(logger.log_dir, "policy.json")).policy == CURE


def test_a_summary_writer_gets_what_a_trainer_logs():
    data, (model, optimizer) = batches(4), parts()
    with SummaryWriter("plain") as writer:
        guarded = PrecisionGuard().loop(model, optimizer, precision="16-mixed", scaler=scaler(), logger=writer)
        with guarded as loop:
            train(loop, model, data, window=2)
    expected = scalars(
        fit(Task(), data, PrecisionGuard(), logger=TrainerLogger("."), accumulate_grad_batches=2).trainer
    )
    found = EventAccumulator("plain").Reload()
    for tag in ("activation_amax/{}0", "weight_gradient_norm/{}0", "drift_relative_error/{}4", "precision/loss_scale"):
        assert {e.step: e.value for e in found.Scalars(tag.format(""))} == expected[tag.format("net.")]


@pytest.mark.parametrize("loads_inside", [False, True])
def test_a_resumed_loop_equals_one_that_never_stopped(loads_inside):
    data, guard, (model, optimizer) = batches(10, loud=[LOUD, 8]), PrecisionGuard(), parts()
    data[7][0][0, 0] = math.nan
    with guard.loop(model, optimizer, precision="16-mixed") as loop:
        train(loop, model, data[:6])
        torch.save([model.state_dict(), optimizer.state_dict(), guard.state_dict(), torch.get_rng_state()], "saved")
        train(loop, model, data[6:])
    assert guard.state_dict()["loop"]["scaler"]["scale"] < 65536
    saved, resumed, (twin, its_optimizer) = torch.load("saved", weights_only=True), PrecisionGuard(), parts()
    twin.load_state_dict(saved[0]), its_optimizer.load_state_dict(saved[1]), torch.set_rng_state(saved[3])
    if not loads_inside:
        resumed.load_state_dict(saved[2])
    with resumed.loop(twin, its_optimizer, precision="16-mixed") as loop:
        if loads_inside:
            resumed.load_state_dict(saved[2])
        train(loop, twin, data[6:])
    assert_identical((twin.state_dict(), resumed.state_dict()), (model.state_dict(), guard.state_dict()))
    assert [(i.step, i.kind) for i in resumed.incidents] == [(7, "not_precision")]


def test_a_fault_in_the_loss_function_is_cured():
    guard, (model, optimizer) = PrecisionGuard(), parts()

    def area(batch):
        side = 500 * model(batch[0]).sigmoid()
        return (side * side).mean() / 1e5

    with guard.loop(model, optimizer, precision="16-mixed", scaler=scaler()) as loop:
        assert loop.backward(area, batches(1)[0]).isfinite()
        loop.step()
    assert (guard.incidents[0].module, line_of(guard.incidents[0])) == ("", "return (side * side).mean() / 1e5")


def test_a_batch_without_a_loss_is_left_out():
    model, optimizer = parts()
    with RangeMonitor().loop(model, optimizer, precision="16-mixed") as loop:
        assert loop.backward(lambda _: None, None) is None
        loop.step()
    assert_identical(model.state_dict(), parts()[0].state_dict())
    with pytest.raises(RuntimeError, match="has ended"):
        loop.step()


def test_a_stop_leaves_the_model_clean():
    (model, optimizer), guard = parts(), PrecisionGuard(on_overflow="raise", policy={"4": "fp32"})
    with pytest.raises(NumericalError), guard.loop(model, optimizer, precision="16-mixed") as loop:
        train(loop, model, batches(loud=[LOUD]))
    assert is_finite(model)
    assert "forward" not in vars(model[4])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"model": print}, "`model`"),
        ({"optimizer": []}, "`optimizer`"),
        ({"precision": "fp16"}, "'16-mixed'"),
        ({"scaler": 1024}, "`scaler`"),
        ({"logger": "logs"}, "`logger`"),
        ({"fabric": Fabric(accelerator="cpu")}, "fabric.setup"),
        ({"fabric": Fabric(accelerator="cpu"), "precision": "16-mixed"}, "Leave `precision`"),
    ],
)
def test_a_wrong_argument_is_named(arguments, text):
    arguments = dict(zip(("model", "optimizer"), parts(), strict=True)) | arguments
    with pytest.raises(ValueError, match=text), PrecisionGuard().loop(**arguments):
        pass


def test_a_wrong_loss_and_a_wrong_policy_are_named():
    model, optimizer = parts()
    with PrecisionGuard().loop(model, optimizer) as loop, pytest.raises(ValueError, match=r"shape \(16, 1\)"):
        loop.backward(model, batches(1)[0][0])
    with pytest.raises(ValueError, match="no module"), PrecisionGuard(policy={"9": "fp32"}).loop(model, optimizer):
        pass


@pytest.mark.integration
def test_a_tensorboardx_writer_gets_the_scalars_and_the_overview(console):
    model, optimizer = parts()
    writer = pytest.importorskip("tensorboardX").SummaryWriter("board")
    with writer, PrecisionGuard().loop(model, optimizer, precision="bf16-mixed", logger=writer) as loop:
        train(loop, model, batches(2))
    tags = EventAccumulator("board").Reload().Tags()
    assert ("precision/gradient_error" in tags["scalars"], bool(tags["images"]), console()) == (True, True, [])
