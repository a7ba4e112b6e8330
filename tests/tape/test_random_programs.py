"""Seeded random programs with views, in-place operations, random draws and checkpointing."""

import random as python_random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from precision_guard._tape.replay import everything
from tests.tape.programs import assert_exact, plain, random, recorded, replayed


def into_a_slice(a, b):
    result = a.clone()
    result[1:3].mul_(0.5)
    result[:, ::2] += b[:, 1::2]
    return result


def into_an_empty_tensor(a, b):
    result = torch.empty_like(a)
    result[:3], result[3:] = a[3:], b[:3]
    return result


def with_out(a, b):
    with torch.no_grad():
        scale = torch.sigmoid(b, out=torch.empty(0, dtype=b.dtype))
    return a * scale


SMOOTH = [
    lambda a, b: a @ b / 3,
    lambda a, b: a.t() + b,
    lambda a, b: a[:1].expand(6, 6) * b.tanh(),
    lambda a, b: a.t().reshape(4, 9).softmax(-1).view(6, 6),
    lambda a, b: torch.cat([a, b])[::2],
    lambda a, b: (a + b).tanh_(),
    lambda a, b: a.clone().diagonal().add_(1)[:, None] * b.sin(),
    lambda a, b: F.layer_norm(a.float() + torch.arange(6), (6,)).to(a.dtype),
    lambda a, b: torch.stack(a.unbind(1)[::-1]) - b.mean(0),
    into_a_slice,
    into_an_empty_tensor,
    with_out,
]
OTHERS = [
    lambda a, b: F.dropout(a, 0.3),
    lambda a, b: torch.native_dropout(a, 0.3, True)[0],
    lambda a, b: a + torch.randn_like(b),
    lambda a, b: a * torch.empty_like(a).uniform_(),
    lambda a, b: a[torch.randperm(6)],
    lambda a, b: a.gather(1, b.argsort(1)),
    lambda a, b: a + b[b > 0].sum() / 36,
    lambda a, b: a.masked_fill(b > 0, 0.5).relu_(),
    lambda a, b: a[(b[0].sigmoid() * 5).long()],
    lambda a, b: a * b.detach().view(torch.uint8).view(b.dtype) if b.is_contiguous() else a,
]


def program(seed, steps):
    choose = python_random.Random(seed)
    plan = [
        (choose.choice(steps), choose.randrange(3 + n), choose.choice([None, None, None, True, False]))
        for n in range(10)
    ]

    def run(*leaves):
        values = [leaf * 1 for leaf in leaves]
        for step, other, reentrant in plan:
            call = step if reentrant is None else partial(checkpoint, step, use_reentrant=reentrant)
            values.append(call(values[-1], values[other]))
        return values[-1] * values[0]

    return run


def leaves(seed, dtype):
    return [random(6, 6, dtype=dtype, seed=3 * seed + n) for n in range(3)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_recorded_pass_and_its_replay_equal_the_plain_pass(dtype):
    for seed in range(40):
        assert_exact(program(seed, SMOOTH + OTHERS), *leaves(seed, dtype))


def test_a_replay_in_fp32_equals_the_program_in_fp32():
    for seed in range(40):
        narrow = leaves(seed, torch.bfloat16)
        found = replayed(recorded(program(seed, SMOOTH), narrow)[1], everything)
        expected = plain(program(seed, SMOOTH), [leaf.float() for leaf in narrow])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
