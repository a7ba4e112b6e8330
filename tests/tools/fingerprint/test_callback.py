import copy
import random
import signal
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.utils.data import DataLoader

from precision_guard import Fingerprint, PrecisionGuard, compare
from tests.tools.fingerprint.runs import WIDTH, Net, batches, fit, found
from tests.training import QUIET, Layer

ROOT = Path(__file__).parents[3]


def hooks(model):
    return [hook for m in model.modules() for hook in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())]


def ours(caught):
    return [str(warning.message) for warning in caught if "precision-guard" in str(warning.message)]


class FrozenEncoder(nn.Module):
    """In eval mode and without gradients, torch's encoder layer takes a fused path, unless it has hooks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True).eval()

    def forward(self, x):
        with torch.no_grad():
            encoded = self.layer(x[None])[0]
        return x + encoded


@pytest.mark.parametrize(
    ("precision", "layer"),
    [("32-true", nn.Dropout), ("16-mixed", nn.Dropout), ("bf16-true", nn.Dropout), ("32-true", FrozenEncoder)],
)
def test_the_run_is_bit_identical_with_and_without(a, recwarn, precision, layer):
    def state(folder):
        model = Net(drop=layer(), norm=nn.BatchNorm1d(WIDTH))
        fit(folder, model, precision=precision, accumulate_grad_batches=2)
        assert not hooks(model)
        return model.state_dict(), torch.get_rng_state(), random.random(), np.random.rand()

    torch.testing.assert_close(state(a), state(None), rtol=0, atol=0)
    assert compare(a, a).steps == (0, 2)
    assert not ours(recwarn)


def test_a_failed_fit_leaves_no_hook_and_a_readable_record(a, b):
    model = Net(drop=Layer(lambda x: 1 / 0 if model.global_step == 3 else x))
    with pytest.raises(ZeroDivisionError):
        fit(a, model)
    fit(b)
    assert not hooks(model)
    assert (compare(a, b).verdict, compare(a, b).steps) == ("identical", (0, 2))


def test_validation_is_not_recorded(a, b):
    class Validates(Net):
        def validation_step(self, batch, batch_idx):
            assert not hooks(self)
            self(batch[0])

        def val_dataloader(self):
            return DataLoader(batches(1), batch_size=None)

    fit(a)
    fit(b, Validates(), val_check_interval=2)
    assert compare(a, b).verdict == "identical"


def test_replays_and_replicas_are_not_recorded(versus):
    class Guard(pl.Callback):
        replaying = False

    class Repeats(Net):
        def training_step(self, batch, batch_idx):
            copy.copy(self.first)(batch[0] + 1)
            guard.replaying = True
            self(batch[0] + 2)
            guard.replaying = False
            return super().training_step(batch, batch_idx)

    guard = Guard()
    assert versus(Net(), Repeats(), callbacks=[guard]).verdict == "identical"


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_a_healthy_run_is_identical_beside_the_guard(tmp_path, versus, precision):
    second = {"callbacks": [PrecisionGuard(every_n_steps=2, dirpath=tmp_path)]}
    assert versus(Net(drop=nn.Dropout()), Net(drop=nn.Dropout()), second, precision=precision).verdict == "identical"


def test_a_step_that_the_guard_cures_is_recorded_and_unchanged(a, b):
    def state(folder):
        model, guard = Net(drop=Layer(lambda x: x * 1e5 / 1e5)), PrecisionGuard()
        fit(folder, model, precision="16-mixed", callbacks=[guard], default_root_dir=a.parent)
        assert guard.policy == {"drop": "fp32"}
        return model.state_dict()

    torch.testing.assert_close(state(a), state(None), rtol=0, atol=0)
    state(b)
    assert (compare(a, b).verdict, compare(a, b).steps) == ("identical", (0, 5))


@pytest.mark.parametrize("how", ["module", "wrapper", "in place", "method", "broken graph"])
def test_compiled_layers_are_reported_and_a_difference_is_still_found(tmp_path, recwarn, how):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op != "placeholder"])
        return graph.forward

    def compiled():
        torch.compiler.reset()
        graphs.clear()
        model = Net()
        if how == "wrapper":
            model.middle = torch.compile(model.middle, backend=backend)
        elif how == "in place":
            model.middle.compile(backend=backend)
        elif how == "method":
            model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
        elif how == "broken graph":
            model.drop = Layer(lambda x: torch._dynamo.graph_break() or x)
            model.forward = torch.compile(model.forward, backend=backend)
        return torch.compile(model, backend=backend) if how == "module" else model

    fit(None, compiled())
    expected = list(graphs)
    fit(tmp_path / "compiled", compiled())
    assert graphs == expected
    # The hooks of a wrapper see what the one layer inside it gives.
    assert ["cannot see the outputs" in text for text in ours(recwarn)] == ([] if how == "wrapper" else [True])
    fit(tmp_path / "eager")
    fit(tmp_path / "changed", Net(act=nn.SiLU()))
    assert compare(tmp_path / "compiled", tmp_path / "eager").verdict == "identical"
    assert found(compare(tmp_path / "compiled", tmp_path / "changed"))[:2] == ("mismatch", 0)


def test_a_new_run_moves_an_existing_record_aside(a, b):
    fit(a)
    fit(b)
    (a / "notes.txt").write_text("mine")
    for number in (1, 2):
        with pytest.warns(UserWarning, match=f"held a record, which is now in .*earlier-{number}"):
            fit(a, Net(seed=number))
    assert compare(a / "earlier-1", b).verdict == "identical"
    assert compare(a, a / "earlier-2").verdict == "weights"
    assert (a / "notes.txt").read_text() == "mine"


def test_a_resumed_run_continues_its_record(tmp_path, a, b):
    data, path = batches(3), tmp_path / "last.ckpt"
    fit(a, data=data, max_epochs=3)
    fit(b, data=data).save_checkpoint(path)
    first = (b / "rank0-part1.fingerprint").read_bytes()
    fit(b, data=data[::-1], max_epochs=4, ckpt_path=path)
    assert found(compare(a, b)) == ("data", 3, None)
    for folder, steps in ((b, (0, 5)), (tmp_path / "new", (3, 5))):
        fit(folder, Net(seed=5), data, max_epochs=2, ckpt_path=path)
        assert (compare(a, folder).verdict, compare(a, folder).steps) == ("identical", steps)
    assert (b / "rank0-part1.fingerprint").read_bytes() == first


def test_resuming_from_another_checkpoint_is_weights(tmp_path, a, b):
    fit(a, max_epochs=2)
    fit(b)
    fit(None, Net(seed=1)).save_checkpoint(tmp_path / "other.ckpt")
    fit(b, max_epochs=2, ckpt_path=tmp_path / "other.ckpt")
    assert found(compare(a, b)) == ("weights", 6, "first")


def test_an_unwritable_folder_warns_once_and_training_goes_on(a, recwarn):
    a.write_text("a file")
    assert fit(a / "record").global_step == 6
    assert ["stopped recording" in text for text in ours(recwarn)] == [True]


def test_a_full_disk_warns_once_and_keeps_the_steps_so_far(a, b, recwarn):
    resource = pytest.importorskip("resource")
    limits, model = resource.getrlimit(resource.RLIMIT_FSIZE), Net()
    fit(a, max_epochs=10)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((a / "rank0-part1.fingerprint").stat().st_size - 1000, limits[1]))
    try:
        trainer = fit(b, model, max_epochs=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert trainer.global_step == 60
    assert not hooks(model)
    assert ["File too large" in text for text in ours(recwarn)] == [True]
    assert (compare(a, b).verdict, compare(a, b).steps) == ("identical", (0, 56))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_is_readable_to_its_last_step(a, b):
    script = f"""
import os, signal, torch
from tests.tools.fingerprint.runs import Net, fit
from tests.training import Layer
torch.set_num_threads(1)
model = Net(drop=Layer(lambda x: os.kill(os.getpid(), signal.SIGKILL) if model.global_step == 4 else x))
fit({str(b)!r}, model)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).returncode == -signal.SIGKILL
    fit(a)
    assert (compare(a, b).verdict, compare(a, b).steps) == ("identical", (0, 3))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_ddp_finds_the_rank_where_a_difference_begins(a):
    script = f"""
import torch
from tests.tools.fingerprint.runs import Net, batches, fit
torch.set_num_threads(1)
data = batches(8)
for _ in range(2):
    fit({str(a)!r}, Net(), data, devices=2, strategy="ddp_fork")
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=2, rank=1)
    data[list(sampler)[2]][0] += 1
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = compare(a, a / "earlier-1")
    assert (*found(result), result.rank, result.steps) == ("data", 2, None, 1, (0, 3))
    (a / "rank1-part1.fingerprint").unlink()
    with pytest.raises(ValueError, match="lacks rank 1 of 2"):
        compare(a, a / "earlier-1")


def test_it_works_from_a_yaml_file(tmp_path, a, b, monkeypatch):
    class Configured(Net):
        def __init__(self):
            super().__init__()

    config = tmp_path / "config.yaml"
    callback = f"{{class_path: precision_guard.Fingerprint, init_args: {{dirpath: '{b}'}}}}"
    config.write_text(f"trainer:\n  callbacks:\n  - {callback}\n")
    monkeypatch.setattr(sys, "argv", ["train", "--config", str(config)])
    defaults = QUIET | {"accelerator": "cpu", "max_epochs": 1}
    cli = LightningCLI(Configured, run=False, trainer_defaults=defaults, save_config_callback=None)
    cli.trainer.fit(cli.model, DataLoader(batches(), batch_size=None))
    fit(a)
    assert compare(a, b).verdict == "identical"


@pytest.mark.parametrize(("dirpath", "text"), [(None, "must name"), ("", "must name"), ("s3://runs/a", "local folder")])
def test_a_bad_dirpath_is_refused(dirpath, text):
    with pytest.raises(ValueError, match=text):
        Fingerprint(dirpath=dirpath)
