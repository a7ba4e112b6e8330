"""Fine-tune flan-t5-small in fp16, without and with the guard.

    python examples/finetune_t5.py [--steps N]

The task is to name the last word of a list. fp16 is slow on a CPU, so the default there is a few steps.
"""

import argparse
import random

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.plugins import MixedPrecision
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from precision_guard import PrecisionGuard

MODEL = "google/flan-t5-small"
WORDS = ["apple", "river", "stone", "cloud", "horse", "bread", "light", "paper", "music", "table"]


class FineTune(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32).train()
        self.losses: list[float] = []

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return self.model(**batch).loss

    def validation_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]))

    def on_train_batch_end(self, outputs: dict[str, Tensor], batch: dict[str, Tensor], batch_idx: int) -> None:
        self.losses.append(outputs["loss"].item())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


def make_batches(steps: int, size: int) -> list[dict[str, Tensor]]:
    tokenizer, generator = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    batches = []
    for _ in range(steps):
        lists = [generator.sample(WORDS, 4) for _ in range(size)]
        prompts, answers = [f"pick: {' '.join(words)}" for words in lists], [words[-1] for words in lists]
        batches.append(dict(tokenizer(prompts, text_target=answers, padding=True, return_tensors="pt")))
    return batches


def train(batches: list[dict[str, Tensor]], device: str, *callbacks: Callback) -> list[float]:
    seed_everything(0, verbose=False)
    # The default scale of 65536 would spend the first steps of so short a run on finding its level.
    fp16 = MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=256.0))
    trainer = Trainer(
        accelerator=device,
        devices=1,
        plugins=[fp16],
        callbacks=list(callbacks),
        max_epochs=1,
        limit_val_batches=0,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    module = FineTune()
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return module.losses


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description="Fine-tune flan-t5-small in fp16, without and with the guard.")
    parser.add_argument("--steps", type=int, default=100 if device == "cuda" else 8)
    batches, guard = make_batches(parser.parse_args().steps, 32 if device == "cuda" else 4), PrecisionGuard()
    curves = train(batches, device), train(batches, device, guard)
    print("\nstep  unguarded  guarded")
    for step, (unguarded, guarded) in enumerate(zip(*curves, strict=True)):
        print(f"{step:4}  {unguarded:9.3f}  {guarded:7.3f}")
    print("policy:", guard.policy)
