"""The scenarios of `test_accelerator`, which run in a process of their own."""

import contextlib
import gc
import math
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.checkpoint import checkpoint

from precision_guard import NumericalError, PrecisionGuard, apply_policy, reproduce
from precision_guard._model.memory import offloaded, saved_on_the_host
from precision_guard._policy import storage
from precision_guard._tape import replay
from tests.accelerator import vendors
from tests.cures.updates.optimizers import ALL
from tests.cures.updates.test_accumulation import total_of
from tests.device_models import Difference, deep
from tests.kernels.models import BF16, assert_compared_and_untouched, assert_cured_beside, task
from tests.scenario_runner import Scenarios, said
from tests.training import FIRST, LOUD, SGD, Layer, Task, assert_cured, assert_identical, assert_untouched, batches, fit

SCENARIOS = Scenarios()
scenario = SCENARIOS.add
device = runs = None
"""Imported only in that process."""


@scenario
def promises():
    for precision in ("16-mixed", "bf16-mixed"):
        assert_untouched(Task, batches(4), precision=precision, accumulate_grad_batches=2)
    assert said() == []
    assert_cured(Task, batches(6, loud=[LOUD]), FIRST, accumulate_grad_batches=2)
    guard = PrecisionGuard()
    fit(Task(optimizer=partial(torch.optim.AdamW, lr=1e-4)), batches(6), guard, precision="bf16-true")
    assert "fp32-updates" in guard.policy["net.1"]


@scenario
def a_stop_names_its_rows_and_runs_again_on_either_device():
    data = batches(1)
    data[0][0][2] = data[0][0][2].sign() * 60000
    model = lambda: Task(lambda: nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 1)))  # noqa: E731
    with pytest.raises(NumericalError) as caught:
        fit(model(), data, PrecisionGuard(on_overflow="raise"))
    stop = caught.value.incident
    for incident in (stop, *(reproduce(stop.saved_step, model().to(place)) for place in ("sim", "cpu"))):
        assert (incident.kind, incident.module, incident.rows) == ("forward_overflow", "net.0", [2]), incident


@scenario
def every_check_fits_in_a_tenth_more_memory():
    for rows, precision, loud in ((4096, "16-mixed", [3]), (40960, "bf16-mixed", []), (4096, "bf16-true", [])):
        fit(deep(rows), batches(2), plain := runs.Costs(), precision=precision)
        guard = PrecisionGuard(every_n_steps=2)
        with runs.limited_memory(1.1 * max(plain.peaks)):
            fit(deep(rows), batches(4, loud=loud), guard, precision=precision)
        assert storage.load(guard.policy).promotions == (FIRST if loud else {})  # Under bf16-true it loses updates.
    assert not [message for message in said() if "failed" in message or "memory" in message], said()


@scenario
def a_search_for_rounding_fits_in_a_tenth_more_memory():
    def model():
        task = deep(4096)
        task.net.insert(27, Layer(lambda x: 30 * x * ((x + 1024) - 1024 + 0.01)))
        return task

    fit(model(), batches(2), plain := runs.Costs(), precision="bf16-mixed")
    guard = PrecisionGuard(on_drift="warn")  # A cure has its own cost.
    with runs.limited_memory(1.1 * max(plain.peaks)):
        fit(model(), batches(3), guard, precision="bf16-mixed")
    assert [incident.module for incident in guard.incidents] == ["net.27"]
    assert not [message for message in said() if "failed" in message], said()


@scenario
def a_replay_offloads_only_where_the_device_is_full():
    fit(deep(4096), batches(2), plain := runs.Costs(), precision="bf16-mixed")
    sizes = []  # A mock would keep the tensors allocated.

    def record_size(tensor):
        sizes.append(tensor.nbytes)
        return offloaded(tensor)

    for memory_ratio, is_offloaded in ((20, False), (1.1, True)):
        with runs.limited_memory(memory_ratio * max(plain.peaks)), mock.patch.object(replay, "offloaded", record_size):
            run = fit(deep(4096), batches(2), PrecisionGuard(), precision="bf16-mixed")
        assert bool(sizes) == is_offloaded, memory_ratio
        assert run.trainer.callback_metrics["precision/gradient_error"] > 0


@scenario
def a_trial_offloads_what_exceeds_its_resident_bytes():
    leaf = nn.Parameter(torch.ones(2**16).to(runs.DEVICE))
    for resident_count in (0, 3):
        gc.collect()
        before, hidden = device.meter.bytes, leaf
        with saved_on_the_host(leaf.device, [leaf], resident_count * leaf.nbytes):
            for _ in range(8):
                hidden = hidden.sin()
        assert (count := (device.meter.bytes - before) / leaf.nbytes) == resident_count + 1, count
        del hidden


@scenario
def dropout_is_drawn_again_from_the_devices_generator():
    run = assert_untouched(lambda: with_layer(partial(nn.functional.dropout, p=0.5)), batches(2))
    assert (said(), 0 < run.trainer.callback_metrics["precision/gradient_error"] < 0.01) == ([], True)


@scenario
def a_step_that_has_no_room_for_probes_runs_without():
    for window in (1, 2):
        plain = fit(deep(4096), batches(4), costs := runs.Costs(), accumulate_grad_batches=window)
        with runs.limited_memory(max(costs.peaks) + 4096):
            guarded = fit(deep(4096), batches(4), PrecisionGuard(every_n_steps=1), accumulate_grad_batches=window)
        assert_identical(guarded.state, plain.state)
    assert any("run again without its probes" in message for message in said())


@scenario
def a_check_that_the_host_has_no_room_for_is_left_out():
    plain = fit(deep(4096), batches(2), costs := runs.Costs())
    with mock.patch("precision_guard._model.memory.free_bytes", return_value=2**20):
        assert "precision/gradient_error" in fit(deep(4096), batches(2), PrecisionGuard()).trainer.callback_metrics
        with runs.limited_memory(1.1 * max(costs.peaks)):
            guarded = fit(deep(4096), batches(2), PrecisionGuard())
    assert_identical(guarded.state, plain.state)
    assert ["left out (OutOfMemoryError" in message for message in said()] == [True]


@scenario
def an_extra_pass_that_raises_leaves_no_activation_behind():
    def refusing(x, error):
        def kernel():
            if x.dtype is torch.float32:
                raise error("not in fp32")
            return x

        return kernel()

    for error in (TypeError, torch.OutOfMemoryError):
        model, layer = deep(4096), Layer(partial(refusing, error=error))
        model.net.insert(5, layer)
        gc.disable()
        try:
            fit(model, batches(3), PrecisionGuard(), costs := runs.Costs())
        finally:
            gc.enable()
        fit(deep(4096), batches(3), plain := runs.Costs())
        assert costs.peaks[2] < 1.01 * plain.peaks[2], (error, costs.peaks, plain.peaks)


@scenario
def a_run_that_does_not_fit_anyway_raises_its_own_error():
    with runs.limited_memory(100_000), contextlib.suppress(torch.OutOfMemoryError):
        fit(deep(4096), batches(2), PrecisionGuard())
        raise AssertionError("it did not raise")


def wide(depth, optimizer=torch.optim.AdamW):
    """Its weights fill the memory: a million for each two layers."""
    layers = (nn.Linear(724, 724, bias=False) for _ in range(depth))
    return Task(lambda: nn.Sequential(nn.Linear(8, 724), *layers, nn.Linear(724, 1)), partial(optimizer, lr=1e-5))


def update_costs(model, *callbacks):
    fit(model, batches(4, shape=(1, 8)), *callbacks, costs := runs.Costs(), precision="bf16-true")
    return costs


@scenario
def updates_in_fp32_take_under_three_more_bytes_a_weight():
    for optimizer in (torch.optim.AdamW, partial(torch.optim.AdamW, fused=True), torch.optim.RMSprop):
        plain, cured = (update_costs(wide(8, optimizer), *guards) for guards in ([], [PrecisionGuard(policy=ALL)]))
        count = sum(weight.numel() for weight in wide(8).parameters())
        assert 0 < (cured.peaks[3] - plain.peaks[3]) / count < 3, (optimizer, cured.peaks, plain.peaks)
        assert cured.syncs[3] <= plain.syncs[3] + 1


@scenario
def remainders_that_do_not_fit_give_way_to_stochastic_rounding():
    model_of = partial(wide, 4, partial(torch.optim.AdamW, fused=True))
    start, plain = model_of().bfloat16(), update_costs(model_of())
    count = sum(weight.numel() for weight in start.parameters())
    for more in (0.25, 0.6, 1.2):
        guard, model = PrecisionGuard(policy=ALL, shadow_layers=()), model_of()
        with runs.limited_memory(max(plain.peaks) + more * count):
            update_costs(model, guard)
        assert (guard.policy, ["stochastic rounding" in i.message for i in guard.incidents]) == (ALL, [True])
        assert not torch.equal(model.net[1].weight.abs() > 0.03, start.net[1].weight.abs() > 0.03)


@scenario
def remainders_give_way_to_a_longer_batch():
    def model():
        task = wide(4)
        task.net.append(Layer(lambda y: y.expand(-1, 2**19 if len(y) > 1 else 1).tanh().tanh().mean(1, keepdim=True)))
        return task

    data = [*batches(3, shape=(1, 8)), *batches(3, shape=(8, 8))]
    fit(model(), data, plain := runs.Costs(), precision="bf16-true")
    guard = PrecisionGuard(policy=ALL, shadow_layers=())
    with runs.limited_memory(max(plain.peaks) + 500_000):  # The remainders need four megabytes.
        run = fit(model(), data, guard, precision="bf16-true")
    assert [(i.step, "stochastic rounding" in i.message) for i in guard.incidents] == [(3, True)]
    assert [state["step"] for state in run.state["optimizers"][0].values()] == [6] * 8


@scenario
def a_window_that_saturates_is_cured():
    guard = PrecisionGuard()
    assert (total_of(1000, guard, device="sim") - 1).abs().max() < 0.02
    assert [incident.action for incident in guard.incidents] == ["promoted"]


def tf32(operator, args):
    is_product = operator.overloadpacket.__name__ in ("mm", "addmm") and args[-1].dtype is torch.float32
    if not (is_product and torch.backends.cuda.matmul.allow_tf32):
        return args
    patterns = (matrix.contiguous().view(torch.int32) for matrix in args[-2:])
    return (*args[:-2], *(((bits + 2**12) & -(2**13)).view(torch.float32) for bits in patterns))


@scenario
def a_cure_of_rounding_holds_under_tf32():
    guard, x = PrecisionGuard(), batches(1)[0][0].to("sim")
    torch.set_float32_matmul_precision("high")
    try:
        initialized_cuda = {"is_initialized": lambda: True, "is_current_stream_capturing": lambda: False}
        with mock.patch.object(device, "habits", [tf32]), mock.patch.multiple("torch.cuda", **initialized_cuda):
            model = fit(Difference(), batches(3), guard, scale=1.0).model.to("sim")
            with apply_policy(model, guard.policy):
                error = model.first_error(x)
        assert (guard.policy, error < 1e-2) == ({"net.0": "fp32+no-tf32"}, True), (guard.policy, error, said())
        assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)
    finally:
        torch.set_float32_matmul_precision("highest")


@scenario
def tf32_is_turned_off_whichever_switches_the_user_set():
    from precision_guard._model.arithmetic import exact_fp32

    with mock.patch("torch.cuda.is_initialized", return_value=True), mock.patch("torch.backends.cudnn.rnn", object()):
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        try:
            with exact_fp32():
                assert torch.backends.cuda.matmul.fp32_precision == "ieee"
                assert torch.backends.cudnn.conv.fp32_precision != "tf32"
            assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"
        finally:
            torch.set_float32_matmul_precision("highest")


@scenario
def a_generator_that_has_not_moved_is_not_set():
    with mock.patch.object(torch.sim, "set_rng_state") as setting:
        fit(deep(16), batches(2), PrecisionGuard(every_n_steps=1))
    assert not setting.called


@scenario
def a_large_tensor_that_the_model_keeps_on_the_host_is_rolled_back():
    class Tallying(Task):
        def loss(self, batch):
            self.tally.data += 1
            return super().loss(batch)

    model = Tallying()
    model.tally = torch.zeros(2**21)
    fit(model, batches(5, loud=[LOUD]), guard := PrecisionGuard())
    assert (guard.policy, model.tally[0]) == (FIRST, 5)


@scenario
def gradients_of_two_types_are_checked_in_two_launches():
    from precision_guard._numerics.finite import norms

    tensors = [torch.full((4,), n, dtype=kind, device="sim") for n, kind in enumerate([torch.half, torch.float] * 5)]
    device.meter.kernels.clear()
    found = norms(tensors)
    assert dict(device.meter.kernels) == {"_foreach_norm": 2}
    assert [norm.item() for norm in found] == [2 * n for n in range(10)]


@scenario
def a_saved_tensor_comes_back_with_its_padding():
    class Aligned(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.new_ones(64, 40)[:, :37])
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            (mask,) = ctx.saved_tensors
            assert mask.stride(0) % 8 == 0, "the mask is not aligned"
            return gradient * mask.mean()

    run = assert_untouched(lambda: with_layer(Aligned.apply), batches(1))
    assert (said(), run.trainer.callback_metrics["precision/gradient_error"] < 0.01) == ([], True)


@scenario
def a_batch_of_types_that_foreach_lacks():
    def refusing(operator, args):
        assert "_foreach_copy" not in operator.__name__ or args[0][0].dtype is not torch.uint16
        return args

    class Packed(Task):
        def loss(self, batch):
            return super().loss(batch[:2])

    with mock.patch.object(device, "habits", [refusing]):
        assert_cured(Packed, [(*batch, torch.ones(4, dtype=torch.uint16)) for batch in batches(4, loud=[LOUD])], FIRST)
    assert not [message for message in said() if "failed" in message]


def with_layer(function):
    return Task(lambda: nn.Sequential(nn.Linear(8, 16), Layer(function), nn.LayerNorm(16), nn.Linear(16, 1)), SGD)


@scenario
def a_kernel_that_refuses_fp32_does_not_hide_bad_data():
    def flash(x):
        assert x.dtype is torch.float16, "this kernel takes only 16 bits"
        return x

    guard, data = PrecisionGuard(), batches(3)
    data[2][0][0, 0] = math.nan
    fit(with_layer(flash), data, guard)
    assert ["batch[0] is not finite" in incident.message for incident in guard.incidents] == [True]


class Unseen(torch.autograd.Function):
    """As a C++ extension, it fills an empty tensor."""

    @staticmethod
    def forward(ctx, x, compute):
        result = torch.empty_like(x)
        with device.unseen():
            device.host_view(result).copy_(compute(device.host_view(x)))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@scenario
def an_overflow_in_an_unseen_kernel_is_blamed_on_its_module():
    for factor, loud, policy in ((1e6, [], {"net.1": "fp32"}), (1, [0], FIRST)):
        guard, amplify = PrecisionGuard(), lambda x, factor=factor: x.float() * factor
        fit(with_layer(lambda x, amplify=amplify: Unseen.apply(x, amplify)), batches(1, loud=loud), guard)
        assert (guard.policy, guard.incidents[0].module) == (policy, *policy)


@scenario
def a_kernel_that_draws_other_masks_in_each_type_is_no_fault():
    def dropping(x):
        noise = torch.rand(x.element_size(), *x.shape, generator=device.generator)[-1]
        return 2 * x * (noise < 0.5)

    assert_untouched(lambda: with_layer(lambda x: Unseen.apply(x, dropping)), batches(12))


ATTENTION = {
    "flash": torch.ops.aten._scaled_dot_product_flash_attention,
    "efficient": lambda *qkv, **more: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, True, **more),
    "cudnn": lambda *qkv, **more: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, True, **more),
}


def attend(kind, x, offset=0, **options):
    heads = x.view(1, 1, *x.shape)
    if x.dtype is torch.float32:  # torch would choose another kernel.
        return (3 * x @ (x + offset).T / 4).softmax(-1) @ x
    return ATTENTION[kind](3 * heads, heads + offset, heads, **options)[0][0, 0]


@scenario
def attention_is_replayed_in_plain_fp32():
    for kind in ATTENTION:
        assert_compared_and_untouched(partial(attend, kind, is_causal=True))
        assert said() == [], said()
    for kind in ATTENTION:
        assert_cured_beside(partial(attend, kind))
        fit(task(torch.tanh, partial(attend, kind, offset=300)), batches(3), guard := PrecisionGuard(), **BF16)
        assert guard.policy == {"net.3": "fp32"}, (kind, guard.policy)
    assert vendors.misuses == []


@scenario
def attention_with_dropout_is_replayed_as_it_was():
    for kind in ATTENTION:
        assert_compared_and_untouched(partial(attend, kind, dropout_p=0.1))
    assert (said(), vendors.misuses) == ([], [])


@scenario
def dropout_of_a_slice_draws_the_same_mask():
    for part in (slice(None, None, 2), slice(1, 17), slice(16, None)):
        assert_compared_and_untouched(lambda x, part=part: torch.native_dropout(x.repeat(1, 2)[:, part], 0.3, True)[0])
    assert said() == []


@scenario
def a_sum_by_atomics_is_cured():
    def pool(x):
        index = torch.arange(len(x), device=x.device).repeat_interleave(1024)
        return torch.zeros_like(x).index_add(0, index, x.repeat_interleave(1024, 0)) / 1024

    fit(task(torch.tanh, pool), batches(3), guard := PrecisionGuard(), **BF16)
    assert (guard.policy, guard.incidents[0].op) == ({"net.3": "fp32"}, "index_add"), said()


@scenario
def cudnns_batch_norm_gets_no_workspace_of_another_type():
    def normalize(x):
        weight, bias, mean, variance = (torch.ones(16, device=x.device) for _ in range(4))
        return torch.cudnn_batch_norm(x, weight, bias, mean, variance, True, 0.1, 1e-5)[0]

    assert_compared_and_untouched(normalize)
    fit(task(torch.tanh, lambda x: normalize(x + 100)), batches(3), guard := PrecisionGuard(), **BF16)
    assert (guard.policy, vendors.misuses) == ({"net.3": "fp32"}, [])


@scenario
def the_rows_that_a_grouped_product_leaves_out_are_no_fault():
    def experts(x):
        matrices = torch.eye(16, dtype=x.dtype).repeat(2, 1, 1).to(x.device)
        ends = torch.tensor([4, 12], dtype=torch.int32).to(x.device)
        is_routed = torch.arange(16, device=x.device)[:, None] < 12
        return x + torch._grouped_mm(x.detach(), matrices, ends).where(is_routed, 0)

    assert_compared_and_untouched(experts)
    assert said() == []
    assert_cured_beside(experts)


@scenario
def a_backward_operation_keeps_its_module_under_reentrant_checkpointing():
    from precision_guard._model.layers import Layers
    from precision_guard._tape.recording import Recorder

    def number_on_each_thread():
        numbers, x = [], torch.ones(1, device="sim", requires_grad=True)
        x.register_hook(lambda _: numbers.append(torch._C._autograd._get_sequence_nr()))
        x.sum().backward()
        return torch._C._autograd._get_sequence_nr(), numbers[0]

    def skip_numbers(_):
        with torch.enable_grad():
            for _ in range(here - there + 5):
                x.view(-1)

    model = nn.Sequential(*(Layer(function) for function in (torch.sin, torch.sin, torch.tanh, torch.tanh, torch.sin)))
    x, (here, there) = torch.ones(4, device="sim", requires_grad=True), number_on_each_thread()
    (y := x.sum()).register_hook(skip_numbers)
    y.backward()  # Now both threads give out much the same numbers.
    for shift in range(8):
        with Recorder(Layers(model), label_of=id) as recorder:
            model[4](checkpoint(model[2:4], model[:2](x), use_reentrant=True)).sum().backward()
        found = {(o.kernel.name, o.site.module) for o in recorder.tape.entries if getattr(o, "is_backward", False)}
        assert {module for name, module in found if name == "tanh_backward"} == {"2", "3"}, (shift, found)
        assert {module for name, module in found if name == "cos"} == {"0", "1", "4"}, (shift, found)


@scenario
def a_step_takes_few_more_launches_and_syncs():
    def blocks():
        return nn.Sequential(
            *(layer for _ in range(12) for layer in (nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())), nn.Linear(8, 1)
        )

    model = partial(Task, blocks, partial(torch.optim.AdamW, lr=1e-4, foreach=True))
    fit(model(), batches(3), plain := runs.Costs(), precision="bf16-mixed")
    guard, logger = PrecisionGuard(every_n_steps=2), TensorBoardLogger(".")
    fit(model(), batches(3), guard, guarded := runs.Costs(), precision="bf16-mixed", logger=logger)
    assert [guarded.syncs[step] - plain.syncs[step] for step in (1, 2)] == [1, 2]
    assert guarded.kernels[1] - plain.kernels[1] <= 6
    assert guarded.kernels[2] <= 3.5 * plain.kernels[2]


@scenario
def a_reference_check_launches_nothing_for_each_tensor_that_is_kept():
    def first_step(kept):
        model = Task()
        model.kept = [torch.zeros(2, device=device.DEVICE) for _ in range(kept)]
        fit(model, batches(1), PrecisionGuard(), costs := runs.Costs(), precision="bf16-mixed")
        return costs.kernels[0]

    assert first_step(200) == first_step(100)


if __name__ == "__main__":
    from tests.accelerator import device, runs

    torch.set_num_threads(1)
    SCENARIOS.run()
