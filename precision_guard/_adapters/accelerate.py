"""What kind of run an `Accelerator` makes. The package itself is never imported."""

from typing import Any

from precision_guard._adapters import deepspeed
from precision_guard._model.ranks import Ranks

_UNSUPPORTED = {
    "MEGATRON_LM": "Megatron-LM runs the backward pass and the optimizer itself",
    "XLA": "XLA compiles the whole step",
}


def why_unsupported(accelerator: Any) -> str | None:
    kind, parallelism = accelerator.distributed_type.name, getattr(accelerator, "parallelism_config", None)
    if getattr(parallelism, "non_data_parallel_size", 1) > 1:
        return "tensor and context parallelism split a layer between ranks"
    if kind == "DEEPSPEED":
        return deepspeed.why_unsupported(accelerator.state.deepspeed_plugin.deepspeed_config)
    if kind == "FSDP" and not getattr(accelerator, "is_fsdp2", False):
        return "FSDP1 flattens the weights of many layers into one tensor"
    if kind == "FSDP" and type(accelerator.state.fsdp_plugin.cpu_offload).__name__ == "CPUOffloadPolicy":
        return "FSDP2 offloads to the host"
    return _UNSUPPORTED.get(kind)


def precision_of(accelerator: Any) -> str:
    mixed = {"fp16": "16-mixed", "bf16": "bf16-mixed", "fp8": "bf16-mixed"}.get(accelerator.mixed_precision)
    is_in_force = accelerator.native_amp or accelerator.distributed_type.name in ("FSDP", "DEEPSPEED", *_UNSUPPORTED)
    return mixed if mixed and is_in_force else "32-true"


def ranks_of(accelerator: Any) -> Ranks:
    return Ranks(accelerator.process_index, accelerator.num_processes, None, accelerator.device)
