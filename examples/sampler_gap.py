"""How far apart are a token's log-probabilities in the sampler, which has a cache, and in the trainer, which has none?

python examples/sampler_gap.py
"""

import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from precision_guard import audit, promote

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The best way to learn a language is", "In the year 1905, a young physicist"]
NEW_TOKENS, LIMIT = 16, 0.05


def trainers_log_probabilities(model, ids):
    logits = model(ids, use_cache=False).logits[:, -NEW_TOKENS - 1 : -1]
    return logits.float().log_softmax(-1).gather(-1, ids[:, -NEW_TOKENS:, None])[..., 0]


def sample(model, prompt):
    """Returns the prompt with its continuation, and the sampler's log-probability of each new token."""
    torch.manual_seed(0)
    length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    found = model.generate(prompt, do_sample=True, output_logits=True, return_dict_in_generate=True, **length)
    ids = found.sequences
    return ids, torch.stack(found.logits, 1).float().log_softmax(-1).gather(-1, ids[:, -NEW_TOKENS:, None])[..., 0]


@torch.no_grad()
def worst_gap(model, prompts, dtype, policy):
    model = promote(copy.deepcopy(model), policy)
    with torch.autocast(model.device.type, dtype):
        samples = [sample(model, prompt) for prompt in prompts]
        return max((trainers_log_probabilities(model, ids) - sampled).abs().max().item() for ids, sampled in samples)


def compare(model, prompts):
    rollouts = [sample(model, prompt)[0] for prompt in prompts]
    options = {"forward": trainers_log_probabilities, "precisions": ["bf16-mixed"], "max_absolute_error": LIMIT}
    print(report := audit(model, rollouts, **options))
    settings = {
        "bf16": (torch.bfloat16, {}),
        "fp16": (torch.float16, {}),
        "bf16, with an fp32 head": (torch.bfloat16, {"lm_head": "fp32"}),
        "bf16, under the audit's policy": (torch.bfloat16, report.rows["bf16-mixed"].policy or {}),
    }
    return {name: worst_gap(model, prompts, *setting) for name, setting in settings.items()}


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    prompts = [tokenizer(text, return_tensors="pt").input_ids.to(device) for text in PROMPTS]
    for name, gap in compare(model, prompts).items():
        print(f"{name}: the largest gap is {gap:.3f}")
