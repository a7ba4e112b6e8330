"""The audit, from its arguments to its report."""

import copy
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, Literal, get_args

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from tqdm import tqdm

from precision_guard import _options as check
from precision_guard import _torch_internals as internals
from precision_guard._adapters.lightning.setting import batches_of
from precision_guard._cures.promotion import device_of
from precision_guard._diagnosis.faults import brief
from precision_guard._model.arithmetic import exact_fp32
from precision_guard._model.boundary import SILENT
from precision_guard._model.hooks import Hooks
from precision_guard._model.layers import Layers
from precision_guard._numerics import formats
from precision_guard._numerics.formats import Precision
from precision_guard._numerics.trees import floats_in
from precision_guard._policy import storage
from precision_guard._policy.matching import for_inference
from precision_guard._policy.policy import NO_CURES, Policy
from precision_guard._rollback.snapshot import GlobalGenerators, Snapshot
from precision_guard._rollback.walk import snapshot_of
from precision_guard._tools.audit.report import AuditReport, AuditRow, recommend
from precision_guard._tools.audit.rows import measure
from precision_guard._tools.audit.subject import Forward, Material, Subject, Totals, is_lightning_module, private_copy
from precision_guard._torch_internals import is_sharded

ReferenceType = Literal["fp32", "fp64"]
# Seconds after which an audit shows its progress.
_PATIENCE = 3.0
_GIVE_FORWARD = "To compare its outputs instead, pass `forward=lambda model, batch: model(batch)`."
_LOSS = "compute_loss=lambda model, batch: model(**batch).loss"


@dataclass(frozen=True)
class Request:
    """The arguments that `audit` and `PrecisionAudit` share, checked."""

    batches: int
    precisions: list[str]
    reference: str
    against_cpu: bool
    budget: float | None
    policy: Policy
    is_absolute: bool = False
    """Whether the budget is for the outputs' worst absolute error."""


def checked(batches: Any, precisions: Any, reference: Any, against_cpu: Any, budget: Any, policy: Any) -> Request:
    chosen = get_args(Precision) if precisions is None else precisions
    chosen = [chosen] if isinstance(chosen, str) else chosen
    if not isinstance(chosen, list | tuple) or not chosen:
        raise ValueError(f"`precisions` must be a list such as ['16-mixed', 'bf16-mixed'], got {precisions!r}.")
    if budget is not None and (isinstance(budget, bool) or not (isinstance(budget, int | float) and 0 < budget < 1)):
        raise ValueError(f"`max_gradient_error` must be a share between 0 and 1, such as 0.01 for 1%, got {budget!r}.")
    return Request(
        batches=check.positive("batches", batches),
        precisions=list(dict.fromkeys(check.choice("precisions", name, Precision) for name in chosen)),
        reference=check.choice("reference", reference, ReferenceType),
        against_cpu=check.flag("against_cpu", against_cpu),
        budget=budget,
        policy=storage.load(policy),
    )


def _with_absolute_limit(request: Request, limit: Any, forward: Any) -> Request:
    if isinstance(limit, bool) or not (isinstance(limit, int | float) and 0 < limit < math.inf):
        raise ValueError(f"`max_absolute_error` must be a positive number, such as 0.05, got {limit!r}.")
    if forward is None:
        raise ValueError("`max_absolute_error` is a limit on outputs. Pass a `forward=` that returns them.")
    if request.budget is not None:
        raise ValueError("Pass either `max_absolute_error` or `max_gradient_error`: a policy meets one limit.")
    return replace(request, budget=limit, is_absolute=True)


def _takes_model_and_batch(function: Any) -> bool:
    try:
        inspect.signature(function).bind("model", "batch")
    except (TypeError, ValueError):
        return False
    return True


def why_not(module: Any, forward: Any = None, compute_loss: Any = None) -> str | None:
    if not isinstance(module, nn.Module):
        return f"`module` must be an nn.Module, got {type(module).__name__}."
    if forward is not None and not callable(forward):
        return f"`forward` must be a function such as `lambda model, batch: model(**batch)`, got {forward!r}."
    if compute_loss is not None and forward is not None:
        return "Pass either `compute_loss`, to audit training, or `forward`, to audit outputs."
    if compute_loss is not None and not _takes_model_and_batch(compute_loss):
        return f"`compute_loss` gets a copy of the model and a batch, as in `{_LOSS}`."
    needs_training_step = forward is None and compute_loss is None
    if needs_training_step and not is_lightning_module(module):
        return (
            f"{type(module).__name__} is no LightningModule, so it has no `training_step`. Pass `{_LOSS}`."
            f" {_GIVE_FORWARD}"
        )
    if needs_training_step and not module.automatic_optimization:
        return (
            f"The audit needs a `training_step` that returns its loss, and this one optimizes manually. {_GIVE_FORWARD}"
        )
    if any(map(is_sharded, module.parameters())):
        return "The audit copies the module, and this one is sharded. Call `audit` on it before it is sharded."
    return None


def _halves(subject: Subject, sums: list[tuple[str, Tensor]] | None = None) -> list[Totals]:
    """Totals each half of the batches, in fp32 or wider. `sums` collects a checksum of each layer's output."""
    layers, halves = subject.session.layers, [Totals(), Totals()]

    def note(name: str, output: Any) -> None:
        assert sums is not None
        sums.extend((name, t.detach().nan_to_num(0, 0, 0).cpu().double().sum()) for t in floats_in(output))

    def watch() -> Hooks:
        hooks = Hooks(SILENT)
        for name in layers.names if sums is not None else ():
            hooks.after_forward(layers.modules[name], partial(note, name))
        return hooks

    for index, step in enumerate(subject.steps):
        tried = subject.run(step, NO_CURES, watch)
        if tried.error is not None:
            raise tried.error
        if not tried.health.ok:
            raise ValueError(
                f"Batch {index} is not finite in {subject.precision}, so precision is not the cause."
                " Check the data and the weights, or let PrecisionGuard name the operation."
            )
        subject.add(halves[index >= len(subject.halves[0])], tried)
    return halves


def _reference(subject: Subject) -> tuple[list[Totals], float, str | None]:
    """Returns the reference's two halves, how far a second run is from them, and where that begins."""
    sums: tuple[list[tuple[str, Tensor]], ...] = ([], [])
    with exact_fp32():
        halves = _halves(subject, sums[0])
        second = sum(_halves(subject, sums[1]), Totals())
    first = sum(halves, Totals())
    if subject.serves and not all(first.outputs):
        raise ValueError("`forward` returned no tensor, so there is nothing to compare. Return the model's outputs.")
    if subject.has_own_loss and not any(gradient.any() for gradient in first.gradient):
        raise ValueError(f"`compute_loss` gave no gradient. Return a loss of the model that it is given: `{_LOSS}`.")
    if not subject.serves and not first.losses:
        raise ValueError(f"The module has no `training_step` that returns a loss. {_GIVE_FORWARD}")
    if not (noise := max(second.error(first), second.loss_error(first))):
        return halves, noise, None
    differing = [name for (name, a), (_, b) in zip(*sums, strict=False) if a != b]
    names = [name for name, p in subject.module.named_parameters() if p.requires_grad]
    pairs = reversed(list(zip(names, first.gradient, second.gradient, strict=False)))
    differing += [name.rpartition(".")[0] for name, a, b in pairs if not torch.equal(a, b)]
    return halves, noise, differing[0] if differing else None


def _first_batches(dataloader: Iterable[Any], request: Request) -> list[Any]:
    # A copy, so that a loader with persistent workers does not keep the ones that are started here.
    loader = copy.copy(dataloader) if getattr(dataloader, "persistent_workers", False) else dataloader
    if not (data := list(islice(loader, request.batches))):
        raise ValueError("`dataloader` gave no batch. Pass the training data's loader.")
    if request.budget is not None and len(data) < 2:
        name = "max_absolute_error" if request.is_absolute else "max_gradient_error"
        raise ValueError(f"`{name}` needs two batches or more: a policy is verified on others than its search's.")
    return data


def _master(module: Any, trainer: Any, request: Request, *, serves: bool) -> Any:
    master = private_copy(module, trainer)
    if is_lightning_module(master) and next(master.parameters(), None) is None:
        master.configure_model()
    for_inference(request.policy, Layers(master))  # It raises for a name that the model lacks.
    if not serves and not any(p.requires_grad for p in master.parameters()):
        raise ValueError(f"The module has no trainable parameter, so there is no gradient to compare. {_GIVE_FORWARD}")
    return master.eval() if serves else master


def survey(
    module: Any,
    dataloader: Iterable[Any],
    device: torch.device,
    request: Request,
    *,
    trainer: Any = None,
    datamodule: Any = None,
    forward: Forward | None = None,
    compute_loss: Forward | None = None,
) -> AuditReport:
    own = [getattr(owner, "generator", None) for owner in (dataloader, getattr(dataloader, "sampler", None))]
    before = Snapshot(
        [*snapshot_of([one for one in own if isinstance(one, torch.Generator)]), GlobalGenerators(device)]
    )
    progress = tqdm(total=len(request.precisions) + 1, desc="Precision audit", delay=_PATIENCE, leave=False, miniters=0)
    passes = count(1)
    serves = forward is not None
    device_error = None

    def tick() -> None:
        progress.set_postfix_str(f"pass {next(passes)}", refresh=False)
        progress.update(0)

    try:
        with progress, torch.inference_mode(False):
            data = _first_batches(dataloader, request)
            master = _master(module, trainer, request, serves=serves)
            seed = GlobalGenerators(device)
            material = Material(master, datamodule, data, forward, seed, tick, compute_loss, request.is_absolute)
            subject = partial(Subject, material)
            wide = "64-true" if request.reference == "fp64" else "32-true"
            halves, noise, noisy = _reference(subject(wide, device, widened=True))
            rows = {}
            for name in request.precisions:
                progress.update()
                rows[name] = _row(subject, name, device, halves, request)
            if request.against_cpu:
                places = (device, torch.device("cpu"))
                here, there = (sum(_halves(subject("32-true", place, widened=True)), Totals()) for place in places)
                device_error = here.error(there)
    finally:
        before.restore()
    recommended, reason = recommend(rows, serves=serves, has_policy=bool(request.policy))
    return AuditReport(
        rows=rows,
        recommended=recommended,
        reason=reason,
        noise_floor=noise,
        noise_layer=noisy,
        device_error=device_error,
        reference=request.reference,
        device=str(device),
        batches=len(data),
        serves=serves,
    )


def _row(subject: Any, name: str, device: torch.device, halves: list[Totals], request: Request) -> AuditRow:
    if "bf16" in name and not formats.has_bf16(device):
        return AuditRow(finite=False, problem=f"{device} has no bf16.")
    try:
        return measure(subject(name, device), halves, request.policy, request.budget)
    except Exception as error:  # Some operations, and some users' code, do not take this type at all.
        return AuditRow(finite=False, problem=f"The step raised {brief(error)}")


def audit(
    module: nn.Module,
    dataloader: Iterable[Any] | LightningDataModule,
    *,
    batches: int = 4,
    precisions: Sequence[Precision] | None = None,
    reference: ReferenceType = "fp32",
    against_cpu: bool = False,
    max_gradient_error: float | None = None,
    policy: storage.PolicySource | None = None,
    forward: Forward | None = None,
    compute_loss: Forward | None = None,
    max_absolute_error: float | None = None,
) -> AuditReport:
    """Run a few batches in each precision, and say which suits the model, and where its error comes from.

    It works on copies, so the module, its gradients and the generators are left as they were.

    Args:
        module: A LightningModule, or with `forward` or `compute_loss` any `nn.Module`, on its device.
        dataloader: Its batches, or a LightningDataModule, whose transfer hooks are then used.
        batches: How many of them to use.
        precisions: The precisions to try. `None` tries all five.
        reference: What the errors are measured against. `"fp64"` also shows the error of fp32.
        against_cpu: Also compare fp32 on the module's device with fp32 on the CPU.
        max_gradient_error: A budget, such as 0.01. Each row's `policy` is then the cheapest found that meets it. With
            `forward`, it is for the outputs.
        policy: Audit the model under this policy: a dict, or the path of a `policy.json` or a checkpoint.
        forward: `forward(model, batch)` gives the model's outputs. Those are then compared, in eval mode and without
            gradients, to tell whether the model will serve.
        compute_loss: `compute_loss(model, batch)` gives the loss, in place of a `training_step`.
        max_absolute_error: With `forward`, a limit on the error of each element of the outputs, as log-probabilities
            need. It takes the place of `max_gradient_error`.

    Example::

        print(audit(model, batches, forward=lambda model, batch: model(**batch).logits))
    """
    request = checked(batches, precisions, reference, against_cpu, max_gradient_error, policy)
    if max_absolute_error is not None:
        request = _with_absolute_limit(request, max_absolute_error, forward)
    module = getattr(module, internals.COMPILED_CHILD, module)
    if reason := why_not(module, forward, compute_loss):
        raise ValueError(reason)
    datamodule: Any = None
    if hasattr(dataloader, "train_dataloader"):
        datamodule = copy.copy(dataloader)
        dataloader = batches_of(datamodule)
    if not isinstance(dataloader, Iterable) or isinstance(dataloader, Mapping):
        raise ValueError(
            f"`dataloader` must be an iterable of batches, such as a list, got {type(dataloader).__name__}."
        )
    return survey(
        module,
        dataloader,
        device_of(module),
        request,
        datamodule=datamodule,
        forward=forward,
        compute_loss=compute_loss,
    )
