import io
import math
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn

from precision_guard import NumericalError, PrecisionGuard, RangeMonitor
from precision_guard._reporting import publishing
from precision_guard._reporting.overview import MAX_MARKS, MAX_POINTS, Coverage, History
from precision_guard._reporting.publishing import OVERVIEW_TAG
from precision_guard._reporting.record import Record
from precision_guard._reporting.tensorboard import MAX_ROWS, HeatMap, Scale
from tests.training import FIRST, LOUD, Evaluated, Task, batches, events, fit, loader, scalars


@pytest.fixture
def drawn(monkeypatch):
    overviews, draw = [], publishing.draw

    def noting(overview):
        overviews.append(overview)
        return draw(overview)

    monkeypatch.setattr(publishing, "draw", noting)
    return overviews


def test_the_overview_sorts_first_and_is_saved_beside_the_incidents(drawn):
    run = fit(Task(), batches(loud=[LOUD]), PrecisionGuard(), logger=TensorBoardLogger("."))
    found, folder = events(run.trainer), Path(run.trainer.logger.log_dir)
    assert min(tag for kind in ("scalars", "images", "histograms") for tag in found.Tags()[kind]) == OVERVIEW_TAG
    assert (folder / "incidents.jsonl").exists()
    assert (folder / "overview.png").read_bytes() == found.Images(OVERVIEW_TAG)[-1].encoded_image_string
    assert Image.open(io.BytesIO((folder / "overview.png").read_bytes())).size == (760, 430)
    last = drawn[-1]
    assert (last.verdict, last.marks, len(last.losses)) == ("1 fault cured", {"promoted": (LOUD,)}, 8)
    assert (last.rows[0].name, last.rows[0].note, last.rows[0].headroom < 0) == ("net.0", "fp32", True)


def test_a_healthy_run_is_drawn_at_its_start_and_its_end(drawn):
    fit(Task(), batches(), RangeMonitor(every_n_steps=2), logger=TensorBoardLogger("."))
    assert [(overview.step, overview.verdict) for overview in drawn] == [
        (s, "No incidents, not compared with fp32") for s in (0, 7)
    ]
    assert [step for step, _ in drawn[-1].losses] == [0, 2, 4, 6]


def test_a_stopped_run_leaves_its_picture_without_a_logger(drawn):
    with pytest.raises(NumericalError):
        fit(Task(), batches(loud=[LOUD]), PrecisionGuard(on_overflow="raise"))
    assert (drawn[-1].verdict, Path("overview.png").exists()) == (f"Stopped at step {LOUD}", True)


def test_an_evaluation_leaves_the_picture_of_the_fit(drawn):
    run = fit(Evaluated(), batches(), PrecisionGuard(), logger=TensorBoardLogger("."))
    drawn.clear()
    run.trainer.test(run.model, loader(batches(loud=[LOUD])), verbose=False)
    assert drawn == []


def test_a_healthy_run_without_a_logger_imports_no_drawing_code():
    # torchmetrics imports matplotlib by itself, so the test is whether a run needs it.
    code = (
        "import sys; from tests.training import *;"
        "sys.modules['matplotlib.figure'] = None; import threading; threading.Thread.start = None;"
        "fit(Task(), batches(), PrecisionGuard())"
    )
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {root!r}); {code}"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (line,) = [line for line in done.stderr.splitlines() if "precision-guard" in line]
    assert ("Healthy" in line, list(Path().iterdir())) == (True, [Path("precision-summary.json")])


def test_other_loggers_get_the_picture():
    class Gallery(CSVLogger):
        def log_image(self, key, images, step=None):
            got.append((key, images[0].shape, step))

    got = []
    fit(Task(), batches(), PrecisionGuard(), logger=Gallery("."))
    assert got == [(OVERVIEW_TAG, (430, 760, 3), step) for step in (0, 7)]


@pytest.mark.parametrize("name", ["CometLogger", "MLFlowLogger"])
def test_comet_and_mlflow_get_it_through_their_experiment(name):
    experiment = mock.MagicMock()
    logger = type(name, (CSVLogger,), {"experiment": experiment, "run_id": "run"})(".")
    fit(Task(), batches(), PrecisionGuard(), logger=logger)
    assert experiment.log_image.call_count == 2


def test_a_failure_to_draw_warns_once(console):
    with mock.patch.object(publishing, "draw", side_effect=ValueError("no ink")):
        run = fit(Task(), batches(), PrecisionGuard(every_n_steps=1), logger=TensorBoardLogger("."))
    assert (run.trainer.global_step, ["no ink" in message for message in console()]) == (8, [True])


def test_without_matplotlib_or_a_logger_only_the_picture_is_missing(console, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard())
    assert not any("logging failed" in message for message in console())


@pytest.mark.filterwarnings("error:Glyph")
def test_a_name_is_drawn_as_text(console):
    model = Task(nn.Sequential)
    model.net.add_module("$\\frac{$ \u5c42\n" + "long" * 50 + "$\\bad$", nn.Linear(8, 1))
    run = fit(model, batches(2), PrecisionGuard(), logger=TensorBoardLogger("."))
    assert (console(), len(events(run.trainer).Images(OVERVIEW_TAG))) == ([], 2)


def test_a_long_history_stays_small_and_keeps_its_spike():
    record = Record()
    history = History(record, Coverage({}), torch.float16)
    for step in range(20_000):
        history.loss.add(step, 9.0 if step == 12_345 else 1.0)
        record.repeats["not_precision", None, None, None, "dropped"] += 1
        history.mark_incidents(step)
    overview = history.overview(20_000, None)
    assert (len(overview.losses) <= MAX_POINTS, (12_345, 9.0) in overview.losses) == (True, True)
    marks = overview.marks["dropped"]
    assert (len(marks) <= MAX_MARKS, marks[0] < 1000, marks[-1]) == (True, True, 19_999)


def test_the_dashboard_charts_incidents_the_overflow_and_each_layer_by_name():
    run = fit(Task(), batches(loud=[LOUD]), PrecisionGuard(every_n_steps=2), logger=TensorBoardLogger("."))
    found, stored = scalars(run.trainer), events(run.trainer).Tensors("custom_scalars__config__")[-1]
    assert found["precision/incident_count"] == {0: 0, 2: 0, LOUD: 1, 4: 1, 6: 1}
    assert [step for step, bits in found["precision/min_headroom_unpromoted"].items() if bits < 0] == [LOUD]
    charts = [chart for group in Layout.FromString(stored.tensor_proto.string_val[0]).category for chart in group.chart]
    lines = [(chart.title, [tag for tag in found if re.match(chart.multiline.tag[0], tag)]) for chart in charts]
    assert all(len(tags) == 1 for _, tags in lines)
    assert ("Incidents so far", ["precision/incident_count"]) in lines
    assert ("net.0", ["activation_headroom/net.0"]) in lines


def test_the_table_tells_a_nan_from_an_inf():
    data = batches()
    for index, value in ((1, math.nan), (3, math.inf), (5, math.nan)):
        data[index][0][2, 5] = value
    run = fit(Task(), data, PrecisionGuard(), logger=TensorBoardLogger("."))
    text = events(run.trainer).Tensors("precision/incidents/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert re.findall(r"^\| (\d+) \| (\d+) \|", text, re.MULTILINE) == [("1", "2"), ("3", "1")]


def test_the_heat_map_has_no_row_for_what_passes_a_value_on():
    def model():
        inner = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.Identity())
        return nn.Sequential(nn.Sequential(inner), nn.LayerNorm(16), nn.Linear(16, 1))

    with mock.patch.object(HeatMap, "draw", autospec=True, side_effect=HeatMap.draw) as draw:
        fit(Task(model), batches(), PrecisionGuard(), logger=TensorBoardLogger("."))
    assert draw.call_args_list[0].args[0].labels({}) == ["net.0.0.0", "net.1", "net.2"]


def test_among_many_layers_a_promoted_one_has_a_row_of_its_own():
    names = [f"net.{index}" for index in range(1000)]
    heat_map = HeatMap(Scale("title", ("0", "1"), float), names)
    heat_map.add(0, {name: index / 1000 for index, name in enumerate(names)})
    labels = heat_map.labels(FIRST | {"net.500": "bf16"})
    assert {"net.0 [fp32]", "net.500 [bf16]", "net.999"} <= set(labels)
    assert len(labels) <= MAX_ROWS
