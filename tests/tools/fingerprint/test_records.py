import json
import runpy
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch import nn

from precision_guard import compare
from precision_guard._cli import main
from tests.tools.fingerprint.runs import WIDTH, Halves, Net, batches, fit, found

# Written by release 0.1.0. Users keep such files, so never write these again.
STORED = Path(__file__).parent / "version-1"
FILE = "rank0-part1.fingerprint"


def refusal(capsys, a, b):
    assert main(["compare", str(a), str(b)]) == 2
    out, err = capsys.readouterr()
    assert not out
    return err


def test_records_of_version_1_still_open():
    result = compare(STORED / "plain", STORED / "scaled")
    assert (*found(result), result.steps) == ("mismatch", 1, "drop", (0, 2))
    assert 0.0099 < result.size < 0.03


def test_a_later_version_is_refused(a, capsys):
    shutil.copytree(STORED / "plain", a)
    (a / FILE).write_bytes((a / FILE).read_bytes().replace(b"fingerprint 1\n", b"fingerprint 2\n"))
    assert "version 2, and this release reads up to version 1. Upgrade" in refusal(capsys, a, STORED / "plain")


def test_any_changed_byte_is_noticed(a):
    shutil.copytree(STORED / "plain", a)
    content = (a / FILE).read_bytes()
    for at in range(len(content)):
        (a / FILE).write_bytes(content[:at] + bytes([content[at] ^ 0x40]) + content[at + 1 :])
        with pytest.raises(ValueError, match=f"{FILE} is damaged"):
            compare(a, STORED / "plain")


def test_a_file_cut_anywhere_keeps_its_whole_steps(a):
    shutil.copytree(STORED / "plain", a)
    content, seen = (a / FILE).read_bytes(), []
    for size in range(0, len(content), 7):
        (a / FILE).write_bytes(content[:size])
        try:
            result = compare(a, STORED / "plain")
            seen.append((result.verdict, result.steps[1]))
        except ValueError as error:
            seen.append("ends before its first step" in str(error))
    assert list(dict.fromkeys(seen)) == [True, ("identical", 0), ("identical", 1)]


def test_missing_and_damaged_records_exit_with_2(a, capsys):
    assert f"Cannot read {a}" in refusal(capsys, STORED / "plain", a)
    a.mkdir()
    assert "holds no record" in refusal(capsys, a, STORED / "plain")
    (a / FILE).write_text("something else")
    assert "is damaged" in refusal(capsys, a, STORED / "plain")
    assert "Pass the `dirpath`" in refusal(capsys, a / FILE, STORED / "plain")


def test_other_models_are_unrelated(tmp_path, a, b, capsys):
    deeper, wider = Net(drop=nn.Sequential(nn.Tanh())), Net()
    wider.middle, wider.head = nn.Linear(WIDTH, 4), nn.Linear(4, 2)
    for folder, model in ((a, Net()), (b, deeper), (tmp_path / "wider", wider)):
        fit(folder, model, max_steps=1)
    assert "unrelated models: only one has a layer drop.0" in refusal(capsys, a, b)
    assert "unrelated models: the weights of middle have shapes" in refusal(capsys, a, tmp_path / "wider")


def test_runs_that_share_no_step_are_refused(tmp_path, a, b, capsys):
    fit(a).save_checkpoint(tmp_path / "last.ckpt")
    fit(b, max_epochs=2, ckpt_path=tmp_path / "last.ckpt")
    assert "share no step: one has steps 0 to 5, and the other 6 to 11" in refusal(capsys, a, b)


def test_the_report_has_the_place_the_size_the_environment_and_advice(a, b, capsys):
    fit(a)
    assert main(["compare", str(a), str(a)]) == 0
    assert capsys.readouterr().out.startswith("identical")
    torch.set_num_threads(2)
    fit(b, Net(middle=Halves()))
    assert main(["compare", str(a), str(b)]) == 0
    out = capsys.readouterr().out
    for text in ("rounding:", "step 0, middle", "up to 1.5e-05", "worst output", "threads: 1 in A, 2 in B", "no bug"):
        assert text in out


def test_the_installed_command_prints_json_and_exits_with_1():
    command = shutil.which("precision-guard", path=Path(sys.executable).parent)
    done = subprocess.run([command, "compare", STORED / "plain", STORED / "scaled", "--json"], capture_output=True)
    assert done.returncode == 1
    result = json.loads(done.stdout)
    assert result == compare(STORED / "plain", STORED / "scaled").to_dict()
    assert (result["verdict"], result["step"], result["module"]) == ("mismatch", 1, "drop")
    assert [point["step"] for point in result["growth"]] == [1, 2]


def test_a_step_of_100_layers_and_their_activations_takes_under_10_kB(a, b):
    for folder, steps in ((a, 2), (b, 6)):
        layers = [layer for _ in range(100) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        fit(folder, Net(drop=nn.Sequential(*layers)), batches(steps))
    short, long = ((folder / FILE).stat().st_size for folder in (a, b))
    assert short + 10_000 * (long - short) / 4 < 100e6


def test_the_example_finds_rounding_and_a_mismatch(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "compare_runs.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert [line.split(":")[0] for line in out.splitlines() if line.startswith(("rounding", "mismatch"))] == [
        "rounding",
        "mismatch",
    ]


def test_a_bad_argument_is_a_value_error():
    with pytest.raises(ValueError, match="`b` must be the `dirpath`"):
        compare(STORED / "plain", None)


@pytest.mark.parametrize(
    "start", [b"", (Path(__file__).parent / "version-1/plain/rank0-part1.fingerprint").read_bytes()], ids=len
)
def test_a_huge_damaged_file_is_refused_without_being_read(start):
    Path("run").mkdir()
    with open("run/rank0-part1.fingerprint", "wb") as file:
        file.write(start)
        file.truncate(2**31)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is damaged"):
            compare("run", "run")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
