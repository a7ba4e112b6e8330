"""A tiny Llama in real Trainers."""

import contextlib
import tempfile

import torch
import transformers
from accelerate.state import AcceleratorState

from precision_guard import apply_policy

TOKENS = torch.randint(1, 64, (16, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
UP = "model.layers.0.mlp.up_proj"


def llama(dtype=torch.float32, **arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes | arguments)).bfloat16().to(dtype)
    )


def arguments_for(kind=transformers.TrainingArguments, folder=None, **options):
    AcceleratorState._reset_state(reset_partial_state=not torch.distributed.is_initialized())
    defaults = {"max_steps": 6, "learning_rate": 1e-3, "gradient_accumulation_steps": 2, "bf16": True, "use_cpu": True}
    defaults |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 2}
    return kind(folder or tempfile.mkdtemp(dir="."), per_device_train_batch_size=2, **defaults | options)


def make(model, guard=None, *, kind=transformers.Trainer, callbacks=(), **options):
    trainer = kind(model, arguments_for(**options), train_dataset=ROWS, eval_dataset=ROWS, callbacks=list(callbacks))
    return guarded(trainer, guard)


def guarded(trainer, guard):
    trainer.remove_callback(transformers.PrinterCallback)
    if guard is not None:
        guard.attach(trainer)
    return trainer


def in_fp16(trainer):
    """Accelerate turns fp16 off on a CPU. This is what it sets up on a GPU."""
    accelerator = trainer.accelerator if hasattr(trainer, "accelerator") else trainer
    accelerator.state._mixed_precision, accelerator.native_amp = "fp16", True
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    return trainer


def state_after(trainer, **arguments):
    trainer.train(**arguments)
    timed = ("runtime", "per_second", "preparation_time")
    logs = [{k: v for k, v in log.items() if not k.endswith(timed)} for log in trainer.state.log_history]
    return trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], logs, torch.get_rng_state()


class PolicyFrom(transformers.TrainerCallback):
    def __init__(self, step, policy):
        self.step, self.policy, self.stack = step, policy, contextlib.ExitStack()

    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == self.step:
            self.stack.enter_context(apply_policy(model, self.policy))

    def on_train_end(self, *_, **__):
        self.stack.close()


class Loud(torch.nn.Module):
    """From some step on, a value inside it passes 65504."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, 1.0

    def forward(self, x):
        return self.inner(x * self.gain) / self.gain


class LoudFrom(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, model, **_):
        for module in model.modules():
            if isinstance(module, Loud) and state.global_step == self.step:
                module.gain = 2.0**20


def loud_llama():
    model = llama(attention_dropout=0.1)
    model.model.layers[0].mlp.up_proj = Loud(model.get_submodule(UP))
    return model
