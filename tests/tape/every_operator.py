"""The scenarios of `test_every_operator`. The installed torch lists its operators, with sample inputs."""

import contextlib
import functools
import itertools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from precision_guard._tape.recording import Recorder
from tests.scenario_runner import Scenarios

MODES = {"gradients": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
# Two plain calls of these differ.
UNREPEATABLE = ("empty", "lstsq")


@functools.cache
def samples():
    """For each operator and type, the first and the last of its first few."""
    from torch.testing._internal.common_methods_invocations import op_db

    found = []
    for operator, dtype in itertools.product(op_db, (torch.float32, torch.bfloat16, torch.complex64)):
        if operator.supports_dtype(dtype, "cpu") and not any(word in operator.name for word in UNREPEATABLE):
            some = list(itertools.islice(operator.sample_inputs("cpu", dtype), 8))
            found += [(operator, sample) for sample in some[:1] + some[1:][-1:]]
    return found


def results(operator, sample, context):
    torch.manual_seed(0)
    with torch.inference_mode(False):
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, ((sample.input, *sample.args), sample.kwargs))
    has_gradient = torch.is_grad_enabled() and operator.supports_autograd and isinstance(args[0], torch.Tensor)
    with context:
        if not has_gradient:
            return operator(*args, **kwargs)
        found = operator(args[0].requires_grad_(), *args[1:], **kwargs)
        tensors = [leaf for leaf in tree_leaves(found) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        return found, torch.autograd.grad(sum(tensor.sum().abs() for tensor in tensors), args[0])


def compare(mode, autocast):
    compared, changed = set(), {}
    for operator, sample in samples():
        with MODES[mode](), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            try:
                expected = results(operator, sample, contextlib.nullcontext())
            except Exception:
                continue
            compared.add(operator.name)
            try:
                found = results(operator, sample, Recorder())
                torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
            except Exception as error:
                changed[operator.name] = str(error)[:200]
    assert not changed, changed
    assert len(compared) > 500


SCENARIOS = Scenarios(
    {f"{mode}{' under autocast' * on}": functools.partial(compare, mode, on) for mode in MODES for on in (False, True)}
)

if __name__ == "__main__":
    SCENARIOS.run()
