"""The scenarios of `test_nccl`: the strategies that need a GPU, in a group of one."""

import os

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn

from precision_guard import PrecisionGuard
from tests import training
from tests.adapters.lightning.two_ranks import Mixed, Softplus
from tests.scenario_runner import Scenarios, said
from tests.training import FIRST, LOUD, Task, assert_cured, assert_untouched, batches

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
ON_CUDA = {"accelerator": "cuda", "use_distributed_sampler": False}


def normed():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 1))


@scenario
def ddp():
    arguments = ON_CUDA | {"strategy": "ddp", "accumulate_grad_batches": 2}
    assert_untouched(Task, batches(4), **arguments)
    assert said() == [], said()
    assert_cured(Task, batches(loud=[LOUD]), FIRST, **arguments)


@scenario
def fsdp1_is_only_monitored():
    arguments = ON_CUDA | {"strategy": "fsdp", "precision": "bf16-mixed"}
    plain = training.fit(Task(normed), batches(4), **arguments)
    guarded = training.fit(Task(normed), batches(4), PrecisionGuard(every_n_steps=1), **arguments)
    training.assert_identical(guarded.state, plain.state)
    assert ["Ranges are still measured" in message for message in said()] == [True], said()
    assert guarded.trainer.callback_metrics["precision/min_headroom"] > 100


@scenario
def fsdp2_with_a_mixed_precision_policy():
    def fit(data, *callbacks):
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1)
        model = Mixed(Softplus, torch.float16)
        return training.fit(model, data, *callbacks, **ON_CUDA, precision="32-true", strategy=strategy)

    guarded = fit(batches(4), PrecisionGuard(every_n_steps=1))
    training.assert_identical(guarded.state, fit(batches(4)).state)
    assert 0 < guarded.trainer.callback_metrics["precision/max_drift"] < 0.02
    assert said() == [], said()
    data = batches(6)
    data[LOUD][0][0] = 20
    guarded = fit(data, guard := PrecisionGuard())
    assert guard.policy == FIRST, said()
    training.assert_identical(guarded.state, fit(data, training.PolicyFrom(LOUD, FIRST)).state)


if __name__ == "__main__":
    os.environ.update(LOCAL_RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(LightningEnvironment().main_port))
    SCENARIOS.run()
