"""The audit's search for a policy that halves MiniLM's gradient error in bf16, beside whole blocks in order.

python benchmarks/budget.py
"""

import random
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from precision_guard import audit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES, PAIRS, TOKENS = 4, 8, 8


class Contrastive(LightningModule):
    """Each passage should be nearest to the one that follows it."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, add_pooling_layer=False)

    def training_step(self, pairs: Tensor, batch_idx: int) -> Tensor:
        first, second = F.normalize(self.model(pairs.flatten(0, 1)).last_hidden_state.mean(1)).chunk(2)
        return F.cross_entropy(20 * first @ second.T, torch.arange(len(first), device=self.device))


def make_batches() -> list[Tensor]:
    text = " ".join(" ".join(sorted(set(topics.values()))).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    pairs = random.Random(0).sample(tokens.split(2 * TOKENS)[:-1], 2 * BATCHES * PAIRS)
    return list(torch.stack(pairs).view(2 * BATCHES, PAIRS, 2, TOKENS).transpose(1, 2))


def compare() -> dict[str, float]:
    module, batches = Contrastive(), make_batches()
    seen, fresh = batches[:BATCHES], batches[BATCHES:]

    def error(data: list[Tensor], policy: dict[str, str]) -> float:
        return audit(module, data, precisions=["bf16-mixed"], policy=policy).rows["bf16-mixed"].gradient_error

    budget, began = error(seen, {}) / 2, time.perf_counter()
    report = audit(module, seen, precisions=["bf16-mixed"], max_gradient_error=budget)
    seconds, row = time.perf_counter() - began, report.rows["bf16-mixed"]
    print(report)
    # The blocks are alike and hold nearly all the arithmetic. The step's own code is cheap, so they get that too.
    blocks = [f"model.encoder.layer.{index}" for index in range(len(module.model.encoder.layer))]
    affordable = {"": "own-fp32"} | dict.fromkeys(blocks[: int(row.fp32_share * len(blocks))], "fp32")
    return {
        "budget": budget,
        "fresh error": error(fresh, row.policy),
        "fp32 share": row.fp32_share,
        "fresh error of as many blocks in order": error(fresh, affordable),
        "seconds": seconds,
    }


if __name__ == "__main__":
    for name, value in compare().items():
        print(f"{name}: {value:.3g}")
