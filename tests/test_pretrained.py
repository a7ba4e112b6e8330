import copy
import multiprocessing
from functools import partial

import pytest
import torch
import transformers

from benchmarks.emulation import emulate_bf16, lacks_bf16
from examples import finetune_bf16, finetune_trainer
from examples.finetune_t5 import MODEL, FineTune, make_batches
from precision_guard import PrecisionGuard, apply_policy
from tests.pretrained import GPT2, Pretrained, downloaded, images, sentences
from tests.training import assert_identical, fit, loader, make_trainer

pytestmark = pytest.mark.pretrained


def gradient(module, batch, dtype=None):
    module.eval().zero_grad()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = module.training_step(batch, 0)
    (256 * loss).backward()
    return torch.cat([p.grad.flatten() for p in module.parameters()])


def test_flan_t5_trains_in_fp16():
    downloaded(transformers.AutoModelForSeq2SeqLM, MODEL)
    guard, data, module = PrecisionGuard(), make_batches(3, 2), FineTune()
    untrained = copy.deepcopy(module)
    run = fit(module, data, guard, limit_val_batches=0)
    assert torch.tensor(module.losses).isfinite().all()
    assert run.trainer.callback_metrics["precision/skipped_steps"] == 0
    promoted = sum(p.numel() for name in guard.policy for p in module.get_submodule(name).parameters())
    assert 0 < promoted <= 0.05 * sum(p.numel() for p in module.parameters())
    exact, in_bf16 = gradient(untrained, data[0]), gradient(untrained, data[0], torch.bfloat16)
    with apply_policy(untrained, guard.policy):
        assert (gradient(untrained, data[0], torch.float16) - exact).norm() < (in_bf16 - exact).norm() / 4


def test_flan_t5_passes_its_sanity_check_in_fp16():
    downloaded(transformers.AutoModelForSeq2SeqLM, MODEL)
    seen = []

    class Checked(FineTune):
        def on_validation_end(self):
            seen.append((self.trainer.sanity_checking, bool(self.trainer.callback_metrics["val_loss"].isfinite())))

    data = loader(make_batches(2, 2))
    make_trainer(PrecisionGuard(), max_epochs=0).fit(Checked(), data, data)
    assert seen == [(True, True)]


def classifier(name):
    return downloaded(transformers.AutoModelForSequenceClassification, name)


MODELS = {
    "distilgpt2": (partial(downloaded, transformers.AutoModelForCausalLM, GPT2), partial(sentences, GPT2)),
    "distilbert": (
        partial(classifier, "distilbert/distilbert-base-uncased"),
        partial(sentences, "distilbert/distilbert-base-uncased", labels=torch.tensor([0, 1])),
    ),
    "t5-small": (
        partial(downloaded, transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small"),
        partial(sentences, "google-t5/t5-small"),
    ),
    "resnet-50": (partial(downloaded, transformers.AutoModelForImageClassification, "microsoft/resnet-50"), images),
}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("name", MODELS)
def test_a_real_fine_tune_raises_nothing_and_is_bit_identical(name, precision, console):
    model, data = MODELS[name]
    guard = PrecisionGuard(every_n_steps=1)
    guarded = fit(Pretrained(model), data(3), guard, precision=precision).state
    assert guard.incidents == []
    assert [message for message in console() if "0 incidents" not in message] == []
    assert_identical(guarded, fit(Pretrained(model), data(3), precision=precision).state)


def test_distilgpt2_loses_its_updates_in_true_bf16():
    guard, (model, data) = PrecisionGuard(), MODELS["distilgpt2"]
    fit(Pretrained(model), data(6), guard, precision="bf16-true")
    (incident,) = guard.incidents
    assert (incident.kind, incident.step, incident.action) == ("lost_updates", 1, "promoted")
    assert "bf16-mixed" in incident.message


def test_flan_t5_generates_in_fp16_what_it_does_in_fp32():
    tokenizer = downloaded(transformers.AutoTokenizer, MODEL)

    class Generating(FineTune):
        def predict_step(self, batch, batch_idx):
            return self.model.generate(**batch, max_new_tokens=5).tolist()

    data = [dict(tokenizer("Translate to German: The house is small.", return_tensors="pt"))]
    expected = make_trainer(precision="32-true").predict(Generating(), loader(data))
    assert make_trainer(PrecisionGuard()).predict(Generating(), loader(data)) == expected
    assert make_trainer().predict(Generating(), loader(data)) != expected

    class Checked(Generating):
        def validation_step(self, batch, batch_idx):
            self.generated = [self.predict_step(batch, batch_idx)]

    make_trainer(PrecisionGuard(), max_epochs=0).fit(checked := Checked(), loader(data), loader(data))
    assert checked.generated == expected


def progress(example):
    """Without bf16 instructions, torch's products take half an hour. Emulating them changes the whole process."""
    downloaded(transformers.AutoModelForCausalLM, example.MODEL)
    context = multiprocessing.get_context("spawn")
    # A pool ends its process when the test times out. An executor would wait for it.
    with context.Pool(1, initializer=emulate_bf16 if lacks_bf16() else None) as process:
        return process.apply(example.compare, [example.STEPS])


@pytest.mark.timeout(1800)
def test_a_fine_tune_with_bf16_weights_learns_as_one_with_fp32_weights():
    shares = progress(finetune_bf16)
    assert shares["bf16, guarded"] > 0.9 > 0.5 > shares["bf16 weights"]


@pytest.mark.integration
@pytest.mark.timeout(1800)
def test_that_fine_tune_learns_in_the_trainer_of_transformers_too():
    shares = progress(finetune_trainer)
    assert shares["bf16, guarded"] > 0.9 > 0.5 > shares["bf16 weights"]
