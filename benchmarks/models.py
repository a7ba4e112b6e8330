"""The models that the benchmarks train."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

TOKENS = 256


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


def transformer(blocks: int, width: int, vocabulary: int = TOKENS) -> nn.Module:
    body = [Block(width) for _ in range(blocks)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *body, nn.LayerNorm(width), nn.Linear(width, vocabulary))


def convnet() -> nn.Module:
    layers: list[nn.Module] = []
    for channels in [3] + [48] * 6:
        layers += [nn.Conv2d(channels, 48, 3, padding=1, bias=False), nn.BatchNorm2d(48), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))


def tokens(*shape: int) -> tuple[Tensor, Tensor]:
    return torch.randint(TOKENS, shape), torch.randint(TOKENS, shape)


class Classifier(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self(batch[0]).flatten(0, -2), batch[1].flatten())
        self.log("loss", loss)
        return loss

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


class Everyday(Classifier):
    """With what real modules have beside their layers: hyperparameters, metrics, and attributes that each step sets."""

    def __init__(self, net: nn.Module, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        super().__init__(net)
        self.save_hyperparameters("lr", "betas")
        self.accuracy, self.mean_loss = MulticlassAccuracy(TOKENS, average="micro"), MeanMetric()
        self.tokens_seen, self.recent_losses = 0, deque[Tensor](maxlen=20)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        logits, targets = self(batch[0]).flatten(0, -2), batch[1].flatten()
        loss = F.cross_entropy(logits, targets)
        self.tokens_seen, self.last_predictions = self.tokens_seen + len(targets), logits.detach().argmax(-1)
        self.recent_losses.append(loss.detach())
        self.accuracy(self.last_predictions, targets)
        self.mean_loss.update(loss.detach())
        self.log("loss", loss, on_epoch=True, batch_size=len(targets))
        self.log_dict({"accuracy": self.accuracy, "tokens": float(self.tokens_seen)})
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **self.hparams)


class Data(LightningDataModule):
    def __init__(self, batches: list[tuple[Tensor, Tensor]], workers: int = 0) -> None:
        super().__init__()
        self.save_hyperparameters("workers")
        self.batches = batches

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.batches, batch_size=None, num_workers=self.hparams["workers"])


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    is_wide: bool = True
    """Whether its time goes into products, and not into the host's work for each layer."""
    is_everyday: bool = False
    """Whether it runs in `Everyday`, with a DataModule."""


class FirstFrame(nn.Module):
    """Reads a little of a large batch, so that a copy of the batch would show in the step's time."""

    def forward(self, video: Tensor) -> Tensor:
        return video[:, 0, :, ::8, ::8]


@cache
def videos() -> tuple[Tensor, Tensor]:
    """128 MiB."""
    return torch.randn(16, 16, 3, 208, 210), torch.randint(10, (16,))


WORKLOADS = {
    "transformer": Workload(lambda: transformer(4, 256), lambda: tokens(8, 64)),
    "convnet": Workload(convnet, lambda: (torch.randn(16, 3, 24, 24), torch.randint(10, (16,)))),
    "tiny": Workload(lambda: transformer(12, 16), lambda: tokens(2, 8), is_wide=False),
    "everyday": Workload(lambda: transformer(12, 16), lambda: tokens(2, 8), is_wide=False, is_everyday=True),
    "large-batch": Workload(lambda: nn.Sequential(FirstFrame(), *convnet()), videos),
    "gpt2-size": Workload(lambda: transformer(12, 768, 50257), lambda: tokens(4, 512)),
    "gpt2-size-x4": Workload(lambda: transformer(12, 768, 50257), lambda: tokens(8, 1024)),
    "tiny-x10": Workload(lambda: transformer(120, 16), lambda: tokens(2, 8), is_wide=False),
}
