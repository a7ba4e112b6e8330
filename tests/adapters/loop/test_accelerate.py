"""`guard.loop` with Accelerate's precision, scaler and accumulation."""

import contextlib

import pytest
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from precision_guard import PrecisionGuard, apply_policy
from tests.adapters.loop.loops import parts
from tests.training import LOUD, assert_identical, batches, loader

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.integration


def accelerator_for(precision, **arguments):
    from tests.adapters.transformers.trainers import in_fp16

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True, gradient_accumulation_steps=2, **arguments)
    return in_fp16(accelerator) if precision == "fp16" else accelerator


def run(precision, data, guard=None, policy=None):
    """Without a guard, the loop that Accelerate's manual teaches."""
    accelerator, applied = accelerator_for(precision), []
    model, optimizer = accelerator.prepare(*parts())
    with contextlib.ExitStack() as stack:
        loop = guard and stack.enter_context(guard.loop(model, optimizer, accelerator=accelerator))
        for index, batch in enumerate(loader(data)):
            if policy and index == LOUD:
                stack.enter_context(apply_policy(model, policy))
            with accelerator.accumulate(model):
                if guard:
                    loop.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
                    applied.append(loop.step(max_norm=0.5))
                    continue
                accelerator.backward(F.mse_loss(model(batch[0]), batch[1]))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    assert applied in ([], [False, True] * (len(data) // 2))
    return model.state_dict(), optimizer.state_dict()["state"], accelerator.scaler and accelerator.scaler.state_dict()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_healthy_run_is_untouched(precision, console):
    assert_identical(run(precision, batches(), PrecisionGuard(every_n_steps=1)), run(precision, batches()))
    assert console() == []


def test_a_cured_run_equals_its_twin():
    data, guard = batches(loud=[LOUD]), PrecisionGuard()
    assert_identical(run("fp16", data, guard), run("fp16", data, policy={"0": "fp32"}))
    assert guard.policy == {"0": "fp32"}


def test_its_tensorboard_gets_the_scalars():
    accelerator = accelerator_for("bf16", log_with="tensorboard", project_dir=".")
    accelerator.init_trackers("board")
    model, optimizer = accelerator.prepare(*parts())
    with PrecisionGuard().loop(model, optimizer, accelerator=accelerator) as loop:
        loop.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batches()[0])
        loop.step()
    accelerator.end_training()
    assert "precision/gradient_error" in EventAccumulator("board").Reload().Tags()["scalars"]


def test_an_optimizer_that_it_has_not_prepared_is_refused():
    with (
        pytest.raises(ValueError, match=r"accelerator\.prepare"),
        PrecisionGuard().loop(*parts(), accelerator=accelerator_for("bf16")),
    ):
        pass
