import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.tools.fingerprint.runs import WIDTH, Halves, Net, batches, found
from tests.training import Layer

PRECISIONS = ["32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_one_seed_is_identical(versus, precision):
    result = versus(Net(drop=nn.Dropout()), Net(drop=nn.Dropout()), precision=precision)
    assert found(result) == ("identical", None, None)
    assert (result.steps, result.environment) == ((0, 5), {})


def test_runs_of_different_lengths_are_compared_over_what_they_share(versus):
    result = versus(Net(), Net(), {"max_steps": 3})
    assert (result.verdict, result.steps) == ("identical", (0, 2))


def test_one_bit_in_the_initial_weights_is_weights(versus):
    other = Net()
    other.middle.bias.data[3] = torch.nextafter(other.middle.bias.data[3], torch.tensor(9.0))
    assert found(versus(Net(), other)) == ("weights", 0, "middle")


def test_an_initial_buffer_is_weights(versus):
    other = Net(norm=nn.BatchNorm1d(WIDTH))
    other.norm.running_mean += 1
    assert found(versus(Net(norm=nn.BatchNorm1d(WIDTH)), other)) == ("weights", 0, "norm")


def test_a_batch_in_another_order_is_data(versus):
    data = batches()
    data[3] = [tensor.flip(0) for tensor in data[3]]
    result = versus(Net(), Net(), {"data": data})
    assert found(result) == ("data", 3, None)
    assert result.size > 0.3


class Sample:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "make", [torch.tensor, str, float, lambda n: {"key": [n]}, lambda n: Sample(np.array([n])), Sample]
)
def test_anything_in_a_batch_counts_as_data(versus, make):
    ours, theirs = ([[*batch, make(n if i == 2 else 0)] for i, batch in enumerate(batches(3))] for n in (1, 2))
    assert found(versus(Net(), Net(), {"data": theirs}, data=ours)) == ("data", 2, None)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Dropout(),
        Layer(lambda x: x + 1e-7 * torch.randn_like(x)),
        Layer(lambda x: x * random.random()),
        Layer(lambda x: x * np.random.rand()),
    ],
)
def test_another_seed_that_shows_is_randomness(versus, layer):
    assert found(versus(Net(drop=layer), Net(drop=layer), {"seed": 1})) == ("randomness", 0, "drop")


def test_a_module_s_own_generator_is_randomness(versus):
    def model(seed):
        layer = Layer(lambda x: x + torch.randn(x.shape, generator=layer.generator))
        layer.generator = torch.Generator().manual_seed(seed)
        return Net(drop=layer)

    assert found(versus(model(1), model(2))) == ("randomness", 0, "drop")


class Draws(Net):
    def training_step(self, batch, batch_idx):
        if batch_idx >= 2:
            torch.rand(1)
        return super().training_step(batch, batch_idx)


def test_an_extra_draw_shows_at_the_next_layer_that_draws(versus):
    assert found(versus(Net(drop=nn.Dropout()), Draws(drop=nn.Dropout()))) == ("randomness", 2, "drop")


def test_generators_that_have_no_effect_are_identical(versus):
    assert versus(Net(), Draws(), {"seed": 1}).verdict == "identical"


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"middle": Halves()}, ("rounding", 0, "middle")), ({"act": nn.SiLU()}, ("mismatch", 0, "act"))],
)
def test_generators_that_have_no_effect_hide_nothing(versus, change, expected):
    idle = Layer(lambda x: x + 0 * torch.rand(1))
    assert found(versus(Net(drop=idle), Net(drop=idle, **change), {"seed": 1})) == expected


def test_noise_in_the_step_itself_is_randomness_there(versus):
    class Noisy(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step([batch[0], batch[1] + torch.randn(2)], batch_idx)

    assert found(versus(Noisy(), Noisy(), {"seed": 1})) == ("randomness", 0, "")


def test_noise_in_the_update_is_randomness(versus):
    class Langevin(Net):
        def on_before_optimizer_step(self, optimizer):
            self.head.bias.grad += torch.randn(2)

    assert found(versus(Langevin(), Langevin(), {"seed": 1})) == ("randomness", 0, "head")


@pytest.mark.parametrize(
    ("precision", "eps"), list(zip(PRECISIONS, [2**-23, 2**-52, 2**-7, 2**-10, 2**-7], strict=True))
)
def test_reordered_sums_are_rounding(versus, precision, eps):
    result = versus(Net(), Net(middle=Halves()), precision=precision)
    assert found(result) == ("rounding", 0, "middle")
    assert result.size < 4 * eps


def test_rounding_stays_rounding_however_far_it_grows(versus):
    ours, theirs = (
        Net(act=Layer(lambda x: (9 * x).sin()), options={"lr": 0.3}, **m) for m in ({}, {"middle": Halves()})
    )
    result = versus(ours, theirs, data=batches(40))
    assert found(result) == ("rounding", 0, "middle")
    assert (result.growth[0].step, result.growth[-1].step) == (0, 39)
    assert result.growth[0].outputs < 1e-5
    assert result.growth[-1].outputs > 0.1
    ours, theirs = (nn.utils.parameters_to_vector(model.parameters()) for model in (ours, theirs))
    assert 1 / 3 < result.growth[-1].weights / ((ours - theirs).norm() / ours.norm()) < 2


def test_another_kernel_for_the_optimizer_is_rounding(versus):
    result = versus(Net(), Net(options={"fused": True}))
    assert (result.verdict, result.quantity) == ("rounding", "its weights after the update")


def test_what_rounding_could_hide_is_noted(versus):
    data = batches()
    data[4] = data[0]
    other = Net(middle=Halves())
    other.head.register_forward_hook(lambda module, args, output: 2 * output)
    result = versus(Net(), other, {"data": data})
    assert found(result) == ("rounding", 0, "middle")
    assert "in head" in result.notes[0]
    assert "batches differ too, first at step 4" in result.notes[1]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("norm", lambda: nn.LayerNorm(WIDTH, eps=1e-4)),
        ("act", lambda: nn.GELU("tanh")),
        ("act", lambda: Layer(torch.relu)),
        ("drop", nn.ReLU),
        ("drop", nn.Dropout),
        ("drop", lambda: Layer(lambda x: x.flip(0))),
    ],
)
def test_a_changed_layer_is_a_mismatch_there(versus, precision, name, layer):
    assert found(versus(Net(), Net(**{name: layer()}), precision=precision)) == ("mismatch", 0, name)


def test_another_dropout_rate_is_no_randomness(versus):
    result = versus(Net(drop=nn.Dropout(0.1)), Net(drop=nn.Dropout(0.2)))
    assert found(result) == ("mismatch", 0, "drop")
    assert result.notes == ("Its p is 0.1 in A and 0.2 in B.",)


@pytest.mark.parametrize(("precision", "error"), [("32-true", 1e-4), ("64-true", 1e-11)])
def test_the_tolerance_follows_the_type(versus, precision, error):
    other = Net(act=Layer(lambda x: nn.functional.gelu(x) * (1 + error)))
    result = versus(Net(), other, precision=precision)
    assert found(result) == ("mismatch", 0, "act")
    assert error * 0.99 < result.size < error * 3


def test_another_precision_is_a_mismatch_that_says_so(versus):
    result = versus(Net(), Net(), {"precision": "bf16-mixed"})
    assert found(result) == ("mismatch", 0, "first")
    assert result.environment == {"precision": ("32-true", "bf16-mixed")}
    assert result.notes == ("The type is fp32 in A and bf16 in B.",)


@pytest.mark.parametrize(
    ("changed", "note"),
    [
        ({"options": {"lr": 1.0001e-2}}, "The optimizer's lr is 0.01 in A and 0.010001 in B."),
        ({"options": {"weight_decay": 0.011}}, "The optimizer's weight_decay is 0.01 in A and 0.011 in B."),
        ({"optimizer": torch.optim.SGD}, "The optimizer is AdamW in A and SGD in B."),
    ],
)
def test_a_changed_optimizer_is_a_mismatch(versus, changed, note):
    result = versus(Net(), Net(**changed))
    assert found(result) == ("mismatch", 0, "first")
    assert result.notes == (note,)


def test_a_schedule_is_a_mismatch_at_the_step_where_it_acts(versus):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}]

    assert found(versus(Net(), Scheduled()))[:2] == ("mismatch", 3)


def test_a_small_wrong_update_is_a_mismatch_beside_rounded_ones(versus):
    class Decays(torch.optim.AdamW):
        def step(self, closure):
            loss = super().step(closure)
            self.param_groups[0]["params"][-2].data *= 1 - 1e-5
            return loss

    assert found(versus(Net(), Net(optimizer=Decays, options={"fused": True}))) == ("mismatch", 0, "head")


def test_a_wrong_backward_pass_names_its_layer(versus):
    ours, theirs = Net(drop=Layer(torch.clone)), Net(drop=Layer(lambda x: x.detach() + 2 * (x - x.detach())))
    assert found(versus(ours, theirs)) == ("mismatch", 0, "drop")


@pytest.mark.parametrize("where", ["input", "between", "loss"])
def test_code_in_the_step_is_the_module_with_no_name(versus, where):
    class Changed(Net):
        def training_step(self, batch, batch_idx):
            def at(place, x):
                return x * 1.01 if place == where and batch_idx == 2 else x

            hidden = self.act(at("between", self.norm(self.first(at("input", batch[0])))))
            return at("loss", nn.functional.mse_loss(self.head(self.middle(self.drop(hidden))), batch[1]))

    assert found(versus(Net(), Changed())) == ("mismatch", 2, "")


class Block(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.inner, self.second = nn.Tanh(), second

    def forward(self, x):
        return {"pair": (self.inner(x), self.second * self.inner(input=x)), "other": None}


class Nested(Net):
    def forward(self, x):
        return self.head(sum(self.drop(self.first(x))["pair"]))


def test_code_in_a_container_is_found_in_nested_outputs(versus):
    result = versus(Nested(drop=Block(1)), Nested(drop=Block(2)))
    assert found(result) == ("mismatch", 0, "drop")
    assert result.quantity == "its output['pair'][1]"


def test_the_second_call_of_a_layer_counts(versus):
    class Twice(Net):
        def forward(self, x):
            return self.head(self.drop(self.drop(self.first(x)[:8]).repeat(2, 1)))

    ours, theirs = (Twice(drop=Layer(lambda x, n=n: x * (n if len(x) == 16 else 3))) for n in (3, 4))
    assert found(versus(ours, theirs)) == ("mismatch", 0, "drop")


def test_working_in_place_or_on_a_copy_is_identical(versus):
    result = versus(Net(act=nn.ReLU()), Net(act=nn.ReLU(inplace=True), drop=Layer(torch.clone)))
    assert result.verdict == "identical"


def test_a_changed_in_place_layer_is_named(versus):
    result = versus(Net(act=nn.ReLU(inplace=True)), Net(act=Layer(torch.tanh_)))
    assert found(result) == ("mismatch", 0, "act")


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_is_identical(versus, reentrant):
    class Checkpointed(Net):
        def forward(self, x):
            def block(hidden):
                return self.middle(self.drop(self.act(self.norm(hidden))))

            return self.head(checkpoint(block, self.first(x), use_reentrant=reentrant))

    assert versus(Net(drop=nn.Dropout()), Checkpointed(drop=nn.Dropout())).verdict == "identical"


def test_the_same_nan_is_identical(versus):
    data = batches()
    data[2][0][0, 0] = math.nan
    assert versus(Net(), Net(), data=data).verdict == "identical"


def test_an_inf_in_one_run_is_a_mismatch(versus):
    result = versus(Net(), Net(act=Layer(lambda x: nn.functional.gelu(x) / 0)))
    assert (*found(result), result.size) == ("mismatch", 0, "act", None)
    assert result.notes == ("Only B has inf or NaN there.",)


def test_accumulated_batches_belong_to_their_optimizer_step(versus):
    data = batches()
    data[4] = data[0]
    result = versus(Net(), Net(), {"data": data}, accumulate_grad_batches=3)
    assert (*found(result), result.steps) == ("data", 1, None, (0, 1))


def test_a_first_optimizer_is_blamed_before_the_pass_that_follows_it(versus):
    class Manual(Net):
        def configure_optimizers(self):
            return [torch.optim.SGD(self.head.parameters(), **self.options), torch.optim.SGD(self.first.parameters())]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

    ours, theirs = Manual(), Manual(options={"lr": 0.1})
    ours.automatic_optimization = theirs.automatic_optimization = False
    result = versus(ours, theirs)
    assert (*found(result), result.quantity) == ("mismatch", 0, "head", "its weights after the update")


def test_an_argument_that_only_one_run_passes_counts_only_if_it_shows(versus):
    class Attention(nn.Module):
        def forward(self, x, mask=None):
            x = x[None, None]
            if mask is None:
                return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)[0, 0]
            weights = (x @ x.mT / WIDTH**0.5 + mask).softmax(-1)
            return (weights @ x)[0, 0]

    class Masked(Net):
        mask = None

        def forward(self, x):
            mask = self.mask
            return self.head(self.drop(self.act(self.first(x), mask), mask))

    class Passes(nn.Module):
        def forward(self, x, mask):
            return x.tanh()

    ours, theirs = (Masked(act=Passes(), drop=Attention()) for _ in range(2))
    theirs.mask = torch.full((16, 16), -math.inf).triu(1)
    assert found(versus(ours, theirs)) == ("rounding", 0, "drop")


def test_a_gradient_summed_in_another_order_is_rounding(versus):
    class Flipped(nn.Linear):
        def forward(self, x):
            return super().forward(x.flip(0)).flip(0)

    result = versus(Net(), Net(middle=Flipped(WIDTH, WIDTH)))
    assert (*found(result), result.quantity) == ("rounding", 0, "middle", "its gradient")


def test_a_frozen_layer_is_a_mismatch(versus):
    frozen = Net()
    frozen.norm.requires_grad_(False)
    assert found(versus(Net(), frozen)) == ("mismatch", 0, "norm")
