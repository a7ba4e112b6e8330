import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml

EXAMPLES = Path(__file__).parents[1] / "examples"
FP16, GUARD = f"--config={EXAMPLES / 'fp16.yaml'}", f"--config={EXAMPLES / 'guard.yaml'}"
FLAG = "--trainer.callbacks+=precision_guard.PrecisionGuard"
SHORT = ("--data.steps=12", "--data.rare_from=5")


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_demo_overflows_is_cured_and_ends_with_the_tensorboard_command():
    done = run("train.py", "fit", FP16, GUARD)
    assert done.stderr.count("step 120: fp16 overflow in blocks.1.down (Linear)") == 1
    assert "tensorboard --logdir" in done.stdout.splitlines()[-1]


@pytest.mark.slow
def test_the_guard_from_flags():
    run("train.py", "fit", FP16, FLAG, "--trainer.callbacks.fallback=bf16", *SHORT)
    assert '"blocks.1.down": "bf16"' in Path("lightning_logs/version_0/policy.json").read_text()


@pytest.mark.slow
def test_a_printed_config_runs_and_is_quiet_in_fp32():
    settings = ("--trainer.callbacks.layers=[Linear]", '--trainer.callbacks.policy={"head": "fp32"}')
    printed = run("train.py", "fit", FLAG, *settings, *SHORT, "--print_config").stdout
    config = yaml.safe_load(printed)
    arguments = config["trainer"]["callbacks"][0]["init_args"]
    assert (arguments["layers"], arguments["policy"], arguments["on_overflow"]) == (
        ["Linear"],
        {"head": "fp32"},
        "fallback",
    )
    arguments["policy"] = None
    Path("printed.yaml").write_text(yaml.safe_dump(config))
    lines = run("train.py", "fit", "--config=printed.yaml").stderr.splitlines()
    assert [line for line in lines if "precision-guard:" in line] == ["precision-guard: No incidents, after 12 steps."]


@pytest.mark.parametrize("flags", [[], ["--fabric"]])
def test_a_loop_of_ones_own_is_cured(flags):
    done = run("own_loop.py", *flags)
    assert "step 60: fp16 overflow in 0 (Linear)" in done.stderr
    assert done.stdout.endswith("policy {'0': 'fp32'}\n")


@pytest.mark.slow
def test_the_gap_between_sampler_and_trainer_is_measured_in_each_setting():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, **sizes)
    compare = runpy.run_path(str(EXAMPLES / "sampler_gap.py"))["compare"]
    gaps = compare(transformers.LlamaForCausalLM(config).eval(), list(torch.randint(3, 64, (2, 1, 8))))
    assert (len(gaps), all(map(math.isfinite, gaps.values()))) == (4, True)
