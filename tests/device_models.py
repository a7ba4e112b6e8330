"""Models that run both on the simulated accelerator and on CUDA, where they are wider."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.training import SGD, Layer, Task


def deep(rows, width=8):
    """Activations fill the memory."""

    def model():
        spread, gather = Layer(lambda x: x.repeat(rows // 16, 1)), Layer(lambda x: x.view(-1, 16, 1).mean(0))
        layers = [layer for _ in range(12) for layer in (nn.Linear(width, width), nn.GELU())]
        return nn.Sequential(nn.Linear(8, width), nn.LayerNorm(width), spread, *layers, nn.Linear(width, 1), gather)

    return Task(model, SGD)


class Difference(Task):
    """Its first layer subtracts two large inputs, for which neither 16 bits nor TF32 have the digits."""

    def __init__(self, inputs=8, outputs=1):
        super().__init__(lambda: nn.Sequential(nn.Linear(inputs, outputs, bias=False), nn.Linear(outputs, 1)), SGD)
        self.net[0].weight.requires_grad_(False).copy_(torch.tensor([1.0, -1] + [0] * (inputs - 2)))

    def loss(self, batch):
        x = batch[0]
        with torch.backends.cudnn.flags(enabled=False):  # It reads the older switches.
            return F.mse_loss(self.net(12000 + x), x[:, :1] - x[:, 1:2])

    def first_error(self, x):
        return (self.net[0](12000 + x) - (x[:, :1] - x[:, 1:2])).abs().max().item()
