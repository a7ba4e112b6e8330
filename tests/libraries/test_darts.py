"""Models of a real Lightning library, through its own API."""

import numpy as np
import pytest
import torch

from precision_guard import PrecisionGuard
from tests.training import DEVICE, QUIET, assert_identical

pytestmark = pytest.mark.integration


def trained(name, guarded, *, precision="bf16-mixed", level=0, epochs=2, **arguments):
    """The model, the error of its forecasts, and the guard that ran. darts copies the callbacks that it is given."""
    darts, models = pytest.importorskip("darts"), pytest.importorskip("darts.models")
    steps = np.arange(600)
    values = level + 3 * np.sin(steps / 5) + np.sin(steps / 17) + np.random.default_rng(0).normal(0, 0.1, len(steps))
    series = darts.TimeSeries.from_values(values.astype("float32"))
    trainer = QUIET | {"accelerator": DEVICE, "precision": precision, "callbacks": [PrecisionGuard()] * guarded}
    del trainer["enable_checkpointing"]
    model = getattr(models, name)(24, 4, n_epochs=epochs, random_state=0, pl_trainer_kwargs=trainer, **arguments)
    model.fit(series[:500], val_series=series[500:])
    guards = [callback for callback in model.trainer.callbacks if isinstance(callback, PrecisionGuard)]
    return model, float(model.trainer.callback_metrics["val_loss"]), next(iter(guards), None)


SMALL = {
    "DLinearModel": {},
    "NBEATSModel": {"num_stacks": 2, "layer_widths": 32},
    "TCNModel": {"dropout": 0.1},
    "TiDEModel": {"hidden_size": 16},
    "TransformerModel": {"d_model": 16, "dim_feedforward": 32, "num_encoder_layers": 1, "num_decoder_layers": 1},
}


@pytest.mark.parametrize("name", SMALL)
def test_a_healthy_model_is_untouched(name, console):
    (plain, loss, _), (guarded, guarded_loss, guard) = (trained(name, is_on, **SMALL[name]) for is_on in (False, True))
    assert_identical(guarded.model.state_dict(), plain.model.state_dict())
    assert (guarded_loss, guard.incidents, console()) == (loss, [], [])


def test_dlinear_on_an_unscaled_series_ends_near_fp32():
    arguments = {"level": 1000, "epochs": 30, "optimizer_kwargs": {"lr": 1e-3}}
    arguments |= {"lr_scheduler_cls": torch.optim.lr_scheduler.CosineAnnealingLR, "lr_scheduler_kwargs": {"T_max": 30}}
    exact, plain = (trained("DLinearModel", False, precision=p, **arguments)[1] for p in ("32-true", "bf16-mixed"))
    _, guarded, guard = trained("DLinearModel", True, **arguments)
    assert plain > 3 * exact, (exact, plain)
    assert guarded < 1.25 * exact, (exact, plain, guarded, guard.incidents)
