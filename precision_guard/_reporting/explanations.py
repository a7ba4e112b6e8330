"""The words for each cause of a fault, but for those that a detector brings its own words for."""

import re

import torch

from precision_guard._diagnosis import faults
from precision_guard._diagnosis.faults import Explanation, Fault, call_at, counted, number, place, size
from precision_guard._diagnosis.weights import SAFE_EPS
from precision_guard._model.layers import Layers
from precision_guard._model.sites import Site
from precision_guard._numerics.formats import name_of
from precision_guard._policy.storage import spelled

# Either alone leaves 16-bit weights: `*-true` casts them, and mixed precision takes them as they come.
_FP32_WEIGHTS = "load the model in fp32 and use `precision='bf16-mixed'`"
_HOLDERS = {"weight": "parameter", "buffer": "buffer", "average": "tensor", "master": "master weights of"}


def _ends(dtype: torch.dtype) -> str:
    return f"{name_of(dtype)} ends at {'65504' if dtype is torch.float16 else number(torch.finfo(dtype).max)}"


def _subject(operation: faults.Overflow, site: Site) -> str:
    return f"The gradient of {call_at(site)}" if operation.backward else call_at(site)


def _result(operation: faults.Overflow, site: Site) -> str:
    if site.op is None:
        return f"{call_at(site)} made a tensor that a custom kernel filled with {number(operation.result)}."
    span = f"{number(operation.smallest_input)} to {number(operation.largest_input)}"
    return f"{_subject(operation, site)} gave {number(operation.result)} from inputs of magnitude {span}."


def explain(fault: Fault, layers: Layers) -> Explanation:
    where = place(layers, fault.site.module)
    explanation = fault.cause.explain(fault, where) or _of_range(fault, where) or _of_updates(fault, where)
    explanation = explanation or _of_another_cause(fault, where)._replace(why_uncured=_why_other_is_uncured(fault))
    why_uncured = "" if fault.fp32_error or fault.needs_wider_weights else explanation.why_uncured
    if fault.failed_cure is not None:
        why_uncured = f"The policy {spelled(fault.failed_cure)} cured a trial of the step, but not the step itself."
    if fault.doubtful_state is not None:
        explanation = explanation._replace(title=explanation.title.replace(", in fp32 too", ""))
        remedy = (
            f"From this state it fails in fp32 too. But earlier steps computed {fault.doubtful_state} in 16 bits, and"
            " it was far from fp32's. Compute it in fp32 before you look elsewhere."
        )
    elif fault.fp32_error is not None:
        remedy = f"No promotion cured it, and the step could not be run in fp32 ({fault.fp32_error})."
    elif fault.needs_wider_weights:
        remedy = f"No promotion cures it, since the weights hold their gradients in 16 bits. So {_FP32_WEIGHTS}."
    elif explanation.edit and (library := _library(fault.site)):
        remedy = f"That line is in {library}, so keep the policy, or train in a wider type."
    else:
        remedy = f"In the code: {explanation.edit}." if explanation.edit else explanation.remedy
    return Explanation(explanation.title, explanation.detail, remedy, why_uncured=why_uncured)


def _why_other_is_uncured(fault: Fault) -> str:
    if fault.kind == "unknown":
        return "Without its cause, no cure can be chosen."
    return "No promotion cured it." if fault.is_from_precision else "No promotion cures what fails in fp32 too."


def _library(site: Site) -> str | None:
    found = re.search(r"[/\\](?:site|dist)-packages[/\\](\w+)", site.source or "")
    return found[1] if found else None


def _of_overflow(fault: Fault, cause: faults.Overflow, where: str) -> Explanation:
    if cause.value is not None and abs(cause.value) > torch.finfo(cause.dtype).max:
        verb = "reached" if cause.backward else "had to hold" if cause.is_cast else "gave"
        detail = f"{_subject(cause, fault.site)} {verb} {number(cause.value)}, and {_ends(cause.dtype)}."
        what, remedy = f"{name_of(cause.dtype)} overflow", "compute this in fp32, or scale its inputs down"
    else:
        detail = _result(cause, fault.site)
        what, remedy = number(cause.result), "compute this in fp32"
        if fault.site.op and not cause.smallest_input:
            remedy += ", or use an epsilon that 16 bits can hold beside its operand"
    title = f"{what} in {where}"
    if fault.kind == "backward_overflow":
        title = f"{what} in the backward pass of {where}" if cause.backward else f"{title} spoils the gradients"
    elif fault.kind == "silent_error":
        title, detail = f"hidden {title}", f"{detail} The result came out finite and wrong."
    if fault.large_input is not None:
        path, largest = fault.large_input
        title = f"{path} holds {number(largest)}, and that is behind the {title}"
        return Explanation(title, detail, "Check that sample, or scale this input in the dataset.")
    return Explanation(title, detail, edit=remedy)


def _of_range(fault: Fault, where: str) -> Explanation | None:
    match cause := fault.cause:
        case faults.Overflow():
            return _of_overflow(fault, cause, where)
        case faults.LargeConstant():
            constant = "a constant that is too large" if cause.value is None else f"the constant {number(cause.value)}"
            return Explanation(
                f"a constant does not fit {name_of(cause.dtype)} in {where}",
                f"{call_at(fault.site)} was given {constant}, and {_ends(cause.dtype)}.",
                edit="take the constant from `torch.finfo(x.dtype)`",
            )
        case faults.Refusal():
            return Explanation(
                f"{where} does not run in {name_of(cause.dtype)}",
                f"{call_at(fault.site)} raised an error that fp32 does not give ({cause.error}).",
                edit="compute this in fp32, or give its operands one type",
            )
        case faults.BufferOverflow():
            return Explanation(
                f"fp16 overflow in the buffer {cause.name} of {where}",
                "Its value passes 65504, where fp16 ends. Training can go on, but evaluation will be wrong.",
                "No promotion cures it. Use mixed precision, or scale this layer's inputs down.",
                why_uncured="",
            )
        case faults.BatchOverflow():
            return Explanation(
                f"{cause.path} does not fit {name_of(cause.dtype)}",
                f"It holds {number(cause.largest)}, and `*-true` casts every float in a batch.",
                "Scale this input in the dataset, or use mixed precision.",
                why_uncured="The cast comes before the step, where no promotion reaches.",
            )
        case faults.UpdateOverflow():
            return Explanation(
                f"fp16 overflow in {cause.optimizer}.step()",
                "The gradients were finite, but the new weights or the optimizer's state pass 65504.",
                "Use mixed precision, lower the learning rate, or clip the gradients.",
            )
        case faults.SmallEpsilon():
            return Explanation(
                f"{cause.optimizer}'s eps is too small for fp16 weights",
                f"Small second moments are zero in fp16, so {cause.optimizer}.step() divides by"
                f" eps={number(cause.eps)} or by zero.",
                f"Use fp32 weights under `'16-mixed'` or `'bf16-mixed'`, or an eps of {SAFE_EPS:.0e} or more.",
            )
    return None


def _of_updates(fault: Fault, where: str) -> Explanation | None:
    call = call_at(fault.site)
    match cause := fault.cause:
        case faults.ClippedWhileScaled():
            return Explanation(
                "gradients are clipped while they still carry the loss scale",
                f"Between the backward pass and {call}, they shrink {number(cause.shrink)} times. They are then"
                f" divided by the scale of {cause.scale:g}, which leaves them far below the limit that was meant.",
                "Clip in `on_before_optimizer_step`, where they are unscaled.",
                why_uncured="No wider type cures it, and the guard does not move your clipping.",
            )
        case faults.LostUpdates():
            return _of_lost_updates(fault, cause, where)._replace(why_uncured="")
        case faults.SaturatedGradients():
            advice = "To do without the cure, accumulate" if fault.cure else "Accumulate"
            return Explanation(
                f"accumulated {name_of(cause.dtype)} gradients saturate in {where}",
                f"After {cause.batches} micro-batches, adding one more to the gradient of {cause.name} errs by"
                f" {cause.error:.0%} of it. Later ones would be dropped.",
                f"{advice} fewer and larger batches, or {_FP32_WEIGHTS}.",
                why_uncured="Updates in fp32, which would cure it, do not reach this weight's optimizer.",
            )
        case faults.NoRoom():
            return Explanation(
                "the remainders of updates in fp32 do not fit in memory",
                f"They need {size(cause.extra_bytes)}. Now using stochastic rounding, which needs none: updates are"
                " still computed in fp32, and land on average.",
                "To keep them exact, start again with a smaller batch, or shard the model.",
            )
        case faults.Unreachable():
            return Explanation(
                f"updates in fp32 cannot reach {cause.tensors} of the weights of {cause.optimizer}",
                "It rounds them itself, writes them in a kernel that torch cannot see, searches along the loss, or is"
                " called through a `step` that was saved earlier. They were taken out of the policy.",
                "If they lose updates, load the model in fp32, and use mixed precision.",
                why_uncured="",
            )
    return None


def _of_lost_updates(fault: Fault, cause: faults.LostUpdates, where: str) -> Explanation:
    others = f", and in {counted(cause.faulty_tensors - 1, 'more tensor')}" if cause.faulty_tensors > 1 else ""
    is_of_layer = cause.holder == "weight" and fault.site.module
    what = f"weights of {where}" if is_of_layer else f"{_HOLDERS[cause.holder]} {cause.name}"
    spot = f"the {name_of(cause.dtype)} {what}{others}"
    call = call_at(fault.site)
    remedy = _remedy_for_updates(fault, cause)
    if cause.symptom == "strayed":
        detail = f"{call} changes {cause.size:.0%} of the values of {cause.name} in a step, and none in fp32."
        return Explanation(f"rounding alone moves values in {spot}", detail, remedy)
    if cause.symptom == "garbled":
        detail = f"{call} changes {cause.size:.0%} of the values of {cause.name}, and most of that change is rounding."
        return Explanation(f"updates in fp32 are rounded again in {spot}", detail, remedy)
    if cause.symptom == "dropped":
        detail = (
            f"{call} changes {cause.name} by {number(100 * cause.size)}% a step, as a weight decay does, and that is"
            " lost. Larger steps land."
        )
        return Explanation(f"a part of each update rounds away in {spot}", detail, remedy)
    detail = f"{call} moves {cause.name} by about {number(cause.size)} a step, and {cause.lost:.0%} of that is lost."
    if cause.updated_tensors > 1:
        detail += f" Over all {cause.updated_tensors} tensors that were followed, {cause.lost_in_all:.0%} is lost."
    return Explanation(f"updates round away in {spot}", detail, remedy)


def _remedy_for_updates(fault: Fault, cause: faults.LostUpdates) -> str:
    if cause.holder == "master":
        return "Keep DeepSpeed's master weights in fp32: leave `*_master_weights_and_grads` out of its config."
    if cause.holder == "average":
        return "The guard cannot help, as outside code updates it. Keep it in fp32, and skip what is frozen."
    remedy = _FP32_WEIGHTS if cause.cast_by_precision else "load the model in fp32, with `dtype=torch.float32`"
    if fault.cure is not None:
        return f"To do without the cure, {remedy}."
    reason = "with this optimizer" if cause.by_optimizer else "outside the optimizer's step"
    return f"The guard cannot help {reason}, so {remedy}."


def _of_another_cause(fault: Fault, where: str) -> Explanation:
    unknown = "a step was not finite, for a reason that is not known"
    match cause := fault.cause:
        case faults.BadBatch():
            verb = "is" if cause.count == 1 else "are"
            what = "NaN" if cause.is_nan else "infinite"
            detail = f"{cause.count} of its {cause.size} values {verb} {what}."
            if fault.site.op:
                detail += f" They reach {call_at(fault.site)}."
            return Explanation(f"{cause.path} is not finite", detail, "Check the data and its loading.")
        case faults.BadWeight():
            remedy = "Resume from an earlier checkpoint."
            if cause.dtype is torch.float16:
                remedy += " If it was finite before its cast to fp16, use mixed precision."
            return Explanation(f"{cause.name} is not finite", "It was so before this step began.", remedy)
        case faults.OutOfDomain():
            title = f"{number(cause.operation.result)} in {where}, in fp32 too"
            remedy = "Keep this operation's input inside its domain."
            return Explanation(title, _result(cause.operation, fault.site), remedy)
        case faults.Divergence():
            detail = _result(cause.operation, fault.site)
            if cause.loss_growth is not None:
                detail += f" The loss has grown {number(cause.loss_growth)} times."
            remedy = "Lower the learning rate, or clip the gradients."
            return Explanation("the run diverges, in fp32 too", detail, remedy)
        case faults.Unlocated() if fault.site.module is None:
            return Explanation("the step is not finite, in fp32 too", "No operation of torch made the value.")
        case faults.Unlocated():
            detail = "No operation of torch made the value. It may come from a custom kernel."
            return Explanation("the step is not finite in 16 bits", detail)
        case faults.NotReproduced():
            return Explanation(
                "a non-finite step was finite when repeated",
                "The same batch in the same precision gave finite results.",
                "Look at what a rollback does not restore, at backward hooks, at compiled code, and at the hardware.",
            )
        case faults.Unknown(error=None):
            detail = "It could not be repeated, and the fault did not show in the batches that were traced after it."
            return Explanation(unknown, detail)
        case faults.Unknown():
            return Explanation(unknown, f"The diagnosis failed ({cause.error}).")
    raise TypeError(f"{cause} has no explanation.")
