"""Between the tensors of a model and the entries of a policy that cure their updates."""

from collections.abc import Container, Iterable, Iterator

from torch import Tensor, nn

from precision_guard._model.layers import Layers
from precision_guard._policy.matching import first_name
from precision_guard._policy.policy import ALL_WEIGHTS, OWN, Entry, Policy


def owner_of(name: str, layers: Layers) -> tuple[str, str] | None:
    """The module that holds a tensor, and the tensor's name in it."""
    owner = name.rpartition(".")[0]
    while owner not in layers.modules and "parametrizations" in owner:
        owner = owner.rpartition(".")[0]
    return (owner, name.removeprefix(f"{owner}.")) if owner in layers.modules else None


def policy_for(names: Iterable[str], layers: Layers, *, buffers: bool = False) -> Policy:
    """The cure of these tensors. A buffer that is kept in fp32 needs its module's own code in fp32 too."""
    places = filter(None, (owner_of(name, layers) for name in names))
    return Policy((owner, Entry(OWN if buffers else None, frozenset([key]))) for owner, key in places)


def named_in(policy: Policy, layers: Layers) -> Iterator[tuple[str, Tensor, bool]]:
    """The tensors whose updates a policy cures: each one's name, itself, and whether it is cured as a buffer is."""
    for name, entry in policy.items():
        if not entry.updated or (module := layers.modules.get(name)) is None:
            continue
        named = set(map(first_name, entry.updated))
        for key, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers()):
            is_weight = isinstance(tensor, nn.Parameter)
            is_named = first_name(key) in named
            # A frozen weight may be trained later. One that its module nudges has that module's code promoted too.
            is_nudged = not tensor.requires_grad and is_named and (not is_weight or entry.wide is not None)
            if is_named or (is_weight and ALL_WEIGHTS in entry.updated):
                yield f"{name}.{key}".removeprefix("."), tensor, is_nudged


def without_tensors(policy: Policy, tensors: Container[Tensor], layers: Layers) -> Policy:
    """An entry that covers one of them is replaced by entries for its other trained tensors."""
    parts: list[Policy] = []
    for name, entry in policy.items():
        alone = Policy({name: entry})
        named = list(named_in(alone, layers))
        if any(tensor in tensors for _, tensor, _ in named):
            others = (key for key, t, is_nudged in named if t not in tensors and (t.requires_grad or is_nudged))
            parts += (alone.without_updates(), policy_for(others, layers))
        else:
            parts.append(alone)
    return Policy.union(parts)
