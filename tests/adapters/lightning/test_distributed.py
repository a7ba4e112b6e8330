"""Two real processes over gloo. One launch runs many scenarios, since starting takes longer than they do."""

import copy

import pytest

from precision_guard import PrecisionGuard
from tests.adapters.lightning.two_ranks import SCENARIOS, Sharding
from tests.scenario_runner import assert_passed, launch
from tests.training import LOUD, assert_identical, batches, fit, is_finite

TIME_LIMIT = 480
pytestmark = pytest.mark.xdist_group("two_ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.adapters.lightning.two_ranks", tmp_path_factory.mktemp("ranks"), seconds=TIME_LIMIT)


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, outcomes):
    for rank in (0, 1):
        assert_passed(outcomes, f"{name}.{rank}")


@pytest.mark.timeout(TIME_LIMIT)
def test_a_spawned_run_hands_its_record_back_to_the_copy_that_ran():
    data = list(zip(batches(), batches(loud=[LOUD], seed=2), strict=True))
    guard = copy.deepcopy(original := PrecisionGuard())
    run = fit(
        Sharding(), data, guard, accelerator="cpu", strategy="ddp_spawn", devices=2, use_distributed_sampler=False
    )
    assert (guard.policy, original.policy) == ({"net.0": "fp32"}, {})
    assert [(i.step, "rank 1" in i.message) for i in guard.incidents] == [(LOUD, True)]
    assert is_finite(run.model)


@pytest.mark.slow
@pytest.mark.timeout(TIME_LIMIT)
def test_a_healthy_spawned_run_is_untouched():
    data = list(zip(batches(), batches(seed=2), strict=True))
    arguments = {"accelerator": "cpu", "strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
    guarded = fit(Sharding(), data, PrecisionGuard(every_n_steps=1), **arguments)
    assert_identical(guarded.state["model"], fit(Sharding(), data, **arguments).state["model"])
