"""A LightningCLI run in real fp16 that overflows part-way.

    python examples/train.py fit --config examples/fp16.yaml --config examples/guard.yaml

The model learns to predict the next token of a cycle. One unit in its second block has the huge weights that
pretraining in bf16 can leave behind, and fires only for a rare token.
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from lightning.pytorch.cli import LightningCLI
from torch import Tensor, nn
from torch.utils.data import DataLoader

TOKENS, WIDTH = 64, 32
RARE = TOKENS - 1


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.act(self.up(self.norm(x))))


class NextToken(LightningModule):
    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__()
        self.lr = lr
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(3)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, TOKENS)
        with torch.no_grad():
            self.embed.weight[:, 0] = -5
            self.embed.weight[RARE, 0] = 30
            self.blocks[1].up.weight[0, 0] = 60
            self.blocks[1].down.weight[3, 0] = 400

    def training_step(self, tokens: Tensor, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.head(self.norm(self.blocks(self.embed(tokens)))), (tokens + 1) % TOKENS)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class Tokens(LightningDataModule):
    """Random tokens.

    Args:
        steps: Batches in an epoch.
        rare_from: The first batch that holds the rare token.
    """

    def __init__(self, steps: int = 300, rare_from: int = 120) -> None:
        super().__init__()
        self.tokens = torch.randint(RARE, (steps, 128))
        self.tokens[rare_from:, 0] = RARE

    def train_dataloader(self) -> DataLoader:
        return DataLoader(list(self.tokens), batch_size=None)


if __name__ == "__main__":
    trainer = LightningCLI(NextToken, Tokens, seed_everything_default=0, trainer_defaults={"max_epochs": 1}).trainer
    if trainer.logger is not None:
        tensorboard = shutil.which("tensorboard", path=Path(sys.executable).parent) or "tensorboard"
        print(f"\nTo look at the run:\n  {tensorboard} --logdir {trainer.log_dir}")
