"""`precision-guard run trl sft`."""

import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("trl")
from tests.adapters.transformers.test_trainer import llama, tokenizer
from tests.launch.programs import policy_of

pytestmark = pytest.mark.integration


def test_the_lost_updates_of_trls_command_are_cured(run):
    llama().save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("data").mkdir()
    texts = (" ".join(f"w{(7 * row + word) % 60 + 2}" for word in range(8)) for row in range(64))
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    options = "--model_name_or_path model --dataset_name data --output_dir out --dtype bfloat16 --use_cpu"
    options += " --learning_rate 1e-5 --max_steps 12 --per_device_train_batch_size 2 --report_to none"
    command = str(Path(sys.executable).with_name("trl"))
    done = run(command, "sft", *options.split(), HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(Path("cache").absolute()))
    assert set(policy_of(done, "out").values()) == {"fp32-updates(weight)"}
