"""A process group outlives its Trainer, so one other process runs all the scenarios."""

import pytest
import torch

from precision_guard import PrecisionGuard
from tests.adapters.lightning.two_ranks import Sharding
from tests.cuda.one_rank import SCENARIOS
from tests.scenario_runner import assert_passed, launch
from tests.training import FIRST, LOUD, batches, loader, make_trainer

pytestmark = [pytest.mark.xdist_group("nccl"), pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.cuda.one_rank", tmp_path_factory.mktemp("nccl"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_over_nccl(name, outcomes):
    assert_passed(outcomes, name)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_agree_on_a_cure():
    """A group of one starts none of the guard's own collectives."""
    data = [list(pair) for pair in zip(batches(), batches(loud=[LOUD], seed=2), strict=True)]
    arguments = {"accelerator": "cuda", "devices": 2, "strategy": "ddp_spawn", "use_distributed_sampler": False}
    make_trainer(guard := PrecisionGuard(), **arguments).fit(Sharding(), loader(data))
    assert (guard.policy, [incident.rank for incident in guard.incidents]) == (FIRST, [1])
