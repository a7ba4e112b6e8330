import json
import os
import random
from pathlib import Path

import pytest
import torch

from precision_guard import DriftMonitor, OverflowFallback, PrecisionGuard, RangeMonitor, apply_policy
from tests.training import Task, batches, fit

WRONG = {
    "layers": [3, [None], ""],
    "exclude": [None, {"a": 1}],
    "shadow_layers": [True],
    "every_n_steps": [0, 1.5, "10", True],
    "on_overflow": ["ignore", None, False],
    "on_drift": ["skip"],
    "fallback": ["fp16", torch.float32],
    "scope": ["all"],
    "replay": ["no", 0],
    "policy": [3, ["net.0"], {"net.0": "fp16"}, {0: "fp32"}, "missing.json", "."],
    "dirpath": [3, ""],
    "patience": [0],
    "max_curves": [-1],
    "save_steps": [-1, True],
}


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in WRONG.items() for value in values])
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        PrecisionGuard(**{name: value})


@pytest.mark.parametrize(
    ("callbacks", "text"),
    [
        (lambda: [PrecisionGuard(layers="net.O")], r"`layers`: 'net.O' matches no .* Did you mean 'net\."),
        (lambda: [PrecisionGuard(shadow_layers="Liner")], "Did you mean 'Linear'"),
        (lambda: [PrecisionGuard(exclude="zzz*")], "`exclude`"),
        (lambda: [PrecisionGuard(policy={"net.9": "fp32"})], "'net.9', which is no module"),
        (lambda: [PrecisionGuard(), PrecisionGuard()], "two guards"),
        (lambda: [PrecisionGuard(), OverflowFallback()], "two guards"),
        (lambda: [RangeMonitor(), PrecisionGuard()], "RangeMonitor"),
        (lambda: [DriftMonitor(on_drift="fallback")], "Add OverflowFallback"),
        (lambda: [DriftMonitor(dirpath="a"), OverflowFallback(dirpath="b")], "one `dirpath`"),
    ],
)
def test_a_wrong_set_up_is_refused_before_any_training(callbacks, text):
    model = Task()
    with pytest.raises(ValueError, match=text):
        fit(model, batches(), *callbacks())
    assert model.calls == 0


def test_bf16_is_refused_on_a_device_without_it(monkeypatch):
    monkeypatch.setattr("precision_guard._numerics.formats.has_bf16", lambda device: False)
    with pytest.raises(ValueError, match="needs bf16"):
        fit(Task(), batches(), PrecisionGuard(fallback="bf16"))
    guard = PrecisionGuard(scope="model")
    fit(Task(), batches(loud=[1]), guard)
    assert guard.policy == {"": "fp32"}


GOOD = '{\n  "version": 1,\n  "policy": {"net.0": "fp32"}\n}\n'


@pytest.mark.parametrize(
    "content",
    [
        GOOD.encode(),
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n").encode(),
        GOOD.replace("fp32", "FP32").encode(),
        GOOD.replace("fp32", "torch.float32").encode(),
        b'{"net._orig_mod.0": "float32"}',
    ],
)
def test_a_policy_file_as_people_save_it(content):
    Path("p.json").write_bytes(content)
    assert PrecisionGuard(policy="p.json").policy == {"net.0": "fp32"}


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (GOOD[:-5], "truncated"),
        ("", "truncated"),
        ("[" * 100000, "not JSON"),
        (json.dumps({"version": 3, "layers": []}), "version 3.* Upgrade"),
        (GOOD.replace("1", "7"), "version 7"),
        (" " * 2**24, "too large"),
        ("[]", "must map"),
    ],
    ids=range(7),
)
def test_a_bad_policy_file(content, text):
    Path("p.json").write_text(content)
    with pytest.raises(ValueError, match=text):
        PrecisionGuard(policy="p.json")


def test_a_checkpoint_given_as_a_policy_runs_no_code():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"callbacks": Payload()}, "model.ckpt")
    with pytest.raises(ValueError, match="weights_only"), apply_policy(Task(), "model.ckpt"):
        pass
    assert not Path("made").exists()


def test_a_damaged_checkpoint_is_read_or_refused_with_its_name():
    fit(Task(), batches(1), PrecisionGuard(policy={"net.0": "fp32"})).trainer.save_checkpoint("whole.ckpt")
    whole, places, refused = Path("whole.ckpt").read_bytes(), random.Random(0), 0
    for _ in range(300):
        content = bytearray(whole)
        content[places.randrange(4000)] = places.randrange(256)
        Path("damaged.ckpt").write_bytes(content)
        try:
            PrecisionGuard(policy="damaged.ckpt")
        except ValueError as error:
            refused += 1
            assert "damaged.ckpt" in str(error)  # noqa: PT017
    assert refused > 100
