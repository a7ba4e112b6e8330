"""Evaluation is compared with fp32 too: what it returns, logs, adds to a metric or keeps."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import transformers
from torch import nn

from precision_guard import DriftMonitor, PrecisionGuard
from tests.adapters.lightning.test_evaluation import evaluate
from tests.training import Evaluated, assert_identical, batches, fit, line_of, loader, make_trainer

BF16 = {"precision": "bf16-mixed"}


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Clock(Evaluated):
    """Sines of timestamps, whose phases bf16 cannot hold."""

    def __init__(self, finish=lambda self, y: y):
        super().__init__(lambda: nn.ModuleList([nn.Linear(1, 16), nn.Linear(16, 256), nn.Linear(256, 1)]))
        self.finish, self.kept = finish, []

    def predict_step(self, t, batch_idx):
        phases = self.net[0](t)
        return self.finish(self, self.net[2](self.net[1](phases.sin())).float())


TIMES = list(2000 * random(3, 64, 1))
WAYS_OUT = {
    "tensor": lambda self, y: y,
    "array": lambda self, y: y.cpu().numpy() * 1,
    "numbers": lambda self, y: {"y": y.tolist()},
    "kept": lambda self, y: self.kept.append({"y": y}),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_predictions_that_rounding_spoils_are_cured_from_the_first_batch(way):
    def predictions(*guard, precision="bf16-mixed"):
        found = evaluate("predict", model := Clock(WAYS_OUT[way]), TIMES, *guard, precision=precision)
        return torch.cat([torch.as_tensor(y["y"] if isinstance(y, dict) else y).cpu() for y in model.kept or found])

    true, guard = predictions(precision="32-true"), PrecisionGuard()
    plain, guarded = ((found - true).norm() / true.norm() for found in (predictions(), predictions(guard)))
    assert plain > 0.5 > 0.03 > guarded
    assert guard.policy == {"net.0": "fp32"}
    assert [(i.kind, i.module, i.action) for i in guard.incidents] == [("silent_error", "net.0", "promoted")]
    assert "spoils the results" in guard.incidents[0].message


def test_a_monitor_reports_them_and_changes_nothing():
    found = evaluate("predict", Clock(), TIMES, monitor := DriftMonitor(), **BF16)
    assert_identical(found, evaluate("predict", Clock(), TIMES, **BF16))
    assert [incident.action for incident in monitor.incidents] == ["warned"]
    assert "cures it" in monitor.incidents[0].message


def test_a_cure_that_was_not_tried_is_not_said_to_cure():
    evaluate("predict", Clock(), TIMES, guard := PrecisionGuard(on_drift="warn", replay=False), **BF16)
    assert "should cure it, which was not tried" in guard.incidents[0].message


def test_a_batch_that_its_cast_damages_is_named():
    guard = PrecisionGuard(policy={"": "fp32"})
    evaluate("predict", Clock(), TIMES, guard, precision="bf16-true")
    assert ["the cast to bf16 damages batch" in incident.message for incident in guard.incidents] == [True]


class Retriever(Evaluated):
    """Its embeddings share a direction, so their similarities are all near 1, and tie in bf16."""

    def __init__(self, count):
        super().__init__(lambda: nn.Linear(32, 64))
        self.net.bias.data += 24
        self.count, self.hits = count, torchmetrics.Accuracy("multiclass", num_classes=64)

    def validation_step(self, documents, batch_idx):
        embeddings = F.normalize(self.net(documents).float(), dim=1)
        scores = embeddings.to(self.dtype) @ embeddings.to(self.dtype).T
        self.log("metric", self.count(self, scores.argmax(1), torch.arange(64, device=self.device)), batch_size=64)


def in_a_metric(self, found, true):
    self.hits.update(found, true)
    return self.hits


COUNTS = {
    "misses": lambda self, found, true: (found != true).float().mean(),
    "number": lambda self, found, true: (found == true).sum().item() / 64,
    "metric": in_a_metric,
}


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("count", COUNTS)
def test_a_metric_whose_scores_tie_is_cured(count, precision):
    def metric(*guard, precision=precision):
        data = list(random(3, 64, 32))
        return evaluate("validate", Retriever(COUNTS[count]), data, *guard, precision=precision)[0]["metric"]

    true, guard = metric(precision="32-true"), PrecisionGuard()
    assert abs(metric() - true) > 0.8
    assert metric(guard) == true
    assert "embeddings" in line_of(guard.incidents[0])


def test_a_promoted_result_stays_wide_for_the_code_that_needs_it():
    class Phases(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.after = nn.Linear(1, 16), nn.Linear(16, 512)
            self.linear.weight.data *= 1000

        def forward(self, t):
            return self.after(self.linear(t).sin())

    def predictions(guard):
        model, data = Evaluated(lambda: nn.Sequential(Phases(), nn.Linear(512, 1))), batches(2, shape=(64, 1))
        return torch.cat(evaluate("predict", model, data, guard, precision="bf16-true")).float()

    true, guard = predictions(PrecisionGuard(policy={"": "fp32"})), PrecisionGuard()
    assert (predictions(guard) - true).norm() < 0.03 * true.norm()
    assert guard.policy == {"net.0.linear": "fp32", "net.0": "own-fp32"}


class Classifier(Evaluated):
    """Untrained, so its classes are close, and a few of them flip."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 200)))

    def validation_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.log("first", (logits.argmax(1) % 2).float().mean(), batch_size=1)
        self.log("zero", (logits - logits.mean(0)).float().mean(), batch_size=256)
        return logits.argmax(1), logits.topk(3).indices, logits > 0


@pytest.mark.parametrize("rows", [2, 32])
def test_near_ties_that_flip_are_no_fault(rows, console):
    data, guard = batches(150, shape=(rows, 8)), PrecisionGuard(every_n_steps=1)
    plain, exact = Classifier(), Classifier()
    with torch.autocast("cpu", torch.bfloat16):
        narrow = [plain.net(x).topk(3).indices for x, _ in data]
    flipped = [b for b, found in zip(data, narrow, strict=True) if not found.equal(exact.net(b[0]).topk(3).indices)]
    assert len(flipped) > 10
    for batch in flipped[:25]:
        evaluate("validate", Classifier(), [batch], guard, **BF16)
    assert (guard.incidents, console()) == ([], [])


@pytest.mark.parametrize("samples", [False, True])
def test_generated_text_is_no_fault(samples, console):
    class Writer(Evaluated):
        def predict_step(self, tokens, batch_idx):
            return self.net.generate(tokens, max_new_tokens=12, do_sample=samples, top_k=8, pad_token_id=0)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config, data = transformers.LlamaConfig(vocab_size=300, **sizes), list((50 * random(2, 8, 4)).abs().long())
    runs = ([], [guard := PrecisionGuard()])
    model = lambda: Writer(lambda: transformers.LlamaForCausalLM(config))  # noqa: E731
    assert_identical(*(evaluate("predict", model(), data, *callbacks, **BF16) for callbacks in runs))
    assert (guard.incidents, console()) == ([], [])


def test_a_fault_of_evaluation_leaves_the_training_alone():
    class Both(Clock):
        def loss(self, batch):
            return self.net[2](self.net[1](self.net[0](batch[1]).sin())).square().mean()

        def validation_step(self, t, batch_idx):
            return self.predict_step(t, batch_idx)

    arguments = BF16 | {"validation": TIMES, "max_epochs": 2}
    guarded = fit(Both(), batches(4), guard := PrecisionGuard(), **arguments)
    assert_identical(guarded.state, fit(Both(), batches(4), **arguments).state)
    assert (guard.policy, guarded.trainer.callback_metrics["precision/promoted_layers"]) == ({"net.0": "fp32"}, 0)


EINSUMS = {
    "of one type": lambda x: torch.einsum("ij,kj->ik", x, x),
    "of two types": lambda x: torch.einsum("ij,jk->ik", (x @ x.T).float().softmax(-1), x.half()),
}


@pytest.mark.parametrize("name", EINSUMS)
def test_a_composite_operator_in_a_prediction_is_left_alone_and_an_overflow_beside_it_is_cured(name):
    class Predicting(Evaluated):
        def predict_step(self, batch, batch_idx):
            return EINSUMS[name](batch[0].clamp(-1, 1)), self.net(batch[0])

    def predictions(loud, *callbacks):
        return make_trainer(*callbacks).predict(Predicting(), loader(batches(2, loud=loud)))

    assert_identical(predictions([], guard := PrecisionGuard()), predictions([]))
    assert guard.incidents == []
    cured = predictions([1], guard)
    assert ([incident.module for incident in guard.incidents], guard.policy) == (
        ["net.0"],
        {"net.0": "fp32", "net.4": "fp32"},
    )
    assert_identical(cured[1][0], predictions([1])[1][0])
