"""Two processes run all the scenarios, with the real engines."""

import importlib.util

import pytest
import transformers

from tests.pretrained import downloaded
from tests.scenario_runner import assert_passed, launch

if importlib.util.find_spec("deepspeed") is None:
    pytest.skip("needs deepspeed", allow_module_level=True)
from tests.adapters.sharded.two_ranks import PRETRAINED, SCENARIOS, SMOL

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("sharded")]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return launch("tests.adapters.sharded.two_ranks", tmp_path_factory.mktemp("sharded"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(name, outcomes):
    for rank in range(2):
        assert_passed(outcomes, f"{name}.{rank}")


def test_cures_survive_a_resume_on_another_number_of_ranks(tmp_path):
    for name in ("saving", "resuming"):
        launch("tests.adapters.sharded.resuming", tmp_path, name, seconds=280)
        for rank in range(2):
            assert_passed(tmp_path, f"{name}.{rank}")


@pytest.mark.pretrained
def test_a_language_model_with_a_planted_fault_ends_as_its_fp32_twin(tmp_path):
    downloaded(transformers.AutoModelForCausalLM, SMOL)
    launch("tests.adapters.sharded.two_ranks", tmp_path, *PRETRAINED)
    for name in PRETRAINED:
        assert_passed(tmp_path, f"{name}.0")
