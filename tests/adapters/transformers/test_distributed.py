"""Two processes run all the scenarios, since a process group outlives its Trainer."""

import pytest

from tests.scenario_runner import assert_passed, launch

pytest.importorskip("accelerate")
from tests.adapters.transformers.two_ranks import SCENARIOS

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("transformers")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.adapters.transformers.two_ranks", tmp_path_factory.mktemp("transformers"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, outcomes):
    for rank in range(2):
        assert_passed(outcomes, f"{name}.{rank}")
