"""No failure of the guard's own code ends a run."""

from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

from precision_guard import PrecisionGuard
from tests.engine import breakage
from tests.training import LOUD, Evaluated, assert_identical, batches, fit, is_finite, net

FAST = partial(torch.optim.SGD, lr=0.1)
# Its epsilon is small enough for the guard to keep a backup, and large enough to do no harm.
RISKY = partial(torch.optim.Adam, lr=0.01, eps=9e-5)
HEALTHY = [
    *((part, "16-mixed", FAST) for part in breakage.OF_EVERY_RUN + breakage.OF_WINDOWS_AND_BOARDS),
    *((part, "bf16-true", FAST) for part in breakage.OF_BF16_WEIGHTS),
    *((part, "16-true", RISKY) for part in breakage.OF_FP16_WEIGHTS),
]
SICK = [
    *((part, True) for part in breakage.OF_EVERY_RUN + breakage.OF_TRACING + breakage.OF_TRIALS),
    *((part, False) for part in breakage.OF_EVERY_RUN + breakage.OF_TRACING),
]


@pytest.mark.parametrize(("part", "precision", "optimizer"), HEALTHY, ids=[case[0] for case in HEALTHY])
def test_a_broken_part_leaves_a_healthy_run_as_it_is(part, precision, optimizer):
    run = partial(fit, validation=batches(2), precision=precision, accumulate_grad_batches=2)
    guard = PrecisionGuard(every_n_steps=1)
    with breakage.broken(part):
        guarded = run(Evaluated(net, optimizer), batches(6), guard, logger=TensorBoardLogger("."))
    assert_identical(guarded.state, run(Evaluated(net, optimizer), batches(6)).state)
    assert guard.incidents == []


@pytest.mark.parametrize(("part", "replay"), SICK)
def test_a_broken_part_does_not_end_a_sick_run(part, replay):
    with breakage.broken(part):
        run = fit(Evaluated(), batches(5, loud=[2, 3]), PrecisionGuard(replay=replay), validation=batches(2, loud=[1]))
    assert run.trainer.global_step == 5
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize("number", range(2))
def test_an_extra_pass_that_raises(number):
    guard = PrecisionGuard(shadow_layers=())
    model = breakage.failing_in_pass(Evaluated, guard, number)()
    fit(model, batches(loud=[LOUD]), guard, validation=batches(2, loud=[1]), num_sanity_val_steps=0)
    assert (model.has_failed(), is_finite(model)) == (True, True)
