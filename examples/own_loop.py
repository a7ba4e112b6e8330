"""The guard in a loop of your own, with plain torch or with Lightning Fabric.

python examples/own_loop.py [--fabric]
"""

import sys

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import Tensor, nn

from precision_guard import PrecisionGuard

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model: nn.Module = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
inputs = torch.randn(100, 64, 8, device=device)
targets = inputs[..., :1].tanh()
inputs[60, 0] = 60000 * inputs[60, 0].sign()  # One sample in other units. It fits fp16, and its weighted sums do not.

if "--fabric" in sys.argv:
    # On a GPU, `Fabric(precision="16-mixed")` is enough. On a CPU, that would mean bf16.
    fabric = Fabric(accelerator=device, devices=1, plugins=MixedPrecision("16-mixed", device))
    model, optimizer = fabric.setup(model, optimizer)
    setting = {"fabric": fabric}
else:
    setting = {"precision": "16-mixed"}


def compute_loss(batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


guard = PrecisionGuard(dirpath="lightning_logs/own_loop")
with guard.loop(model, optimizer, **setting) as loop:
    for batch in zip(inputs, targets, strict=True):
        loss = loop.backward(compute_loss, batch)
        loop.step(max_norm=1.0)
print(f"Last loss {loss:.4f}, policy {guard.policy}")
