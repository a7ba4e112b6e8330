"""The real DeepSpeed and the real FSDP2 on CPU ranks, under each training loop. Only checks for a GPU are replaced."""

import contextlib
import os
import tempfile
from dataclasses import dataclass
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DistributedType
from lightning.fabric import Fabric
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.accelerators import CPUAccelerator
from lightning.pytorch import strategies
from torch.utils.data import DataLoader

from tests.training import QUIET

WINDOW = 2
ON_CPUS = {"process_group_backend": "gloo", "parallel_devices": [torch.device("cpu", 0)] * 2}


def start_rank(rank, size, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(size)))
    os.environ.update(DS_ACCELERATOR="cpu", ACCELERATE_TORCH_DEVICE="cpu")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", rank=rank, world_size=size)
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.get_accelerator().supported_dtypes = lambda: [torch.float, torch.bfloat16, torch.half]
    transformers.training_args.is_torch_bf16_gpu_available = lambda *_, **__: True


def zero_config(engine, more):
    zero = {"stage": int(engine[-1]), "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 100}
    config = {"bf16": {"enabled": "fp16" not in more}, "zero_optimization": zero, "train_micro_batch_size_per_gpu": 1}
    return config | more


def _reset_accelerate(engine):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    settings = ("ACCELERATE_USE", "ACCELERATE_GRADIENT", "ACCELERATE_DEEPSPEED", "ACCELERATE_MIXED", "FSDP_")
    for key in [key for key in os.environ if key.startswith(settings)]:
        del os.environ[key]
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    kind = DistributedType.MULTI_GPU if engine == "fsdp2" else DistributedType.MULTI_CPU
    PartialState._prepare_backend = lambda *_, **__: ("gloo", kind)


@dataclass
class Outcome:
    model: torch.nn.Module
    engine: object = None
    trainer: object = None

    @property
    def state(self):
        """This rank's weights, and the engine's counters."""
        shards = [getattr(weight, "ds_tensor", weight) for weight in self.model.parameters()]
        weights = [getattr(shard, "_local_tensor", shard).detach() for shard in shards]
        counters = [getattr(self.engine, name, None) for name in ("global_steps", "micro_steps", "skipped_steps")]
        return weights, counters, getattr(getattr(self.engine, "lr_scheduler", None), "last_epoch", None)


def in_transformers(engine, model, rows, guard=None, *, config=None, callbacks=(), resume=None, **options):
    _reset_accelerate(engine)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": WINDOW, "bf16": True} | options
    options = {"learning_rate": 2e-2, "save_strategy": "no", "num_train_epochs": 1, "logging_steps": 1} | options
    if engine == "fsdp2":
        settings = {"version": 2, "cpu_ram_efficient_loading": False} | options.get("fsdp_config", {})
        options |= {"fsdp": True, "fsdp_config": settings}
    else:
        automatic = dict.fromkeys(["gradient_accumulation_steps", "gradient_clipping"], "auto")
        options["deepspeed"] = zero_config(engine, automatic | (config or {}))
    arguments = transformers.TrainingArguments(
        options.pop("folder", None) or tempfile.mkdtemp(dir="."),
        optim="adamw_torch",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        train_sampling_strategy="sequential",
        **options,
    )
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=list(callbacks)
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if guard is not None:
        guard.attach(trainer)
    trainer.train(resume_from_checkpoint=resume)
    return Outcome(model, trainer.deepspeed, trainer)


def _own_batches(rows):
    return list(DataLoader(rows[dist.get_rank() :: dist.get_world_size()]))


def _adam(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 2e-2)


class _Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        for name, child in model.named_children():  # So that a policy has the same names everywhere.
            self.add_module(name, child)
        self.run = type(model).forward

    def training_step(self, batch, batch_idx):
        return self.run(self, **batch)["loss"]

    def configure_optimizers(self):
        optimizer = _adam(self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 100), "interval": "step"}]


@contextlib.contextmanager
def _as_if_on_gpus(module, accelerator):
    with (
        mock.patch.object(module, "CUDAAccelerator", accelerator),
        mock.patch.object(module, "_validate_device_index_selection"),
    ):
        yield


def in_lightning(engine, model, rows, guard=None):
    strategy = strategies.DeepSpeedStrategy(config=zero_config(engine, {}), **ON_CPUS)
    options = {"accelerator": "cpu", "devices": 2, "precision": "bf16-mixed", "use_distributed_sampler": False}
    with _as_if_on_gpus(strategies.deepspeed, pl.accelerators.CPUAccelerator):
        trainer = pl.Trainer(
            strategy=strategy,
            callbacks=[guard] if guard else [],
            accumulate_grad_batches=WINDOW,
            max_epochs=1,
            **options | QUIET,
        )
        trainer.fit(module := _Module(model), DataLoader(_own_batches(rows), batch_size=None))
    return Outcome(module, strategy.model, trainer)


def _loop(model, optimizer, rows, guard, backward, window, **backend):
    def compute_loss(batch):
        return model(**batch)["loss"]

    with guard.loop(model, optimizer, **backend) if guard else contextlib.nullcontext() as loop:
        for index, batch in enumerate(_own_batches(rows)):
            with window():
                loop.backward(compute_loss, batch) if loop else backward(compute_loss(batch))
                if "fabric" in backend and (index + 1) % WINDOW:
                    continue
                if loop:
                    loop.step()
                else:
                    optimizer.step()
                    optimizer.zero_grad()


def in_accelerate(engine, model, rows, guard=None):
    _reset_accelerate(engine)
    if engine == "fsdp2":
        plugin = {
            "fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
        }
    else:
        plugin = {"deepspeed_plugin": DeepSpeedPlugin(zero_config(engine, {"gradient_accumulation_steps": WINDOW}))}
    accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=WINDOW, **plugin)
    wrapped, optimizer = accelerator.prepare(model, _adam(model))
    _loop(
        wrapped,
        optimizer,
        rows,
        guard,
        accelerator.backward,
        lambda: accelerator.accumulate(wrapped),
        accelerator=accelerator,
    )
    return Outcome(model, None if engine == "fsdp2" else wrapped)


def in_fabric(engine, model, rows, guard=None):
    strategy = fabric_strategies.DeepSpeedStrategy(config=zero_config(engine, {}), **ON_CPUS)
    with _as_if_on_gpus(fabric_strategies.deepspeed, CPUAccelerator):
        fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy, precision="bf16-mixed")
        fabric.launch()
    wrapped, optimizer = fabric.setup(model, _adam(model))
    _loop(wrapped, optimizer, rows, guard, fabric.backward, contextlib.nullcontext, fabric=fabric)
    return Outcome(model)
