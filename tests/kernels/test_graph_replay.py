"""A compiled step runs once, and its FX graphs are measured and compared with fp32 in its place."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from precision_guard import PrecisionGuard
from tests.kernels.models import BF16, loses_digits
from tests.training import (
    SGD,
    Chain,
    Evaluated,
    Layer,
    Task,
    assert_cured,
    assert_untouched,
    batches,
    fit,
    line_of,
    scalars,
)

BACKENDS = ["aot_eager", "eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    """`function` gets the block and its input."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.up, self.norm, self.down = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Linear(32, 16)

    def forward(self, x):
        return self.function(self, x)


def apply_residual(block, x):
    return x + block.down(block.up(x).tanh())


def update_buffers(block, x):
    return block.down(block.norm(block.up(x)))


def apply_dropout(block, x):
    return block.down(F.dropout(block.up(x), 0.5))


def break_graph(block, x):
    hidden = block.up(x)
    torch._dynamo.graph_break()
    return block.down(hidden.tanh())


def checkpoint_layers(block, x):
    return checkpoint(lambda x: block.down(block.up(x).tanh()), x, use_reentrant=False)


def return_views(block, x):
    first, second = block.up(x).chunk(2, -1)
    torch._dynamo.graph_break()
    return first.t().mul(2).t() + second


def write_to_input(block, x):
    return block.down(block.up(x.detach().mul_(0.5).add(0)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, gradient):
        return 3 * context.saved_tensors[0] ** 2 * gradient


def apply_custom_function(block, x):
    return block.down(Cube.apply(block.up(x)))


FUNCTIONS = [
    apply_residual,
    update_buffers,
    apply_dropout,
    break_graph,
    checkpoint_layers,
    return_views,
    write_to_input,
    apply_custom_function,
]


def create_task(function=apply_residual, backend="aot_eager", wrap=lambda block: block, kind=Task):
    """Both blocks are compiled one by one, so they share their graphs."""

    def create_model():
        blocks = [Block(function), Block(function)]
        for block in blocks:
            block.compile(backend=backend)
        return nn.Sequential(nn.Linear(8, 16), *map(wrap, blocks), nn.Linear(16, 1))

    return kind(create_model, SGD)


def assert_checked_in_one_pass(create, console, **arguments):
    run = assert_untouched(create, batches(3), **BF16 | arguments)
    assert (run.model.calls, console()) == (3, [])
    assert 0 < run.trainer.callback_metrics["precision/gradient_error"] < 0.05
    return run


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_healthy_step_is_checked_in_one_pass(function, backend, console):
    assert_checked_in_one_pass(partial(create_task, function, backend), console)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_around_compiled_block_is_checked(use_reentrant, console):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=use_reentrant)

    assert_checked_in_one_pass(partial(create_task, wrap=Checkpointed), console)


def test_backward_pass_that_runs_twice_is_checked(console):
    class TwoBackwardPasses(Task):
        def backward(self, loss):
            loss.backward(retain_graph=True)
            loss.backward()

    with torch._functorch.config.patch(donated_buffer=False):
        assert_checked_in_one_pass(partial(create_task, kind=TwoBackwardPasses), console)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("is_guard_first", [False, True])
def test_guard_causes_no_recompilation(precision, is_guard_first):
    def count_compilations(*guards):
        before = counters["frames"]["total"]
        fit(create_task(break_graph), batches(6), *guards, precision=precision)
        return counters["frames"]["total"] - before

    expected = count_compilations()
    if is_guard_first:
        torch.compiler.reset()
    assert count_compilations(PrecisionGuard(every_n_steps=2)) == (expected if is_guard_first else 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_layer_of_shared_graph_has_its_own_measurements(backend):
    def measure_layers(task):
        trainer = fit(task, batches(1), PrecisionGuard(layers="Linear"), logger=TensorBoardLogger("."), **BF16).trainer
        return {tag: values[0] for tag, values in scalars(trainer).items() if tag.endswith((".up", ".down"))}

    measured = measure_layers(create_task(backend=backend))
    with torch.compiler.set_stance("force_eager"):
        expected = measure_layers(create_task())
    assert len({tag.partition("/")[0] for tag in expected}) > 3
    assert measured == pytest.approx(expected, rel=0.3, abs=1e-5)


def create_faulty_task(kind=Task):
    task = kind(lambda: Chain(nn.Linear(8, 16), Layer(loses_digits), nn.Linear(16, 1)), SGD)
    task.net.compile(backend="aot_eager")
    return task


@pytest.mark.parametrize("is_precompiled", [False, True])
def test_silent_fault_inside_graph_is_cured_and_located(is_precompiled):
    if is_precompiled:
        fit(create_faulty_task(), batches(1), **BF16)
    guard = assert_cured(create_faulty_task, batches(5), {"net.1": "fp32"}, at=2, **BF16)
    assert line_of(guard.incidents[0]) == "return x + 300 - 300"


def write_to_input_with_math_attention(block, x):
    with sdpa_kernel(SDPBackend.MATH):
        hidden = x.mul_(0.5)[None, None]
        return F.scaled_dot_product_attention(hidden, hidden, hidden)[0, 0]


def apply_function_transform(block, x):
    return x + torch.func.grad(lambda x: x.square().sum())(x.detach())


@pytest.mark.parametrize("function", [write_to_input_with_math_attention, apply_function_transform])
def test_aborted_eager_run_leaves_no_context_open(function):
    class Checkpointing(nn.Sequential):
        def forward(self, x):
            return checkpoint(torch.sin, self[0](x * 1), use_reentrant=False)

    assert_untouched(partial(create_task, function, wrap=Checkpointing), batches(3), **BF16)
    assert torch.backends.cuda.flash_sdp_enabled()


@torch.library.custom_op("graph_replay::add_noise", mutates_args=())
def add_noise(x: torch.Tensor) -> torch.Tensor:
    return x + np.random.rand() + random.random()


add_noise.register_fake(torch.empty_like)
add_noise.register_autograd(lambda _, gradient: gradient)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_replayed_operator_leaves_host_generators_unchanged(is_compiled, console):
    function = torch.compile(lambda x: add_noise(x), backend="aot_eager", disable=not is_compiled)

    def create_noisy_task():
        random.seed(0)
        np.random.seed(0)
        return Task(lambda: nn.Sequential(nn.Linear(8, 8), Layer(function), nn.Linear(8, 1)), SGD)

    assert_checked_in_one_pass(create_noisy_task, console)


def test_evaluation_of_compiled_model_is_compared(console):
    guard = PrecisionGuard()
    trainer = fit(create_task(kind=Evaluated), batches(2), guard, validation=batches(2), **BF16).trainer
    assert (guard.incidents, console()) == ([], [])
    task = create_faulty_task(Evaluated)
    trainer.predict(task, torch.utils.data.DataLoader(batches(2), batch_size=None))
    assert guard.policy == {"net.1": "fp32"}


def test_graph_of_unknown_backend_is_named_as_not_checked(console):
    def create():
        return create_task(backend=lambda graph, _: lambda *inputs: graph(*inputs))

    assert assert_untouched(create, batches(3), **BF16).model.calls == 3
    assert ["Rounding in that code is not checked" in message for message in console()] == [True]


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(8, 8, 8), (8, 9, 10)], ids=["static", "dynamic"])
def test_wholly_compiled_language_model_is_checked_in_one_pass(lengths, console):
    class LanguageTask(Task):
        def loss(self, tokens):
            return self.net(input_ids=tokens, labels=tokens).loss

    def create():
        torch.compiler.reset()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
        config = transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes)
        return torch.compile(LanguageTask(lambda: transformers.LlamaForCausalLM(config), SGD), backend="aot_eager")

    trainer = assert_untouched(create, [torch.randint(64, (2, length)) for length in lengths], **BF16).trainer
    assert (trainer.lightning_module.calls, console()) == (3, [])
    assert 0 < trainer.callback_metrics["precision/gradient_error"] < 0.05


def test_promoted_module_with_graph_break_trains():
    class Branching(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            return output if x.sum() > 0 else -output

    def create():
        task = Task(lambda: Chain(Branching(8, 16), nn.Linear(16, 1)), SGD)
        return torch.compile(task, backend="aot_eager")

    compiled = fit(create(), batches(4), PrecisionGuard(policy={"net.0": "fp32"}), **BF16).state
    with torch.compiler.set_stance("force_eager"):
        expected = fit(create(), batches(4), PrecisionGuard(policy={"net.0": "fp32"}), **BF16).state
    torch.testing.assert_close(compiled["model"], expected["model"])


def test_graph_globals_are_restored():
    fit(create_task(), batches(1), PrecisionGuard(), **BF16)
    functions = [value for name, value in globals().items() if name.startswith("__compiled_fn")]
    assert functions
    assert not any(isinstance(function.__wrapped__, partial) for function in functions)
