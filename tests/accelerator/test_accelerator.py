"""The promises on a second device. It changes torch for good, so one other process runs all the scenarios."""

import pytest
import torch

from tests.accelerator.scenarios import SCENARIOS
from tests.scenario_runner import assert_passed, launch

pytestmark = [
    pytest.mark.xdist_group("accelerator"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="torch accepts only one accelerator in a process"),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.accelerator.scenarios", tmp_path_factory.mktemp("sim"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_simulated_device(name, outcomes):
    assert_passed(outcomes, name)
