"""Faults that begin late or hide in a sum, and what the overview says of a run without one."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import OverflowFallback, PrecisionGuard
from precision_guard._diagnosis.trends import LossJumps
from tests.diagnosis.test_outputs import BF16, random
from tests.reporting.test_overview import drawn  # noqa: F401 (a fixture)
from tests.training import ADAM, SGD, Task, around, assert_untouched, batches, fit, line_of


class Clock(Task):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(1, 16, bias=False), nn.Linear(16, 1)), ADAM)
        self.net[0].weight.requires_grad_(False).copy_(torch.arange(1, 17)[:, None] / 16)

    def loss(self, t):
        return (self.net[1](self.net[0](t).sin()).float() - t.sin()).square().mean() + 1e-3


def test_a_fault_that_begins_between_samples_is_found_within_a_few_steps():
    times = 5 * random(220, 128, 1)
    times[205:] *= 200
    fit(Clock(), list(times), guard := PrecisionGuard(every_n_steps=1000), **BF16)
    assert [(incident.step, incident.module) for incident in guard.incidents] == [(209, "net.0")]


def test_a_jump_that_fp32_has_too_is_only_marked(drawn):  # noqa: F811
    data = [(x, y + 9 * (step >= 40)) for step, (x, y) in enumerate(batches(50))]
    fit(Task(), data, guard := PrecisionGuard(), logger=TensorBoardLogger("."), **BF16)
    assert (guard.incidents, drawn[-1].verdict, drawn[-1].marks) == ([], "Healthy: no incidents", {"jump": (41,)})
    assert_untouched(Task, data, guard=PrecisionGuard(), **BF16)


def test_noise_and_single_spikes_are_no_jumps_and_a_rough_loss_costs_few_checks():
    noise = (1 + 0.3 * random(5000)).tolist()
    spiked = [loss + 50 * (step % 97 == 96) for step, loss in enumerate(noise)]
    rough = [loss + 50 * (step % 150 > 146) for step, loss in enumerate(noise)]
    counts = [sum(map(LossJumps().add, losses)) for losses in (noise, spiked, rough)]
    assert counts[:2] == [0, 0]
    assert 0 < counts[2] < 15


class Preferences(Task):
    """DPO. The log-probabilities of long answers are large, and their differences small."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64)), ADAM)
        self.reference = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 64)).requires_grad_(False)
        self.reference.load_state_dict(self.net.state_dict())

    def log_probability(self, model, tokens):
        logits = model(tokens[..., :-1])
        each = logits.float().log_softmax(-1).gather(-1, tokens[..., 1:, None]).squeeze(-1).to(logits.dtype)
        return each.sum(-1).float()

    def loss(self, pairs):
        ratios = self.log_probability(self.net, pairs) - self.log_probability(self.reference, pairs)
        return -F.logsigmoid(0.5 * (ratios[:, 0] - ratios[:, 1])).mean()


def test_dpo_that_sums_its_log_probabilities_in_bf16():
    data = list(torch.randint(64, (12, 8, 2, 400), generator=torch.Generator().manual_seed(0)))
    run = fit(Preferences(), data, guard := PrecisionGuard(), **BF16)
    assert [(i.kind, i.op, i.action) for i in guard.incidents] == [("silent_error", "sum", "promoted")]
    assert line_of(guard.incidents[0]) == "return each.sum(-1).float()"
    assert guard.policy == {"": "own-fp32"}
    assert run.trainer.callback_metrics["precision/gradient_error"] < 0.05


def overview_of(drawn, model, guard, **arguments):  # noqa: F811
    fit(model, batches(6), guard, logger=TensorBoardLogger("."), **BF16 | arguments)
    assert guard.incidents == []
    return drawn[-1]


def test_a_healthy_verdict_says_what_was_compared(drawn):  # noqa: F811
    found = overview_of(drawn, around(torch.tanh), PrecisionGuard())
    assert (found.verdict, found.tone, len(found.notes)) == ("Healthy: no incidents", "good", 1)
    assert found.notes[0].startswith("Compared with fp32 2 times, last at step 4 (gradient error 0.")


def through_numpy(x):
    x = x.clone()
    x.detach().view(torch.int16).cpu().numpy()[:] += 200
    return x


@pytest.mark.parametrize(
    ("function", "guard", "verdict", "reason"),
    [
        (through_numpy, PrecisionGuard, "partly checked", "outside torch at or just after"),
        (torch.tanh, OverflowFallback, "not compared with fp32", "these options"),
    ],
)
def test_a_run_that_could_not_be_compared_is_not_called_healthy(drawn, function, guard, verdict, reason):  # noqa: F811
    found = overview_of(drawn, around(function), guard())
    assert (found.verdict, found.tone) == (f"No incidents, {verdict}", "watch")
    assert (found.notes[-1].startswith("Not checked"), reason in found.notes[-1]) == (True, True)


def test_a_large_error_without_a_cheap_cure_is_shown_and_is_no_incident(drawn):  # noqa: F811
    class Chaotic(Task):
        def loss(self, batch):
            hidden = self.net[0](batch[0])
            for _ in range(6):
                hidden = (4 * self.net[1](hidden)).sin()
            return (self.net[2](hidden).float() - batch[1]).square().mean()

    model = Chaotic(lambda: nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 1)), SGD)
    found = overview_of(drawn, model, PrecisionGuard(), max_steps=1)
    assert (found.verdict[:29], found.tone) == ("No incidents, gradient off by", "watch")
    assert "test_verdicts.py" in found.notes[1]
    in_bf16, in_fp16 = (float(text.rpartition(" ")[2].rstrip("%")) for text in (found.verdict, found.notes[1]))
    plain = Chaotic(lambda: nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64), nn.Linear(64, 1)), SGD)
    real = fit(plain, batches(1), PrecisionGuard()).trainer.callback_metrics["precision/gradient_error"]
    assert in_bf16 > 4 * in_fp16
    assert in_fp16 == pytest.approx(100 * float(real), rel=0.3)


def test_a_fault_that_is_only_warned_of_says_why():
    def rounding(x):
        """No promotion reaches an autocast that the code enters itself."""
        with torch.autocast(x.device.type, torch.bfloat16):
            return torch.nn.functional.linear(x + 1024, torch.eye(16, device=x.device)) - 1024

    def messages(**arguments):
        fit(around(rounding), batches(4), guard := PrecisionGuard(**arguments), precision="bf16-mixed")
        return [
            (incident.action, "No promotion cures it: with the whole" in incident.message)
            for incident in guard.incidents
        ]

    assert (messages(), messages(on_drift="warn")) == ([("warned", True)], [("warned", False)])
