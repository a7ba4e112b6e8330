"""Tiny copies of the architectures of transformers, with random weights."""

import pytest
import torch
import transformers

from tests.pretrained import Pretrained
from tests.training import assert_untouched

# Between them: learned, rotary and ALiBi positions, experts, capped logits, and attention that is written by hand.
CAUSAL = "gpt2 bloom llama qwen2_moe gemma2"
MASKED = "bert deberta-v2"
SEQUENCE_TO_SEQUENCE = "t5"
KINDS = {
    name: kind
    for names, kind in (
        (CAUSAL, "AutoModelForCausalLM"),
        (MASKED, "AutoModelForMaskedLM"),
        (SEQUENCE_TO_SEQUENCE, "AutoModelForSeq2SeqLM"),
    )
    for name in names.split()
}
SIZES = {
    64: "vocab_size intermediate_size d_ff moe_intermediate_size shared_expert_intermediate_size",
    32: "hidden_size",
    16: "head_dim d_kv",
    4: "num_experts",
    2: "num_hidden_layers num_decoder_layers num_attention_heads num_key_value_heads num_experts_per_tok",
    1: "pad_token_id bos_token_id eos_token_id",
}


def tiny(name):
    default = transformers.AutoConfig.for_model(name)
    known = default.to_dict().keys() | default.attribute_map.keys()
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if key in known}
    config = transformers.AutoConfig.for_model(name, **sizes)
    config.decoder_start_token_id = 1
    return getattr(transformers, KINDS[name]).from_config(config)


@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
@pytest.mark.parametrize("name", KINDS)
def test_it_is_silent_and_bit_identical(name, precision, console):
    tokens = torch.randint(2, 64, (2, 2, 12), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": ids, "labels": ids} for ids in tokens]
    run = assert_untouched(lambda: Pretrained(lambda: tiny(name)), data, precision=precision)
    assert run.trainer.callback_metrics["precision/gradient_error"] > 0
    assert console() == []
