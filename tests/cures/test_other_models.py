"""A reference, a teacher or a reward model that the step calls belongs to the step, wherever it is kept."""

import copy
import gc
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard import PrecisionGuard, promote
from tests.training import (
    FIRST,
    LOUD,
    SGD,
    Chain,
    Layer,
    Task,
    assert_identical,
    assert_untouched,
    batches,
    beyond_rollback,
    fit,
    is_finite,
)

TOKENS = torch.randint(64, (4, 256), generator=torch.Generator().manual_seed(0))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(64, 32), nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 64))
        self.bfloat16()

    def forward(self, tokens):
        return self.head(self.embedding(tokens)).tanh() * 20


def log_probability(model):
    return model(TOKENS)[:, :-1].log_softmax(-1).gather(-1, TOKENS[:, 1:, None])


def largest_log_ratio(guarded, model, reference, guard):
    """In the first step, and after it."""
    ratios = []

    def loss(_):
        ratios.append(log_probability(model) - log_probability(reference))
        return ratios[-1].float().sum()

    with guard.loop(guarded, torch.optim.SGD(guarded.parameters(), 0.0)) as loop:
        loop.backward(loss, None)
        loop.step()
        loss(None)
    return torch.cat(ratios).abs().max()


def is_plain(model):
    return all(vars(module).keys().isdisjoint({"forward", "_call_impl"}) for module in model.modules())


@pytest.mark.parametrize("policy", [{"": "own-fp32"}, {"": "fp32"}, {"head": "fp32"}])
def test_a_twin_outside_the_model_gets_its_arithmetic(policy):
    model, reference, guard = Language(), Language().requires_grad_(False), PrecisionGuard(policy=policy)
    call, plain = nn.Module._call_impl, log_probability(reference)
    assert not torch.equal(log_probability(promote(Language(), policy)), plain)
    assert largest_log_ratio(model, model, reference, guard) == 0
    assert (guard.policy, is_plain(reference), nn.Module._call_impl) == (policy, True, call)


@pytest.mark.parametrize(("name", "cure"), [("model.head", "fp32"), ("model", "own-fp32"), ("reference", "fp32")])
def test_a_twin_inside_the_model_gets_it_too_and_the_policy_says_so(name, cure):
    both, guard = nn.ModuleDict({"model": Language(), "reference": Language()}), PrecisionGuard(policy={name: cure})
    assert largest_log_ratio(both, both.model, both.reference, guard) == 0
    inner = "".join(name.partition(".")[1:])
    assert guard.policy == {f"model{inner}": cure, f"reference{inner}": cure}


def test_a_model_with_adapters_is_the_twin_of_its_base():
    model = peft.get_peft_model(Language(), peft.LoraConfig(target_modules=["head.0"]), autocast_adapter_dtype=False)
    guard = PrecisionGuard(policy={"base_model.model": "fp32"})
    assert largest_log_ratio(model, model, Language(), guard) == 0


def test_modules_that_only_have_the_same_shapes_are_no_twins():
    model = Task(lambda: nn.Linear(8, 1), SGD)
    model.first, model.second = nn.Linear(32, 32), nn.Linear(32, 32)
    model.stack = nn.ModuleList(copy.deepcopy(model.net) for _ in range(2))
    policy = {"first": "fp32", "stack.0": "fp32"}
    fit(model, batches(1), guard := PrecisionGuard(policy=policy))
    assert guard.policy == policy


def test_a_head_that_is_tied_to_the_embedding_is_not_its_twin():
    def tied():
        model = nn.ModuleDict({"embedding": nn.Embedding(64, 32), "head": nn.Linear(32, 64, bias=False)})
        model.head.weight = model.embedding.weight
        return model

    model = Task(lambda: nn.Linear(8, 1), SGD)
    model.model = tied()
    model.reference = copy.deepcopy(model.model)
    fit(model, batches(1), guard := PrecisionGuard(policy={"model.head": "fp32"}))
    assert guard.policy == {"model.head": "fp32", "reference.head": "fp32"}


class Teacher(Chain):
    """Its first layer overflows on a loud batch."""

    def __init__(self):
        super().__init__(nn.Linear(8, 24), nn.LayerNorm(24), nn.Linear(24, 1))
        self.requires_grad_(False)


PLACES = {
    "a list": (lambda task, teacher: vars(task).update(held=[teacher]), lambda task: task.held[0]),
    "a library": (lambda _, teacher: vars(beyond_rollback).update(held=teacher), lambda _: beyond_rollback.held),
    "a copy for each step": (
        lambda task, teacher: vars(task).update(held=[teacher]),
        lambda task: copy.deepcopy(task.held[0]),
    ),
}


class Student(Task):
    def __init__(self, place, teacher=Teacher):
        super().__init__(lambda: nn.Linear(8, 1), SGD)
        keep, self.teacher = PLACES[place] if place else (lambda *_: None, lambda task: task.inside)
        keep(self, teacher := teacher())
        self.inside = None if place else teacher

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0].clamp(-3, 3)).float(), self.teacher(self)(batch[0]).float())


def trained(run):
    return run.model.net.state_dict()


@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_in_a_teacher_is_cured_as_if_the_teacher_were_inside(place):
    data, guard = batches(loud=range(LOUD, 8)), PrecisionGuard()
    run = fit(Student(place), data, guard)
    assert guard.policy == {"@Teacher.0": "fp32"}
    assert [(i.step, i.module, i.action) for i in guard.incidents] == [(LOUD, "@Teacher.0", "promoted")]
    assert is_plain(run.model.teacher(run.model))
    assert_identical(trained(run), trained(fit(Student(None), data, PrecisionGuard())))


def test_its_cure_is_resumed_and_is_no_part_of_the_shipped_model():
    data = batches(loud=range(LOUD, 8))
    fit(Student("a list"), data, PrecisionGuard()).trainer.save_checkpoint("last.ckpt")
    run = fit(Student("a list"), data[LOUD:], guard := PrecisionGuard(), ckpt_path="last.ckpt", max_epochs=2)
    assert (guard.policy, guard.incidents, is_finite(run.model)) == ({"@Teacher.0": "fp32"}, [], True)
    assert is_plain(promote(run.model, guard.policy))


def test_rounding_in_a_teacher_is_blamed_on_its_layer_and_cured():
    def shifting():
        return Chain(nn.Linear(8, 24), Layer(lambda x: (x + 1024) - 1024), nn.Linear(24, 1)).requires_grad_(False)

    fit(Student("a list", shifting), batches(), guard := PrecisionGuard(), precision="bf16-mixed")
    assert guard.policy == {"@Chain.1": "fp32"}
    assert [(i.kind, i.module, i.action) for i in guard.incidents] == [("silent_error", "@Chain.1", "promoted")]


def test_an_overflow_that_a_model_shares_with_its_twin_is_stored_under_the_models_name():
    class Anchored(Task):
        def __init__(self):
            super().__init__(lambda: Teacher().requires_grad_(), SGD)
            self.held = [copy.deepcopy(self.net).requires_grad_(False)]

        def loss(self, batch):
            anchor = self.held[0](batch[0])
            return F.mse_loss(self.net(batch[0]), anchor + 1)

    run = fit(Anchored(), batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, len(guard.incidents), is_finite(run.model)) == (FIRST, 1, True)


def test_a_healthy_run_is_untouched_and_does_not_keep_a_teacher_alive():
    class Dismissing(Student):
        def on_train_batch_end(self, *_):
            earlier, self.held = weakref.ref(self.held[0]), [copy.deepcopy(self.held[0])]
            gc.collect()
            assert earlier() is None

    assert_untouched(lambda: Dismissing("a list"), batches(3))


def test_a_compiled_step_keeps_the_cure_of_its_teacher():
    torch._dynamo.reset()
    model, guard = Student("a list"), PrecisionGuard()
    model.loss = torch.compile(model.loss, backend="aot_eager")
    fit(model, batches(loud=range(LOUD, 8)), guard)
    assert (guard.policy, len(guard.incidents), is_finite(model)) == ({"@Teacher.0": "fp32"}, 1, True)


def test_ordinary_step_under_promotion_patches_nothing_process_wide():
    observed = []

    def observe(x):
        observed.append((nn.Module._call_impl, torch._functorch.config.backward_pass_autocast))
        return x

    observe(None)
    model = Task(lambda: nn.Sequential(nn.Linear(8, 16), Layer(observe), nn.Linear(16, 1)), SGD)
    fit(model, batches(4), PrecisionGuard(policy=FIRST), precision="bf16-mixed")
    assert [state == observed[0] for state in observed[1:]] == [False, True, True, True]
