import inspect

import pytest
import torch
from torch import nn

from precision_guard import apply_policy


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)), nn.Linear(4, 2))


X = torch.linspace(-1, 1, 12).reshape(3, 4)


def test_the_whole_model_in_fp32_ignores_autocast():
    net = model()
    with apply_policy(net, {"": "fp32"}), torch.autocast("cpu", torch.float16):
        promoted = net(X)
    assert torch.equal(promoted, model()(X))
    with torch.autocast("cpu", torch.float16):
        assert net(X).dtype == torch.float16


def test_sixteen_bit_weights_are_widened_for_the_call_and_get_their_gradients_and_statistics():
    net, twin = model().half(), model().half()[1].float()
    hidden = net[0](X.half()).detach()
    with apply_policy(net, {"1": "fp32"}):
        output = net[1](hidden)
    expected = twin(hidden.float())
    output.square().sum().backward()
    expected.half().square().sum().backward()
    assert torch.equal(output, expected.half())
    assert torch.equal(net[1][1].weight.grad, twin[1].weight.grad.half())
    assert torch.equal(net[1][0].running_mean, twin[0].running_mean.half())
    assert {parameter.dtype for parameter in net.parameters()} == {torch.float16}


def test_a_bf16_layer_hands_on_a_type_that_fp16_autocast_accepts():
    net = model()
    with apply_policy(net, {"0": "bf16"}), torch.autocast("cpu", torch.float16):
        output = net[0](X)
        assert torch.cat([output, net[2](X)], -1).shape == (3, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(output, net[0](X).float())


def test_policies_nest_and_leave_names_and_signatures_alone():
    net = model()
    keys, signature = list(net.state_dict()), inspect.signature(net[0].forward)
    with apply_policy(net, {"0": "bf16"}):
        with apply_policy(net, {"2": "fp32"}):
            assert (list(net.state_dict()), inspect.signature(net[0].forward)) == (keys, signature)
        assert ["forward" in vars(layer) for layer in net] == [True, False, False]
    assert not any("forward" in vars(module) for module in net.modules())


def test_a_missing_module_is_refused():
    with pytest.raises(ValueError, match=r"'1\.2', which is no module"), apply_policy(model(), {"1.2": "fp32"}):
        pass
