import subprocess
import sys

import pytest
import torch

from precision_guard import PrecisionGuard, audit
from precision_guard._tape.launches import Launch, describe, effects_of
from precision_guard._tape.recording import Recorder
from tests.diagnosis.test_verdicts import overview_of
from tests.kernels.models import BF16, assert_compared_and_untouched, assert_cured_beside, loses_digits, task
from tests.reporting.test_overview import drawn  # noqa: F401
from tests.training import DEVICE, FIRST, assert_cured, assert_untouched, batches, fit, line_of

pytestmark = pytest.mark.integration
pytest.importorskip("triton")
from tests.kernels import in_triton  # noqa: E402
from tests.kernels.in_triton import function  # noqa: E402

LAUNCHES = [in_triton.plain, in_triton.in_place, in_triton.autotuned, in_triton.from_first_row, in_triton.refusing]
each_launch = pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: launch.__name__)


@pytest.mark.parametrize(
    ("kernel", "written"),
    [("affine", {"target"}), ("only_16_bits", {"target"}), ("through_type", {"target"}), ("counting", {"total"})],
)
def test_what_a_kernel_writes_is_read_from_its_source(kernel, written):
    pointers = {"source", "target", "total", "unused"}
    assert effects_of(getattr(in_triton, kernel).fn).written & pointers == written


@each_launch
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_healthy_run_is_compared_and_untouched(launch, precision, console):
    assert_compared_and_untouched(function(launch), precision=precision)
    assert console() == []


@each_launch
def test_a_fault_beside_a_kernel_is_cured(launch):
    assert_cured_beside(function(launch))


@pytest.mark.parametrize("launch", [in_triton.plain, in_triton.in_place, in_triton.autotuned])
def test_a_kernel_whose_result_loses_digits_is_blamed_by_name_and_line(launch):
    def shifted(x):
        return function(launch, 1.0, 300.0)(x).float() - 300

    guard = assert_cured(lambda: task(torch.tanh, shifted), batches(6), {"net.3": "fp32"}, at=2, **BF16)
    assert (guard.incidents[0].op, "[_grid(x)](" in line_of(guard.incidents[0])) == ("affine", True)


def test_a_type_that_a_kernel_is_given_is_widened_too():
    shifted = function(in_triton.typed, 1.0, 300.0)
    guard = assert_cured(lambda: task(torch.tanh, shifted), batches(6), {"net.3": "fp32"}, at=2, **BF16)
    assert guard.incidents[0].op == "through_type"


def test_an_overflow_is_blamed_on_the_kernel_that_makes_it_and_not_on_one_that_passes_it_on():
    def amplified(x):
        return function(factor=1e6)(x.detach()) / 1e6 + x

    guard = assert_cured(lambda: task(torch.tanh, amplified), batches(3), {"net.3": "fp32"}, at=0)
    assert "affine() at" in guard.incidents[0].message
    fit(task(function(), torch.tanh), batches(1, loud=[0]), guard := PrecisionGuard())
    assert (guard.incidents[0].module, guard.incidents[0].op) == (*FIRST, "linear")


def test_a_kernel_that_refuses_fp32_is_named_as_not_checked(drawn):  # noqa: F811
    found = overview_of(drawn, task(torch.tanh, function(in_triton.refusing)), PrecisionGuard())
    assert (found.verdict, found.notes[-1]) == (
        "No incidents, partly checked",
        "Not checked: the rounding inside only_16_bits",
    )


def test_a_kernel_that_takes_raw_addresses_is_never_replayed(console):
    assert_compared_and_untouched(function(in_triton.addressed))
    assert ["computes outside torch at or just after" in message for message in console()] == [True]


def test_a_tape_holds_one_launch_of_an_autotuned_kernel_and_a_replay_does_not_tune():
    in_triton.tuned.cache.clear()
    with Recorder() as recorder:
        in_triton.autotuned(torch.ones(8, device=DEVICE), 2.0, 0.0)
    assert [entry.kernel.name for entry in recorder.tape.entries] == ["ones", "clone", "affine"]
    in_triton.benchmarks.clear()
    assert_compared_and_untouched(function(in_triton.autotuned))
    assert len(in_triton.benchmarks) == 2


def test_a_weight_that_a_kernel_only_reads_is_not_copied():
    weight = torch.nn.Parameter(torch.ones(8, device=DEVICE))
    with Recorder() as recorder, torch.no_grad():
        in_triton.plain(weight, 2.0, 0.0)
    assert (recorder.tape.overwritten, [found.weight for found in recorder.tape.inputs.values()]) == ({}, ["trained"])


def test_an_ordinary_step_launches_as_it_does_unguarded():
    own, is_own = type(in_triton.affine).run, []

    def noting(x):
        is_own.append(type(in_triton.affine).run is own)
        return function()(x)

    assert_untouched(lambda: task(torch.tanh, noting), batches(3), guard=PrecisionGuard(), **BF16)
    assert is_own == [True] * 3 + [False, True, True]


def test_the_audit_sees_through_a_kernel():
    report = audit(task(loses_digits, function()).to(DEVICE), batches(2), precisions=["bf16-mixed"])
    assert report.rows["bf16-mixed"].policy == {"net.1": "fp32"}


def test_the_package_imports_no_triton_that_lightning_has_not():
    loaded = "{name for name in sys.modules if name.startswith('triton')}"
    program = f"import sys, lightning.pytorch; before = {loaded}; import precision_guard; assert before == {loaded}"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_tensor_of_variadic_kernel_is_recorded():
    launches = []
    launch = Launch(lambda *args, **_: launches.append(args), (1,))
    source, target, other = (torch.zeros(4, dtype=torch.bfloat16) for _ in range(3))
    _, (read, written) = describe(launch, in_triton.variadic_affine.fn, (source, target, other, 3), {})
    assert {id(tensor.untyped_storage()) for tensor in (target, other)} <= {id(t.untyped_storage()) for t in written}
    launch([tensor.float() for tensor in read], [tensor.float() for tensor in written])
    assert [getattr(argument, "dtype", argument) for argument in launches[0]] == [torch.float32] * 3 + [3]


@pytest.mark.parametrize(("options", "expected"), [({}, [None, 2]), ({"num_stages": 4}, [4, 3, 2])])
def test_replay_that_exceeds_shared_memory_uses_fewer_stages(options, expected):
    from triton.runtime.errors import OutOfResources

    stage_counts = []

    def run(*_, num_stages=None, **__):
        stage_counts.append(num_stages)
        if num_stages != 2:
            raise OutOfResources(294_912, 232_448, "shared memory")

    launch, tensors = Launch(run, (1,)), [torch.zeros(4, dtype=torch.bfloat16) for _ in range(2)]
    _, buffers = describe(launch, in_triton.affine.fn, (*tensors, 1.0, 0.0, 4, 4), options)
    launch(*([tensor.float() for tensor in group] for group in buffers))
    assert stage_counts == expected
