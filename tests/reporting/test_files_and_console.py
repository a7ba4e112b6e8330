import dataclasses
import json
import math
import os
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._cli import main
from precision_guard._policy import storage
from precision_guard._reporting.console import Console
from precision_guard._reporting.files import Files
from precision_guard._reporting.journal import KEPT_OF_ONE
from precision_guard._reporting.record import Record
from tests.training import FIRST, LOUD, Task, around, assert_cured, batches, fit

SUMMARY = "precision-summary.json"


def test_files_are_written_beside_the_logs_as_things_happen():
    guard, seen = PrecisionGuard(), []

    class Reading(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx == LOUD + 1:
                seen.extend(
                    json.loads(Path(trainer.log_dir, name).read_text()) for name in ("policy.json", "incidents.jsonl")
                )

    fit(Task(), batches(loud=[LOUD]), guard, Reading(), logger=TensorBoardLogger("logs"))
    assert seen == [{"version": 1, "policy": FIRST}, {"version": 1, **dataclasses.asdict(guard.incidents[0])}]


def test_a_failed_write_leaves_the_old_policy_whole(monkeypatch, console):
    files = Files("out", Console(speaks=True), Record())
    files.write_policy(storage.load(FIRST))

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    files.write_policy(storage.load({"other": "bf16"}))
    assert (len(console()), os.listdir("out"), PrecisionGuard(policy="out/policy.json").policy) == (
        1,
        ["policy.json"],
        FIRST,
    )


def test_a_line_that_a_killed_run_left_does_not_spoil_the_next():
    fit(Task(), batches(), PrecisionGuard()).trainer.save_checkpoint("last.ckpt")
    Path("incidents.jsonl").write_text('{"version": 1, "st')
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(), ckpt_path="last.ckpt", max_epochs=2)
    assert json.loads(Path("incidents.jsonl").read_text().splitlines()[1])["step"] == 8 + LOUD


def test_an_unwritable_folder_warns_once(console):
    Path("file").touch()
    assert_cured(Task, batches(loud=[LOUD]), FIRST, guard=PrecisionGuard(dirpath="file/below"))
    assert sum("cannot write to file/below" in message for message in console()) == 1
    assert "apply_policy(model, guard.policy)" in console()[-1]


def test_a_remote_folder():
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(dirpath="memory://run"))
    assert PrecisionGuard(policy="memory://run/policy.json").policy == FIRST


def test_one_message_and_a_summary_that_says_how_to_use_the_model(console, tmp_path):
    guard = PrecisionGuard()
    fit(Task(), batches(loud=[LOUD]), guard)
    message, summary = console()
    assert message == guard.incidents[0].message
    assert summary.startswith("precision-guard: 1 incident, 1 step repeated.")
    assert f"apply_policy(model, '{tmp_path}/policy.json')" in summary


@pytest.mark.parametrize("choice", ["skip", "warn"])
def test_an_incident_on_every_step_keeps_output_and_memory_bounded(choice, console):
    guard, data = PrecisionGuard(on_overflow=choice, patience=1000), batches(150)
    for x, _ in data:
        x[0, 0] = math.nan
    run = fit(Task(), data, guard)
    message, summary = console()[0], console()[-1]
    assert len(console()) <= 3
    assert "batch[0] is not finite" in message
    assert "150 x not_precision" in summary
    assert len(guard.incidents) == len(Path("incidents.jsonl").read_text().splitlines()) == KEPT_OF_ONE
    assert run.model.calls < 170


def test_runs_with_a_tracking_logger_get_folders_of_their_own():
    class Tracking(pl.loggers.Logger):
        """As WandbLogger, it has a `save_dir` for all runs and no `log_dir`."""

        name, version, save_dir = "project", None, "."
        log_metrics = log_hyperparams = lambda *_, **__: None

    for version in ("a1", "b2"):
        logger = Tracking()
        logger.version = version
        fit(Task(), batches(loud=[LOUD]), PrecisionGuard(), logger=logger)
    assert sorted(map(str, Path().rglob("*.json*"))) == [
        f"project/{version}/{name}" for version in ("a1", "b2") for name in ("incidents.jsonl", "policy.json", SUMMARY)
    ]


def test_an_earlier_runs_policy_is_set_aside_and_kept(console):
    def policies():
        return {path.name: PrecisionGuard(policy=path).policy for path in Path().glob("policy*")}

    fit(Task(), batches(loud=[LOUD]), PrecisionGuard())
    fit(Task(), batches(2), PrecisionGuard(policy="policy.json"))
    assert policies() == {"policy.json": FIRST}
    fit(Task(), batches(2), PrecisionGuard())
    assert (policies(), "policy.earlier-1.json" in console()[-1]) == ({"policy.earlier-1.json": FIRST}, True)
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(policy={"net.4": "bf16"}))
    assert policies() == {"policy.earlier-1.json": FIRST, "policy.json": FIRST | {"net.4": "bf16"}}


OTHERS_FILES = {
    "policy.json": b'{"algorithm": "ppo", "clip": 0.2}',
    "incidents.jsonl": b'{"version": 1, "ticket": 7}\n',
    "overview.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1",
}


@pytest.mark.parametrize("policy", [OTHERS_FILES["policy.json"], b'{"version": 1, "policy": {"net.4": "fp32"}}', b""])
def test_files_that_the_guard_did_not_write_are_left_alone(policy, console, capsys):
    theirs = OTHERS_FILES | {"policy.json": policy}
    for name, content in theirs.items():
        Path(name).write_bytes(content)
    fit(Task(), batches(2), PrecisionGuard())
    assert (console(), sorted(os.listdir())) == ([], sorted([*theirs, SUMMARY]))
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard())
    assert {name: Path(name).read_bytes() for name in theirs} == theirs
    assert sorted(os.listdir()) == sorted([*theirs, SUMMARY, *(f"precision-guard-{name}" for name in theirs)])
    assert PrecisionGuard(policy="precision-guard-policy.json").policy == FIRST
    assert "precision-guard-policy.json" in console()[-1]
    assert main(["report", "."]) == 0
    assert "Every fault that was found was cured" in capsys.readouterr().out


def test_its_own_files_are_used_again():
    for _ in range(2):
        fit(Task(), batches(loud=[LOUD]), PrecisionGuard())
    earlier = {"incidents.earlier-1.jsonl", "policy.earlier-1.json"}
    assert set(os.listdir()) == {"incidents.jsonl", "overview.png", "policy.json", SUMMARY, *earlier}


def test_the_summary_says_that_a_policy_was_needed_only_where_this_run_found_that(console):
    fit(Task(), batches(), PrecisionGuard(policy=FIRST))
    assert ("To run the model with it" in console()[-1], "needed" in console()[-1]) == (True, False)
    fit(Task(), batches(loud=[LOUD]), PrecisionGuard(policy={"net.4": "fp32"}))
    assert ("may meet such a batch again" in console()[-1], "needed" in console()[-1]) == (True, False)
    fit(around(lambda x: (x + 1024) - 1024), batches(), PrecisionGuard(), precision="bf16-mixed")
    assert "the model has needed it" in console()[-1]


def test_a_promotion_that_no_call_went_through_is_not_listed_as_in_force(console):
    class Attending(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0][:, :1]

    model = Task(lambda: nn.Sequential(nn.Linear(8, 8), Attending(8, 2)))
    fit(model, batches(2), PrecisionGuard(policy={"net.0": "fp32", "net.1.out_proj": "fp32"}), precision="bf16-mixed")
    assert "Policy: 'net.0': fp32\n  Promoted, but never called in this run: 'net.1.out_proj'." in console()[-1]


def test_a_message_names_a_models_own_weight_once_and_counts_one_more_tensor():
    model = nn.Linear(16, 32)
    with (guard := PrecisionGuard()).loop(
        model, torch.optim.Adam(model.parameters(), 1e-6), precision="bf16-true"
    ) as loop:
        for _ in range(2):
            loop.backward(lambda x: model(x).sum(), torch.ones(2, 16))
            loop.step()
    assert guard.incidents[0].message.splitlines()[0].endswith("bf16 parameter weight, and in 1 more tensor")
