from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import OverflowFallback
from precision_guard._diagnosis import overflow
from tests.training import Task, around, assert_untouched, batches, fit


def masked(x):
    future = x.new_ones(16, 16, dtype=torch.bool).triu(1)
    return (x @ x.T).masked_fill(future, -torch.inf).softmax(-1) @ x


def lowest_mask(x):
    mask = torch.full_like(x, torch.finfo(x.dtype).min).triu(1)
    return (100 * x.tanh() + mask + mask).softmax(-1)


def saturating(x):
    return 1 / (1 + (-20 * x.detach()).exp()) * x


def gelu(x):
    x = 60 * x
    activated = 0.5 * x * (1 + (0.8 * (x + 0.045 * x.detach() ** 3)).tanh())
    return (activated / 60 + 30) - 30


def sampling(x):
    return F.gumbel_softmax(x, hard=True) + x + 0.1 * torch.randn_like(x) * torch.rand_like(x[0])


def nearest(x):
    others = (x @ x.T).detach().masked_fill(torch.eye(16, dtype=torch.bool, device=x.device), torch.inf)
    return x + x[others.argmin(-1)]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 6), nn.ModuleList(nn.Linear(8, 1) for _ in range(6))
        self.router.bias.data[5] = -50

    def forward(self, x):
        weights, chosen = self.router(x).topk(2)
        outputs = torch.cat([expert(x) for expert in self.experts], -1)
        return (outputs.gather(1, chosen) * weights.softmax(-1)).sum(-1, keepdim=True)


class Diffusion(Task):
    def loss(self, batch):
        noise, level = torch.randn_like(batch[0]), torch.rand(16, 1, device=self.device)
        return F.mse_loss(self.net(batch[0] * level + noise), noise[:, :1])


class Hinge(Task):
    def loss(self, batch):
        return F.relu(0.1 - self.net(batch[1].sign() + 0 * batch[0]) * batch[1].sign()).mean()


class Separable(Task):
    def loss(self, batch):
        return F.cross_entropy(self.net(10 * batch[1].sign() + batch[0]), (batch[1][:, 0] > 0).long())


class Constant(Task):
    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), torch.full_like(batch[1], 1.3))


def zero_initialised():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model[2].weight.data.zero_()
    return model


FAST = partial(torch.optim.SGD, lr=0.2)
HEALTHY = {
    function.__name__: partial(around, function)
    for function in (masked, lowest_mask, saturating, gelu, sampling, nearest)
}
HEALTHY |= {
    "top-k routing": partial(Task, Experts),
    "sampling in the step": Diffusion,
    "a loss near zero": partial(Task, lambda: nn.Linear(8, 1), FAST),
    "a constant target": partial(Constant, lambda: nn.Linear(8, 1), FAST),
    "a hinge at zero": partial(Hinge, lambda: nn.Linear(8, 1), FAST),
    "a confident classifier": partial(Separable, lambda: nn.Linear(8, 2), partial(torch.optim.Adam, lr=0.1)),
    "a zero-initialised head": partial(Task, zero_initialised),
}


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("model", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_run_raises_nothing(model, precision, console):
    assert_untouched(model, batches(50), precision=precision, scale=65536.0)
    assert [message for message in console() if "0 incidents" not in message] == []


def test_a_sign_that_is_never_confirmed_is_followed_up_ever_more_rarely():
    with mock.patch.object(overflow, "trace", wraps=overflow.trace) as traces:
        assert fit(around(saturating), batches(60), OverflowFallback(every_n_steps=1)).model.calls == 60
    assert 0 < traces.call_count < 15
