"""A promoted model through `torch.export`, `torch.compile` and ONNX."""

import copy

import pytest
import torch
from torch import nn

from precision_guard import promote

pytestmark = pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")

X = 100 * torch.linspace(-1, 1, 32).reshape(4, 8)
POLICIES = [{"net": "fp32"}, {"": "fp32"}, {"net": "own-fp32"}, {"": "own-fp32", "net": "fp32"}]


class Squares(nn.Module):
    """Its own code overflows fp16, and its output fits."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.gain = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Parameter(torch.ones(8))
        self.register_buffer("scale", torch.full((8,), 100.0))

    def forward(self, x):
        hidden = self.linear(x)
        square = (hidden * self.scale.to(hidden.dtype)) ** 2
        return self.gain * self.norm(square / square.amax(-1, keepdim=True))


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.net, self.head = nn.Linear(8, 8), Squares(), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.net(self.stem(x)))


class UnderAutocast(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return self.model(x)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch._dynamo.reset()


def served(policy, mixed):
    """The model, its input, and what it gives in eager mode."""
    torch.manual_seed(0)
    model = promote(Served().eval().requires_grad_(False), policy)
    model, x = (UnderAutocast(model).eval(), X) if mixed else (model.half(), X.half())
    return model, x, model(x)


@pytest.mark.parametrize("mixed", [True, False])
def test_the_model_needs_its_policy(mixed):
    assert served({}, mixed)[2].isnan().any()


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_export(policy, strict, mixed):
    model, x, expected = served(policy, mixed)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows")},), strict=strict)
    torch.export.save(program, "model.pt2")
    assert torch.equal(torch.export.load("model.pt2").module()(x[:3]), expected[:3])
    assert torch.equal(model(x), expected)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    outputs = program.run_decompositions().graph_signature.output_specs
    assert "PARAMETER_MUTATION" not in {output.kind.name for output in outputs}


@pytest.mark.parametrize("strict", [True, False])
def test_an_exported_model_still_writes_to_its_buffers(strict):

    class Total(nn.BatchNorm1d):
        def forward(self, x):
            self.total.add_(x[0])
            return super().forward(x)

    model = Total(8)
    model.register_buffer("total", torch.zeros(8))
    twin = copy.deepcopy(promote(model.half(), {"": "fp32"}))
    exported = torch.export.export(model, (X.half(),), strict=strict).module()
    assert torch.equal(exported(X.half()), twin(X.half()))
    assert torch.equal(exported.total, twin.total)
    assert torch.equal(exported.running_mean, twin.running_mean)


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_compile(policy, mixed):
    model, x, expected = served(policy, mixed)
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), expected)


@pytest.mark.parametrize("mixed", [True, False])
@pytest.mark.parametrize("policy", POLICIES, ids=str)
def test_onnx(policy, mixed):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, expected = served(policy, mixed)
    torch.onnx.export(model, (x,), "model.onnx", input_names=["x"], dynamo=True, verbose=False)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": x.numpy()})
    # The outputs are under 1, where fp16 has steps of 5e-4, and onnxruntime rounds at other places than torch.
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=2e-3, rtol=0)
