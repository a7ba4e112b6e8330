"""Hand-written loops, guarded and not."""

import contextlib

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision

from precision_guard import apply_policy
from tests.training import ADAM, DEVICE, Task, loader


def parts():
    model = Task().net.to(DEVICE)
    return model, ADAM(model.parameters())


def on_device(data):
    return ((x.to(DEVICE), y.to(DEVICE)) for x, y in loader(data))


def scaler():
    return torch.amp.GradScaler(DEVICE, init_scale=256.0)


def train(loop, model, data, window=1, max_norm=None):
    losses = []
    for index, batch in enumerate(on_device(data)):
        losses.append(loop.backward(lambda batch: F.mse_loss(model(batch[0]), batch[1]) / window, batch))
        if (index + 1) % window == 0:
            loop.step(max_norm=max_norm)
    return losses


def with_fabric(data, guard=None, *, policy_from=None, precision="16-mixed", window=2, **arguments):
    """Without a guard, the loop that Fabric's manual teaches."""
    mode = (
        {"plugins": MixedPrecision(precision, DEVICE, scaler())}
        if precision == "16-mixed"
        else {"precision": precision}
    )
    fabric = Fabric(accelerator=DEVICE, **mode, **{"devices": 1} | arguments)
    fabric.launch()
    model, optimizer = fabric.setup(*parts())
    with contextlib.ExitStack() as stack:
        if guard is not None:
            train(stack.enter_context(guard.loop(model, optimizer, fabric=fabric)), model, data, window, 0.5)
        for index, (x, y) in enumerate(() if guard else on_device(data)):
            if policy_from and policy_from[0] == index:
                stack.enter_context(apply_policy(model.module, policy_from[1]))
            fabric.backward(F.mse_loss(model(x), y) / window)
            if (index + 1) % window == 0:
                fabric.clip_gradients(model, optimizer, max_norm=0.5)
                optimizer.step()
                optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"], torch.get_rng_state()
