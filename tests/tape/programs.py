"""Recording a function's pass, and comparing it with a plain one."""

import torch

from precision_guard._tape.recording import Recorder
from precision_guard._tape.replay import nothing, replay


def plain(function, leaves):
    """The function's result, and the gradient of each leaf that gets one."""
    torch.manual_seed(0)
    leaves = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in leaves]
    result = function(*leaves)
    if result.requires_grad:
        result.float().sum().backward()
    return {"result": result.detach(), **{i: leaf.grad for i, leaf in enumerate(leaves) if leaf.grad is not None}}


def recorded(function, leaves, **options):
    """What `plain` gives, from a recorded pass, and its tape."""
    torch.manual_seed(0)
    leaves = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in leaves]
    labels = {id(leaf): index for index, leaf in enumerate(leaves)}
    with Recorder(label_of=lambda leaf: labels.get(id(leaf)), **options) as recorder:
        result = function(*leaves)
        recorder.add_output("result", result)
        if result.requires_grad:
            result.float().sum().backward()
    found = {"result": result.detach(), **{i: leaf.grad for i, leaf in enumerate(leaves) if leaf.grad is not None}}
    return found, recorder.tape


def replayed(tape, widens=nothing, **options):
    found = {}

    def add(label, tensor):
        found[label] = found[label] + tensor if label in found else tensor.clone()

    replay(tape, add, widens, **options)
    return found


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for label, tensor in expected.items():
        torch.testing.assert_close(found[label].to_dense(), tensor.to_dense(), rtol=0, atol=0, equal_nan=True)


def assert_exact(function, *leaves, **options):
    """Neither recording nor replaying changes a bit, or moves the generator. Returns the tape."""
    expected = plain(function, leaves)
    state = torch.get_rng_state()
    found, tape = recorded(function, leaves, **options)
    assert_same_bits(found, expected)
    assert_same_bits(replayed(tape), expected)
    assert torch.equal(torch.get_rng_state(), state)
    return tape


def random(*shape, dtype=torch.bfloat16, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype).requires_grad_()
