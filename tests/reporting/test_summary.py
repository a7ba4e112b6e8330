"""`precision-summary.json`, and the report that is made from it."""

import json
import logging
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
from markdown_it import MarkdownIt
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._cli import main
from tests.training import FIRST, LOUD, Evaluated, Task, batches, fit, loader

PATH = Path("run/precision-summary.json")


def stored():
    return json.loads(PATH.read_text())


def healthy(steps=8):
    return fit(Evaluated(lambda: nn.Linear(8, 1)), batches(steps), PrecisionGuard(dirpath="run"))


def edit(**fields):
    PATH.write_text(json.dumps(stored() | fields))


@pytest.fixture
def report(capsys):
    def run(*flags, status=0):
        capsys.readouterr()
        assert main(["report", "run", *flags]) == status
        return capsys.readouterr().out

    return run


def test_a_healthy_run_says_what_was_checked_and_is_compared_on_its_last_step(report, caplog):
    caplog.set_level(logging.INFO, "precision_guard")
    healthy(37)
    summary = stored()
    assert (summary["verdict"], summary["steps"], summary["has_ended"]) == ("Healthy: no incidents", 37, True)
    assert summary["checks"]["gradient against fp32"] == {"count": 4, "last_step": 36}
    assert (0 < summary["gradient_error"] < 0.01, 0 <= summary["time_share"] < 1) == (True, True)
    assert summary["least_headroom"]["layer"] == summary["largest_drift"]["layer"] == "net"
    (line,) = [record for record in caplog.records if record.name == "precision_guard"]
    assert (line.levelname, "Healthy: no incidents, after 37 steps" in line.getMessage()) == ("INFO", True)
    assert "**Healthy: no incidents.**" in (text := report("--check"))
    assert "Gradient against fp32: 4 times, last at step 36." in text


def test_it_is_current_while_the_run_goes_on():
    seen = {}

    class Reader(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen[index] = stored() if index else None

    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(dirpath="run"), Reader())
    assert (seen[1]["steps"], seen[1]["has_ended"], seen[1]["cures"]) == (1, False, {})
    assert (seen[LOUD + 1]["cures"], seen[LOUD + 1]["incidents"]) == (FIRST, {"promoted": 1})


def test_an_evaluation_does_not_replace_the_fits():
    done = healthy()
    before = stored()
    done.trainer.validate(done.model, loader(batches(2)), verbose=False)
    assert stored() == before


def test_another_programs_file_is_left_alone(report):
    PATH.parent.mkdir()
    PATH.write_text("mine")
    healthy()
    assert (PATH.read_text(), "Healthy" in report()) == ("mine", True)


def test_check_fails_on_a_fault_that_was_not_cured(report):
    data = batches(loud=[LOUD])
    data[5][0][0, 0] = math.nan
    fit(Task(), data, PrecisionGuard(dirpath="run"))
    found = json.loads(report("--json", "--check", status=1))
    assert [incident["action"] for incident in found["incidents"]] == ["promoted", "dropped"]
    assert (found["passes"], found["policy"], found["summary"]["steps"]) == (False, FIRST, 8)


def test_all_is_not_called_cured_while_a_large_error_stands(report):
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(dirpath="run"))
    assert "Every fault that was found was cured" in report("--check")
    edit(has_large_error=True)
    assert "the gradient is still far from fp32's" in report("--check", status=1)


@pytest.mark.parametrize(("fields", "cause"), [({"version": 9}, "must be upgraded"), ({"checks": 3}, "wrong type")])
def test_a_summary_that_cannot_be_read_is_named(fields, cause, report):
    healthy()
    edit(**fields)
    assert cause in report("--check", status=1)


def test_its_words_stay_text(report):
    healthy()
    words = "<img src=x> [a](b) **c**"
    edit(verdict=words, left_out=[words], largest_drift={"layer": words, "error": 0.1})
    assert MarkdownIt().render(report()).count("&lt;img src=x&gt; [a](b) **c**") == 3
