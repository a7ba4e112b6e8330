"""Steps that raise, or that skip their own NaN. The line to be blamed ends in `# fault`."""

import math
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_guard import NumericalError, OverflowFallback, PrecisionGuard
from tests.training import (
    FIRST,
    LOUD,
    SGD,
    Evaluated,
    Layer,
    Task,
    around,
    assert_cured,
    assert_untouched,
    batches,
    fit,
    line_of,
    loader,
    make_trainer,
)


def asserting(prediction, target):
    assert prediction.isfinite().all(), "a prediction is not finite"
    return F.mse_loss(prediction, target)


def normal(prediction, target):
    return -torch.distributions.Normal(prediction.float(), 1).log_prob(target).mean()


def cross_entropy(prediction, target):
    return F.binary_cross_entropy(prediction.float().sigmoid(), target.sigmoid())


def counting(prediction, target):
    return F.mse_loss(prediction, target) / (1 + int(prediction.sum().item()) ** 2)


def skipping(prediction, target):
    loss = F.mse_loss(prediction, target)
    return loss if loss.isfinite() else None


class Judged(Task):
    def __init__(self, criterion):
        super().__init__()
        self.criterion = criterion

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return self.criterion(self.net(batch[0]), batch[1])


@pytest.mark.parametrize("criterion", [asserting, normal, cross_entropy, counting, skipping])
def test_the_overflow_behind_it_is_named_and_cured(criterion):
    (incident,) = assert_cured(lambda: Judged(criterion), batches(loud=[LOUD]), FIRST).incidents
    assert (incident.kind, incident.module, incident.op) == ("forward_overflow", "net.0", "linear")


def no_kernel(x):
    return x * torch.histc(x.detach(), 4).sum() / 256 + torch.special.ndtri(x.sigmoid().detach())  # fault


def mismatched(x):
    return torch.zeros(16, 16, device=x.device).index_add(0, torch.arange(16, device=x.device), x)  # fault


def to_numpy(x):
    return x + float(x.detach().cpu().numpy().mean())  # fault


@pytest.mark.parametrize("function", [no_kernel, mismatched, to_numpy])
def test_code_that_does_not_take_the_type_is_a_cast_error(function):
    guard = assert_cured(lambda: around(function), batches(3), {"net.1": "fp32"}, at=0, precision="bf16-mixed")
    (incident,) = guard.incidents
    assert (incident.kind, incident.module, line_of(incident).endswith("# fault")) == ("cast_error", "net.1", True)


def test_an_exception_that_fp32_gives_too_passes_through_with_its_traceback():
    guard, data = PrecisionGuard(), batches()
    data[LOUD][0][0, 0] = math.nan
    with pytest.raises(AssertionError, match="not finite") as caught:
        fit(Judged(asserting), data, guard)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "asserting"
    assert (caught.value.__context__, guard.incidents) == (None, [])


def test_an_exception_that_does_not_recur_passes_through():
    failures = [OSError("a passing failure")]

    def flaky(prediction, target):
        if failures:
            raise failures.pop()
        return F.mse_loss(prediction, target)

    with pytest.raises(OSError, match="passing"):
        fit(Judged(flaky), batches(), PrecisionGuard())


@pytest.mark.parametrize(("choice", "error"), [("warn", AssertionError), ("raise", NumericalError)])
def test_without_fallback_the_exception_is_still_explained(choice, error):
    guard = PrecisionGuard(on_overflow=choice)
    with pytest.raises(error):
        fit(Judged(asserting), batches(loud=[LOUD]), guard)
    assert [incident.module for incident in guard.incidents] == ["net.0"]


def test_steps_that_are_skipped_for_their_own_reasons_stay_cheap_and_hide_no_overflow(console):
    class Choosy(Judged):
        def training_step(self, batch, batch_idx):
            if batch_idx % 2 == 0:
                self.calls += 1
                return None
            return super().training_step(batch, batch_idx)

    assert assert_untouched(lambda: Choosy(skipping), batches(100), guard=OverflowFallback()).model.calls == 100
    assert console() == []
    assert_cured(lambda: Choosy(skipping), batches(60, loud=[51]), FIRST, at=51)


def test_an_overflow_that_ends_every_step_before_any_gradient_is_cured():
    class Taught(Task):
        def training_step(self, batch, batch_idx):
            # Lightning 2.5.0 leaves autocast's cache on, whose casts make autograd nodes also under `no_grad`.
            with torch.no_grad(), torch.autocast(self.device.type, torch.float16, cache_enabled=False):
                is_finite = self.net[0](batch[0]).isfinite().all()
            return self.loss(batch) if is_finite else None

    fit(Taught(), batches(loud=range(5, 8)), guard := PrecisionGuard())
    assert (guard.policy, guard.incidents[0].step) == (FIRST, 6)


def test_bad_data_that_the_step_skips_is_its_own_business():
    data = batches()
    data[LOUD][0][0, 0] = math.nan
    guard = PrecisionGuard()
    fit(Judged(skipping), data, guard)
    assert guard.incidents == []


class Choosing(Evaluated):
    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 5)))

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.calls += 1
        return self.net(batch[0]).argmax(-1).tolist()


@pytest.mark.parametrize("loud", [([0], []), ([], [0]), ([], [4])])
def test_an_overflow_behind_integers_is_cured_in_each_loader_and_on_schedule(loud):
    def predictions(*callbacks, **arguments):
        return make_trainer(*callbacks, **arguments).predict(Choosing(), [loader(batches(5, loud=at)) for at in loud])

    guard = PrecisionGuard(every_n_steps=4)
    assert predictions(guard) == predictions(precision="32-true") != predictions()
    assert [(incident.module, incident.action) for incident in guard.incidents] == [("net.0", "promoted")]


def test_a_healthy_evaluation_runs_once():
    make_trainer(PrecisionGuard(every_n_steps=1)).predict(model := Choosing(), loader(batches(5)))
    assert model.calls == 5


def test_a_value_from_the_batch_is_named_first():
    guard, data = PrecisionGuard(), batches()
    data[LOUD][0][2, 1] = 3e6
    fit(Task(), data, guard)
    assert "step 3: batch[0] holds 3e6" in guard.incidents[0].message.splitlines()[0]
    assert guard.policy == FIRST


def test_a_custom_function_inside_a_reentrant_checkpoint_is_blamed_on_its_own_module():
    class Amplify(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 1)
        backward = staticmethod(lambda ctx, gradient: gradient * 1e9 / 1e9)

    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(16, 16), Layer(Amplify.apply), nn.Linear(16, 1))

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=True)

    guard = PrecisionGuard()
    fit(Task(lambda: nn.Sequential(nn.Linear(8, 16), Checkpointed()), SGD), batches(2), guard)
    assert (guard.incidents[0].module, guard.policy) == ("net.1.block.1", {"net.1.block.1": "fp32"})


def test_the_user_is_not_told_to_edit_a_library():
    from transformers.pytorch_utils import Conv1D

    guard = PrecisionGuard()
    model = Task(lambda: nn.Sequential(Conv1D(16, 8), nn.LayerNorm(16), nn.Linear(16, 1)))
    model.net[0].weight.data.fill_(1)
    fit(model, batches(loud=[LOUD]), guard)
    assert guard.incidents[0].message.splitlines()[-1].startswith("  That line is in transformers")


def test_a_step_that_raises_in_a_run_without_16_bits_runs_once():
    class Failing(Task):
        def loss(self, batch):
            return {}["label"] if self.global_step == LOUD else super().loss(batch)

    with pytest.raises(KeyError):
        fit(model := Failing(), batches(), PrecisionGuard(), precision="32-true")
    assert model.calls == LOUD + 1


def test_an_assertion_beside_an_iterator_is_cured_and_the_iterator_named():
    class Numbered(Judged):
        def training_step(self, batch, batch_idx):
            next(self.numbers)
            return super().training_step(batch, batch_idx)

    (model := Numbered(asserting)).numbers = iter(range(99))
    fit(model, batches(loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, "range_iterator in `Numbered.numbers`" in guard.incidents[0].message) == (FIRST, True)


def test_an_iterator_of_the_training_step_does_not_keep_an_evaluation_from_being_cured():
    class Numbered(Evaluated):
        def training_step(self, batch, batch_idx):
            return next(self.numbers) * super().training_step(batch, batch_idx)

    (model := Numbered()).numbers = iter(range(99))
    (logged,) = make_trainer(PrecisionGuard()).validate(model, loader(batches(3, loud=[1])), verbose=False)
    assert (math.isfinite(logged["val_loss"]), next(model.numbers)) == (True, 0)
