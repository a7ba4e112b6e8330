"""An ordinary save must see all that has changed since the one before it."""

import random
import types
import weakref

import pytest
import torch
from torch import nn

from precision_guard._rollback.state import Depth, ModelState


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
        self.settings = types.SimpleNamespace(sizes=[1, 2])


def saved_twice(block):
    state = ModelState(nn.Sequential(block))
    state.save(Depth.ORDINARY), state.save(Depth.ORDINARY)
    return state


def after_a_sampled_step(block, step):
    state = saved_twice(block)
    saved = state.save(Depth.SAMPLED)
    step()
    state.learn(saved.contents, ())
    return state


@pytest.mark.parametrize(
    "attach",
    [
        lambda block, value: setattr(block, "new", value),
        lambda block, value: setattr(block.settings, "new", value),
        lambda block, value: block.settings.sizes.append(value),
        lambda block, value: setattr(block.settings, "sizes", {"new": value}),
        lambda block, value: setattr(block, "settings", types.SimpleNamespace(new=value)),
        lambda block, value: setattr(block, "__dict__", vars(block) | {"new": value}),
        lambda block, value: block.settings.sizes.__setitem__(0, value),
    ],
)
def test_what_is_attached_between_steps_to_a_module_or_a_learned_place_is_saved(attach):
    block = Block()
    state = after_a_sampled_step(block, block.settings.sizes.reverse)
    attach(block, counts := [0])
    saved = state.save(Depth.ORDINARY)
    counts[0] = 1
    saved.contents.restore()
    assert counts == [0]


def test_a_rollback_keeps_what_changed_between_steps():
    block = Block()
    state = after_a_sampled_step(block, block.settings.sizes.reverse)
    block.settings.sizes[0] = 2
    saved = state.save(Depth.ORDINARY)
    block.settings.sizes[0] = 3
    saved.contents.restore()
    assert block.settings.sizes == [2, 1]


def test_a_weight_that_is_frozen_between_steps_is_copied():
    state = saved_twice(block := Block())
    block.gain.requires_grad_(False)
    saved = state.save(Depth.ORDINARY)
    block.gain.zero_()
    saved.contents.restore()
    assert block.gain.tolist() == [1, 1]


def test_a_tensor_that_the_model_lets_go_of_is_freed():
    block = Block()
    block.settings.table = torch.ones(2)
    state, table = saved_twice(block), weakref.ref(block.settings.table)
    del block.settings.table
    assert (table(), state.is_outdated()) == (None, False)


def test_a_buffer_is_copied_on_every_step():
    block = Block()
    block.layer.register_buffer("count", torch.zeros(()))
    state = saved_twice(block)
    block.layer.count += 1
    saved = state.save(Depth.ORDINARY)
    block.layer.count += 1
    saved.contents.restore()
    assert block.layer.count == 1


def test_a_generator_is_read_on_every_step():
    block = Block()
    block.generator = random.Random(0)
    state = saved_twice(block)
    block.generator.random()
    saved, first = state.save(Depth.ORDINARY), block.generator.random()
    saved.generators.restore()
    assert block.generator.random() == first


def test_a_weight_is_copied_once_it_is_known_to_be_written_to():
    block = Block()
    state = after_a_sampled_step(block, lambda: block.gain.detach().mul_(1))
    saved = state.save(Depth.ORDINARY)
    block.gain.data.zero_()
    saved.contents.restore()
    assert block.gain.tolist() == [1, 1]
