"""What the adapters conclude from the settings of other libraries."""

from types import SimpleNamespace

import pytest
from transformers.distributed import DistributedConfig

from precision_guard._adapters import accelerate, hugging_face


def create_accelerator(mixed_precision="no"):
    return SimpleNamespace(
        mixed_precision=mixed_precision, native_amp=True, distributed_type=SimpleNamespace(name="NO")
    )


def test_accelerate_fp8_runs_under_bf16_autocast():
    assert accelerate.precision_of(create_accelerator("fp8")) == "bf16-mixed"


@pytest.mark.parametrize(
    ("settings", "is_only_monitored"),
    [
        ({"pp_size": 2}, True),
        ({"tp_size": 2}, True),
        ({"fsdp_size": 2, "fsdp_cpu_offload": True}, True),
        ({"fsdp_size": 2}, False),
    ],
)
def test_sharding_at_load_time_decides_whether_run_is_only_monitored(settings, is_only_monitored):
    model = SimpleNamespace(config=SimpleNamespace(distributed_config=DistributedConfig(**settings)))
    trainer = SimpleNamespace(
        model=model, args=SimpleNamespace(n_gpu=1, optim="adamw_torch"), accelerator=create_accelerator()
    )
    assert (hugging_face.why_only_monitored(trainer) is not None) is is_only_monitored
