"""The scenarios of `test_distributed`, in the Trainer of transformers."""

import os

import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment

from precision_guard import PrecisionGuard
from tests.adapters.lightning.two_ranks import assert_ranks_agree
from tests.adapters.transformers.trainers import UP, LoudFrom, PolicyFrom, in_fp16, llama, loud_llama, make, state_after
from tests.scenario_runner import Scenarios, said
from tests.training import assert_identical, is_finite

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
DDP = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "eval_strategy": "steps", "eval_steps": 3}


@scenario
def a_healthy_run_is_untouched():
    trainer = make(llama(), PrecisionGuard(every_n_steps=2), **DDP)
    assert_identical(state_after(trainer), state_after(make(llama(), **DDP)))
    assert (trainer.accelerator.num_processes, said()) == (2, []), said()


@scenario
def an_overflow_on_one_rank_is_cured_on_both():
    def run(guard, *callbacks):
        return state_after(
            in_fp16(make(loud_llama(), guard, callbacks=[LoudFrom(2 if dist.get_rank() else -1), *callbacks], **DDP))
        )

    cured = run(guard := PrecisionGuard())
    assert (guard.policy, [incident.rank for incident in guard.incidents]) == ({f"{UP}.inner": "fp32"}, [1])
    assert_identical(cured, run(None, PolicyFrom(2, guard.policy)))


@scenario
def a_bad_batch_on_one_rank_is_dropped_on_both():
    class Bad(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            is_bad = (self.state.global_step, dist.get_rank(), self.accelerator.sync_gradients) == (1, 1, False)
            return super().compute_loss(*args, **kwargs) * (torch.nan if is_bad else 1)

    state_after(trainer := make(llama(), guard := PrecisionGuard(), kind=Bad, **DDP))
    assert ([incident.action for incident in guard.incidents], is_finite(trainer.model)) == (["dropped"], True)
    assert_ranks_agree(trainer.model.state_dict())


@scenario
def bf16_weights_resume_exactly():
    options = DDP | {"folder": "run", "max_steps": 12, "learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 8}
    whole = state_after(make(llama(torch.bfloat16), guard := PrecisionGuard(), **options))
    assert guard.policy
    dist.barrier()
    resumed = state_after(
        make(llama(torch.bfloat16), PrecisionGuard(), **options), resume_from_checkpoint="run/checkpoint-8"
    )
    assert_identical(resumed[:2], whole[:2])
    assert_ranks_agree(whole[0])


def run_rank(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    SCENARIOS.run(suffix=f".{rank}")


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (LightningEnvironment().main_port,), nprocs=2)
