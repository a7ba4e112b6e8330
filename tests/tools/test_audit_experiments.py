"""The audit's three questions: where the error comes from, what a budget costs, and whether a model serves."""

import copy
import json
import linecache
from functools import partial

import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from precision_guard import PrecisionAudit, PrecisionGuard, audit, promote
from tests.diagnosis.test_outputs import TIMES, random
from tests.diagnosis.test_verdicts import Clock
from tests.pretrained import TEXTS, downloaded
from tests.training import SGD, Task, batches, events, fit, net

BF16 = {"precisions": ["bf16-mixed"]}


class Block(nn.Linear):
    offset = 0

    def forward(self, h):
        inner = super().forward(h)
        shifted = (inner + self.offset) - self.offset
        return h + shifted.tanh() / 2


def deep(offsets, count=30):
    def layers():
        blocks = nn.Sequential(*(Block(8, 8) for _ in range(count)), nn.Linear(8, 1))
        for index, offset in offsets.items():
            blocks[index].offset = offset
        return blocks

    return Task(layers, SGD)


def row_of(module, data, **arguments):
    (row,) = audit(module, data, **BF16 | arguments).rows.values()
    return row


def test_the_modules_and_lines_that_cause_the_error_are_named_with_their_shares():
    report = audit(deep({7: 40, 21: 40}), batches(1), **BF16)
    row = report.rows["bf16-mixed"]
    assert set(row.worst_layers) == {"net.7", "net.21"}
    for source in row.error_sources:
        path, _, number = source.source.rpartition(":")
        assert "self.offset" in linecache.getline(path, int(number))
        left = row_of(deep({7: 40, 21: 40}), batches(1), policy={source.module: "fp32"}).gradient_error
        assert source.share == pytest.approx(1 - (left / row.gradient_error) ** 2, abs=0.1)
    assert "Most of the error comes from net." in str(report)
    assert json.loads(json.dumps(report.to_dict()))["rows"]["bf16-mixed"]["error_sources"][0]["share"] > 0.3


def test_an_error_that_is_spread_is_said_to_be():
    def layers():
        return nn.Sequential(nn.Linear(8, 64), *(Block(64, 64) for _ in range(40)))

    class Wide(Task):
        def loss(self, batch):
            return self.net(batch[0]).float().sin().mean()

    assert "spread over the whole model" in str(audit(Wide(layers, SGD), batches(1), **BF16))


def test_the_cheapest_policy_within_a_budget_holds_on_fresh_batches():
    model = partial(deep, {7: 100, 21: 200})
    report = audit(model(), batches(4), max_gradient_error=0.01, **BF16)
    row = report.rows["bf16-mixed"]
    assert row.gradient_error > 0.01 >= row.cured_gradient_error
    assert ({"net.7", "net.21"} <= row.policy.keys(), row.fp32_share < 0.15, row.policy_suffices) == (True, True, True)
    fresh = row_of(model(), batches(4, seed=5), policy=row.policy, max_gradient_error=0.01)
    assert (fresh.gradient_error <= 0.01, fresh.problem, fresh.policy) == (True, None, None)
    assert (row.trade[0].modules, row.trade[-1].fp32_share) == (0, row.fp32_share)
    assert [point.error for point in row.trade] == sorted((point.error for point in row.trade), reverse=True)
    assert ("arithmetic in fp32" in str(report), report.recommended) == (True, "bf16-mixed")
    fit(model(), batches(), guard := PrecisionGuard(policy=row.policy), precision="bf16-mixed")
    assert guard.incidents == []


def test_a_budget_that_no_policy_meets_is_a_problem():
    report = audit(deep({}, 2), batches(2), precisions=["bf16-true"], max_gradient_error=1e-5)
    assert "No policy was found" in report.rows["bf16-true"].problem
    assert (report.rows["bf16-true"].policy_suffices, report.recommended) == (False, "32-true")


def test_the_trade_is_a_picture_and_a_table_in_tensorboard():
    callback = PrecisionAudit(max_gradient_error=0.01, **BF16)
    found = events(
        fit(deep({2: 100}, 4), batches(4), callback, precision="32-true", logger=TensorBoardLogger(".")).trainer
    )
    assert found.Images("precision/audit_trade")[0].width > 500
    assert b"| arithmetic in fp32 |" in found.Tensors("precision/audit/text_summary")[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("count", [1, 3])
def test_nothing_works_as_it_is_with_a_large_error(count):
    report = audit(Clock(), TIMES[:count], precisions=["32-true", "bf16-mixed"])
    row = report.rows["bf16-mixed"]
    assert (row.gradient_error > 0.3, row.problem is None, "as it is" in report.reason) == (True, False, False)
    assert report.recommended == "32-true" or row.cured_gradient_error < 0.1


def test_a_policy_for_updates_counts():
    slow = partial(Task, net, partial(torch.optim.AdamW, lr=1e-5))
    lossy = row_of(slow(), batches(2), precisions=["bf16-true"])
    cured = row_of(slow(), batches(2), precisions=["bf16-true"], policy=lossy.policy)
    assert (lossy.lost_updates > 0.5, cured.lost_updates, cured.problem) == (True, 0, None)


def serves(model, precision, policy, call):
    """Its outputs, when it is served as the manual says."""
    dtype, served = torch.bfloat16 if "bf16" in precision else torch.float16, promote(copy.deepcopy(model), policy)
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled="mixed" in precision):
        return call(served.eval() if "mixed" in precision else served.to(dtype).eval(), dtype).float()


@pytest.mark.parametrize("precision", ["16-mixed", "16-true"])
def test_a_plain_model_serves_with_its_policy(precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16)), nn.Dropout(0.5), nn.Linear(16, 64))
    model[0][0].weight.data *= 1e5
    report = audit(model, list(random(2, 16, 8)), forward=lambda model, x: model(x), precisions=[precision])
    row, x = report.rows[precision], random(16, 8, seed=1)
    assert (row.finite, row.gradient_error, row.cured_output_error < 0.01, model.training) == (False, None, True, True)
    assert ("promote(model" in str(report), "output error" in str(report), "" in row.policy) == (True, True, False)
    found = serves(model, precision, row.policy, lambda m, dtype: m(x if "mixed" in precision else x.to(dtype)))
    assert (found - model.eval()(x)).norm() < 0.01 * found.norm()


def test_the_output_error_equals_one_worked_out_here():
    model, x = net().eval(), random(16, 8)
    rows = audit(model, [x], forward=lambda model, x: {"y": model(x), "sign": model(x) > 0}).rows
    true = model(x).detach()
    for precision in ("bf16-mixed", "16-true"):
        found = serves(model, precision, {}, lambda m, dtype, p=precision: m(x if "mixed" in p else x.to(dtype)))
        assert rows[precision].output_error == pytest.approx(float((found - true).norm() / true.norm()), rel=1e-4)
        assert rows[precision].problem is None


@pytest.mark.pretrained
def test_flan_t5_serves_in_fp16_only_with_its_policy():
    name = "google/flan-t5-small"
    model, tokenizer = (
        downloaded(transformers.AutoModelForSeq2SeqLM, name),
        downloaded(transformers.AutoTokenizer, name),
    )
    data = [dict(tokenizer(text, text_target=text, return_tensors="pt")) for text in TEXTS[:3]]
    report = audit(
        model, data[:2], forward=lambda model, batch: model(**batch).logits, precisions=["16-mixed", "16-true"]
    )

    def error(precision, policy, batch):
        true = model(**batch).logits.detach()
        found = serves(model, precision, policy, lambda served, _: served(**batch).logits)
        return float(((found - true).norm() / true.norm()).nan_to_num(nan=torch.inf))

    for precision, row in report.rows.items():
        assert (row.problem is None, row.policy_suffices, row.fp32_share < 0.5) == (False, True, True), row
        assert max(error(precision, {}, batch) for batch in data[:2]) > 0.05
        assert max(error(precision, row.policy, batch) for batch in data) < 0.05
        assert error(precision, row.policy, data[2]) < error(precision, {}, data[2]) / 2


@pytest.mark.pretrained
def test_half_the_error_of_minilm_costs_less_than_whole_blocks_in_order():
    from benchmarks.budget import compare

    found = compare()
    assert found["fresh error"] <= found["budget"]
    assert found["fresh error of as many blocks in order"] > found["budget"]
