import csv
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard import plugin_util
from torch import nn

from precision_guard import DriftMonitor, PrecisionGuard, RangeMonitor
from precision_guard._reporting.tensorboard import MAX_COLUMNS, MAX_ROWS, HeatMap, Scale
from tests.training import LOUD, Task, batches, events, fit, scalars

HEADLINE = (
    "loss_scale",
    "skipped_steps",
    "replayed_steps",
    "promoted_layers",
    "min_headroom",
    "max_drift",
    "loss_drift",
)
close = lambda value: pytest.approx(float(value), rel=1e-5)  # noqa: E731


def plain():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 1))


def logged(model, data, *callbacks, **arguments):
    return scalars(fit(model, data, *callbacks, logger=TensorBoardLogger("."), **arguments).trainer)


@pytest.mark.parametrize(
    ("precision", "dtype", "scale"), [("16-mixed", torch.float16, 256), ("bf16-mixed", torch.bfloat16, 1)]
)
def test_logged_values_equal_ones_worked_out_here(precision, dtype, scale):
    data = [(x.clone().requires_grad_(), y) for x, y in batches(1, shape=(4, 50, 8))]
    found = logged(Task(plain), data, PrecisionGuard(), precision=precision)
    (x, y), model, info = data[0], Task(plain).net, torch.finfo(dtype)
    with torch.autocast("cpu", dtype):
        hidden = model[0](x)
        loss = F.mse_loss(model[2](hidden.relu()), y)
    hidden.retain_grad()
    (scale * loss).backward()
    actual, exact, gradient = hidden.detach().double(), model[0](x).detach().double(), hidden.grad.double()
    error, exact_gradient = actual - exact, hidden.grad.float() @ model[0].weight.detach()
    expected = {
        "activation_amax": actual.abs().max(),
        "activation_headroom": math.log2(info.max / actual.abs().max()),
        "activation_underflow": ((actual != 0) & (actual.abs() < info.tiny)).double().mean(),
        "activation_nonfinite": 0,
        "gradient_amax": gradient.abs().max() / scale,
        "gradient_headroom": math.log2(info.max / gradient.abs().max()),
        "gradient_underflow": ((gradient != 0) & (gradient.abs() < info.tiny)).double().mean(),
        "gradient_nonfinite": 0,
        "weight_gradient_norm": torch.cat([p.grad.flatten() for p in model[0].parameters()]).norm() / scale,
        "drift_relative_error": error.norm() / exact.norm(),
        "drift_max_absolute_error": error.abs().max(),
        "drift_cosine_distance": 1 - F.cosine_similarity(actual.flatten(), exact.flatten(), 0),
        "drift_sqnr": 20 * math.log10(exact.norm() / error.norm()),
        "drift_signed_bias": error.sum() / exact.abs().sum(),
        "drift_gradient_relative_error": (x.grad - exact_gradient).norm() / exact_gradient.norm(),
    }
    assert {tag: steps for tag, steps in found.items() if tag.endswith("/net.0")} == {
        f"{quantity}/net.0": {0: close(value)} for quantity, value in expected.items()
    }
    alone = logged(Task(plain), data, DriftMonitor(shadow_layers="net.0"), precision=precision)
    assert alone["precision/loss_drift"][0] == pytest.approx(float(-(gradient * error).sum() / scale), rel=1e-3)


@pytest.mark.parametrize("named", ["net.0", None])
def test_a_layer_is_shadowed_on_its_whole_input(named):
    data, layer = batches(1, shape=(64, 80, 8)), Task(plain).net[0]
    with torch.no_grad():
        exact = layer(data[0][0])
        with torch.autocast("cpu", torch.float16):
            expected = (layer(data[0][0]) - exact).norm() / exact.norm()
    found = logged(Task(plain), data, DriftMonitor(shadow_layers=named))
    assert found["drift_relative_error/net.0"][0] == close(expected)


def test_all_calls_and_all_parts_of_an_output_count():
    class Parts(nn.Module):
        def forward(self, x, size):
            return {
                "a": (x, None),
                "b": [torch.full((2,), size), torch.arange(3) * 1000],
                "c": torch.tensor([math.inf]),
            }

    class Calling(Task):
        def loss(self, batch):
            return sum(self.net[1](self.net[0](batch[0]), size)["a"][0].mean() for size in (30.0, -700.0, 50.0))

    found = logged(Calling(lambda: nn.ModuleList([nn.Linear(8, 1), Parts()])), batches(1), RangeMonitor())
    assert (found["activation_amax/net.1"], found["activation_nonfinite/net.1"]) == ({0: 700}, {0: 3})


def test_a_layer_with_dropout_drifts_by_rounding_alone():
    class Noisy(nn.Linear):
        def forward(self, x):
            x = F.dropout(super().forward(x), 0.5)
            return x + torch.rand_like(x) + torch.randn_like(x)

    assert 0 < logged(Task(lambda: Noisy(8, 1)), batches(1), DriftMonitor())["drift_relative_error/net"][0] < 2e-3


def test_samples_are_on_the_axis_of_self_log():
    found = logged(Task(), batches(14), PrecisionGuard(every_n_steps=3), accumulate_grad_batches=2, log_every_n_steps=1)
    assert list(found["loss_step"]) == list(range(7))
    assert all(list(found[f"precision/{name}"]) == [0, 3, 6] for name in HEADLINE)
    assert list(found["precision/gradient_error"]) == [0, 4]


def test_a_cure_shows_at_its_step_with_the_true_value():
    found = logged(Task(), batches(loud=[LOUD]), PrecisionGuard())
    assert found["precision/replayed_steps"] == found["precision/promoted_layers"] == {0: 0, LOUD: 1}
    assert found["activation_headroom/net.0"][LOUD] < 0 < found["precision/min_headroom"][LOUD]


@pytest.mark.parametrize(("wide", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
def test_a_promoted_step_has_the_headroom_of_its_wider_type(wide, dtype):
    found = logged(Task(), batches(1, loud=[0]), PrecisionGuard(policy={"": wide}))
    amax = found["activation_amax/net.0"][0]
    assert found["precision/min_headroom"][0] == pytest.approx(math.log2(torch.finfo(dtype).max / amax))
    assert found["precision/min_headroom_unpromoted"][0] == pytest.approx(math.log2(65504 / amax), abs=1e-4)


def test_globs_choose_layers_by_name_and_class():
    found = logged(Task(), batches(1), PrecisionGuard(layers=["Linear", "net.[12]"], exclude=["*.4", "ReLU"]))
    assert {tag.partition("/")[2] for tag in found if tag.startswith(("activation", "drift"))} == {"net.0", "net.1"}


def test_of_many_layers_the_worst_get_curves_and_keep_them():
    class Gain(nn.Module):
        gain = 1.0

        def forward(self, x):
            return x * self.gain

    class Growing(Task):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[200].gain, self.net[201].gain = (100.0, 0.01) if batch_idx == 2 else (1.0, 1.0)

    model = Growing(lambda: nn.Sequential(nn.Linear(8, 1), *(Gain() for _ in range(300))))
    found = logged(model, batches(4), PrecisionGuard(every_n_steps=1, max_curves=12))
    assert sum(tag.startswith("activation_amax/") for tag in found) <= 12
    assert sum(tag.startswith("drift_relative_error/") for tag in found) <= 12
    assert list(found["activation_amax/net.200"]) == [2, 3]


def test_other_loggers_and_callbacks_get_the_scalars():
    stopping = EarlyStopping("precision/replayed_steps", divergence_threshold=0.5, check_on_train_epoch_end=True)
    run = fit(Task(), batches(loud=[LOUD]), PrecisionGuard(), stopping, logger=CSVLogger("."), max_epochs=5)
    with open(f"{run.trainer.logger.log_dir}/metrics.csv") as file:
        assert float(next(csv.DictReader(file))["activation_amax/net.0"]) > 0
    assert run.trainer.current_epoch == 1
    assert {f"precision/{name}" for name in HEADLINE} <= run.trainer.callback_metrics.keys()


def test_tensorboard_gets_a_dashboard_pictures_histograms_and_a_table():
    name = "<b>*x*|[a](b)`_y_"
    model = Task(lambda: nn.Sequential())
    model.net.add_module(name, nn.Linear(8, 16))
    model.net.extend([nn.LayerNorm(16), nn.Linear(16, 1)])
    found = events(
        fit(model, batches(loud=[LOUD]), PrecisionGuard(every_n_steps=2), logger=TensorBoardLogger(".")).trainer
    )
    assert "custom_scalars__config__" in found.Tags()["tensors"]
    picture = np.asarray(Image.open(io.BytesIO(found.Images("precision/headroom")[-1].encoded_image_string)))
    assert (picture[60:] == (140, 10, 40)).all(-1).any()  # The colour of an overflow, below the legend.
    assert found.Images("precision/drift")[-1].step == 6
    (tag,) = (tag for tag in found.Tags()["histograms"] if tag.startswith("activation"))
    histogram = found.Histograms(tag)[0].histogram_value
    assert ("fp16 holds -24 to 16" in tag, histogram.min, histogram.max, histogram.num) == (True, -24, 16, 2 * 256 + 16)
    text = found.Tensors("precision/incidents/text_summary")[-1].tensor_proto.string_val[0]
    html = plugin_util.markdown_to_safe_html(text)
    assert html.count("<td>") == 5
    assert not any(markup in html for markup in ("<b>", "<em>", "<a ", "<code>"))


def test_a_heat_map_stays_small_and_keeps_the_worst_cell():
    names = [f"layer.{index}" for index in range(1000)]
    heat_map = HeatMap(Scale("title", ("0", "1"), float), names)
    for step in range(700):
        heat_map.add(step, {name: float(step == 333 and name == "layer.777") for name in names[::7]})
    picture = heat_map.draw({})
    assert len(heat_map._columns) <= MAX_COLUMNS
    assert picture.shape[0] < 20 * MAX_ROWS
    assert (picture[60:] == (140, 10, 40)).all(-1).any()
