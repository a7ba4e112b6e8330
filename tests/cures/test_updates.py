"""Updates in fp32."""

import copy
from functools import partial
from unittest import mock

import optimi
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from precision_guard import PrecisionGuard, apply_policy, audit
from tests.cures.updates.optimizers import Combined, exact_values, saved_states
from tests.training import DEVICE, Task, assert_identical, batches, fit, is_finite

ALL = {"": "fp32-updates"}


def gains():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 1))
    model[2].weight = model[0].weight
    return model


class Decaying(Task):
    def __init__(self, optimizer, gamma=0.99):
        super().__init__(gains, optimizer)
        self.gamma = gamma

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, self.gamma), "interval": "step"}
        ]


OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=1e-4, momentum=0.9),
    "adamw": partial(torch.optim.AdamW, lr=1e-4),
    "foreach": partial(torch.optim.AdamW, lr=1e-4, foreach=True),
    "fused": partial(torch.optim.AdamW, lr=1e-4, fused=True),
    "another library": partial(optimi.Lion, lr=1e-4, kahan_sum=False),
}


def exact_weights(run):
    return exact_values(run.model.parameters(), run.trainer.optimizers[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_move_as_fp32_ones_do(name):
    run = partial(fit, accumulate_grad_batches=2, gradient_clip_val=None if name == "fused" else 1.0)
    rounded = lambda: Decaying(OPTIMIZERS[name]).bfloat16()  # noqa: E731
    start = torch.cat([p.detach().float().flatten() for p in rounded().parameters()])
    true = exact_weights(run(rounded().float(), batches(40), precision="bf16-mixed")) - start

    def error(*callbacks):
        moved = exact_weights(run(rounded(), batches(40), *callbacks, precision="bf16-true")) - start
        return (moved - true).norm() / true.norm()

    assert error(PrecisionGuard(policy=ALL)) < 0.1 < 0.5 < error()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_they_do_so_too_once_the_guard_has_found_the_fault(name):
    def moved(model, *callbacks, precision):
        seen = []
        noting = LambdaCallback(
            on_train_batch_end=lambda trainer, *_: seen.append(exact_values(model.parameters(), trainer.optimizers[0]))
        )
        fit(model, batches(24), *callbacks, noting, precision=precision)
        return seen[-1] - seen[4]

    true = moved(Decaying(OPTIMIZERS[name]).bfloat16().float(), precision="bf16-mixed")
    cured = moved(Decaying(OPTIMIZERS[name]), PrecisionGuard(), precision="bf16-true")
    assert (cured - true).norm() < 0.15 * true.norm()


def test_a_short_run_shows_in_the_bf16_weights_themselves():
    """Its updates add up to a third of the distance between two bf16 values."""
    model = nn.ParameterList([torch.full((300, 300), 0.75, dtype=torch.bfloat16, device=DEVICE)])
    model[0].data[0, :3] = torch.tensor([0, torch.inf, -torch.inf])
    with PrecisionGuard().loop(model, torch.optim.Adam(model, 2e-5)) as loop:
        for _ in range(62):
            loop.backward(lambda _: model[0].flatten()[3:].float().sum(), None)
            loop.step()
    values = model[0].detach().flatten().float()
    assert values[:3].tolist() == [0, torch.inf, -torch.inf]
    assert (0.75 - values[3:]).mean().item() == pytest.approx(60 * 2e-5, rel=0.03)


def test_plain_sgd_equals_an_fp32_master_bit_for_bit():
    data = batches(10)
    run = fit(Task(gains, partial(torch.optim.SGD, lr=1e-5)), data, PrecisionGuard(policy=ALL), precision="bf16-true")
    model = Task(gains).net.to(DEVICE, torch.bfloat16)
    masters = [p.detach().float() for p in model.parameters()]
    for x, y in data:
        x, y = x.to(DEVICE, torch.bfloat16), y.to(DEVICE, torch.bfloat16)
        gradients = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
        for weight, master, gradient in zip(model.parameters(), masters, gradients, strict=True):
            weight.data.copy_(master.add_(gradient.float(), alpha=-1e-5))
    assert torch.equal(exact_weights(run), torch.cat([master.flatten() for master in masters]).cpu())


def test_only_the_tensors_that_need_it_pay_and_the_message_says_how_much():
    guard = PrecisionGuard()
    model = Task(
        lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 1, bias=False)), partial(torch.optim.Adam, lr=1e-3)
    )
    model.net[1].weight.data *= 0.01
    run = fit(model, batches(), guard, precision="bf16-true")
    assert guard.policy == {"net.0": "fp32-updates(weight)"}
    state = saved_states(run.trainer.optimizers[0]).values()
    held = sum(value.nbytes for one in state for key, value in one.items() if "precision_guard" in key)
    assert f"hold {held} bytes more" in guard.incidents[0].message
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert "step" not in vars(run.trainer.optimizers[0])


def test_a_whole_model_under_adamw_holds_10_bytes_a_parameter():
    run = fit(Task(gains, OPTIMIZERS["adamw"]), batches(2), PrecisionGuard(policy=ALL), precision="bf16-true")
    for weight, state in saved_states(run.trainer.optimizers[0]).items():
        assert sum(t.nbytes for t in (weight, weight.grad, *state.values()) if t.dim()) == 10 * weight.numel()


def test_the_cure_follows_a_learning_rate_that_decays():
    guard = PrecisionGuard(every_n_steps=5)
    fit(Decaying(partial(torch.optim.Adam, lr=0.05), gamma=0.8), batches(50), guard, precision="bf16-true")
    assert len(guard.incidents) > 1
    assert guard.incidents[0].step > 5
    assert set(guard.policy) == {"net.0", "net.1", "net.2", "net.3"}


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.full((8,), 3.0))

    def forward(self, x):
        self.offset += 1e-3
        return x + (self.offset - 3)


def nudged():
    return Task(lambda: nn.Sequential(Balanced(), nn.Linear(8, 1)), partial(torch.optim.SGD, lr=0.1))


def test_a_buffer_that_the_step_nudges():
    guard = PrecisionGuard()
    offset = fit(nudged(), batches(54), guard, precision="bf16-true").model.net[0].offset
    assert (offset.dtype, offset[0].item()) == (torch.bfloat16, torch.tensor(3.05).bfloat16().item())
    assert "bf16 buffer net.0.offset" in guard.incidents[0].message
    assert "weight" not in guard.incidents[0].message.splitlines()[0]


def test_a_buffer_that_loses_little_is_not_promoted_with_the_weights():
    class Running(Balanced):
        def forward(self, x):
            self.offset.lerp_(3 + x.detach().mean(0), 0.05)
            return x

    model = Task(
        lambda: nn.Sequential(Running(), nn.Linear(8, 64), nn.Linear(64, 1)), partial(torch.optim.Adam, lr=1e-5)
    )
    fit(model, batches(24), guard := PrecisionGuard(), precision="bf16-true")
    assert set(guard.policy) == {"net.1", "net.2"}


RESUMED = {
    "bf16": (lambda: Decaying(OPTIMIZERS["adamw"]), "bf16-true"),
    "bf16 under autocast": (lambda: Decaying(OPTIMIZERS["fused"]).bfloat16(), "bf16-mixed"),
    "fp16": (lambda: Decaying(partial(torch.optim.Adam, lr=1e-2, eps=1e-9)), "16-true"),
    "buffer": (nudged, "bf16-true"),
}


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_equals_one_that_never_stopped(name):
    model, precision = RESUMED[name]
    run = partial(fit, precision=precision, max_epochs=2)
    data = [(x / 100 if name == "fp16" else x, y / 1000 if name == "fp16" else y) for x, y in batches()]
    guard, saving = PrecisionGuard(), ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    whole = run(model(), data, guard, saving, enable_checkpointing=True)
    assert "fp32-updates" in str(guard.policy)
    resumed = run(model(), data, again := PrecisionGuard(), ckpt_path="epoch=0.ckpt")
    for part in ("model", "optimizers"):
        assert_identical(resumed.state[part], whole.state[part])
    assert again.state_dict() == guard.state_dict()
    assert PrecisionGuard(policy="policy.json").policy == PrecisionGuard(policy="epoch=0.ckpt").policy == guard.policy
    assert run(model(), data, ckpt_path="epoch=0.ckpt").trainer.global_step == 16
    with apply_policy(model(), guard.policy):
        pass


def test_a_plain_loop_is_cured_too():
    guard, model = PrecisionGuard(), gains()
    with guard.loop(model, OPTIMIZERS["adamw"](model.parameters()), precision="bf16-true") as loop:
        for batch in batches(60):
            loop.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]), batch)
            loop.step()
    assert (model[1].weight != 1).any()


def test_a_cure_that_does_not_fit_rounds_stochastically_and_resumes_so():
    guard, run = PrecisionGuard(), partial(fit, precision="bf16-true", max_epochs=2)
    model = partial(Task, gains, partial(torch.optim.AdamW, lr=5e-4))
    with mock.patch("precision_guard._model.memory.free_bytes", return_value=0):
        saving = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
        whole = run(model(), batches(20), guard, saving, enable_checkpointing=True)
    assert "fp32-updates" in guard.policy["net.1"]
    assert [(i.action, "stochastic rounding" in i.message) for i in guard.incidents[:2]] == [
        ("promoted", False),
        ("promoted", True),
    ]
    assert (whole.model.net[1].weight != 1).any()
    assert "precision_guard" not in str(whole.state["optimizers"])
    resumed = run(model(), batches(20), PrecisionGuard(), ckpt_path="epoch=0.ckpt")
    for part in ("model", "optimizers"):
        assert_identical(resumed.state[part], whole.state[part])


def wrapped_adam(weights, lr):
    return Combined(torch.optim.Adam(weights, lr))


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, partial(torch.optim.AdamW, foreach=True), torch.optim.RMSprop, wrapped_adam]
)
def test_an_epsilon_too_small_for_fp16_is_cured_by_default(optimizer):
    class Faint(Task):
        def loss(self, batch):
            return 0.01 * super().loss(batch)

    guard, model = PrecisionGuard(), partial(Faint, lambda: nn.Linear(8, 1), partial(optimizer, lr=1e-2))
    run, exact = fit(model(), batches(30), guard, precision="16-true"), fit(model(), batches(30), precision="32-true")
    assert [(i.step, i.kind, i.action) for i in guard.incidents] == [(0, "underflow", "promoted")]
    torch.testing.assert_close(run.model.net.weight.float(), exact.model.net.weight, rtol=0, atol=2e-3)


def test_a_fit_that_made_no_update_says_so(console):
    fit(Task(), batches(3), PrecisionGuard(on_overflow="skip"), precision="16-true")
    assert "NO UPDATE WAS MADE" in console()[-1]
    fit(Task(), batches(3, loud=[0]), PrecisionGuard(on_overflow="skip"))
    assert "NO UPDATE" not in console()[-1]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_advice_for_a_model_that_came_in_bf16_works(precision):
    model, guard = partial(Task, gains, OPTIMIZERS["adamw"]), PrecisionGuard(on_drift="warn")
    fit(model().bfloat16(), batches(), guard, precision=precision)
    message = guard.incidents[0].message
    assert ("load the model in fp32" in message, "on_drift='fallback'" in message) == (True, True)
    assert ("bf16-mixed" in message) == (precision != "bf16-mixed")
    fit(model(), batches(), advised := PrecisionGuard(), precision="bf16-mixed")
    assert advised.incidents == []


def test_fp16_weights_under_a_scaler_get_advice_first(console):
    with pytest.raises(ValueError, match="unscale FP16"):
        fit(model := Task().half(), batches(), PrecisionGuard())
    assert "Load the model in fp32" in console()[-1]
    assert is_finite(model)


def test_an_average_in_a_hook_is_reported_once_and_left_alone():
    class Averaged(Task):
        def __init__(self):
            super().__init__(lambda: nn.Linear(8, 1, bias=False), partial(torch.optim.SGD, lr=0.1))
            self.slow = copy.deepcopy(self.net).requires_grad_(False)
            self.slow.weight.fill_(0.75)

        def on_train_batch_end(self, *_):
            self.slow.weight.lerp_(self.net.weight.detach(), 0.001)

    guard = PrecisionGuard(every_n_steps=4)
    fit(Averaged(), batches(12), guard, precision="bf16-true")
    assert [(i.action, "cannot help" in i.message) for i in guard.incidents] == [("warned", True)]


class Rotary(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first = first
        self.register_buffer("frequencies", 0.7 ** torch.arange(1.0, 9), persistent=False)

    def forward(self, x):
        positions = torch.arange(self.first, self.first + 16, device=x.device)
        return x * (positions[:, None] * self.frequencies.float()).cos().to(x.dtype)


@pytest.mark.parametrize(("first", "is_harmed"), [(4000, True), (0, False)])
def test_a_buffer_that_the_cast_damages_is_named_when_that_harms(first, is_harmed):
    guard, model = PrecisionGuard(), lambda: Task(lambda: nn.Sequential(Rotary(first), nn.Linear(8, 1)))
    run = fit(model(), batches(3), guard, precision="bf16-true")
    assert_identical(run.state, fit(model(), batches(3), precision="bf16-true").state)
    found = [(i.kind, i.module, "damages the buffer net.0.frequencies" in i.message) for i in guard.incidents]
    assert found == [("silent_error", "net.0", True)] * is_harmed


def test_the_audit_judges_the_model_as_it_is():
    report = audit(Task(gains, OPTIMIZERS["adamw"]).bfloat16(), batches())
    row = report.rows["bf16-mixed"]
    assert row.lost_updates > 0.5 > 0.1 > row.cured_lost_updates
    assert (report.recommended, "needs its policy" in report.reason) == ("bf16-mixed", True)
    fit(
        Task(gains, OPTIMIZERS["adamw"]).bfloat16(),
        batches(),
        guard := PrecisionGuard(policy=row.policy),
        precision="bf16-mixed",
    )
    assert guard.incidents == []
    report = audit(Task(gains, OPTIMIZERS["adamw"]).half(), batches())
    assert "Attempting to unscale" in report.rows["16-mixed"].problem
    guard = PrecisionGuard(policy=report.rows[report.recommended].policy)
    assert is_finite(fit(Task(gains, OPTIMIZERS["adamw"]).half(), batches(), guard, precision=report.recommended).model)


def test_a_policy_that_names_a_missing_tensor_is_refused():
    with pytest.raises(ValueError, match="the tensor 'wieght' of 'net.0'"):  # noqa: RUF043
        fit(Task(), batches(), PrecisionGuard(policy={"net.0": "fp32-updates(wieght)"}))
