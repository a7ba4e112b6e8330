"""The cure beside everything else that touches a weight or an optimizer during a fit."""

import signal
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.nn.utils import parametrize, prune

from precision_guard import PrecisionGuard
from tests.cures.updates.optimizers import ALL, exact_values
from tests.training import Task, assert_identical, batches, fit, is_finite

run = partial(fit, precision="bf16-true")
ADAMW = partial(torch.optim.AdamW, lr=1e-4)


class Tuned(Task):
    def __init__(self, optimizer=ADAMW):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1)), optimizer)


def exact(fitted):
    return exact_values(fitted.model.parameters(), fitted.trainer.optimizers[0])


class Hook(pl.Callback):
    def __init__(self, batch, action):
        self.batch, self.action = batch, action

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.batch in (None, trainer.global_step):
            self.action(trainer, module)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_pruned_weights_stay_zero(precision):
    def mask_half(_, module):
        mask = torch.arange(8, device=module.device) % 2
        module.net[0].weight.data *= mask
        module.net[0].weight.register_hook(lambda gradient: gradient * mask)

    model = Tuned(partial(torch.optim.SGD, lr=1e-3))
    fit(model, batches(), PrecisionGuard(policy=ALL), Hook(4, mask_half), precision=precision)
    assert (is_finite(model), model.net[0].weight[:, ::2].any()) == (True, False)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_logits_that_are_pruned_to_minus_infinity_stay_so(precision):
    class Gated(Tuned):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.linspace(0.1, 0.25, 8))

        def loss(self, batch):
            return super().loss((8 * batch[0] * self.gate.softmax(0), batch[1]))

    pruning = Hook(4, lambda _, module: module.gate.data[:6].fill_(-torch.inf))
    fit(model := Gated(), batches(), guard := PrecisionGuard(policy=ALL), pruning, precision=precision)
    assert (model.gate[:6].tolist(), model.gate[6:].isfinite().all()) == ([-torch.inf] * 6, True)
    assert (guard.incidents, guard.state_dict()["dropped_steps"]) == ([], 0)


def test_a_mask_on_every_step_leaves_the_other_weights_their_digits():
    masking = Hook(None, lambda _, module: module.net[1].weight.detach().mul_(1))
    masked, plain = (run(Tuned(), batches(), PrecisionGuard(policy=ALL), *more) for more in ([masking], []))
    assert torch.equal(exact(masked), exact(plain))


@pytest.mark.parametrize(
    "rename",
    [
        partial(prune.identity, name="weight"),
        partial(parametrize.register_parametrization, tensor_name="weight", parametrization=nn.Identity()),
    ],
    ids=["pruned", "parametrized"],
)
def test_a_weight_that_is_renamed_keeps_its_cure(rename):
    renaming = Hook(2, lambda _, module: rename(module.net[1]))
    guard = partial(PrecisionGuard, policy={"net.1": "fp32-updates(weight)"}, shadow_layers=())
    renamed, plain = (run(Tuned(), batches(), guard(), *more, max_epochs=2) for more in ([renaming], []))
    assert torch.equal(exact(renamed).sort().values, exact(plain).sort().values)


def test_an_optimizers_hook_has_the_last_word():
    def clamp_after_steps(trainer, module):
        trainer.optimizers[0].register_step_post_hook(lambda *_: module.net[2].weight.data.clamp_(-0.125, 0.125))

    model = run(Tuned(), batches(), PrecisionGuard(policy=ALL), Hook(2, clamp_after_steps)).model
    assert model.net[2].weight.abs().max() == 0.125


@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_weight_averaging_that_starts_late():
    guard = PrecisionGuard(policy=ALL)
    fitted = run(Tuned(), batches(20), guard, StochasticWeightAveraging(1e-4, 2), max_epochs=4)
    assert (guard.policy, (fitted.model.net[1].weight != 1).any()) == (ALL, True)


@pytest.mark.parametrize("how", ["in its group", "in a new group", "in a new optimizer"])
def test_a_layer_that_is_thawed_late_is_cured_from_then_on(how):
    def thaw(trainer, module):
        module.net[1].requires_grad_(True)
        if how == "in a new group":
            trainer.optimizers[0].add_param_group({"params": module.net[1].parameters()})
        elif how == "in a new optimizer":
            trainer.strategy.setup_optimizers(trainer)

    model = Tuned(lambda weights: ADAMW([w for w in weights if w.requires_grad or how == "in its group"]))
    model.net[1].requires_grad_(False)
    fitted = run(model, batches(4), PrecisionGuard(policy=ALL), Hook(3, thaw))
    moved = exact_values([model.net[1].weight], fitted.trainer.optimizers[0]) - 1
    torch.testing.assert_close(moved.abs(), torch.full((8,), 1e-4), rtol=0.02, atol=0)


@pytest.mark.parametrize("what", ["weight", "layer"])
def test_the_cure_passes_to_a_weight_that_takes_anothers_place(what):
    def replace(trainer, module):
        if what == "layer":
            module.net[1] = nn.LayerNorm(8).to(module.net[1].weight)
        else:
            module.net[1].weight = nn.Parameter(torch.ones_like(module.net[1].weight))
        trainer.strategy.setup_optimizers(trainer)

    guard = PrecisionGuard(policy={"net.1": "fp32-updates(weight)"}, shadow_layers=())
    fitted = run(Tuned(), batches(6), guard, Hook(3, replace))
    assert (exact_values([fitted.model.net[1].weight], fitted.trainer.optimizers[0]) != 1).all()


def test_a_cured_weight_that_is_frozen_keeps_its_type():
    types = set()
    freezing = Hook(2, lambda _, module: module.net[1].requires_grad_(False))
    watching = Hook(None, lambda _, module: types.add(module.net[1].weight.dtype))
    run(Tuned(), batches(4), PrecisionGuard(policy={"net.1": "fp32-updates(weight)"}), freezing, watching, max_epochs=2)
    assert types == {torch.bfloat16}


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_a_checkpoint_from_a_signal_at_the_end_of_an_update_is_whole(precision):
    def save_on_signal(trainer, module):
        signal.signal(signal.SIGUSR1, lambda *_: trainer.save_checkpoint("signal.ckpt"))
        trainer.optimizers[0].register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))

    before = signal.getsignal(signal.SIGUSR1)
    try:
        fitted = fit(Tuned(), batches(4), PrecisionGuard(policy=ALL), Hook(3, save_on_signal), precision=precision)
    finally:
        signal.signal(signal.SIGUSR1, before)
    saved = torch.load("signal.ckpt", map_location="cpu")
    assert_identical(saved["state_dict"], fitted.state["model"])
    assert_identical(saved["optimizer_states"][0], fitted.trainer.optimizers[0].state_dict())


@pytest.mark.parametrize(("first", "second"), [("bf16-true", "16-true"), ("16-true", "bf16-true")])
def test_remainders_of_the_other_type_are_left_behind(first, second):
    fitted = fit(Tuned(), batches(), PrecisionGuard(policy=ALL), precision=first)
    fitted.trainer.save_checkpoint("last.ckpt")
    resumed = fit(Tuned(), batches(), PrecisionGuard(), precision=second, ckpt_path="last.ckpt", max_epochs=2)
    torch.testing.assert_close(exact(resumed), exact(fitted), rtol=2**-7, atol=5e-3)


def test_an_optimizer_without_a_cure_is_not_patched():
    seen = []
    looking = Hook(None, lambda trainer, _: seen.append("step" in vars(trainer.optimizers[0])))
    run(Tuned(partial(torch.optim.AdamW, lr=0.05)), batches(), PrecisionGuard(), looking)
    assert seen == [False] * 8


def test_lbfgs_is_left_as_it_is_and_the_policy_says_so():
    guard, model = PrecisionGuard(policy=ALL, shadow_layers=()), partial(Tuned, partial(torch.optim.LBFGS, max_iter=2))
    assert_identical(run(model(), batches(2), guard, max_epochs=2).state, run(model(), batches(2), max_epochs=2).state)
    assert (guard.policy, ["cannot reach 6" in incident.message for incident in guard.incidents]) == ({}, [True])


def test_manual_optimization_past_lightnings_wrapper():
    class Manual(Tuned):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()

    (model := Manual()).automatic_optimization = False
    manual, automatic = (run(module, batches(), PrecisionGuard(policy=ALL)) for module in (model, Tuned()))
    torch.testing.assert_close(exact(manual), exact(automatic), rtol=0, atol=1e-5)
    assert "step" not in vars(manual.trainer.optimizers[0])
