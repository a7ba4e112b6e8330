import copy
import json
import math
import os
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from examples.finetune_t5 import MODEL, FineTune, make_batches
from precision_guard import PrecisionAudit, PrecisionGuard, audit
from tests.diagnosis.test_visible_faults import residual
from tests.pretrained import GPT2, Pretrained, downloaded, sentences
from tests.training import Gan, Task, around, assert_identical, batches, events, fit, make_trainer

SGD = partial(torch.optim.SGD, lr=0.1)


def smooth(optimizer=SGD):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), optimizer)


def test_errors_equal_ones_worked_out_here():
    ((x, y),) = data = batches(1)
    rows = audit(smooth(), data).rows

    def step(net, x, y):
        loss = F.mse_loss(net(x), y)
        return loss.item(), torch.cat([g.flatten().double() for g in torch.autograd.grad(loss, list(net.parameters()))])

    loss, gradient = step(smooth().net, x, y)
    true = step(smooth().net.bfloat16(), x.bfloat16(), y.bfloat16())
    mixed = torch.autocast("cpu", torch.bfloat16)(step)(smooth().net, x, y)
    assert list(rows) == ["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true"]
    assert (rows["32-true"].loss_error, rows["32-true"].gradient_error) == (0, 0)
    for row, found in ((rows["bf16-true"], true), (rows["bf16-mixed"], mixed)):
        assert row.loss_error == pytest.approx(abs(found[0] - loss) / loss)
        assert row.gradient_error == pytest.approx(float((found[1] - gradient).norm() / gradient.norm()), rel=1e-4)
        assert row.step_time > 0


def test_random_draws_are_no_error_and_nothing_changes():
    module, data = Task(), batches()
    module.loss(data[0]).backward()
    shuffled = DataLoader(data, batch_size=None, shuffle=True, generator=torch.Generator().manual_seed(0))

    def state():
        gradients = [p.grad for p in module.parameters()]
        return copy.deepcopy(
            [module.state_dict(), gradients, torch.get_rng_state(), shuffled.generator.get_state(), data]
        )

    before = state()
    report = audit(module, shuffled, reference="fp64")
    assert_identical(state(), before)
    assert (report.noise_floor, report.batches, module.calls) == (0, 4, 0)
    assert 0 < report.rows["32-true"].gradient_error < 1e-5
    assert report.rows["16-mixed"].loss_error < 1e-3
    assert not report.rows["16-true"].finite
    assert "eps is too small" in report.rows["16-true"].problem


def test_a_failing_precision_comes_with_a_policy_that_the_guard_accepts():
    report = audit(around(residual), batches())
    row = report.rows["16-mixed"]
    assert (row.finite, row.policy, row.worst_layers[0]) == (False, {"net.1": "fp32"}, "net.1")
    assert math.isnan(row.loss_error)
    assert row.cured_loss_error < 0.01
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["rows"]["16-mixed"]["policy"] == row.policy
    assert "PrecisionGuard(policy={'net.1': 'fp32'})" in str(report)
    guard = PrecisionGuard(policy=row.policy)
    fit(around(residual), batches(), guard)
    assert guard.incidents == []


def test_a_cosine_in_true_fp16_is_finite_and_wrong():
    class Cosine(nn.Module):
        def forward(self, a, b):
            return (a * b).sum(-1) / ((a * a).sum(-1) * (b * b).sum(-1)).sqrt()

    class Similar(Task):
        def __init__(self):
            super().__init__(lambda: nn.Linear(8, 1024), SGD)
            self.cosine = Cosine()

        def loss(self, batch):
            embedded = 3 * self.net(batch[0])
            return 2 - self.cosine(embedded, embedded.detach() + batch[1]).mean()

    row = audit(Similar(), batches(), precisions=["16-true"]).rows["16-true"]
    assert (row.finite, row.worst_layers[0], row.policy) == (True, "cosine", {"cosine": "fp32"})
    assert row.gradient_error > 0.9 > 0.1 > row.cured_gradient_error


def test_the_recommendation_follows_the_figures(monkeypatch):
    report = audit(smooth(), batches())
    assert (report.recommended, "wins on precision" in report.reason) == ("16-mixed", True)
    report = audit(around(lambda x: (x + 3e4) / 3e4 + x), batches(), precisions=["16-mixed", "bf16-mixed"])
    assert "wins on range" not in report.reason  # No layer's output is large.
    loud = Task(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1)))
    report = audit(loud, [(1.5e4 * x, y) for x, y in batches()], precisions=["16-mixed", "bf16-mixed"])
    assert (report.recommended, "wins on range" in report.reason) == ("bf16-mixed", True)
    monkeypatch.setattr("precision_guard._numerics.formats.has_bf16", lambda device: False)
    report = audit(around(residual), batches())
    assert (report.recommended, "policy" in report.reason) == ("16-mixed", True)
    assert audit(smooth(), batches(), precisions=["bf16-mixed"]).recommended == "32-true"


def test_noise_is_traced_to_its_layer():
    report = audit(
        around(lambda x: x + 1e-12 * int.from_bytes(os.urandom(4), "big")), batches(), precisions=["32-true"]
    )
    assert (report.noise_floor > 0, report.noise_layer) == (True, "net.1")
    assert "use_deterministic_algorithms" in str(report)


class Silent(Task):
    training_step = pl.LightningModule.training_step


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"batches": 0}, "`batches`"),
        ({"precisions": ["fp16"]}, "`precisions`"),
        ({"precisions": []}, "`precisions`"),
        ({"reference": "fp16"}, "`reference`"),
        ({"module": nn.Linear(1, 1)}, "no LightningModule.*forward="),
        ({"module": Silent()}, "forward="),
        ({"forward": "logits"}, "`forward`"),
        ({"forward": lambda model, batch: "text"}, "no tensor"),
        ({"max_gradient_error": 5}, "0.01 for 1%"),
        ({"max_gradient_error": 0.01, "batches": 1}, "two batches"),
        ({"policy": {"nowhere": "fp32"}}, "no module of this model"),
        ({"module": Gan()}, "manually"),
        ({"dataloader": []}, "no batch"),
        ({"dataloader": 3}, "iterable"),
        ({"dataloader": [(torch.full((2, 8), math.nan), torch.ones(2, 1))]}, "precision is not the cause"),
    ],
)
def test_bad_input(arguments, text):
    with pytest.raises(ValueError, match=text):
        audit(**{"module": smooth(), "dataloader": batches(), **arguments})


def test_the_callback_sees_uncast_weights_and_leaves_the_fit_alone(console):
    callback = PrecisionAudit(batches=2, against_cpu=True)
    run = fit(smooth(), batches(), callback, precision="bf16-true", logger=TensorBoardLogger("."))
    assert_identical(run.state, fit(smooth(), batches(), precision="bf16-true").state)
    assert (
        callback.report.rows["bf16-true"].gradient_error == audit(smooth(), batches(2)).rows["bf16-true"].gradient_error
    )
    assert console() == [f"precision-guard: {callback.report}"]
    assert "by 0, which is ordinary" in console()[0]
    assert (
        b"| gradient error |"
        in events(run.trainer).Tensors("precision/audit/text_summary")[0].tensor_proto.string_val[0]
    )


class Normalising(pl.LightningDataModule):
    """Its raw inputs overflow fp16, and its hook brings them down."""

    def train_dataloader(self):
        return DataLoader([(1e6 * x, y) for x, y in batches()], batch_size=None)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] / 1e6, batch[1]


def test_the_transfer_hooks_of_a_datamodule_are_honoured():
    callback = PrecisionAudit(precisions=["16-mixed"])
    make_trainer(callback).fit(smooth(), datamodule=Normalising())
    for report in (callback.report, audit(smooth(), Normalising(), precisions=["16-mixed"])):
        assert (report.rows["16-mixed"].problem, report.recommended) == (None, "16-mixed")
    assert not audit(smooth(), Normalising().train_dataloader(), precisions=["16-mixed"]).rows["16-mixed"].finite


def test_an_audit_of_fp32_alone_says_nothing_against_16_bits():
    report = audit(smooth(), batches(), precisions=["32-true"])
    assert (report.recommended, report.reason) == ("32-true", "No 16-bit precision was audited.")


def test_a_callback_that_cannot_audit_says_so(console):
    assert fit(Gan(), batches(), PrecisionAudit()).model.calls == 8
    assert "manually" in console()[0]


@pytest.mark.pretrained
def test_distilgpt2():
    module = Pretrained(partial(downloaded, transformers.AutoModelForCausalLM, GPT2))
    report = audit(module, sentences(GPT2, 1), precisions=["16-mixed", "bf16-mixed", "bf16-true"])
    assert report.rows["bf16-true"].lost_updates > 0.9
    assert report.recommended in ("16-mixed", "bf16-mixed")
    assert report.rows["16-mixed"].gradient_error < report.rows["bf16-mixed"].gradient_error


@pytest.mark.pretrained
def test_flan_t5():
    downloaded(transformers.AutoModelForSeq2SeqLM, MODEL)
    row = audit(FineTune(), make_batches(1, 1), precisions=["16-mixed"]).rows["16-mixed"]
    assert not row.finite
    assert 0 < len(row.policy) <= 4
    assert row.cured_gradient_error < 0.1


def test_under_a_policy_of_bf16_the_headroom_is_that_of_bf16():
    row = audit(Task(), batches(1, loud=[0]), precisions=["16-mixed"], policy={"": "bf16"}).rows["16-mixed"]
    assert row.finite
    assert row.min_headroom > 100


def test_a_model_that_needs_its_given_policy_is_not_said_to_work_as_it_is():
    report = audit(Task(), batches(1, loud=[0]), precisions=["16-mixed"], policy={"net.0": "fp32"})
    assert report.reason.startswith("It works under the given policy")


def test_a_step_with_keyword_arguments():
    class Open(Task):
        def training_step(self, batch, **kwargs):
            return self.loss(batch)

    assert 0 < audit(Open(), batches(2), precisions=["bf16-mixed"]).rows["bf16-mixed"].gradient_error < 0.1


DRAWS = {
    "rand_like": lambda x: x + torch.rand_like(x),
    "randn": lambda x: x + torch.randn(x.shape, dtype=x.dtype),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5)[0, 0],
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_in_a_16_bit_type_are_no_error(name):
    for row in audit(around(DRAWS[name]), batches(2), precisions=["bf16-mixed", "bf16-true"]).rows.values():
        assert 0 < row.gradient_error < 0.03


def test_the_callback_takes_several_loaders():
    class Paired(Task):
        def loss(self, batch):
            return super().loss(batch["a"]) + super().loss(batch["b"])

    loaders = {name: DataLoader(batches(2, seed=seed), batch_size=None) for seed, name in enumerate("ab")}
    make_trainer(callback := PrecisionAudit(precisions=["bf16-mixed"])).fit(Paired(), loaders)
    assert (callback.report.batches, callback.report.rows["bf16-mixed"].finite) == (2, True)
