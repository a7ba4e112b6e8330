"""A LoRA fine-tune of flan-t5-small, from its fault to a reloaded model."""

import pytest
import torch
import transformers

from examples.finetune_t5 import MODEL, FineTune, make_batches
from precision_guard import PrecisionGuard, promote
from tests.pretrained import downloaded
from tests.training import fit

pytestmark = pytest.mark.pretrained


def test_a_cured_merged_and_reloaded_model_generates_the_right_text_in_fp16():
    peft = pytest.importorskip("peft")
    downloaded(transformers.AutoModelForSeq2SeqLM, MODEL)
    tokenizer = downloaded(transformers.AutoTokenizer, MODEL)
    torch.manual_seed(0)
    guard, module = PrecisionGuard(), FineTune()
    module.model = peft.get_peft_model(module.model, peft.LoraConfig(r=4, target_modules=["q", "v"]))
    fit(module, make_batches(1, 2), guard, limit_val_batches=0)
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("forward_overflow", "promoted")]
    module.model.merge_and_unload().save_pretrained("merged")

    def reloaded(dtype):
        return transformers.AutoModelForSeq2SeqLM.from_pretrained("merged", dtype=dtype)

    def text(model, *, autocast=False):
        prompt = tokenizer("Translate to German: The house is small.", return_tensors="pt")
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            return tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0], skip_special_tokens=True)

    model = reloaded(torch.float32)
    assert text(model) == "Das Haus ist"
    assert text(model, autocast=True) == ""
    assert text(promote(model, "policy.json"), autocast=True) == "Das Haus ist"
    assert text(promote(reloaded(torch.float16), "policy.json")) == "Das Haus ist"
