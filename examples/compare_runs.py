"""Three runs with one seed end with different weights. Which difference is a bug?

Run it with `python examples/compare_runs.py`. It takes a few seconds on a CPU.
"""

import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from precision_guard import Fingerprint, compare


class ReversedLinear(nn.Linear):
    """Adds the same products in the opposite order, as another kernel or device might."""

    def forward(self, x):
        return nn.functional.linear(x.flip(-1), self.weight.flip(-1), self.bias)


class Regressor(pl.LightningModule):
    def __init__(self, linear=nn.Linear, eps=1e-5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.LayerNorm(64, eps), nn.ReLU(), linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.mse_loss(self.head(self.net(x)), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-2)


def train(dirpath, **changes):
    pl.seed_everything(0, verbose=False)
    x = torch.randn(1024, 16)
    loader = DataLoader(TensorDataset(x, (x[:, :1] * x[:, 1:2]).sin()), batch_size=32, shuffle=True)
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=200,
        callbacks=[Fingerprint(dirpath=dirpath)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regressor(**changes), loader)
    return dirpath


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        baseline = train(Path(folder, "baseline"))
        reordered = train(Path(folder, "reordered"), linear=ReversedLinear)
        changed = train(Path(folder, "changed"), eps=1e-6)
        print(compare(baseline, reordered), compare(baseline, changed), sep=f"\n\n{'-' * 80}\n\n")
