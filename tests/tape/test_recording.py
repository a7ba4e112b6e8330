"""Recording changes nothing, breaks nothing and holds little."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from precision_guard._model.layers import Layers
from precision_guard._tape.recording import Recorder
from precision_guard._tape.replay import everything
from tests.tape.programs import assert_exact, assert_same_bits, plain, random, recorded, replayed


@torch.library.custom_op("precision_guard_tests::product", mutates_args=())
def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def mixed(function):
    return torch.autocast("cpu", torch.bfloat16)(function)


# Under any dispatch mode, torch computes each of these in another way.
SENSITIVE = {
    "prod": lambda a, b: a.prod(1),
    "cumprod": lambda a, b: a.cumprod(1),
    "vander": lambda a, b: torch.linalg.vander(a[0], N=5),
    "masked_fill": lambda a, b: (a * 1).masked_fill(a > 0, b[0, 0]) * b,
    "svdvals": lambda a, b: a * torch.linalg.svdvals(b.detach()),
    "eigvalsh": lambda a, b: a * torch.linalg.eigvalsh(b.detach()),
    "nuclear norm": lambda a, b: a * b.detach().norm("nuc"),
    "spectral norm": lambda a, b: a * torch.linalg.norm(b.detach(), 2),
    "pinv": mixed(lambda a, b: a * torch.linalg.pinv(b.detach())),
    "bilinear": mixed(lambda a, b: F.bilinear(a, b, a.expand(3, -1, -1))),
    "a custom operator": mixed(lambda a, b: a * product(b.detach(), b.detach())),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_calls_that_a_mode_would_change(name):
    assert_exact(SENSITIVE[name], *(random(24, 24, dtype=torch.float32, seed=seed) for seed in (1, 2)))


def double_backward(a):
    (gradient,) = torch.autograd.grad((a @ a).tanh().sum(), a, create_graph=True)
    return gradient.square()


def spectrum(a):
    found = torch.fft.rfft(a.float())
    return torch.view_as_real(found @ found.mH)


UNUSUAL = {
    "double backward": double_backward,
    "vmap": torch.func.vmap(lambda row: row.outer(row).tanh()),
    "complex numbers": spectrum,
    "a sparse gradient": lambda a: F.embedding(torch.tensor([1, 3, 1]), a, sparse=True).tanh(),
    "a sparse operand": lambda a: torch.sparse.mm(torch.eye(8).to_sparse(), a.float()),
    "an LSTM": lambda a: nn.LSTM(8, 8)(a.float()[None])[0],
    "its own generator": lambda a: a * torch.rand(8, generator=torch.Generator().manual_seed(3)),
    "cond": lambda a: torch.cond(a.mean() > 0, lambda x: x.sin(), lambda x: x.cos(), (a.detach(),)) * a,
    "attention": lambda a: F.scaled_dot_product_attention(*[a[None, None]] * 3, dropout_p=0.2),
    "rrelu": lambda a: F.rrelu(a.float(), training=True),
    "a round trip through NumPy": lambda a: a * torch.from_numpy(a.detach().float().numpy() + 1),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_passes(name):
    assert_exact(UNUSUAL[name], random(8, 8))


def test_inference_mode():
    layer = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Dropout(), nn.Flatten(0)).bfloat16()
    with torch.inference_mode():
        assert_exact(
            lambda a: layer(a).float().to(torch.float32).reshape(2, -1).t().contiguous(), random(8, 8).detach()
        )


COMPOSITES = {
    "einsum": lambda a, b: torch.einsum("ij,kj->ik", a, b),
    "einsum of two types": lambda a, b: torch.einsum("ij,jk->ik", a, b.bfloat16()),
    "tensordot": partial(torch.tensordot, dims=1),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b, a]),
}


@pytest.mark.parametrize("name", COMPOSITES)
def test_a_composite_operator_keeps_its_autocast_in_inference_mode_and_is_widened_whole(name):
    a, b = (random(8, 8, dtype=torch.float32, seed=seed).detach() for seed in (1, 2))
    with torch.inference_mode():
        tape = assert_exact(mixed(COMPOSITES[name]), a, b)
        assert (replayed(tape)["result"].dtype, replayed(tape, everything)["result"].dtype) == (torch.bfloat16, a.dtype)


def test_a_fused_layer_keeps_its_fast_path_and_its_autocast():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval().requires_grad_(False)
    tape = assert_exact(mixed(layer), random(2, 5, 8, dtype=torch.float32).detach(), sees_calls=False)
    assert "transformer_encoder_layer_fwd" in {operation.kernel.name for operation in tape.operations}


def test_the_tape_holds_no_activation():
    def function(a):
        hidden = a.tanh()
        storages.append(weakref.ref(hidden.untyped_storage()))
        return hidden * 2

    storages = []
    _, tape = recorded(function, [random(4)])
    assert (storages[0](), [found.is_copy for found in tape.inputs.values()]) == (None, [False])


def test_what_the_pass_overwrites_is_kept_as_it_was_and_a_replay_writes_to_none_of_it():
    norm, total = nn.BatchNorm1d(4).bfloat16(), torch.ones(4, dtype=torch.bfloat16)
    found, tape = recorded(lambda a: norm(a * total.add_(1).clone()) + norm.running_mean, [random(8, 4)])
    after = [tensor.clone() for tensor in (total, *norm.buffers())]
    assert_same_bits(replayed(tape), found)
    assert all(map(torch.equal, after, (total, *norm.buffers())))


def test_a_gradient_is_taken_before_it_is_accumulated():
    weight = random(4)
    weight.grad = torch.full_like(weight, 100)
    with Recorder(label_of=lambda _: "weight") as recorder:
        (3 * weight).sum().backward()
    assert (replayed(recorder.tape)["weight"].tolist(), weight.grad.tolist()) == ([3] * 4, [103] * 4)


def test_what_is_written_in_a_pause_is_a_new_input():
    weight = torch.ones(2)
    with Recorder() as recorder:
        before = weight * 2
        with recorder.paused():
            weight.add_(1)
        recorder.add_output("sum", before + weight)
    assert [operation.kernel.name for operation in recorder.tape.entries[:-1]] == ["mul", "add"]
    assert replayed(recorder.tape)["sum"].tolist() == [4, 4]


def test_a_kernel_that_fills_an_empty_tensor_unseen_leaves_a_gap():
    def function(a):
        filled = torch.empty(4)
        filled.numpy()[:] = 2
        return a * filled

    found, tape = recorded(function, [random(4)])
    assert_same_bits(found, plain(function, [random(4)]))
    assert_same_bits(replayed(tape), found)
    assert len(tape.gaps) == 1


@pytest.mark.parametrize("part", ["of_operand", "of_result", "before_write"])
def test_a_failure_of_the_recorder_leaves_the_pass_alone(part):
    def function(a):
        return (a * 2).add_(1).tanh()

    with mock.patch(f"precision_guard._tape.numbering.Numbering.{part}", side_effect=KeyError):
        found, tape = recorded(function, [random(4)])
    assert_same_bits(found, plain(function, [random(4)]))
    assert (type(tape.failure), tape.entries, tape.inputs) == (KeyError, [], {})


def test_a_compiled_function_stays_compiled():
    calls = []
    function = torch.compile(lambda a: a.sin() * a, backend=lambda graph, _: partial(count, graph))

    def count(graph, *arguments):
        calls.append(1)
        return graph(*arguments)

    recorded(function, [random(4)])
    plain(function, [random(4)])
    assert calls == [1, 1]


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def test_an_operation_of_the_backward_pass_has_its_forward_site_or_its_own_line():
    class Layer(nn.Linear):
        def forward(self, x):
            return Doubling.apply(super().forward(x))

    model = nn.Sequential(Layer(4, 4))
    with Recorder(Layers(model), label_of=id) as recorder:
        model(torch.ones(2, 4)).sum().backward()
    sites = {(o.kernel.name, o.is_backward): o.site for o in recorder.tape.entries if hasattr(o, "site")}
    assert sites["mm", True] == sites["addmm", False]
    assert (sites["mm", True].module, sites["mm", True].op) == ("0", "linear")
    line = Doubling.backward.__code__.co_firstlineno + 2
    assert (sites["mul", True].module, sites["mul", True].source) == ("0", f"{__file__}:{line}")
