"""A policy's names, in a model that is wrapped otherwise than it was in training."""

import copy

import pytest
import torch
from torch import nn

from precision_guard import apply_policy, promote
from precision_guard._model.layers import Layers
from precision_guard._policy import storage
from precision_guard._policy.matching import find_twins, for_inference, with_twins
from precision_guard._policy.policy import Policy


class Holder(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


def bare():
    blocks = nn.Sequential(*(Holder(q=nn.Linear(4, 4), out=nn.Linear(4, 4)) for _ in range(2)))
    return Holder(blocks=blocks, head=nn.Linear(4, 2))


def with_lora():
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(bare(), peft.LoraConfig(r=2, target_modules=["q"], modules_to_save=["head"]))


def matched(model, *names):
    return list(for_inference(Policy.promoting(dict.fromkeys(names, "fp32")), Layers(model)))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("blocks.0.q", ["blocks.0.q"]),
        ("translator.blocks.0.q", ["blocks.0.q"]),
        ("module.model.blocks.0.q", ["blocks.0.q"]),
        ("model.base_model.model.blocks.0.q.base_layer", ["blocks.0.q"]),
        ("base_model.model.blocks.1.q.lora_A.default", ["blocks.1.q"]),
        ("model.base_model.model.blocks.1.q.lora_B", ["blocks.1.q"]),
        ("model.base_model.model.blocks.1.q.lora_dropout.default", ["blocks.1.q"]),
        ("model.base_model.model.head.modules_to_save.default", ["head"]),
        ("model", [""]),
        ("translator.base_model.model", [""]),
        ("*.out", ["blocks.0.out", "blocks.1.out"]),
        ("model.base_model.model.blocks.[01].q.base_layer", ["blocks.0.q", "blocks.1.q"]),
        ("Sequential", ["blocks"]),
    ],
)
def test_wrappers_in_the_policy_are_dropped(name, expected):
    assert matched(bare(), name) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("blocks.0.out", "blocks.0.out"),
        ("blocks.0.q", "blocks.0.q"),
        ("blocks.0.q.base_layer", "blocks.0.q.base_layer"),
        ("blocks.0.q.lora_A.default", "blocks.0.q.lora_A.default"),
    ],
)
def test_wrappers_in_the_model_are_dropped(name, expected):
    assert matched(Holder(net=with_lora()), name) == [f"net.base_model.model.{expected}"]
    assert matched(with_lora(), f"net.{name}") == [f"base_model.model.{expected}"]


def test_both_entry_points_see_through_torchs_wrappers():
    model = bare()
    wrapped = Holder(module=torch.compile(model))
    with apply_policy(wrapped, {"net._orig_mod.head": "fp32"}):
        assert "forward" in vars(model.head)
    promote(wrapped, {"head": "fp32"})
    assert [name for name, module in model.named_modules() if "forward" in vars(module)] == ["head"]


def test_an_exact_name_comes_first():
    assert matched(Holder(model=bare(), head=nn.Linear(2, 2)), "head", "model.head") == ["head", "model.head"]


@pytest.mark.parametrize("attribute", ["model", "bert"])
def test_the_attribute_may_have_the_name_of_a_child(attribute):
    model = Holder(**{attribute: bare()}, classifier=nn.Linear(2, 2))
    names = [f"{attribute}.blocks.0", "classifier"]
    assert matched(model, *(f"{attribute}.{name}" for name in names)) == names


def test_entries_that_meet_in_a_merged_layer_give_it_the_wider_type():
    policy = {"model.blocks.0.q.base_layer": "bf16", "model.blocks.0.q.lora_B.default": "fp32+no-tf32"}
    assert storage.spelled(for_inference(storage.load(policy), Layers(bare()))) == {"blocks.0.q": "fp32+no-tf32"}


def test_what_concerns_updates_is_left_out():
    policy = {"gone": "fp32-updates", "model.head": "bf16+fp32-updates(base_layer.weight)"}
    assert storage.spelled(for_inference(storage.load(policy), Layers(bare()))) == {"head": "bf16"}


@pytest.mark.parametrize("name", ["haed", "model.blocks.2.q", "blocks.head", "q", "3.head", "*.k", "a.b.head"])
def test_a_name_that_fits_no_module_is_refused(name):
    with pytest.raises(ValueError, match=r"which is no module of this model.*named_modules"):
        promote(bare(), {name: "fp32"})


def test_a_name_that_fits_several_modules_is_refused():
    with pytest.raises(ValueError, match=r"fits several.*'teacher\.head', 'student\.head'.*full name"):
        promote(Holder(teacher=bare(), student=bare()), {"head": "fp32"})


def test_a_policy_for_two_models_is_refused_on_one():
    with pytest.raises(ValueError, match=r"several models, \['student', 'teacher'\]"):
        promote(bare(), {"teacher.head": "fp32", "student.blocks": "fp32"})


@pytest.mark.parametrize("are_copies", [True, False])
def test_promotion_reaches_every_copy_among_many_heads(are_copies):
    torch.manual_seed(0)
    first = nn.Linear(32, 32)
    heads = {f"task_{index}": copy.deepcopy(first) if are_copies else nn.Linear(32, 32) for index in range(200)}
    twins = find_twins(Layers(nn.ModuleDict(heads)))
    policy = with_twins(Policy.promoting({"task_77": "fp32"}), twins)
    assert (set(policy), len(twins)) == ((set(heads), 2 * 199) if are_copies else ({"task_77"}, 0))
