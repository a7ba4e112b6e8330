"""`guard.attach`, in the Trainers of transformers and TRL."""

import json
import math
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from precision_guard import NumericalError, PrecisionGuard, promote
from tests.training import assert_identical, is_finite, make_trainer

pytest.importorskip("accelerate")
from tests.adapters.transformers.trainers import (
    ROWS,
    TOKENS,
    UP,
    LoudFrom,
    PolicyFrom,
    arguments_for,
    guarded,
    in_fp16,
    llama,
    loud_llama,
    make,
    state_after,
)

pytestmark = pytest.mark.integration


class Weighted(transformers.Trainer):
    """It keeps state of its own, and takes the labels out of the batch."""

    calls = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels, outputs = inputs.pop("labels"), model(**inputs)
        self.calls += 1
        loss = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten()) * (1 + self.calls / 9)
        return (loss, outputs) if return_outputs else loss


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model.train()(**inputs).loss
        self.accelerator.backward(loss)
        return loss.detach()


def lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False))


SETTINGS = {
    "plain": {},
    "no clipping": {"max_grad_norm": 0, "gradient_accumulation_steps": 1},
    "checkpointing": {"gradient_checkpointing": True},
    "evaluation": {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True},
    "compute_loss": {"kind": Weighted},
    "training_step": {"kind": OwnStep},
    "peft": {},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_healthy_run_is_untouched(name, console):
    def run(guard):
        model = llama(attention_dropout=0.1)
        return state_after(make(lora(model) if name == "peft" else model, guard, **SETTINGS[name]))

    assert_identical(run(guard := PrecisionGuard(every_n_steps=2)), run(None))
    assert (guard.incidents, console()) == ([], [])


@pytest.mark.parametrize("name", SETTINGS)
def test_a_cured_run_equals_a_twin_that_had_the_cure(name):
    def run(guard, *callbacks):
        model = lora(loud_llama()) if name == "peft" else loud_llama()
        return state_after(in_fp16(make(model, guard, callbacks=[LoudFrom(2), *callbacks], **SETTINGS[name])))

    cured = run(guard := PrecisionGuard())
    assert [(i.step, i.kind, i.module.endswith(f"{UP}.inner")) for i in guard.incidents] == [
        (2, "forward_overflow", True)
    ]
    assert "not exact" not in guard.incidents[0].message
    assert_identical(cured, run(None, PolicyFrom(2, guard.policy)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_bad_batch_is_dropped(precision):
    class OneBadBatch(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            is_bad = self.state.global_step == 3 and not self.accelerator.sync_gradients
            return super().compute_loss(*args, **kwargs) * (math.nan if is_bad else 1)

    trainer = make(llama(), guard := PrecisionGuard(), kind=OneBadBatch)
    _, optimizer, _, _ = state_after(in_fp16(trainer) if precision == "fp16" else trainer)
    assert [(i.step, i.kind, i.action) for i in guard.incidents] == [(3, "not_precision", "dropped")]
    assert (is_finite(trainer.model), optimizer[0]["step"]) == (True, 5)


@pytest.mark.parametrize("policy", [{"": "fp32"}, {"": "own-fp32"}])
def test_a_promotion_of_the_model_holds_inside_accelerates_autocast(policy):
    class Noting(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            output = super().forward(input_ids, labels=labels)
            types["own"] = (output.logits.float() @ self.lm_head.weight).dtype
            return output

    types, model = {}, Noting(llama().config)
    model.get_submodule(UP).register_forward_hook(lambda _, __, output: types.update(layer=output.dtype))
    make(model, PrecisionGuard(policy=policy), max_steps=1).train()
    assert types == {"own": torch.float32, "layer": torch.float32 if policy[""] == "fp32" else torch.bfloat16}


def test_bf16_weights_get_their_cure_and_resume_exactly():
    options = {"folder": "run", "max_steps": 12, "learning_rate": 1e-5, "save_strategy": "steps", "save_steps": 6}
    whole = state_after(make(llama(torch.bfloat16), guard := PrecisionGuard(), **options))
    assert guard.policy == json.loads(Path("run/checkpoint-6/precision_guard.json").read_text())["policy"] != {}
    trainer = make(llama(torch.bfloat16), again := PrecisionGuard(), **options)
    assert_identical(state_after(trainer, resume_from_checkpoint="run/checkpoint-6")[:2], whole[:2])
    assert (again.policy, again.incidents) == (guard.policy, [])


def test_evaluation_and_prediction_are_cured_and_the_saved_model_ships():
    model = transformers.LlamaForCausalLM(llama().config)
    model.model.layers[0].mlp.up_proj.weight.data *= 2**13
    model.model.layers[0].mlp.gate_proj.weight.data *= 2**13
    model.model.layers[0].mlp.down_proj.weight.data /= 2**12
    assert math.isnan(in_fp16(make(model)).evaluate()["eval_loss"])
    trainer = in_fp16(make(model, guard := PrecisionGuard()))
    assert math.isfinite(trainer.evaluate()["eval_loss"])
    predictions = trainer.predict(ROWS).predictions
    assert ["validate batch 0" in incident.message for incident in guard.incidents] == [True]
    trainer.save_model("shipped")
    shipped = promote(transformers.AutoModelForCausalLM.from_pretrained("shipped"), "shipped/policy.json")
    with torch.autocast("cpu", torch.float16), torch.no_grad():
        assert torch.equal(shipped(TOKENS[:8]).logits.float(), torch.from_numpy(predictions[:8]))


def test_scalars_and_the_overview_reach_the_trainers_tensorboard():
    make(llama(), PrecisionGuard(), folder="run", report_to=["tensorboard"]).train()
    found = EventAccumulator(str(next(Path("run/runs").iterdir()))).Reload()
    assert {"train/loss", "precision/gradient_error"} <= set(found.Tags()["scalars"])
    assert found.Images("0_overview/precision_guard")[-1].step == 5


def test_a_stop_writes_no_batch_into_the_output_folder_unasked():
    def saved_step(**arguments):
        guard = PrecisionGuard(on_overflow="raise", **arguments)
        with pytest.raises(NumericalError) as caught:
            in_fp16(make(loud_llama(), guard, callbacks=[LoudFrom(1)], folder="run")).train()
        return caught.value.incident.saved_step

    assert (saved_step(), list(Path("run").glob("*.pt"))) == (None, [])
    assert Path(saved_step(save_steps=1)).exists()


def test_what_is_pushed_to_the_hub_during_training_has_the_policy():
    pushed, policy = [], {"lm_head": "fp32"}
    options = {"folder": "run", "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    trainer = make(llama(), PrecisionGuard(policy=policy, dirpath="elsewhere"), **options)
    trainer.args.push_to_hub = True  # Given earlier, it would create a repository.
    trainer._push_from_checkpoint = lambda _: pushed.append(PrecisionGuard(policy="run/policy.json").policy)
    trainer._finish_current_push = lambda: None
    trainer.train()
    assert pushed == [policy, policy]


def test_the_guard_in_callbacks_names_attach():
    with pytest.raises(ValueError, match=r"PrecisionGuard\(\)\.attach\(trainer\)"):
        make(llama(), callbacks=[PrecisionGuard()])
    with pytest.raises(ValueError, match="has a guard already"):
        PrecisionGuard().attach(make(llama(), PrecisionGuard()))
    with pytest.raises(ValueError, match="callbacks="):
        PrecisionGuard().attach(make_trainer())


def test_where_it_can_only_monitor_it_says_so_first(console):
    trainer = make(llama())
    with mock.patch("precision_guard._adapters.accelerate._UNSUPPORTED", {"NO": "XLA compiles the whole step"}):
        with pytest.raises(ValueError, match="`policy` cannot be applied, since XLA"):
            PrecisionGuard(policy={"lm_head": "fp32"}).attach(trainer)
        PrecisionGuard().attach(trainer)
    assert ["off, since XLA" in message for message in console()] == [True]
    assert_identical(state_after(trainer), state_after(make(llama())))


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def in_trl(name, model, guard, *callbacks, **options):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = [" ".join(f"w{token}" for token in row.tolist()) + " " for row in TOKENS]
    columns = (
        {"text": texts}
        if name == "SFT"
        else {"prompt": texts, "chosen": texts[::-1], "rejected": texts[3:] + texts[:3]}
    )
    data, arguments = (
        datasets.Dataset.from_dict(columns),
        arguments_for(getattr(trl, f"{name}Config"), **{"eval_strategy": "steps", "eval_steps": 3} | options),
    )
    more = {"ref_model": llama()} if name == "DPO" else {}
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=arguments,
        train_dataset=data,
        eval_dataset=data,
        processing_class=tokenizer(),
        callbacks=list(callbacks),
        **more,
    )
    return guarded(trainer, guard)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_healthy_run_in_trl_is_untouched(name, console):
    guard = PrecisionGuard(every_n_steps=2)
    assert_identical(state_after(in_trl(name, llama(), guard)), state_after(in_trl(name, llama(), None)))
    assert (guard.incidents, console()) == ([], [])


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_cured_run_in_trl_equals_its_twin_in_its_metrics_too(name):
    cured = state_after(in_fp16(in_trl(name, loud_llama(), guard := PrecisionGuard(), LoudFrom(2))))
    assert guard.policy == {f"{UP}.inner": "fp32"}
    assert_identical(
        cured, state_after(in_fp16(in_trl(name, loud_llama(), None, LoudFrom(2), PolicyFrom(2, guard.policy))))
    )
