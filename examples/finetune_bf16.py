"""A fine-tune whose updates round away, because its weights are in bf16, and its cure.

    python examples/finetune_bf16.py [--steps N]

SmolLM2 is loaded in bf16, as its checkpoint is stored, and reads Python's language reference. The recipe is common:
`bf16-mixed`, AdamW at 2e-5, a warm-up, a cosine schedule, accumulation and clipping.
"""

import argparse
import logging
import random
from collections.abc import Callable, Iterable
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

from precision_guard import PrecisionGuard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, MICRO_BATCHES, TOKENS, HELD_OUT = 40, 2, 48, 32
ADAMW = partial(torch.optim.AdamW, lr=2e-5)


class FineTune(LightningModule):
    def __init__(self, dtype: torch.dtype, optimizer: Callable[[Iterable[Tensor]], Any] = ADAMW) -> None:
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype).train()
        self.make_optimizer = optimizer

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        return self.model(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> Any:
        optimizer, steps = self.make_optimizer(self.parameters()), self.trainer.max_steps
        scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 5, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@cache
def passages() -> Tensor:
    """In a fixed random order. The first are held out."""
    text = " ".join(" ".join(sorted(set(topics.values()))).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    rows = list(tokens.split(TOKENS)[:-1])
    random.Random(0).shuffle(rows)
    return torch.stack(rows)


@torch.no_grad()
def held_out_loss(module: FineTune) -> float:
    return module.float().cpu().eval().training_step(passages()[:HELD_OUT], 0).item()


def train(module: FineTune, steps: int, *callbacks: Callback) -> FineTune:
    seed_everything(0, verbose=False)
    trainer = Trainer(
        precision="bf16-mixed",
        devices=1,
        callbacks=list(callbacks),
        max_steps=steps,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=1.0,
        default_root_dir="lightning_logs/finetune_bf16",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(passages()[HELD_OUT:]))
    return module


def compare(steps: int) -> dict[str, float]:
    """Prints a table. Returns each run's fall in the held-out loss, as a share of that with fp32 weights."""
    first = held_out_loss(FineTune(torch.float32))
    losses = {
        "fp32 weights": held_out_loss(train(FineTune(torch.float32), steps)),
        "bf16 weights": held_out_loss(train(FineTune(torch.bfloat16), steps)),
        "bf16, guarded": held_out_loss(train(FineTune(torch.bfloat16), steps, PrecisionGuard())),
    }
    shares = {name: (first - loss) / (first - losses["fp32 weights"]) for name, loss in losses.items()}
    print(f"\n{'':14}{'held-out loss':>14}{'progress':>10}\n{'before':14}{first:14.3f}")
    for name, loss in losses.items():
        print(f"{name:14}{loss:14.3f}{shares[name]:10.0%}")
    return shares


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    parser = argparse.ArgumentParser(description="Fine-tune with bf16 weights, without and with the guard.")
    parser.add_argument("--steps", type=int, default=STEPS)
    compare(parser.parse_args().steps)
