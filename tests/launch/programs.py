"""Programs that know nothing of the guard, and the command that runs them under it."""

import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUN = [sys.executable, "-m", "precision_guard", "run"]

_MODEL = """
import torch
torch.manual_seed(0)
data = torch.randn(8, 16, 8)
data[2:4] *= 500
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 1))
net[0].weight.data *= 1000
"""
LIGHTNING = f"""{_MODEL}
import NAMESPACE as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net
    def training_step(self, x, i):
        return (self.net(x).float() - 1).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-2)
plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))
trainer = pl.Trainer(max_epochs=1, plugins=[plugin], accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Model(), torch.utils.data.DataLoader(data, batch_size=None))
"""
TRANSFORMERS = f"""{_MODEL}
import transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return {{"loss": (self.net(x).float() - 1).square().mean()}}
options = transformers.TrainingArguments(".", use_cpu=True, per_device_train_batch_size=1, save_strategy="no")
trainer = transformers.Trainer(Model(), options, train_dataset=[{{"x": x}} for x in data])
trainer.train()
"""


def environment(**more):
    return os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"} | more


def script(text):
    Path("train.py").write_text(text)
    return "train.py"


def policy_of(done, folder="."):
    assert (done.returncode, "nothing was guarded" in done.stderr) == (0, False), done.stderr
    return json.loads(Path(folder, "policy.json").read_text())["policy"]
