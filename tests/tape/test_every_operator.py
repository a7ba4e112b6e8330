"""Recording changes the result of none of torch's operators.

They run in a process of their own, since importing torch's list of them changes global settings.
"""

import pytest

from tests.scenario_runner import assert_passed, launch
from tests.tape.every_operator import SCENARIOS

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("operators")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.tape.every_operator", tmp_path_factory.mktemp("operators"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_recorded_call_gives_the_same_bits(name, outcomes):
    assert_passed(outcomes, name)
