"""Finding the modules that a policy means, in a model that is wrapped otherwise than it was in training.

`model.base_model.model.block.0.q.base_layer`, in a LightningModule around a PEFT model, is `block.0.q` once the
adapters are merged and the model is loaded by itself.
"""

import re
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from precision_guard import _torch_internals as internals
from precision_guard._model.layers import WHOLE_STEP, Layers, ancestors, contains, is_outside, unwrapped
from precision_guard._numerics.ranges import subsample
from precision_guard._policy.policy import ALL_WEIGHTS, Entry, Policy

# Pruning and parametrizations rename a tensor, and may do so during a fit.
_RENAMED = re.compile(r"parametrizations\.(\w+)\.original\d*|(\w+)_orig\b")
_BASE_LAYER = "base_layer"
# What PEFT and DDP put into a name. torch's other wrappers never get into one.
_WRAPPERS = re.compile(rf"(?<![^.])(base_model\.model|base_model|{_BASE_LAYER}|module|modules_to_save\.[^.]+)(\.|$)")
_ADAPTER = re.compile(r"\.lora_(A|B|dropout|embedding_A|embedding_B|magnitude_vector)(\..*)?$")
# Any other word that stands alone is more likely a typing error than the LightningModule's name for the model.
_USUAL_ATTRIBUTES = ("model", "net")
# The correlation from which two weights are alike. A fine-tune keeps over 0.9, and chance gives about 0.03.
_ALIKE, _COMPARED = 0.5, 1024


def first_name(key: str) -> str:
    """The name that a module's tensor had before it was pruned or parametrized."""
    return _RENAMED.sub(lambda found: found[1] or found[2], key)


def what_is_missing(name: str, entry: Entry, layers: Layers) -> str | None:
    """Returns a sentence on what an entry names and the model lacks. A guard takes exact names."""
    if is_outside(name):  # Only a step shows which of those there are.
        return None
    if name not in layers.modules:
        return f"The policy names {name!r}, which is no module of this model. {layers.suggest(name)}"
    module, keys = layers.modules[name], entry.updated - {ALL_WEIGHTS}
    if not keys:
        return None
    held = {key for key, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())}
    known = set(map(first_name, held))
    missing = sorted(key for key in keys if first_name(key) not in known)
    return f"The policy names the tensor {missing[0]!r} of {name!r}, which has {sorted(held)[:5]}." if missing else None


def bare_name(name: str) -> str:
    return _WRAPPERS.sub("", name).removesuffix(".")


def is_adapter(name: str) -> bool:
    return _ADAPTER.search(name) is not None


def _is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def _fits(name: str, wanted: str) -> bool:
    return name == wanted or (bool(name) and _is_glob(wanted) and fnmatchcase(name, wanted))


class _Matcher:
    def __init__(self, layers: Layers, policy: Policy) -> None:
        self._layers = layers
        self._wanted = [bare_name(name) for name in policy]
        self._by_bare_name: dict[str, list[str]] = defaultdict(list)
        for name in layers.modules:
            self._by_bare_name[bare_name(name)].append(name)

    def find(self, name: str) -> tuple[list[str], str | None]:
        """The modules that a name means, and the attribute that was dropped from its front to find them."""
        modules = self._layers.modules
        if name in modules:
            return [name], None
        if found := [n for n in modules if n and (_fits(n, name) or fnmatchcase(type(modules[n]).__name__, name))]:
            return found, None
        # An adapter that the model lacks has been merged into its layer.
        for wanted in (name, _ADAPTER.sub("", name)):
            bare = bare_name(wanted)
            if found := self._modules_for(wanted, bare):
                return found, None
            attribute, _, rest = bare.partition(".")
            in_the_model = self._modules_for(wanted, rest) if self._may_be_attribute(attribute, wanted) else []
            in_a_wrapper = self._modules_for(wanted, bare, drops_attribute=True)
            if in_the_model or in_a_wrapper:
                return in_the_model + in_a_wrapper, attribute if in_the_model else None
        return [], None

    def _may_be_attribute(self, word: str, name: str) -> bool:
        """Whether the first word of a name may be the attribute under which a LightningModule held the model."""
        if word in _USUAL_ATTRIBUTES:
            return True
        if not word.isidentifier():
            return False
        if word in self._by_bare_name:  # The model's own child, unless the policy has it twice, as in `bert.bert`.
            return any(contains(f"{word}.{word}", other) for other in self._wanted)
        return name != word or any(other.startswith(f"{word}.") for other in self._wanted)

    def _modules_for(self, name: str, wanted: str, *, drops_attribute: bool = False) -> list[str]:
        found = []
        for bare, names in self._by_bare_name.items():
            if drops_attribute:
                attribute, _, bare = bare.partition(".")
                if not attribute.isidentifier():
                    continue
            if _fits(bare, wanted):
                found += without_wrappers(names, is_base_layer=name.endswith(_BASE_LAYER))
        return found


def without_wrappers(names: list[str], *, is_base_layer: bool) -> list[str]:
    """Keeps the module, of a module and its wrappers. A LoRA layer includes its adapters, unless its base is meant."""
    names = [name for name in names if name.endswith(_BASE_LAYER) == is_base_layer] or names
    return [name for name in names if not any(other != name and contains(name, other) for other in names)]


def for_inference(policy: Policy, layers: Layers) -> Policy:
    """The policy under this model's names, without what only concerns training: updates, and other models."""
    policy = policy.without(filter(is_outside, policy))
    entries = Policy((name, replace(e, updated=frozenset())) for name, e in policy.items() if e.wide or e.switches)
    matcher = _Matcher(layers, entries)
    matched: list[tuple[str, Entry]] = []
    attributes = set()
    for name, entry in entries.items():
        found, attribute = matcher.find(name)
        if not found:
            raise ValueError(
                f"The policy names {name!r}, which is no module of this model, with or without its wrappers."
                f" {layers.suggest(name)} Give the model that the policy was found on, or change the name to one of"
                f" `named_modules()`, where {WHOLE_STEP!r} is the whole model."
            )
        is_one_name = not _is_glob(name) and type(layers.modules[found[0]]).__name__ != name
        if is_one_name and len({id(layers.modules[each]) for each in found}) > 1:
            raise ValueError(
                f"The policy names {name!r}, which fits several modules of this model: {found[:5]}."
                " Give the full name of one, or a glob for all of them."
            )
        matched += ((each, entry) for each in found)
        if attribute is not None:
            attributes.add(attribute)
    if len(attributes) > 1:
        raise ValueError(
            f"The policy is for several models, {sorted(attributes)}, and this one may be any of them."
            " Give the module that holds them all, or a policy with this model's entries only."
        )
    return Policy(matched)


# Giving a model and its twin the same promotions.
#
# A twin is a copy of a model, such as DPO's reference or an average of the weights. A step takes the small difference
# between their outputs, and that would be all rounding if only one of them were promoted. Two modules are twins if
# their weights have the same names and shapes, adapters aside, and are alike. The items of a list never are: torch's
# own transformer starts all its layers as copies of one.


class Twin(NamedTuple):
    """A module and its twin. Each pair has two of these, one for each way. Of many copies, each is paired with one."""

    name: str
    counterparts: dict[str, str]
    """For the module and each one inside it, its name in the other."""


def _weights(module: nn.Module) -> dict[str, Tensor]:
    named = module.named_parameters(remove_duplicate=False)
    return {bare_name(unwrapped(name)): p for name, p in named if not (is_adapter(f".{name}") or is_lazy(p))}


def _find_largest_matrix(modules: list[list[Tensor]]) -> int | None:
    """Returns its index among the weights. Layers that only share weights, as a tied head does, are no twins."""
    first = modules[0]
    matrices = (index for index, weight in enumerate(first) if weight.dim() > 1 and weight.numel() > 1)
    unshared = (index for index in matrices if any(weights[index] is not first[index] for weights in modules))
    return max(unshared, key=lambda index: first[index].numel(), default=None)


def _compute_direction(weight: Tensor) -> Tensor:
    """Returns a unit vector. The product of two is the correlation of their weights."""
    if not internals.is_plain(weight) or weight.is_meta or not weight.untyped_storage().nbytes():
        # The values of a sharded or quantized weight cannot be read alike on all ranks, so it matches any other.
        return torch.full([_COMPARED], torch.inf, dtype=torch.float32, device="cpu")
    values = subsample(weight.detach(), _COMPARED).cpu().float()
    values = nn.functional.normalize(values - values.mean(), dim=0).nan_to_num(0, 0, 0)
    return nn.functional.pad(values, (0, _COMPARED - len(values)))


def _group_copies(modules: dict[str, list[Tensor]]) -> list[list[str]]:
    """Groups modules with weights of equal shapes. Each joins the first group whose first module it is alike."""
    if len(modules) < 2 or (index := _find_largest_matrix(list(modules.values()))) is None:
        return []
    groups: list[list[str]] = []
    directions = torch.empty(len(modules), _COMPARED, dtype=torch.float32, device="cpu")
    for name, weights in modules.items():
        direction = _compute_direction(weights[index])
        are_alike = (directions[: len(groups)] @ direction).nan_to_num(1, 1, 1) > _ALIKE
        candidates = (groups[position] for position in are_alike.nonzero().flatten().tolist())
        copies = (group for group in candidates if _find_largest_matrix([modules[group[0]], weights]) is not None)
        if (group := next(copies, None)) is None:
            directions[len(groups)] = direction
            groups.append(group := [])
        group.append(name)
    return groups


def _index_descendants(roots: set[str], layers: Layers) -> dict[str, dict[str, list[str]]]:
    """Returns the modules inside each of `roots`, by their bare names."""
    descendants: dict[str, dict[str, list[str]]] = {root: defaultdict(list) for root in roots}
    for name in layers.modules:
        for root in (name, *ancestors(name)):
            if root in roots and is_outside(name) == is_outside(root):
                descendants[root][bare_name(name.removeprefix(root).removeprefix("."))].append(name)
    return descendants


def find_twins(layers: Layers) -> list[Twin]:
    """Returns them in an order in which one pass of `with_twins` takes a promotion to every copy."""
    by_shapes: dict[Any, dict[str, list[Tensor]]] = defaultdict(dict)
    groups: list[list[str]] = []
    copy_names: set[str] = set()
    with internals.without_any_modes(), internals.without_autocast():
        for name, module in layers.modules.items():
            if layers.name_of(module) == name and not any(map(str.isdigit, name.split("."))):
                weights = _weights(module)
                by_shapes[tuple((key, weight.shape) for key, weight in weights.items())][name] = list(weights.values())
        for shapes in sorted(by_shapes, key=len, reverse=True):  # What is inside a copy is reached through that copy.
            outermost = {name: w for name, w in by_shapes[shapes].items() if copy_names.isdisjoint(ancestors(name))}
            new_groups = [group for group in _group_copies(outermost) if len(group) > 1]
            copy_names.update(name for group in new_groups for name in group[1:])
            groups += new_groups
    descendants = _index_descendants({name for group in groups for name in group}, layers)

    def create_twin(name: str, other: str) -> Twin:
        own, others = descendants[name], descendants[other]
        counterparts = {bare: without_wrappers(others[bare], is_base_layer=False)[0] for bare in own.keys() & others}
        return Twin(name, {inner: counterpart for bare, counterpart in counterparts.items() for inner in own[bare]})

    inward = [create_twin(name, first) for first, *copies in groups for name in copies]
    return inward + [create_twin(first, name) for first, *copies in reversed(groups) for name in copies]


def with_twins(policy: Policy, twins: list[Twin]) -> Policy:
    """The policy, and each of its promotions on the twins of that module."""
    for twin in twins:
        promotions = {name: policy.promotions[name] for name in twin.counterparts if name in policy.promotions}
        if twin.name in twin.counterparts and (enclosing := policy.width_of(twin.name)) is not None:
            promotions.setdefault(twin.name, enclosing)
        mirrored = ((twin.counterparts[name], wide) for name, wide in promotions.items())
        if added := [(name, Entry(wide)) for name, wide in mirrored if not policy.covers(name, wide)]:
            policy |= Policy(added)
    return policy


def without_outside_twins(policy: Policy, twins: list[Twin]) -> Policy:
    """Returns the policy to store. An outside twin gets its promotions from the model in each run, under any name."""
    implied = (theirs for twin in twins if not is_outside(twin.name) for theirs in twin.counterparts.values())
    return policy.without(filter(is_outside, implied))
