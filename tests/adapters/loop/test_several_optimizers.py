"""Several optimizers for one loss or for a GAN, and what the loop's two calls return."""

import math

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from precision_guard import PrecisionGuard, RangeMonitor
from tests.adapters.loop.loops import on_device, scaler
from tests.training import ADAM, DEVICE, LOUD, SGD, Layer, Task, assert_identical, batches, is_finite


def two():
    model = Task().net.to(DEVICE)
    return model, [SGD(model[0].parameters()), ADAM(model[1:].parameters())]


def train(guard, data, **arguments):
    model, optimizers = two()
    applied = []
    with guard.loop(model, optimizers, **arguments) as loop:
        for batch in on_device(data):
            loop.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
            applied.append(loop.step(max_norm=0.5))
    return model, applied


def test_a_healthy_run_equals_the_loop_of_torchs_manual():
    model, optimizers, scale = *two(), scaler()
    for x, y in on_device(batches()):
        with torch.autocast(DEVICE, torch.float16):
            loss = F.mse_loss(model(x), y)
        scale.scale(loss).backward()
        for optimizer in optimizers:
            scale.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            scale.step(optimizer)
            optimizer.zero_grad()
        scale.update()
    guarded, applied = train(PrecisionGuard(every_n_steps=1), batches(), precision="16-mixed", scaler=scaler())
    assert_identical(guarded.state_dict(), model.state_dict())
    assert applied == [True] * 8


def test_fabric_ends_where_a_plain_loop_does():
    data = [(x.half().float(), y) for x, y in batches(loud=[LOUD])]  # Fabric casts a model's inputs.
    guard = PrecisionGuard()
    fabric = Fabric(accelerator=DEVICE, devices=1, plugins=MixedPrecision("16-mixed", DEVICE, scaler()))
    model, optimizers = two()
    wrapped, *optimizers = fabric.setup(model, *optimizers)
    with guard.loop(wrapped, optimizers, fabric=fabric) as loop:
        for batch in on_device(data):
            loop.backward(lambda batch: F.mse_loss(wrapped(batch[0]), batch[1]), batch)
            loop.step(max_norm=0.5)
    plain, _ = train(PrecisionGuard(), data, precision="16-mixed", scaler=scaler())
    assert guard.policy == {"0": "fp32"}
    assert_identical(model.state_dict(), plain.state_dict())


def test_step_tells_a_dropped_update_from_a_cured_one():
    data = batches(6, loud=[1])
    data[LOUD][0][0, 0] = math.nan
    model, applied = train(guard := PrecisionGuard(), data, precision="16-mixed", scaler=scaler())
    assert (applied, guard.policy, is_finite(model)) == ([True] * 3 + [False] + [True] * 2, {"0": "fp32"}, True)


@pytest.mark.parametrize("kind", [PrecisionGuard, RangeMonitor])
def test_step_tells_a_skip_of_the_scaler_which_holds_for_all_optimizers(kind):
    scale = torch.amp.GradScaler(DEVICE, init_scale=2.0**19)
    model, applied = train(kind(), batches(12), precision="16-mixed", scaler=scale)
    assert (applied[0], applied[-1], is_finite(model)) == (False, True, True)
    assert scale.get_scale() == 2.0 ** (19 - applied.count(False))


def test_metrics_come_back_detached():
    model, optimizers = two()

    def compute_loss(batch):
        prediction = model(batch[0])
        return {"loss": F.mse_loss(prediction, batch[1]), "mean": prediction.mean(), "rows": len(prediction)}

    with PrecisionGuard().loop(model, optimizers) as loop:
        output = loop.backward(compute_loss, batch := next(on_device(batches())))
        assert (output["rows"], output["loss"].requires_grad, output["mean"].requires_grad) == (16, False, False)
        with pytest.raises(ValueError, match="mapping with that under 'loss'"):
            loop.backward(lambda batch: {"mean": model(batch[0]).mean()}, batch)


def gan(guard, data, generator, critic):
    """As the manual has it."""
    networks = nn.ModuleDict({"generator": generator, "critic": critic}).to(DEVICE)

    def critic_loss(batch):
        return (F.softplus(critic(generator(batch[0]).detach())) + F.softplus(-critic(batch[1]))).mean()

    def generator_loss(batch):
        return F.softplus(-critic(generator(batch[0]))).mean()

    with guard.loop(
        networks, [ADAM(critic.parameters()), ADAM(generator.parameters())], precision="16-mixed", scaler=scaler()
    ) as loop:
        for batch in on_device(data):
            loop.backward(critic_loss, batch)
            assert loop.step()
            critic.requires_grad_(False)
            loop.backward(generator_loss, batch)
            assert loop.step()
            critic.requires_grad_(True)
    return networks


def network(inputs, *more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 16), *more, nn.LayerNorm(16), nn.Linear(16, 1))


@pytest.mark.parametrize("culprit", ["generator.0", "critic.1"])
def test_a_gan_is_blamed_on_the_network_that_overflowed(culprit):
    is_generator, guard = culprit == "generator.0", PrecisionGuard()
    critic = network(1, Layer(lambda x: x * (1 if is_generator else 1e6)))
    assert is_finite(gan(guard, batches(loud=[LOUD] * is_generator), network(8), critic))
    assert ([incident.module for incident in guard.incidents], guard.policy) == ([culprit], {culprit: "fp32"})


def test_both_losses_of_a_gan_are_sampled_and_share_their_steps():
    sampled = []

    class Noting(nn.Linear):
        def forward(self, x):
            sampled.append((self.weight.requires_grad, nn.Module._call_impl.__module__.startswith("precision_guard")))
            return super().forward(x)

    gan(guard := PrecisionGuard(every_n_steps=4), batches(9), network(8), Noting(1, 1))
    assert {is_critics for is_critics, is_sampled in sampled[3:] if is_sampled} == {False, True}
    assert guard.state_dict()["loop"]["steps"] == 9


def test_a_loop_that_watched_no_step_says_so(console):
    with PrecisionGuard().loop(*two()):
        pass
    assert ["watched no step" in message and "attach" in message for message in console()] == [True]
