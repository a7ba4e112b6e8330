"""Optimizers as people write them, and a way to step one on given gradients."""

import tempfile

import torch
from torch import nn

from precision_guard import PrecisionGuard
from precision_guard._model.optimizers import owners, weights_of
from tests.training import DEVICE

ALL = {"": "fp32-updates"}


def local(tensor):
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def exact_value(tensor, state, name="weight"):
    """Read as `docs/formats.md` describes the format."""
    wide, entry = local(tensor).float().cpu(), state.get(f"precision_guard.{name}.remainder")
    if entry is None:
        return wide
    entry = local(entry).cpu().contiguous()
    if tensor.dtype is torch.float16:
        return wide + entry.view(torch.float32)[..., 0]
    return (wide.view(torch.int32) + entry.view(torch.int16)[..., 0] * (wide / wide == 1)).view(torch.float32)


def saved_states(optimizer):
    """By weight, from the `state_dict()` of each innermost optimizer."""
    found = {}
    for owner in set(owners(optimizer).values()):
        states = owner.state_dict()["state"]
        found |= {weight: states.get(index, {}) for index, weight in enumerate(weights_of(owner))}
    return found


def exact_values(weights, optimizer):
    states = saved_states(optimizer)
    return torch.cat([exact_value(weight, states.get(weight, {})).flatten() for weight in weights])


def weights(dtype, shapes=((48, 96), (7, 5))):
    generator = torch.Generator().manual_seed(0)
    values = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    return nn.ParameterList(value.bfloat16().half().to(DEVICE, dtype) for value in values)


def train(model, optimizer, guard=None, steps=range(12), scale=1.0):
    """Each step's gradients are the same for any weights, and both 16-bit types hold them."""

    def loss(step):
        total = 0
        for index, weight in enumerate(model):
            drift, noise = (
                torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)) for seed in (index, step + 99)
            )
            total += (weight.float() * (scale * (drift + noise)).bfloat16().half().float().to(DEVICE)).sum()
        return total

    if guard is None:
        for step in steps:
            loss(step).backward()
            optimizer.step()
            optimizer.zero_grad()
        return
    with guard.loop(model, optimizer) as loop:
        for step in steps:
            loop.backward(loss, step)
            loop.step()


def cure(**arguments):
    return PrecisionGuard(policy=ALL, dirpath=tempfile.mkdtemp(dir="."), **arguments)


def error_of(make, guard, dtype=torch.bfloat16, make_weights=weights, after=0, **arguments):
    """Of the distance that 16-bit weights move `after` some steps, against fp32 ones under the same optimizer."""
    moved = []
    for kind, using in ((torch.float32, None), (dtype, guard)):
        model = make_weights(kind)
        optimizer = make(list(model))
        if after:
            train(model, optimizer, using, range(after))
        start = exact_values(model, optimizer)
        train(model, optimizer, using, **arguments)
        assert {weight.dtype for weight in model} == {kind}
        moved.append(exact_values(model, optimizer) - start)
    return float((moved[1] - moved[0]).norm() / moved[0].norm())


class Handwritten(torch.optim.Optimizer):
    """`write` gets a weight, the step that it is to take, and its state."""

    def __init__(self, weights, write, lr=2e-5):
        super().__init__(weights, {"lr": lr})
        self.write = write

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.write(weight, -group["lr"] * weight.grad.sign(), self.state[weight])
        return loss


def unseen(weight, step, _):
    """As an extension's kernel does."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        weight.data.add_(step)


def stochastic(weight, step, _):
    bits = (weight.float() + step).view(torch.int32)
    weight.copy_(((bits + torch.randint_like(bits, 1 << 16)) >> 16).short().view(torch.bfloat16))


class Combined(torch.optim.Optimizer):
    def __init__(self, *optimizers):
        self.optimizers = list(optimizers)
        super().__init__([group for optimizer in optimizers for group in optimizer.param_groups], {})

    def step(self, closure=None):
        loss = closure and closure()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss

    def state_dict(self):
        return {"state": [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state_dict):
        for optimizer, state in zip(self.optimizers, state_dict["state"], strict=True):
            optimizer.load_state_dict(state)


def slow_in_place(weight, slow):
    weight.copy_(slow.add_(weight - slow, alpha=0.5))
    return slow


def slow_as_a_copy(weight, slow):
    return weight.mul_(0.5).add_(slow, alpha=0.5).clone()


class Lookahead(torch.optim.Optimizer):
    """Every fifth step, `meet` takes a weight halfway back to its slow one, and returns the next slow one."""

    def __init__(self, weights, meet=slow_in_place):
        self.inner = torch.optim.AdamW(weights, 1e-4, weight_decay=0)
        super().__init__(self.inner.param_groups, self.inner.defaults)
        self.meet, self.count = meet, 0
        self.slow = [weight.detach().clone() for weight in weights_of(self)]

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.count += 1
        if self.count % 5 == 0:
            self.slow = list(map(self.meet, (weight.data for weight in weights_of(self)), self.slow))
        return loss

    def state_dict(self):
        return {"state": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state_dict):
        self.inner.load_state_dict(state_dict["state"])
        self.slow, self.count = state_dict["slow"], state_dict["count"]


def progress_of(make, guard, steps, make_weights=weights):
    """How far bf16 weights themselves get on the way that fp32 ones go, as a share of it."""
    moved = []
    for dtype, using in ((torch.float32, None), (torch.bfloat16, guard)):
        model = make_weights(dtype)
        start = nn.utils.parameters_to_vector(model).detach().float()
        train(model, make(list(model)), using, range(steps))
        moved.append(nn.utils.parameters_to_vector(model).detach().float() - start)
    return float(moved[1] @ moved[0] / (moved[0] @ moved[0]))


def assert_resumes(make, make_guard=cure, dtype=torch.bfloat16):
    """Through a file, with a guard that is told only what the first one stored."""
    runs = []
    for stops in (False, True):
        model, guard = weights(dtype), make_guard()
        optimizer = make(list(model))
        train(model, optimizer, guard, range(5 if stops else 10))
        if stops:
            torch.save([part.state_dict() for part in (model, optimizer, guard)], "stopped.pt")
            model, guard = weights(dtype), PrecisionGuard()
            optimizer = make(list(model))
            for part, state in zip((model, optimizer, guard), torch.load("stopped.pt"), strict=True):
                part.load_state_dict(state)
            train(model, optimizer, guard, range(5, 10))
        assert "fp32-updates" in str(guard.policy)
        runs.append(exact_values(model, optimizer))
    assert torch.equal(*runs)
