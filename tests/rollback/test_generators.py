import random

import numpy as np
import pytest
import torch

from precision_guard._rollback.snapshot import GlobalGenerators

CPU = torch.device("cpu")
MOVES = {
    "none": lambda: None,
    "python draws": random.random,
    "python uses its spare normal": lambda: random.gauss(0, 1),
    "python is seeded": lambda: random.seed(5),
    "python draws a whole block": lambda: random.getrandbits(32 * 624),
    "numpy draws": np.random.rand,
    "numpy uses its spare normal": np.random.randn,
    "numpy is seeded": lambda: np.random.seed(5),
    "numpy gets other bits": lambda: np.random.set_bit_generator(np.random.MT19937(7)),
    "numpy draws a whole block": lambda: np.random.bytes(4 * 624),
}


def draw():
    return random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(), torch.rand(1).item()


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def seeded(request):
    """Each generator is left with a spare normal, which it hands out without drawing."""
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(request.param(0))
    random.seed(0)
    draw()
    yield
    np.random.set_bit_generator(before)


@pytest.mark.parametrize("move", MOVES)
def test_generators_draw_the_same_again(move, seeded):
    MOVES[move]()
    saved, first = GlobalGenerators(CPU), draw()
    saved.restore()
    assert draw() == first
