"""`precision-guard report`, and the same files as artifacts."""

import json
import math
import shutil
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from markdown_it import MarkdownIt

from precision_guard import NumericalError, PrecisionGuard
from precision_guard._cli import main
from tests.released.test_released import FILES
from tests.training import FIRST, LOUD, Task, batches, fit


def sick(**arguments):
    data = batches(loud=[LOUD])
    data[5][0][0, 0] = data[6][0][1, 0] = math.nan
    return fit(Task(), data, PrecisionGuard(dirpath="run", save_steps=1), **arguments)


@pytest.fixture
def report(capsys):
    def run(folder="run", status=0):
        capsys.readouterr()
        assert main(["report", str(folder)]) == status
        return "".join(capsys.readouterr())

    return run


def test_a_run_is_told_by_cause_with_its_policy_and_what_to_do(report):
    sick()
    text = report()
    assert "**The run had faults that were not cured.** Incidents: 1 cured, 2 dropped." in text
    assert "### Forward overflow in `net.0`: cured\n\nOnce, at step 3." in text
    assert "### A fault that fp32 has too: dropped\n\n2 times, at steps 5, 6." in text
    assert "## Policy\n\n- `net.0`: `fp32`" in text
    assert ("promote(model, 'run/policy.json')" in text, "reproduce('run/step-3.pt'" in text) == (True, True)


def test_a_stop_is_the_verdict(report):
    with pytest.raises(NumericalError):
        fit(Task(), batches(loud=[LOUD]), PrecisionGuard(dirpath="run", on_overflow="raise"))
    assert "**The run was stopped at step 3.**" in report()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_files_of_the_first_release_as_an_editor_saves_them(report, encoding):
    shutil.copytree(FILES, "run")
    clean = report()
    for path in map(Path, ("run/incidents.jsonl", "run/policy.json")):
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode(encoding))
    assert (report(), "1 cured, 1 dropped" in clean) == (clean, True)


def test_what_is_damaged_is_named_and_passed_over(report):
    first, second = (FILES / "incidents.jsonl").read_bytes().splitlines()
    lines = [first[:40], first, b"\xff\x00", b"[]", second.replace(b'"version": 1', b'"version": 9'), b'{"step": "3"}']
    Path("run").mkdir()
    Path("run/incidents.jsonl").write_bytes(b"\n".join(lines))
    Path("run/policy.json").write_text('{"version": 1, "pol')
    text = report()
    assert "**Every fault that could be read was cured.** Incidents: 1 cured." in text
    assert [number for number in range(1, 7) if f"Line {number} of" in text] == [1, 3, 4, 5, 6]
    assert ("must be upgraded" in text, "truncated" in text) == (True, True)


def test_names_stay_text(report):
    name = "`` <img src=x> [a](b) **c**\n# d \x1b[2J`"
    incident = json.loads((FILES / "incidents.jsonl").read_text().splitlines()[0])
    Path("run").mkdir()
    Path("run/incidents.jsonl").write_text(
        json.dumps(incident | dict.fromkeys(("module", "message", "saved_step"), name))
    )
    Path("run/policy.json").write_text(json.dumps({name: "fp32"}))
    page = MarkdownIt().render(text := report())
    assert [tag for tag in ("<img", "<a ", "<strong>c", "<h1>d") if tag in page] == []
    assert ("\x1b" in text, page.count("&lt;img src=x&gt;")) == (False, 4)


def test_a_folder_without_the_files(report):
    assert "is no folder" in report("nowhere", status=2)
    Path("empty").mkdir()
    assert "holds no guarded run" in report("empty", status=2)
    shutil.copytree(FILES, "logs/version_3")
    assert "version_3" in report("logs", status=2)


@pytest.mark.integration
def test_mlflow_gets_the_two_files_and_no_saved_step(monkeypatch, console):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    sick(logger=(logger := MLFlowLogger(tracking_uri=Path("mlruns").absolute().as_uri())))
    folder = Path(logger.experiment.download_artifacts(logger.run_id, "precision_guard"))
    assert sorted(path.name for path in folder.iterdir()) == ["incidents.jsonl", "policy.json"]
    assert (folder / "incidents.jsonl").read_text() == Path("run/incidents.jsonl").read_text()
    assert not any("failed" in message for message in console())


@pytest.mark.integration
def test_weights_and_biases_gets_them_too(monkeypatch, console):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb, logger, artifacts = pytest.importorskip("wandb"), WandbLogger(offline=True), []
    log_artifact = logger.experiment.log_artifact
    monkeypatch.setattr(logger.experiment, "log_artifact", lambda *a, **k: artifacts.append(log_artifact(*a, **k)))
    try:
        sick(logger=logger)
    finally:
        wandb.teardown()
    entries = artifacts[-1].manifest.entries
    assert sorted(entries) == ["incidents.jsonl", "policy.json"]
    assert entries["incidents.jsonl"].size == Path("run/incidents.jsonl").stat().st_size
    assert json.loads(Path(entries["policy.json"].local_path).read_text())["policy"] == FIRST
    assert not any("failed" in message for message in console())
