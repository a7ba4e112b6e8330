import pytest

from precision_guard._policy.policy import Author, Policy
from precision_guard._policy.storage import load, spelled


def test_merging_gives_a_new_policy_in_which_the_wider_type_wins():
    first, second = load({"a": "bf16", "b": "fp32-updates(weight)"}), load({"a": "fp32", "b": "own-fp32"})
    assert spelled(first | second) == {"a": "fp32", "b": "own-fp32+fp32-updates(weight)"}
    assert spelled(first) == {"a": "bf16", "b": "fp32-updates(weight)"}
    with pytest.raises(TypeError):
        first["c"] = second["a"]


def test_an_entry_knows_who_made_it():
    merged = load({"given": "fp32"}) | Policy.promoting({"given": "fp32", "found": "fp32"})
    assert {name: entry.origin for name, entry in merged.items()} == {"given": Author.USER, "found": Author.GUARD}


def test_a_module_runs_in_the_widest_type_around_it():
    policy = load({"": "bf16", "a": "fp32", "b": "own-fp32"})
    assert [policy.width_of(name) for name in ("a.inner", "b", "c")] == ["fp32", "bf16", "bf16"]


def test_a_redundant_promotion_goes_and_its_updates_stay():
    policy = load({"a": "fp32", "a.b": "fp32+fp32-updates(weight)", "a.c": "bf16"})
    assert spelled(policy.simplified()) == {"a": "fp32", "a.b": "fp32-updates(weight)"}
