"""The fine-tune of `finetune_bf16.py`, in the Trainer of transformers.

    python examples/finetune_trainer.py [--steps N]

SmolLM2 loads in bf16, as its checkpoint is stored. The guard is two lines: the import, and `attach`.
"""

import argparse
import random
import tempfile
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

from precision_guard import PrecisionGuard

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, TOKENS, HELD_OUT = 40, 48, 32


def passages() -> Tensor:
    """Of Python's language reference, in a fixed random order. The first are held out."""
    text = " ".join(" ".join(sorted(set(topics.values()))).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False)["input_ids"][0]
    rows = list(tokens.split(TOKENS)[:-1])
    random.Random(0).shuffle(rows)
    return torch.stack(rows)


def fine_tune(model: torch.nn.Module, rows: Tensor, steps: int, *, guarded: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            max_steps=steps,
            learning_rate=2e-5,
            lr_scheduler_type="cosine",
            warmup_steps=steps // 5,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
        trainer.remove_callback(PrinterCallback)
        if guarded:
            PrecisionGuard().attach(trainer)
        trainer.train()


def compare(steps: int) -> dict[str, float]:
    """Prints a table. Returns each run's fall in the held-out loss, as a share of that with fp32 weights."""
    rows, losses = passages(), {}
    for name in ("before", "fp32 weights", "bf16 weights", "bf16, guarded"):
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32 if "fp32" in name else "auto")
        if name != "before":
            fine_tune(model, rows[HELD_OUT:], steps, guarded="guarded" in name)
        scored = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)  # Without the Trainer's autocast.
        scored.load_state_dict(model.state_dict())
        with torch.no_grad():
            losses[name] = scored(rows[:HELD_OUT], labels=rows[:HELD_OUT]).loss.item()
    first = losses["before"]
    shares = {name: (first - loss) / (first - losses["fp32 weights"]) for name, loss in losses.items()}
    print(f"\n{'':14}{'held-out loss':>14}{'progress':>10}")
    for name, loss in losses.items():
        print(f"{name:14}{loss:14.3f}{shares[name]:10.0%}")
    return shares


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Fine-tune in the Trainer of transformers, without and with the guard."
    )
    parser.add_argument("--steps", type=int, default=STEPS)
    compare(parser.parse_args().steps)
