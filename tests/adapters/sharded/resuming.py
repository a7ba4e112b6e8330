"""Two ranks write checkpoints, and three resume from them."""

import subprocess
import sys

import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment

from precision_guard import PrecisionGuard
from tests.adapters.sharded.engines import in_transformers, start_rank
from tests.adapters.sharded.two_ranks import WAVES, Model, rows
from tests.scenario_runner import Scenarios, said
from tests.training import assert_identical

SCENARIOS = Scenarios()
RANKS = {"saving": 2, "resuming": 3}
SAVED_AT = 4
SAVING = {"save_strategy": "steps", "save_steps": SAVED_AT, "max_steps": 6}
IN_BF16 = {"bf16": False, "learning_rate": 5e-5} | SAVING
FORMS = ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
FAR = rows(48, far=range(48))


class ExactWeights(transformers.TrainerCallback):
    """Keeps the whole weights and their remainders, as they are after the step that follows the checkpoint."""

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == SAVED_AT + 1:
            entries = [state["precision_guard.weight.remainder"] for state in optimizer.state_dict()["state"].values()]
            self.found = [tensor.detach().full_tensor().clone() for tensor in (*model.parameters(), *entries)]


class Pause(transformers.TrainerCallback):
    """That step moves no weight, so that its batch does not matter."""

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step == SAVED_AT else ():
            group["lr"] = 0.0


def with_cured_updates(form, **options):
    guard, weights = PrecisionGuard(), ExactWeights()
    options |= {"callbacks": [weights, Pause()], "fsdp_config": {"state_dict_type": form}, **IN_BF16}
    outcome = in_transformers("fsdp2", Model().bfloat16(), rows(48), guard, **options)
    return outcome.state[0], (guard.policy, weights.found)


@SCENARIOS.add
def saving():
    for engine in ("fsdp2", "zero3"):
        in_transformers(engine, Model(), FAR, PrecisionGuard(), folder=engine, **SAVING)
    for form in FORMS:
        whole, expected = with_cured_updates(form, folder=form)
        dist.barrier()
        assert_identical(with_cured_updates(form, resume=f"{form}/checkpoint-{SAVED_AT}")[0], whole)
    if dist.get_rank() == 0:
        torch.save(expected, "expected.pt")
        folder = f"zero3/checkpoint-{SAVED_AT}"
        folders = ("--input_folder", f"{folder}/global_step4", "--output_folder", f"{folder}/global_step4_universal")
        convert = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders, "--inject_missing_state"]
        subprocess.run([*convert, "--num_extract_workers=1", "--num_merge_workers=1"], check=True)


@SCENARIOS.add
def resuming():
    for engine, config in (("fsdp2", None), ("zero3", {"checkpoint": {"load_universal": True}})):
        guard = PrecisionGuard()  # Its first step is compared with fp32, so a cure that is not in force would show.
        in_transformers(engine, Model(), FAR, guard, config=config, resume=f"{engine}/checkpoint-{SAVED_AT}", **SAVING)
        assert (guard.policy, guard.incidents) == (WAVES, []), (engine, said())
    for form in FORMS:
        assert_identical(with_cured_updates(form, resume=f"{form}/checkpoint-{SAVED_AT}")[1], torch.load("expected.pt"))


def run_rank(rank, size, port):
    start_rank(rank, size, port)
    SCENARIOS.run(suffix=f".{rank}")


if __name__ == "__main__":
    size = RANKS[sys.argv[1]]
    torch.multiprocessing.spawn(run_rank, (size, LightningEnvironment().main_port), nprocs=size)
