"""The cure under the optimizers of other libraries."""

import importlib
from functools import partial

import pytest
import torch

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import assert_resumes, cure, error_of, train, weights

pytestmark = pytest.mark.integration


def eight_bit(package, weights, lr=2e-5, **options):
    return importlib.import_module(f"{package}.optim").AdamW8bit(weights, lr, **options)


def accelerated(weights):
    from accelerate import Accelerator

    return Accelerator().prepare_optimizer(torch.optim.AdamW(weights, 2e-5))


def adafactor(weights):
    from transformers import Adafactor

    return Adafactor(weights, 2e-4, relative_step=False)


OPTIMIZERS = {
    "torchao": partial(eight_bit, "torchao"),
    "bitsandbytes": partial(eight_bit, "bitsandbytes"),
    "accelerate": accelerated,
    "transformers": adafactor,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_fp32_ones_do(name):
    assert error_of(OPTIMIZERS[name], cure()) < 0.01 < 0.9 < error_of(OPTIMIZERS[name], None)


@pytest.mark.parametrize("name", ["torchao", "bitsandbytes", "accelerate"])
@pytest.mark.parametrize("make_guard", [cure, PrecisionGuard])
def test_a_resumed_run_is_identical(name, make_guard):
    assert_resumes(OPTIMIZERS[name], make_guard)


def test_bitsandbytes_keeps_the_types_of_its_state():
    def types(guard):
        model = weights(torch.bfloat16)
        train(model, optimizer := OPTIMIZERS["bitsandbytes"](model), guard)
        return [{key: getattr(v, "dtype", None) for key, v in one.items()} for one in optimizer.state.values()]

    assert types(cure()) == types(None)
