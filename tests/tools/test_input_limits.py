"""A foreign or oversized file is refused with a short message that names the cause."""

import json
import zipfile
import zlib
from pathlib import Path

import pytest
import torch

from precision_guard import PrecisionGuard, compare, reproduce
from precision_guard._cli import main
from precision_guard._launch.command import read_options
from precision_guard._tools.fingerprint.record import RecordWriter
from tests.training import LOUD, Task, batches, fit

MAX_MESSAGE_LENGTH = 1500


def assert_refused(function, *arguments, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        function(*arguments, **options)
    assert len(str(caught.value)) < MAX_MESSAGE_LENGTH


def create_aliases(template):
    levels = (f"a{level + 1}: &a{level + 1} " + template.format(", ".join([f"*a{level}"] * 10)) for level in range(12))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (create_aliases("[{}]"), "32,768 values"),
        (create_aliases("{{<<: [{}]}}"), "32,768 values"),
        ("layers: &cycle [*cycle]", "32 levels"),
        ("layers: " + "[" * 40 + "]" * 40, "32 levels"),
        ("layers: " + "[" * 2000 + "]" * 2000, "no file of options"),
        ("on_overflow: " + "x" * 50_000, "`on_overflow`"),
        ("layers: " + str([1] * 10_000), "`layers`"),
    ],
    ids=["aliases", "merge keys", "cycle", "nesting", "recursion", "long string", "long list"],
)
def test_config_past_limit_is_refused(text, cause):
    Path("guard.yaml").write_text(text)
    assert_refused(read_options, "guard.yaml", cause=cause)


def test_config_may_reuse_value_by_alias():
    Path("guard.yaml").write_text("layers: &names [head]\nshadow_layers: *names")
    assert read_options("guard.yaml") == {"layers": ["head"], "shadow_layers": ["head"]}


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"weights": [0.5] * 10**5}, "maps 'weights'"),
        ({"n" * 10**5: "fp32"}, "maps 'nnn"),
        ({"head": "fp32+" * 10**5 + "fp32"}, "maps 'head'"),
        ({"version": "v" * 10**5, "policy": {}}, "format version"),
        ({"head": json.loads("[" * 40 + "]" * 40)}, "32 levels"),
    ],
    ids=["list", "name", "value", "version", "nesting"],
)
def test_foreign_policy_is_refused(stored, cause):
    Path("policy.json").write_text(json.dumps(stored))
    assert_refused(PrecisionGuard, policy="policy.json", cause=cause)


def test_compressed_checkpoint_is_refused_as_policy():
    torch.save({"callbacks": {}}, "last.ckpt")
    with zipfile.ZipFile("last.ckpt", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("last/zeros", bytes(1000))
    assert_refused(PrecisionGuard, policy="last.ckpt", cause="compressed")


def test_log_with_too_many_lines_is_refused(capsys):
    Path("incidents.jsonl").write_text("x\n" * 100_001)
    assert (main(["report", "."]), "100,000 lines" in capsys.readouterr().err) == (2, True)


def test_fingerprint_that_expands_past_limit_is_refused():
    Path("run").mkdir()
    writer = RecordWriter(Path("run"), 0)
    writer._write(b"F", zlib.compress(bytes(2**26 + 1), 1))
    writer.close()
    assert_refused(compare, "run", "run", cause="64 MiB")


@pytest.fixture
def saved_step():
    fit(Task(), batches(loud=[LOUD]), guard := PrecisionGuard(save_steps=1))
    return guard.incidents[0].saved_step


def test_saved_step_with_shared_lists_is_refused(saved_step):
    nested = [0]
    for _ in range(12):
        nested = [nested] * 100
    torch.save(torch.load(saved_step) | {"batch": nested}, saved_step)
    assert_refused(reproduce, saved_step, Task(), cause="10,000,000 values")


def test_compressed_saved_step_is_refused(saved_step):
    with zipfile.ZipFile(saved_step, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/zeros", bytes(1000))
    assert_refused(reproduce, saved_step, Task(), cause="compressed")


def test_reproduce_calls_only_step_methods(saved_step):
    class Exporting(Task):
        def export_batch(self, batch, path):
            Path(path).touch()

    torch.save(torch.load(saved_step) | {"method": "export_batch", "arguments": ["exported"]}, saved_step)
    assert_refused(reproduce, saved_step, Exporting(), cause="no step method")
    assert not Path("exported").exists()
