"""The scenarios of `test_sharded`."""

import json
import math
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.emulation import emulate_bf16, lacks_bf16
from precision_guard import PrecisionGuard
from precision_guard._diagnosis.recorded import RecordedStep
from precision_guard._engine.guard import Guard
from precision_guard._engine.lost_updates import MANY_RANKS
from precision_guard._numerics.trees import floats_in
from precision_guard._policy import storage
from precision_guard._torch_internals import fsdp_reduction_dtypes
from tests.adapters.sharded.engines import in_accelerate, in_fabric, in_lightning, in_transformers, start_rank
from tests.pretrained import sentences
from tests.scenario_runner import Scenarios, said
from tests.training import Layer, assert_identical

SCENARIOS = Scenarios()
WAVES = {"waves": "fp32"}
SMOL = "HuggingFaceTB/SmolLM2-135M"
ENGINES = ("fsdp2", "zero1", "zero2", "zero3")


class Waves(nn.Module):
    """bf16 rounds positions in the thousands to a multiple of 16."""

    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(torch.arange(1, 9) / 8, requires_grad=False)

    def forward(self, positions):
        angles = positions[..., None].to(self.rates.dtype) * self.rates
        return torch.cat([angles.sin(), angles.cos()], -1)


class Block(nn.Sequential):
    pass


class Model(nn.Module):
    _no_split_modules = ("Block",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.waves, self.block = Waves(), Block(nn.Linear(16, 32), nn.SiLU())
        self.gate, self.head = Logarithm(), nn.Linear(32, 1)

    def forward(self, positions, target, loudness):
        hidden = self.block(self.waves(positions).to(self.block[0].bias.dtype))
        found = self.head(self.gate(hidden, loudness).to(hidden.dtype))
        return {"loss": (found[..., 0].float() - target.float()).square().mean()}


class Logarithm(nn.Module):
    def forward(self, x, loudness):
        """With a loudness of 1, the logarithm's argument is zero in 16 bits."""
        return x + 0.01 * loudness.any() * (torch.ones_like(x) + 1e-4 - loudness.any().to(x.dtype)).log()


def rows(count=24, *, far=(), loud=(), bad=()):
    """Rank 1 gets the odd ones."""
    positions = torch.randint(8, (count, 32), generator=torch.Generator().manual_seed(0))
    positions[list(far)] += torch.randint(4000, (len(far), 32), generator=torch.Generator().manual_seed(1))
    targets = (0.5 * positions).sin()
    targets[list(bad), 0] = math.nan
    columns = enumerate(zip(positions, targets, strict=True))
    return [{"positions": p, "target": t, "loudness": torch.tensor(int(n in loud))} for n, (p, t) in columns]


def summary_in(folder):
    return json.loads(Path(folder, "precision-summary.json").read_text())


def assert_ranks_agree(guard):
    dist.all_gather_object(found := [None] * 2, (guard.policy, [(i.step, i.kind, i.action) for i in guard.incidents]))
    assert found[0] == found[1], found


def given_from(batch, policy):
    """Returns a context in which a guard is given a policy at a rank's nth batch."""
    batches, train = iter(range(10**6)), Guard.train

    def counting(self, step):
        if next(batches) == batch:
            self._run.policy._set(storage.load(policy), storage.load(policy))
        return train(self, step)

    return mock.patch.object(Guard, "train", counting)


def twin(train, data, batch, policy):
    with given_from(batch, policy):
        outcome = train(Model(), data, guard := PrecisionGuard(on_drift="warn", on_overflow="warn"))
    assert not [incident for incident in guard.incidents if incident.kind != "silent_error"]
    return outcome


def is_healthy(train):
    guard = PrecisionGuard(every_n_steps=2)
    assert_identical(train(Model(), rows(), guard).state, train(Model(), rows()).state)
    assert (guard.incidents, said()) == ([], []), said()


def cures_rounding_on_one_rank(train):
    data, guard = rows(far=range(1, 24, 2)), PrecisionGuard()
    cured = train(Model(), data, guard)
    assert (guard.policy, [incident.module for incident in guard.incidents]) == (WAVES, ["waves"]), said()
    assert_ranks_agree(guard)
    assert_identical(cured.state, twin(train, data, 2, WAVES).state)


def repeats_the_second_batch_of_a_window(train):
    data, guard = rows(loud=[11]), PrecisionGuard()
    cured = train(Model(), data, guard)
    assert (guard.policy, [incident.rank for incident in guard.incidents]) == ({"gate": "fp32"}, [1]), said()
    assert_identical(cured.state, twin(train, data, 5, guard.policy).state)


def drops_a_window_with_a_bad_batch(train):
    for bad in (9, 11):
        outcome = train(Model(), rows(bad=[bad]), guard := PrecisionGuard())
        assert [(incident.kind, incident.action) for incident in guard.incidents] == [("not_precision", "dropped")]
        weights, counters, _ = outcome.state
        assert all(weight.isfinite().all() for weight in weights)
        assert outcome.engine is None or (counters[0], counters[2]) == (6, 1), counters
        if bad == 9:
            first = weights
    assert_identical(weights, first)


def promotes_a_parent(train):
    for policy in ({"block": "fp32"}, {"": "fp32"}, {"": "own-fp32"}):
        seen, model = set(), Model()
        model.block[1].register_forward_hook(lambda _, __, output, seen=seen: seen.add(output.dtype))
        train(model, rows(8), guard := PrecisionGuard(policy=policy))
        wanted = torch.bfloat16 if policy.get("") == "own-fp32" else torch.float32
        assert (seen, guard.incidents) == ({wanted}, []), (policy, seen, said())


class Experts(nn.Module):
    """Each rank uses another half of each layer's weights."""

    _no_split_modules = ("Expert",)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(*(Expert() for _ in range(6)))

    def forward(self, x):
        return {"loss": self.layers(x.to(torch.bfloat16)).float().square().mean()}


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = (nn.Parameter(torch.randn(129, 129) / 12) for _ in range(2))

    def forward(self, x):
        own, other = (self.odd, self.even) if dist.get_rank() else (self.even, self.odd)
        return torch.tanh(x @ own) + 0 * other[0, 0]


def is_compared_without_a_copy_of_the_model(train):
    copied, model, replay = [], Experts(), RecordedStep.replay
    whole = 2 * sum(weight.numel() for weight in model.parameters())

    def measuring(step, *args, **kwargs):
        inputs = step.tape.inputs.values()
        copied.append(sum(one.values.nbytes for one in inputs if one.is_copy and not one.values.is_meta))
        replay(step, *args, **kwargs)

    data = [{"x": x} for x in torch.randn(24, 4, 129, generator=torch.Generator().manual_seed(0))]
    with mock.patch.object(RecordedStep, "replay", measuring):
        train(model, data, guard := PrecisionGuard(dirpath=(folder := tempfile.mkdtemp(dir="."))))
    assert (guard.incidents, said()) == ([], []), said()
    assert max(copied) < 0.6 * whole, (copied, whole)  # ZeRO writes to this rank's half of the gradient.
    if dist.get_rank() == 0:
        assert 0 < summary_in(folder)["gradient_error"] < 0.05


def add(test, train, engine):
    SCENARIOS[f"{train.__name__} {engine} {test.__name__}"] = partial(test, partial(train, engine))


for _train, _engines in {
    in_transformers: ENGINES,
    in_accelerate: ("fsdp2", "zero2"),
    in_lightning: ENGINES[1:],
    in_fabric: ("zero3",),
}.items():
    for _engine in _engines:
        for _test in (is_healthy, cures_rounding_on_one_rank, repeats_the_second_batch_of_a_window):
            add(_test, _train, _engine)
        add(drops_a_window_with_a_bad_batch, _train, _engine)
for _engine in ENGINES:
    add(promotes_a_parent, in_transformers, _engine)
    add(is_compared_without_a_copy_of_the_model, in_transformers, _engine)


@SCENARIOS.add
def gradients_that_are_added_up_in_fp32():
    for engine in ENGINES[1:]:
        train = partial(in_transformers, engine, config={"data_types": {"grad_accum_dtype": "fp32"}})
        repeats_the_second_batch_of_a_window(train)


@SCENARIOS.add
def deepspeeds_own_scale_falls_undisturbed_and_a_fault_is_cured_under_it():
    config = {"fp16": {"enabled": True, "initial_scale_power": 18, "hysteresis": 1}}
    for engine in ("zero2", "zero3"):
        train = partial(in_transformers, engine, config=config, bf16=False, fp16=True)
        guarded = train(Model(), rows(40), guard := PrecisionGuard(every_n_steps=2))
        assert_identical(guarded.state, train(Model(), rows(40)).state)
        assert guard.incidents == [], said()
        assert guard.state_dict()["scaler_skips"] == guarded.engine.skipped_steps > 0
        cured = train(Model(), rows(40, loud=[35]), guard := PrecisionGuard())
        assert (guard.policy, cured.engine.skipped_steps) == ({"gate": "fp32"}, guarded.engine.skipped_steps), said()


@SCENARIOS.add
def a_long_window_in_bf16_names_the_engines_setting():
    data = rows(2)[:1] * 2 * 200
    in_transformers("zero2", Model(), data, guard := PrecisionGuard(), gradient_accumulation_steps=200)
    assert ["grad_accum_dtype" in incident.message for incident in guard.incidents] == [True]
    config = {"data_types": {"grad_accum_dtype": "fp32"}}
    in_transformers("zero2", Model(), data, guard := PrecisionGuard(), gradient_accumulation_steps=200, config=config)
    assert guard.incidents == []


@SCENARIOS.add
def a_long_window_of_fsdp2_names_its_setting():
    data = rows(2)[:1] * 2 * 200
    in_transformers("fsdp2", Model(), data, guard := PrecisionGuard(), gradient_accumulation_steps=200)
    assert ["reduce_dtype" in incident.message for incident in guard.incidents] == [True], said()


@SCENARIOS.add
def a_bf16_sum_over_many_ranks_names_the_engines_setting():
    with mock.patch.dict(MANY_RANKS, {torch.bfloat16: 2}):
        in_transformers("zero2", Model(), rows(4), PrecisionGuard(), config={"communication_data_type": "fp32"})
        assert said() == []
        for engine, setting in (("zero2", "communication_data_type"), ("fsdp2", "reduce_dtype")):
            in_transformers(engine, Model(), rows(4), PrecisionGuard())
            assert dist.get_rank() or setting in said()[-1], said()


@SCENARIOS.add
def fsdp2_reduction_dtype_is_that_of_its_collective():
    model, dtypes = nn.Linear(4, 4), set()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    class CollectiveObserver(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "reduce_scatter" in str(function):
                dtypes.update(tensor.dtype for tensor in floats_in(args))
            return function(*args, **kwargs or {})

    loss = model(torch.ones(1, 4)).sum()
    with CollectiveObserver():
        loss.backward()
    assert fsdp_reduction_dtypes([model]) == dtypes


@SCENARIOS.add
def lost_updates_of_deepspeeds_bf16_master_weights():
    config = {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}}
    in_transformers("zero2", Model(), rows(48), guard := PrecisionGuard(), config=config, learning_rate=1e-5)
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("lost_updates", "warned")]
    assert "master weights in fp32" in guard.incidents[0].message


@SCENARIOS.add
def deepspeeds_own_autocast_is_compared_with_fp32():
    config = {"bf16": {"enabled": False}, "torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    in_transformers("zero2", Model(), rows(8), PrecisionGuard(), config=config, bf16=False, folder="run")
    assert dist.get_rank() or (summary_in("run")["precision"], summary_in("run")["gradient_error"] > 0) == (
        "bf16",
        True,
    )


@SCENARIOS.add
def lost_updates_of_fsdp2s_bf16_weights():
    def progress(dtype, guard=None):
        outcome = in_transformers("fsdp2", Model().to(dtype), rows(160), guard, bf16=False, learning_rate=5e-5)
        losses = [log["loss"] for log in outcome.trainer.state.log_history if "loss" in log]
        before = in_transformers("fsdp2", Model().to(dtype), rows(160), bf16=False, learning_rate=0.0).trainer
        return sum(log["loss"] for log in before.state.log_history[-11:-1]) - sum(losses[-10:])

    right, plain, cured = progress(torch.float32), progress(torch.bfloat16), progress(torch.bfloat16, PrecisionGuard())
    assert plain < 0.6 * right < 0.8 * right < cured, (plain, cured, right)


@SCENARIOS.add
def evaluation_runs_under_the_cure():
    for engine in ("fsdp2", "zero3"):
        options = {
            "eval_strategy": "steps",
            "eval_steps": 2,
            "per_device_eval_batch_size": 1,
            "label_names": ["target"],
        }
        outcome = in_transformers(engine, Model(), rows(8, loud=[3]), guard := PrecisionGuard(), **options)
        assert math.isfinite(outcome.trainer.evaluate()["eval_loss"])
        assert guard.policy == {"gate": "fp32"}


@SCENARIOS.add
def evaluation_is_compared_whether_or_not_the_weights_stay_gathered():
    options = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 1, "label_names": ["target"]}
    for engine, config in (("fsdp2", None), ("zero3", None), ("zero3", {"zero_optimization": {"stage": 3}})):
        guard = PrecisionGuard(dirpath=(folder := tempfile.mkdtemp(dir=".")))
        in_transformers(engine, Model(), rows(8), guard, config=config, **options)
        assert said() == []
        assert dist.get_rank() or "evaluation against fp32" in summary_in(folder)["checks"]


@SCENARIOS.add
def a_policy_survives_a_resume():
    for engine in ("zero3", "fsdp2"):
        options = {"folder": engine, "save_strategy": "steps", "save_steps": 4}
        whole = in_transformers(engine, Model(), data := rows(far=range(24)), PrecisionGuard(), **options)
        dist.barrier()
        resumed = in_transformers(
            engine, Model(), data, guard := PrecisionGuard(), resume=f"{engine}/checkpoint-4", **options
        )
        assert (guard.policy, guard.incidents) == (WAVES, [])
        assert_identical(resumed.state[0], whole.state[0])


@SCENARIOS.add
def offloading_is_said_to_be_only_monitored_before_training():
    zero = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    with pytest.raises(ValueError, match="`policy` cannot be applied, since DeepSpeed offloads"):
        in_transformers("zero2", Model(), rows(), PrecisionGuard(policy=WAVES), config=zero)


def smol_lm():
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()  # An earlier run's would shard it as it loads.
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2, dtype=torch.float32)
    model.model.embed_tokens.requires_grad_(False)
    model.model.norm = Block(model.model.norm, Layer(lambda x: x + 3000 - 3000))
    return model


def fine_tunes_a_language_model(engine):
    ids = torch.cat([batch["input_ids"] for batch in sentences(SMOL, 24)])
    data = [{"input_ids": row, "labels": row} for row in ids]

    def last_losses(*guard, **options):
        options |= {"gradient_accumulation_steps": 1, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
        history = in_transformers(engine, smol_lm(), data, *guard, **options).trainer.state.log_history
        return sum(log["loss"] for log in history[-7:-1]) / 6

    right = last_losses(bf16=False, config={"bf16": {"enabled": False}})
    plain, cured = last_losses(), last_losses(guard := PrecisionGuard())
    assert list(guard.policy) == ["model.norm.1"]
    assert abs(cured - right) < 0.1 * (plain - right), (right, plain, cured)


# They download a model, and so run only where they are named.
PRETRAINED = {f"SmolLM2 {engine}": partial(fine_tunes_a_language_model, engine) for engine in ("zero3", "fsdp2")}


def run_rank(rank, port):
    start_rank(rank, 2, port)
    SCENARIOS.update(PRETRAINED if sys.argv[1:] else {})
    if PRETRAINED.keys() & sys.argv[1:] and lacks_bf16():
        emulate_bf16()
    SCENARIOS.run(suffix=f".{rank}")


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (LightningEnvironment().main_port,), nprocs=2)
