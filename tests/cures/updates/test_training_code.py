"""What real training code does to weights and optimizers, under a guard with no arguments, against an fp32 twin."""

import copy

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import Lookahead
from tests.training import batches, fit

RATE = 5e-5


class Tune(pl.LightningModule):
    """Weights of 0.07 to 0.25 that bf16 holds exactly, and a rate whose updates they lose."""

    steps = 60

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(8, 64), nn.Linear(64, 32)
        for weight in self.parameters():
            weight.data = (weight.sign() * (0.07 + 0.18 * torch.rand_like(weight))).bfloat16().float()
        self.build()

    def build(self):
        pass

    def judged(self):
        return self.head.weight

    def loss(self, x, head=None):
        return ((head or self.head)(self.body(x).tanh()).float() - x.float().repeat(1, 4) - 1).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch[0])

    def configure_optimizers(self):
        return optim.AdamW(self.parameters(), RATE, weight_decay=0)


class ClippedOutOfPlace(Tune):
    def on_train_batch_end(self, *_):
        for weight in self.parameters():
            weight.data = weight.data.clamp(-1, 1)


class MaskedOutOfPlace(Tune):
    def build(self):
        self.register_buffer("mask", torch.rand(32, 64) < 0.8)
        self.on_train_batch_end()

    def on_train_batch_end(self, *_):
        self.head.weight.data = torch.where(self.mask, self.head.weight.data, 0)


class NormalizedOutOfPlace(Tune):
    def build(self):
        self.head.weight.data = F.normalize(self.head.weight.data).bfloat16().float()

    def on_train_batch_end(self, *_):
        self.head.weight.data = F.normalize(self.head.weight.data)


class ProjectedByTheOptimizer(Tune):
    def configure_optimizers(self):
        def project(*_):
            self.head.weight.data.copy_(self.head.weight.data.renorm(2, 0, 5))

        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(project)
        return optimizer


class ThroughAVector(Tune):
    """As federated averaging does."""

    def on_train_batch_end(self, *_):
        vector_to_parameters(parameters_to_vector(self.parameters()).detach(), self.parameters())


class TwoTasks(Tune):
    steps = 120

    def build(self):
        self.other = copy.deepcopy(self.head)

    def training_step(self, batch, batch_idx):
        return self.loss(batch[0], self.other if batch_idx % 2 else self.head)


class EveryFifthStep(Tune):
    """As a GAN's generator is trained, and past Lightning's wrappers."""

    steps = 300

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        return optim.Adam(self.body.parameters(), 1e-2), optim.Adam(self.head.parameters(), RATE)

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch[0]))
        self.optimizers(use_pl_optimizer=False)[batch_idx % 5 == 0].step()


class SharpnessAware(optim.Optimizer):
    def __init__(self, weights):
        self.inner = optim.AdamW(weights, RATE, weight_decay=0)
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def climb(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["before"] = weight.data.clone()
            weight.add_(0.02 * weight.grad / weight.grad.norm())

    def descend(self):
        for weight in self.param_groups[0]["params"]:
            weight.data = self.state[weight]["before"]
        self.inner.step()


class TwoPasses(Tune):
    """The wrapper's `step` is never called."""

    def build(self):
        self.automatic_optimization = False

    def configure_optimizers(self):
        return SharpnessAware(self.parameters())

    def training_step(self, batch, batch_idx):
        for move in (self.optimizers().climb, self.optimizers().descend):
            self.zero_grad()
            self.manual_backward(self.loss(batch[0]))
            move()


class ThereAndBack(Tune):
    """Sharpness-aware too, but it takes its step uphill back by subtracting it."""

    def build(self):
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch[0]))
        steps = {weight: 0.05 * weight.grad / weight.grad.norm() for weight in self.parameters()}
        for weight, step in steps.items():
            weight.data.add_(step)
        self.zero_grad()
        self.manual_backward(self.loss(batch[0]))
        for weight, step in steps.items():
            weight.data.sub_(step)
        self.optimizers().step()
        self.zero_grad()


class CastInMidRun(Tune):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 40:
            self.float().body.register_forward_pre_hook(lambda _, args: args[0].float())
            self.trainer.optimizers[0].state.clear()


class SlowWeights(Tune):
    def configure_optimizers(self):
        return Lookahead(list(self.parameters()))


class Sparse(Tune):
    """Of a large table, it uses rows that no even sample of its elements meets."""

    steps = 200

    def build(self):
        self.table = nn.Embedding(5000, 64, sparse=True, _weight=torch.full((5000, 64), 0.125))

    def judged(self):
        return self.table.weight

    def loss(self, x):
        return (self.head(self.table(torch.arange(4990, 5000, device=x.device))).float() - 1).square().mean()

    def configure_optimizers(self):
        return optim.SparseAdam(self.table.parameters(), RATE)


class SparseBesideDense(Sparse):
    def configure_optimizers(self):
        return optim.Adagrad([{"params": [self.table.weight], "lr": 2e-4}, {"params": [self.body.bias]}])


class Pruned(Tune):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 20:
            prune.custom_from_mask(self.head, "weight", torch.arange(64, device=self.device).expand(32, -1) > 7)
        if batch_idx == 40:
            prune.remove(self.head, "weight")

    def judged(self):
        return self.head.weight[:, 8:]


class WeightNormed(Tune):
    def build(self):
        parametrizations.weight_norm(self.head)

    def judged(self):
        return self.head.parametrizations.weight.original1


class MergedAdapters(Tune):
    """As ReLoRA does: every twenty steps the adapter is merged and made anew, and the optimizer's state is cleared."""

    def build(self):
        self.adapter = nn.Parameter(torch.zeros(32, 64))

    def loss(self, x):
        return super().loss(x, lambda hidden: self.head(hidden) + F.linear(hidden, self.adapter))

    def on_train_batch_end(self, *_):
        if self.global_step % 20 == 0:
            self.head.weight.data += self.adapter.data
            self.adapter.data.zero_()
            self.trainer.optimizers[0].state.clear()


class SwappedForItsAverage(Tune):
    """As an EMA is for evaluation."""

    def on_train_batch_end(self, *_):
        if self.global_step % 4 == 0:
            kept = copy.deepcopy(self.state_dict())
            self.load_state_dict({name: value / 2 for name, value in kept.items()})
            self.load_state_dict(kept)


class GrownInMidRun(Tune):
    """A new layer takes the old one's place and name, as when a vocabulary grows."""

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 20:
            self.head = copy.deepcopy(self.head)
            self.trainer.strategy.setup_optimizers(self.trainer)


class WithMuon(Tune):
    def configure_optimizers(self):
        return optim.Muon([self.head.weight], 5e-4, weight_decay=0)


class ScheduleFree(Tune):
    steps = 120

    def configure_optimizers(self):
        import schedulefree

        optimizer = schedulefree.AdamWScheduleFree(self.parameters(), RATE)
        optimizer.train()
        return optimizer


HABITS = [
    ClippedOutOfPlace,
    MaskedOutOfPlace,
    NormalizedOutOfPlace,
    ProjectedByTheOptimizer,
    ThroughAVector,
    TwoTasks,
    EveryFifthStep,
    TwoPasses,
    ThereAndBack,
    CastInMidRun,
    SlowWeights,
    Sparse,
    SparseBesideDense,
    Pruned,
    WeightNormed,
    MergedAdapters,
    SwappedForItsAverage,
    GrownInMidRun,
    WithMuon,
    pytest.param(ScheduleFree, marks=pytest.mark.integration),
]


def progress(kind, *guards):
    """For each list of callbacks, the share of an fp32 weight's way that a bf16 one goes."""

    def moved(callbacks, precision):
        end = fit(kind(), batches(kind.steps), *callbacks, precision=precision).model.judged()
        return (end.float() - kind().judged()).detach().flatten()

    true = moved([], "32-true")
    return [float(moved(callbacks, "bf16-true") @ true / (true @ true)) for callbacks in guards]


@pytest.mark.parametrize("kind", HABITS)
def test_the_weights_make_the_progress_of_fp32_ones(kind):
    plain, guarded = progress(kind, [], [guard := PrecisionGuard()])
    assert plain < 0.6
    assert 0.85 < guarded < 1.1
    assert {incident.action for incident in guard.incidents} == {"promoted"}
