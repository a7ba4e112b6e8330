"""What users of a release wrote and stored keeps working.

The files in `version-1` are by commit e02062d, and the others by the commit that their folder is named for.
"""

import inspect
import json
import math
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger

import precision_guard
from precision_guard import Incident, PrecisionGuard
from precision_guard._cli import main
from tests.cures.updates.optimizers import exact_value, saved_states
from tests.training import FIRST, LOUD, Task, batches, events, fit

FILES = Path(__file__).parent / "version-1"
INTERFACE = json.loads((FILES / "interface.json").read_text())


def unpickled(name):
    return pickle.loads((FILES / f"{name}.pickle").read_bytes())


def logged_incidents(path):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert {line.pop("version") for line in lines} == {1}
    return [Incident(**line) for line in lines]


@pytest.mark.parametrize("name", ["policy.json", "last.ckpt"])
def test_a_policy_opens(name):
    assert PrecisionGuard(policy=FILES / name).policy == FIRST


def test_a_checkpoint_resumes_with_its_policy_and_counters():
    guard = PrecisionGuard()
    run = fit(Task(), batches(loud=range(8)), guard, ckpt_path=FILES / "last.ckpt", max_epochs=2)
    assert (guard.policy, guard.incidents, run.trainer.global_step) == (FIRST, [], 16)
    assert (guard.state_dict()["replayed_steps"], guard.state_dict()["dropped_steps"]) == (1, 1)


def test_an_incident_log_opens_and_is_continued():
    stored = logged_incidents(FILES / "incidents.jsonl")
    assert [(i.step, i.kind, i.action) for i in stored] == [
        (LOUD, "forward_overflow", "promoted"),
        (5, "not_precision", "dropped"),
    ]
    shutil.copy(FILES / "incidents.jsonl", ".")
    data, guard = batches(), PrecisionGuard()
    data[0][0][0, 0] = math.nan
    fit(Task(), data, guard, ckpt_path=FILES / "last.ckpt", max_epochs=2)
    lines = Path("incidents.jsonl").read_text().splitlines()
    assert lines[:2] == (FILES / "incidents.jsonl").read_text().splitlines()
    assert json.loads(lines[2])["step"] == guard.incidents[0].step == 8


def test_pickled_incidents_open():
    first = logged_incidents(FILES / "incidents.jsonl")[0]
    assert unpickled("incident") == unpickled("error").incident == first


@pytest.mark.parametrize("folder", ["version-1", "f77d2ed"])
def test_a_pickled_model_is_still_promoted(folder):
    model = pickle.loads((FILES.with_name(folder) / "promoted.pickle").read_bytes())
    x = batches(1, loud=[0])[0][0].half()
    linear, norm = model[0]
    hidden = torch.nn.functional.linear(x.float(), linear.weight.float(), linear.bias.float())
    expected = torch.nn.functional.layer_norm(hidden, (16,), norm.weight.float(), norm.bias.float())
    assert hidden.abs().max() > 65504
    assert torch.equal(model(x), model[1](expected.half()))


class Standing(Task):
    """Its updates change neither a weight nor a second moment."""

    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0].update(lr=0.0, betas=(0.9, 1 - 1e-12))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
@pytest.mark.parametrize("folder", ["fe9f0da", "0224f84"])
def test_a_checkpoint_resumes_with_its_remainders(folder, precision):
    """`exact-values.pt` has the fp32 values as that commit's code read them."""
    files, guard = FILES.with_name(folder), PrecisionGuard()
    resume = partial(fit, ckpt_path=files / f"remainders-{precision}.ckpt", precision=precision, max_epochs=2)
    run, expected = resume(Standing(), batches(), guard), torch.load(files / "exact-values.pt")[precision]
    assert (guard.policy, guard.incidents, run.trainer.global_step) == ({"": "fp32-updates"}, [], 16)
    for name, weight in run.model.named_parameters():
        state = saved_states(run.trainer.optimizers[0])[weight]
        assert torch.equal(exact_value(weight, state), expected[name]["weight"])
        assert not torch.equal(weight.float(), expected[name]["weight"])
        second_moment = exact_value(state["exp_avg_sq"], state, "exp_avg_sq")
        tolerance = {"bf16-true": 2**-7, "16-true": 2**-20}[precision]
        torch.testing.assert_close(second_moment, expected[name]["exp_avg_sq"], rtol=tolerance, atol=1e-12)
        assert all(key.endswith(".remainder") for key in state if "precision_guard" in key)


def test_a_pickled_guard_still_cures():
    guard = pickle.loads((FILES.with_name("fe9f0da") / "guard.pickle").read_bytes())
    run = fit(Task(), batches(), guard, precision="bf16-true")
    assert all("precision_guard.weight.remainder" in state for state in run.state["optimizers"][0].values())
    assert guard.state_dict()["policy"] == {"": "fp32-updates"}


# Each has its upgrade step in CHANGELOG.md.
NEW_DEFAULTS = {
    ("PrecisionGuard", "on_drift"): "'fallback'",
    ("PrecisionGuard", "patience"): "None",
    ("OverflowFallback", "patience"): "None",
}


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_signature_only_gains_optional_arguments(name):
    assert name in precision_guard.__all__
    parameters = inspect.signature(getattr(precision_guard, name)).parameters.values()
    now = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
    released = [
        [key, kind, NEW_DEFAULTS.get((name, key), default)] for key, kind, default in INTERFACE["signatures"][name]
    ]
    assert [parameter for parameter in now if parameter in released] == released
    added = [parameter for parameter in now if parameter not in released]
    assert all(kind == "KEYWORD_ONLY" and default is not None for _, kind, default in added)


def test_the_metrics_and_the_logged_tags_keep_their_names():
    assert set(INTERFACE["metrics"]) <= set(precision_guard.metrics.__all__)
    run = fit(Task(), batches(loud=[LOUD]), PrecisionGuard(), logger=TensorBoardLogger("."))
    tags = events(run.trainer).Tags()
    for kind, released in INTERFACE["tags"].items():
        assert set(released) <= set(tags[kind])


def test_a_guard_that_was_pickled_as_primitives_opens_whole():
    guard = pickle.loads((FILES.with_name("0c9a274") / "guard.pickle").read_bytes())
    assert guard.policy == {"net.4": "fp32"} | FIRST
    assert [(incident.step, incident.module) for incident in guard.incidents] == [(LOUD, "net.0")]
    fit(Task(), batches(loud=[LOUD]), guard)
    assert (len(guard.incidents), guard.state_dict()["replayed_steps"]) == (1, 1)


def test_a_guard_that_was_pickled_with_its_judged_weights_opens_whole():
    guard = pickle.loads((FILES.with_name("f77d2ed") / "guard.pickle").read_bytes())
    assert (guard.policy, len(guard.incidents)) == ({"net.0": "fp32-updates(weight)"}, 1)
    assert guard.state_dict()["judged_weights"] == ["net.0.bias", "net.1.weight"]


def test_a_summary_opens_whole(capsys):
    folder = FILES.with_name("4df4e08")
    assert main(["report", str(folder), "--json"]) == 0
    stored = json.loads((folder / "precision-summary.json").read_text())
    assert json.loads(capsys.readouterr().out)["summary"] | {"format": stored["format"], "version": 1} == stored
