"""Habits of CUDA's attention kernels, imitated on the CPU."""

import math

import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from precision_guard import PrecisionGuard
from tests.training import SGD, Layer, Task, batches, fit


class PaddedLogSumExp(TorchDispatchMode):
    """Underneath the guard's modes, as a kernel is."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name.endswith("attention_for_cpu"):
            output, sums = func(*args, **kwargs)
            return output, F.pad(sums, (0, 3), value=math.inf)
        if name.endswith("attention_for_cpu_backward"):
            args = (*args[:5], args[5][..., :-3].transpose(1, 2).contiguous().transpose(1, 2), *args[6:])
        return func(*args, **kwargs)


def test_the_padding_of_a_log_sum_exp_is_no_origin():
    def attend(x):
        return F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]

    def root(x):
        return ((x * (x > 0)) ** 2 + 1e-9).sqrt() + x

    guard = PrecisionGuard()
    with PaddedLogSumExp():
        fit(
            Task(lambda: nn.Sequential(nn.Linear(8, 16), Layer(attend), Layer(root), nn.Linear(16, 1)), SGD),
            batches(1),
            guard,
        )
    assert ([incident.op for incident in guard.incidents], guard.policy) == (["sqrt"], {"net.2": "fp32"})
