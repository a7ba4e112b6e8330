"""The scenarios of `test_distributed`. Each runs on both ranks, and writes its outcome to a file."""

import itertools
import json
import math
import os
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from precision_guard import NumericalError, PrecisionGuard, RangeMonitor, reproduce
from precision_guard._model import hooks
from precision_guard._torch_internals import collectives_so_far
from tests import training
from tests.adapters.loop import loops
from tests.cures.updates.optimizers import ALL, exact_values
from tests.engine import breakage
from tests.scenario_runner import Scenarios, said
from tests.training import DEVICE, FIRST, LOUD, Task, assert_identical, batches, is_finite, scalars

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
SGD = partial(torch.optim.SGD, lr=0.05)


class Sharding(Task):
    """Its batches are pairs, one for each rank."""

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch[self.global_rank], batch_idx)


class Strategies:
    """Gives each Trainer a strategy of its own."""

    def __init__(self, make):
        self.make, self.original = make, training.make_trainer

    def __enter__(self):
        training.make_trainer = self.make_trainer

    def make_trainer(self, *callbacks, **arguments):
        strategy = self.make()
        strategy.parallel_devices = [torch.device(DEVICE, 0 if DEVICE == "cuda" else None)] * 2  # They share one GPU.
        return self.original(*callbacks, strategy=strategy, use_distributed_sampler=False, **arguments)

    def __exit__(self, *_):
        training.make_trainer = self.original


def ddp(**arguments):
    return Strategies(partial(DDPStrategy, process_group_backend="gloo", **arguments))


def fsdp(**arguments):
    return Strategies(partial(ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1, **arguments))


def mine(count=8, *, loud=((), ())):
    return batches(count, loud=loud[dist.get_rank()], seed=dist.get_rank() + 1)


def assert_ranks_agree(*values):
    everyone = [None, None]
    dist.all_gather_object(everyone, values)
    assert_identical(*everyone)


def cured(model, data, policy, **arguments):
    guard = training.assert_cured(model, data, policy, **arguments)
    assert_ranks_agree(guard.policy, guard.incidents)
    return guard


class Synced(Task):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(batch), on_step=True, on_epoch=True, sync_dist=True, batch_size=1)
        return loss


class SyncNorm(nn.Module):
    """Communicates forward and backward, as `SyncBatchNorm` does. That one needs a GPU."""

    def forward(self, x):
        x = x.float()
        x = x - collectives.all_reduce(x.mean(0)) / 2
        return x * (collectives.all_reduce(x.square().mean(0)) / 2 + 1e-5).rsqrt()


def sync_normed():
    norm = partial(nn.SyncBatchNorm, 16) if DEVICE == "cuda" else SyncNorm
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), norm(), nn.Linear(16, 1)))


@scenario
def healthy():
    for model, accumulate in ((Task, 1), (Synced, 3), (sync_normed, 1)):
        with ddp():
            run = training.assert_untouched(model, mine(), accumulate_grad_batches=accumulate, scale=2.0**19)
        assert_ranks_agree(list(run.model.parameters()))
    assert [message for message in said() if "0 incidents" not in message] == []


@scenario
def fault_on_one_rank():
    with ddp():
        guard = cured(Task, mine(loud=((), [LOUD])), FIRST)
    assert ["rank 1" in incident.message for incident in guard.incidents] == [True]
    assert sum("overflow in net.0 (Linear)" in message for message in said()) == (dist.get_rank() == 0)


@scenario
def fault_beside_collectives():
    with ddp():
        cured(Synced, mine(loud=([LOUD], ())), FIRST)
        cured(sync_normed, mine(loud=((), [LOUD])), FIRST)


@scenario
def fault_inside_a_window():
    for at in (0, 3, 4, 5):
        with ddp(gradient_as_bucket_view=at % 2 == 0, find_unused_parameters=at == 5):
            cured(Task, mine(9, loud=((), [at])), FIRST, at=at, accumulate_grad_batches=3)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm, self.head = (
            nn.Linear(4, 16),
            nn.Linear(4, 16),
            nn.LayerNorm(16),
            nn.Linear(16, 1),
        )

    def forward(self, x):
        return self.head(self.norm(self.left(x[:, :4]).float() + self.right(x[:, 4:])))


@scenario
def different_faults_on_two_ranks():
    data, start = mine(), 4 * dist.get_rank()
    data[LOUD][0][:, start : start + 4] *= 1e5
    with ddp():
        cured(lambda: Task(Branches), data, {"net.left": "fp32", "net.right": "fp32"})


class Fill(nn.Module):
    def forward(self, x):
        return x.masked_fill(x > 20, -1e9).tanh() if x.max() > 20 else x.tanh()


def filling(*before):
    return Task(lambda: nn.Sequential(*before, nn.Linear(8, 16), Fill(), nn.Linear(16, 1)))


@scenario
def cast_error_on_one_rank():
    for at in (0, LOUD):
        data = mine()
        data[at][0].mul_(100 if dist.get_rank() == 1 else 1)
        with ddp():
            guard = cured(filling, data, {"net.1": "fp32"}, at=at)
        assert [(i.kind, i.op, "rank 1" in i.message) for i in guard.incidents] == [("cast_error", "masked_fill", True)]


@scenario
def cast_error_after_a_collective_is_raised_with_its_diagnosis():
    class Late(Task):
        def loss(self, batch):
            hidden = self.net(SyncNorm()(batch[0]))
            return (hidden.masked_fill(hidden > 9, -1e9) if self.global_step == 2 else hidden).mean()

    with ddp(), pytest.raises(NumericalError, match="cannot be repeated") as caught:
        training.fit(Late(), mine(), PrecisionGuard())
    assert caught.value.incident.kind == "cast_error"


@scenario
def bad_data_on_one_rank():
    data, guard = mine(4), PrecisionGuard()
    data[3][0][0, 0] = math.nan if dist.get_rank() == 1 else 0
    with ddp():
        run = training.fit(Task(), data, guard, precision="bf16-mixed")
        assert_identical(run.state["model"], training.fit(Task(), data[:3], precision="bf16-mixed").state["model"])
    assert [(i.kind, "rank 1: batch[0]" in i.message) for i in guard.incidents] == [("not_precision", True)]


@scenario
def statistics_cover_both_ranks():
    data, model = mine(1), Task()
    data[0][0].mul_(50 if dist.get_rank() == 1 else 1)
    with torch.autocast("cpu", torch.float16):
        amax = model.net[0](data[0][0]).abs().max().float().detach()
    dist.all_reduce(amax, dist.ReduceOp.MAX)
    with ddp():
        run = training.fit(model, data, PrecisionGuard(), logger=TensorBoardLogger("statistics", version=0))
    assert_ranks_agree(run.trainer.callback_metrics["precision/min_headroom"])
    if dist.get_rank() == 0:
        assert scalars(run.trainer)["activation_amax/net.0"] == {0: amax.item()}


@scenario
def validation_with_uneven_batches():
    guard = PrecisionGuard()
    validation = mine(2 + 2 * dist.get_rank(), loud=((), [3]))
    with ddp():
        run = training.fit(
            training.Evaluated(), mine(2), guard, validation=validation, max_epochs=2, num_sanity_val_steps=0
        )
    assert guard.policy["net.0"] == "fp32"
    assert_ranks_agree(guard.policy, guard.incidents, list(run.model.parameters()))
    assert run.trainer.callback_metrics["val_loss"].isfinite()


@scenario
def without_replay():
    guard = PrecisionGuard(replay=False)
    with ddp():
        run = training.fit(Task(), mine(loud=((), range(LOUD, 8))), guard)
    assert (guard.policy, is_finite(run.model)) == (FIRST, True)
    assert_ranks_agree(guard.incidents, list(run.model.parameters()))


@scenario
def manual_optimization():
    with ddp(find_unused_parameters=True):
        training.assert_untouched(training.Gan, mine(), scale=2.0**19)
        cured(training.Gan, mine(loud=((), [LOUD])), FIRST)


@scenario
def plain_loop():
    for loud in ([], [LOUD]):
        data, guard, (model, optimizer) = mine(loud=((), loud)), PrecisionGuard(every_n_steps=2), loops.parts()
        wrapped = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(0)  # As the Trainer does when it starts its processes.
        with guard.loop(wrapped, optimizer, precision="16-mixed", scaler=loops.scaler()) as loop:
            loops.train(loop, wrapped, data)
        with ddp():
            run = training.fit(Task(), data, *[PrecisionGuard() for _ in loud])
        assert_identical(list(model.parameters()), list(run.model.parameters()))
        assert guard.policy == ({"0": "fp32"} if loud else {})
        assert_ranks_agree(guard.incidents)


@scenario
def fabric_loop():
    run = partial(loops.with_fabric, devices=2, strategy="ddp")
    assert_identical(run(mine(), PrecisionGuard(every_n_steps=1)), run(mine()))
    data = mine(loud=((), [LOUD]))
    assert_identical(run(data, PrecisionGuard()), run(data, policy_from=(LOUD, {"0": "fp32"})))


@scenario
def unused_parameters():
    class Sometimes(Task):
        def __init__(self):
            super().__init__(optimizer=SGD)
            self.extra = nn.Linear(8, 8)

        def loss(self, batch):
            return super().loss(
                (batch[0] if self.global_step % 2 else batch[0] + self.extra(batch[1].expand(-1, 8)), batch[1])
            )

    with ddp(find_unused_parameters=True):
        training.assert_untouched(Sometimes, mine(3), precision="bf16-true")
        cured(Sometimes, mine(6, loud=((), [2])), FIRST, at=2)


@scenario
def a_graph_that_is_split_for_ddp_is_checked_in_one_pass():
    def train(guard=None):
        torch.compiler.reset()
        torch.manual_seed(0)
        net = training.Chain(nn.Linear(8, 600), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600), nn.Linear(600, 1))
        model = torch.compile(nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1), backend="aot_eager")
        optimizer = SGD(model.parameters())

        def compute_loss(batch):
            with torch.autocast("cpu", torch.bfloat16):
                return nn.functional.mse_loss(model(batch[0]), batch[1])

        if guard is None:
            for batch in mine(2):
                compute_loss(batch).backward()
                optimizer.step()
                optimizer.zero_grad()
        else:
            with guard.loop(model, optimizer) as loop:
                for batch in mine(2):
                    loop.backward(compute_loss, batch)
                    loop.step()
        return net.state_dict()

    training.assert_identical(train(PrecisionGuard(every_n_steps=1)), train())
    assert said() == [], said()
    assert dist.get_rank() or 0 < json.loads(Path("precision-summary.json").read_text())["gradient_error"] < 0.05


@scenario
def a_part_of_the_guard_fails_on_one_rank():
    parts = breakage.OF_EVERY_RUN + breakage.OF_TRACING + breakage.OF_TRIALS
    # Only evaluation calls these, or a rank whose own loss is not finite.
    for part in [part for part in parts if not part.endswith(("nonfinite", "returned"))]:
        with ddp(), breakage.broken(part, dist.get_rank() == 1):
            run = training.fit(Synced(), mine(3, loud=([1], ())), PrecisionGuard(every_n_steps=2))
        assert_ranks_agree(list(run.model.parameters()))


@scenario
def an_extra_pass_raises_on_one_rank():
    for number in range(3):
        guard = PrecisionGuard(every_n_steps=1)
        failing = breakage.failing_in_pass(Synced, guard, number if dist.get_rank() else None)
        with ddp():
            model = training.fit(failing(optimizer=SGD), mine(3, loud=([1], ())), guard).model
        assert is_finite(model)
        assert dist.get_rank() == 0 or model.has_failed()
        assert_ranks_agree(list(model.parameters()))


@scenario
def an_assertion_on_one_rank():
    class Asserting(Task):
        def loss(self, batch):
            loss = super().loss(batch)
            assert not loss.isnan()
            return loss

    with ddp():
        assert cured(Asserting, mine(loud=((), [LOUD])), FIRST).incidents[0].kind == "forward_overflow"


@scenario
def a_step_that_raises_only_while_it_is_watched():
    with ddp():
        training.assert_untouched(partial(training.around, training.only_without_modes), mine(3))


class Softplus(nn.Linear):
    def forward(self, x):
        return super().forward(x).exp().log1p().clamp(max=3)


class Surprise(nn.Linear):
    def forward(self, x):
        return (1 - super().forward(x).sigmoid()).log().clamp(min=-99) * 0.1


class Sharded(Task):
    def __init__(self, layer):
        super().__init__(lambda: nn.Sequential(layer(8, 16), nn.Dropout(0.1), nn.Linear(16, 1)), SGD)

    def configure_model(self):
        for module in (self.net[0], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class Mixed(Sharded):
    def __init__(self, layer, dtype):
        super().__init__(layer)
        self.policy = MixedPrecisionPolicy(dtype, torch.float32)

    def configure_model(self):
        for module in (self.net[0], self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]).float(), batch[1])


def sharded_scenario(layer, precision, loudness):
    with fsdp():
        guard = PrecisionGuard(every_n_steps=1, shadow_layers="net.0")
        run = training.assert_untouched(lambda: Sharded(layer), mine(3), precision=precision, guard=guard)
        assert 0 < run.trainer.callback_metrics["precision/max_drift"] < 0.02
        for accumulate in (1, 2):
            data = mine(6)
            data[LOUD][0][0] = loudness if dist.get_rank() == 1 else 0
            cured(lambda: Sharded(layer), data, FIRST, precision=precision, accumulate_grad_batches=accumulate)


@scenario
def fsdp2_in_true_fp16():
    sharded_scenario(Softplus, "16-true", 20)


@scenario
def fsdp2_in_mixed_bf16():
    sharded_scenario(Surprise, "bf16-mixed", 14)


@scenario
def fsdp2_with_a_mixed_precision_policy():
    model = partial(Mixed, Surprise, torch.bfloat16)
    with fsdp():
        run = training.assert_untouched(model, mine(3), precision="32-true")
        assert 0 < run.trainer.callback_metrics["precision/max_drift"] < 0.02
        assert run.trainer.callback_metrics["precision/min_headroom"] > 100
        assert not [message for message in said() if "failed" in message]
        data = mine(6)
        data[LOUD][0][0] = 14 * dist.get_rank()
        cured(model, data, FIRST, precision="32-true")


class SyncsLast(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        module.net.set_requires_gradient_sync(batch_idx % 3 == 2)


class LoudBackward(nn.Linear):
    """In fp16, a large input overflows its gradient and not its output."""

    def forward(self, x):
        y = super().forward(x.clamp(-1, 1))
        gain = 1 + 60000 * (x.max() > 10).to(y.dtype)
        return y.detach() + (y - y.detach()) / gain / gain * gain * gain


@scenario
def fsdp2_keeps_the_micro_batches_that_it_has_not_reduced():
    """The fault is in the first, a middle and the last batch of a window, on one rank."""
    models = {"16-true": partial(Sharded, Softplus), "32-true": partial(Mixed, Surprise, torch.bfloat16)}
    for (precision, model), at in itertools.product(models.items(), (3, 4, 5)):
        data = mine(6)
        data[at][0][0] = 20 * dist.get_rank()
        with fsdp():
            options = {"precision": precision, "accumulate_grad_batches": 3, "callbacks": lambda: [SyncsLast()]}
            cured(model, data, FIRST, at=at, **options)


@scenario
def fsdp2_checks_gradients_that_it_has_not_reduced():
    data = mine(6)
    data[3][0][0] = 20 * dist.get_rank()
    with fsdp():
        options = {"precision": "16-true", "accumulate_grad_batches": 3, "callbacks": lambda: [SyncsLast()]}
        guard = cured(partial(Sharded, LoudBackward), data, FIRST, **options)
    assert [(incident.kind, incident.batch_idx) for incident in guard.incidents] == [("backward_overflow", 3)]


class Shifted(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return (x + 1024 * dist.get_rank()) - 1024 * dist.get_rank()


@scenario
def fsdp2_and_ddp_check_each_ranks_own_tape():
    def whole_model(layer):
        return Task(lambda: nn.Sequential(layer(8, 16), nn.Dropout(0.1), nn.Linear(16, 1)), SGD)

    errors = []
    for strategies, model in ((ddp(), whole_model), (fsdp(), Sharded)):
        with strategies:
            run = training.assert_untouched(partial(model, nn.Linear), mine(3), precision="bf16-mixed")
            assert (run.model.calls, said()) == (3, [])
            errors.append(float(run.trainer.callback_metrics["precision/gradient_error"]))
    assert 0 < errors[0] == pytest.approx(errors[1])
    for strategies, model in ((ddp(), whole_model), (fsdp(), Sharded)):
        with strategies:
            cured(partial(model, Shifted), mine(4), FIRST, at=2, precision="bf16-mixed")


@scenario
def out_of_memory_beside_probes_on_one_rank():
    class Tight(Task):
        def loss(self, batch):
            if self.global_rank == 1 and any(one.after for one in hooks._open):
                raise torch.OutOfMemoryError("no room beside the probes")
            return super().loss(batch)

    with ddp():
        training.assert_untouched(Tight, mine(4), accumulate_grad_batches=2)


@scenario
def a_stop_saves_the_batch_of_the_rank_at_fault():
    with ddp(), pytest.raises(NumericalError) as caught:
        training.fit(Task(), mine(loud=((), [LOUD])), PrecisionGuard(on_overflow="raise"))
    assert_ranks_agree(caught.value.incident)
    assert (caught.value.incident.rank, reproduce(caught.value.incident.saved_step, Task()).module) == (1, "net.0")


ADAMW = partial(torch.optim.AdamW, lr=1e-4)


class Slow(Task):
    """Under FSDP2, one rank's shard of its last layer is empty."""

    def __init__(self, shards=False, optimizer=ADAMW):
        super().__init__(lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 5), nn.Linear(5, 1)), optimizer)
        self.shards = shards

    def configure_model(self):
        if self.shards:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def whole(model):
    return torch.cat([getattr(p, "full_tensor", p.detach)().float().flatten() for p in model.parameters()]).detach()


def updates_scenario(strategies, model, precision="bf16-true"):
    """The weights learn as fp32 ones do, alike on both ranks, and a resumed run is identical."""
    guard, run = PrecisionGuard(), partial(training.fit, max_epochs=2)
    folder = tempfile.mkdtemp(dir=".") if dist.get_rank() == 0 else None
    dist.broadcast_object_list(shared := [folder])
    saving = ModelCheckpoint(shared[0], "{epoch}", save_top_k=-1)
    with strategies():
        wide = whole(run(model().bfloat16().float(), mine(30), precision="32-true").model)
        first = run(model().bfloat16(), mine(30), guard, saving, precision=precision, enable_checkpointing=True)
        again = PrecisionGuard()
        second = run(model(), mine(30), again, precision=precision, ckpt_path=f"{shared[0]}/epoch=0.ckpt")
    assert "weight" in guard.policy["net.0"]
    assert {incident.action for incident in guard.incidents} == {"promoted"}
    assert not [message for message in said() if "failed" in message]
    start = whole(model().bfloat16())
    assert 0.85 < (whole(first.model) - start) @ (wide - start) / (wide - start).square().sum() < 1.15
    assert_ranks_agree(guard.policy, whole(first.model))
    assert_identical(*(exact_values(r.model.parameters(), r.trainer.optimizers[0]) for r in (first, second)))
    return guard


@scenario
def updates_in_fp32():
    updates_scenario(ddp, Slow)


@scenario
def updates_in_fp32_with_zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    for as_views in (False, True):
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, parameters_as_bucket_view=as_views)
        updates_scenario(ddp, partial(Slow, optimizer=partial(zero, lr=1e-4)))


@scenario
def no_room_for_remainders_on_one_rank():
    with mock.patch("precision_guard._model.memory.free_bytes", return_value=1e9 * dist.get_rank()):
        guard = updates_scenario(ddp, partial(Slow, optimizer=partial(torch.optim.AdamW, lr=5e-4)))
    assert "stochastic rounding" in guard.incidents[1].message


@scenario
def remainders_crowd_out_a_later_step_on_one_rank():
    class Tight(Slow):
        def loss(self, batch):
            if (self.global_rank, self.global_step) == (1, 9) and "remainder" in str(self.optimizers().state_dict()):
                raise torch.OutOfMemoryError("no room beside the remainders")
            return super().loss(batch)

    with ddp():
        run = training.fit(Tight(), mine(30), guard := PrecisionGuard(policy=ALL), precision="bf16-true")
    assert [(i.step, "stochastic rounding" in i.message) for i in guard.incidents] == [(9, True)]
    assert_ranks_agree(whole(run.model), run.state["optimizers"])


@scenario
def fsdp2_with_updates_in_fp32():
    updates_scenario(fsdp, partial(Slow, True))
    updates_scenario(fsdp, partial(Slow, True, partial(torch.optim.RMSprop, lr=1e-4, foreach=True)))
    updates_scenario(partial(fsdp, save_distributed_checkpoint=False), partial(Slow, True))
    updates_scenario(fsdp, partial(Slow, True), "16-true")


@scenario
def ddp_with_a_window_that_saturates():
    x = torch.rand(16, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    data, model = [(x, x[:, :1] + 5)] * 500, partial(Task, lambda: nn.Linear(8, 1), partial(torch.optim.SGD, lr=1.0))
    run = partial(training.fit, accumulate_grad_batches=len(data))
    with ddp(gradient_as_bucket_view=True):
        exact = whole(run(model(), data, precision="32-true").model)
        cured = whole(run(model(), data, guard := PrecisionGuard(), precision="bf16-true").model)
    assert ["saturate" in incident.message for incident in guard.incidents] == [True]
    assert_ranks_agree(cured)
    torch.testing.assert_close(cured, exact, rtol=0.03, atol=0)


@scenario
def a_cure_ends_on_all_ranks():
    data = [[mine, other] for mine, other in zip(batches(115), batches(115, loud=[LOUD, 112], seed=2), strict=True)]
    with ddp():
        run = training.fit(Sharding(optimizer=SGD), data, guard := PrecisionGuard(every_n_steps=10))
    assert [(incident.step, incident.rank) for incident in guard.incidents] == [(LOUD, 1), (112, 1)]
    assert_ranks_agree(guard.state_dict()["leases"], dict(run.model.named_parameters()))


@scenario
def a_group_that_names_its_devices():
    group, before = dist.new_group(backend="cpu:gloo"), collectives_so_far()
    dist.all_reduce(torch.ones(1), group=group)
    assert collectives_so_far() == before + 1


@scenario
def gradients_that_are_shards_count_once():
    def norm(strategy):
        with Strategies(strategy):
            run = training.fit(Task(), batches(1), RangeMonitor(), logger=TensorBoardLogger(tempfile.mkdtemp()))
        return scalars(run.trainer)["weight_gradient_norm/net.4"][0] if dist.get_rank() == 0 else 0.0

    plain, sharded = (
        partial(kind, process_group_backend="gloo") for kind in (DDPStrategy, type("FSDPStrategy", (DDPStrategy,), {}))
    )
    assert norm(sharded) == pytest.approx(math.sqrt(2) * norm(plain))


def loop_on(net, data, guard):
    optimizer = SGD(net.parameters())
    with guard.loop(net, optimizer) if guard else nullcontext() as loop, net.join():
        for x in data:
            if guard:
                loop.backward(lambda x: net(x).square().mean(), x)
                loop.step()
            elif x.isfinite().all():
                net(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    return net.state_dict()


@scenario
def a_loop_under_join_with_uneven_inputs():
    def run(data, guard=None):
        torch.manual_seed(0)
        return loop_on(nn.parallel.DistributedDataParallel(nn.Linear(8, 1)), data, guard)

    data = [x for x, _ in batches(3 + 2 * dist.get_rank(), seed=dist.get_rank())]
    assert_identical(run(data, PrecisionGuard()), run(data))
    spoiled = [data[0], data[1] * (math.nan if dist.get_rank() else 1), *data[2:]]
    assert_identical(run(spoiled, guard := PrecisionGuard()), run([data[0], *data[2:]]))
    assert [(incident.step, incident.action) for incident in guard.incidents] == [(1, "dropped")]


@scenario
def a_loop_in_a_subgroup():
    group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    model, optimizer = loops.parts()
    net, data = (
        nn.parallel.DistributedDataParallel(model, process_group=group),
        batches(5 + dist.get_rank(), loud=[LOUD]),
    )
    with (guard := PrecisionGuard()).loop(net, optimizer, precision="16-mixed", scaler=loops.scaler()) as loop:
        loops.train(loop, net, data)
    assert guard.policy == {"0": "fp32"}


def run_rank(rank, port):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    SCENARIOS.run(suffix=f".{rank}")


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (LightningEnvironment().main_port,), nprocs=2)
