import pytest
from torch import nn

from precision_guard._model.layers import Layers
from precision_guard._policy.policy import NO_CURES, Policy
from precision_guard._policy.search import Judgement, Ladder


def ladder(fallback="auto", scope="layer", bf16_is_wider=True):
    """`0.0` holds a tenth of the parameters, and `0` nearly all."""
    small = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = nn.Sequential(nn.Sequential(small, nn.Linear(10, 10)), nn.Linear(1, 1))
    return Ladder(Layers(model), fallback, scope, bf16_is_wider)


def climb(ladder, culprits, is_cured, *, start=None, range_fault=True):
    tried = []

    def judge(policy):
        tried.append(policy.promotions)
        return Judgement(is_cured(policy), culprits)

    cure = ladder.climb(Policy.promoting(start or {}), culprits, judge, range_fault=range_fault)
    return cure and cure.promotions, tried


@pytest.mark.parametrize(
    ("arguments", "range_fault", "rungs"),
    [
        ({}, True, "0.0.0:fp32 0.0:fp32 :bf16 0:fp32 :fp32"),
        ({}, False, "0.0.0:fp32 0.0:fp32 0:fp32 :fp32"),
        ({"bf16_is_wider": False}, True, "0.0.0:fp32 0.0:fp32 0:fp32 :fp32"),
        ({"fallback": "fp32"}, True, "0.0.0:fp32 0.0:fp32 0:fp32 :fp32"),
        ({"scope": "model"}, True, ":bf16 :fp32"),
    ],
)
def test_the_rungs_are_tried_by_cost(arguments, range_fault, rungs):
    cure, tried = climb(ladder(**arguments), ["0.0.0"], lambda _: False, range_fault=range_fault)
    assert cure is None
    assert [":".join(list(policy.items())[-1]) for policy in tried] == rungs.split()


@pytest.mark.parametrize(("culprit", "rungs"), [("0.0", "0.0:own-fp32 0.0:fp32 :bf16"), ("", ":own-fp32 :bf16 :fp32")])
def test_a_module_with_children_first_tries_its_own_code_alone(culprit, rungs):
    _, tried = climb(ladder(), [culprit], lambda _: False)
    assert [":".join(list(policy.items())[-1]) for policy in tried[:3]] == rungs.split()


def test_a_cure_holds_nothing_that_it_can_do_without():
    assert climb(ladder(), ["0.0.0", "1"], lambda policy: "1" in policy)[0] == {"1": "fp32"}
    assert climb(ladder(), ["0.0.0"], lambda policy: "0.0" in policy)[0] == {"0.0": "fp32"}


def test_a_cure_keeps_what_was_promoted_before():
    cure, _ = climb(ladder(), ["0.1"], lambda policy: "0.1" in policy, start={"1": "bf16"})
    assert cure == {"1": "bf16", "0.1": "fp32"}


def test_a_rung_that_raises_is_not_built_on():
    tried = []

    def judge(policy):
        tried.append(policy.promotions)
        return Judgement("" in policy, broken="" not in policy)

    assert ladder().climb(NO_CURES, ["0.0.0"], judge, range_fault=True).promotions == {"": "bf16"}
    assert tried == [{"0.0.0": "fp32"}, {"0.0": "fp32"}, {"": "bf16"}]
