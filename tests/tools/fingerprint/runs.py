"""Small real runs that differ in one chosen way."""

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from precision_guard import Fingerprint
from tests.training import DEVICE, QUIET

WIDTH = 32


class Net(pl.LightningModule):
    def __init__(self, *, seed=0, optimizer=torch.optim.AdamW, options=None, **replaced):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.act = nn.Linear(8, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()
        self.drop, self.middle, self.head = nn.Identity(), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        for name, module in replaced.items():
            module.load_state_dict(getattr(self, name).state_dict(), strict=False)
            setattr(self, name, module)
        self.optimizer_class, self.options = optimizer, {"lr": 1e-2} | (options or {})

    def forward(self, x):
        return self.head(self.middle(self.drop(self.act(self.norm(self.first(x))))))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer_class(self.parameters(), **self.options)


class Halves(nn.Linear):
    """The same sums, added up in two halves."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        (x1, x2), (w1, w2) = x.chunk(2, -1), self.weight.chunk(2, -1)
        return nn.functional.linear(x2, w2, self.bias) + nn.functional.linear(x1, w1)


def batches(count=6):
    generator = torch.Generator().manual_seed(1)
    return [[torch.randn(16, 8, generator=generator), torch.randn(16, 2, generator=generator)] for _ in range(count)]


def fit(folder, model=None, data=None, *, seed=0, callbacks=(), ckpt_path=None, precision="32-true", **options):
    """Train with a Fingerprint in `folder`, or without one if that is None."""
    model = Net() if model is None else model
    chosen = {"plugins": [MixedPrecision(precision, DEVICE)]} if precision == "16-mixed" else {"precision": precision}
    callbacks = [*callbacks, *([] if folder is None else [Fingerprint(dirpath=folder)])]
    options = {"accelerator": DEVICE, "max_epochs": 1} | QUIET | chosen | options
    trainer = pl.Trainer(callbacks=callbacks, **options)
    pl.seed_everything(seed, verbose=False)
    trainer.fit(model, DataLoader(batches() if data is None else data, batch_size=None), ckpt_path=ckpt_path)
    return trainer


def found(comparison):
    return comparison.verdict, comparison.step, comparison.module
