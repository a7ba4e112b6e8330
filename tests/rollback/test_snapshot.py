from collections import Counter, OrderedDict, defaultdict
from functools import partial

import pytest
import torch

from precision_guard._rollback.walk import snapshot_of


def changed(snapshot):
    return [saved.target for saved in snapshot if saved.has_changed()]


def test_contents_go_back_into_the_same_objects():
    tensor, items = torch.ones(3), [1, 2]
    value = {"tensor": tensor, "nested": (items,)}
    snapshot = snapshot_of(value)
    for _ in range(2):
        tensor.add_(1), items.append(3), value.pop("nested"), value.update(new=0)
        snapshot.restore()
        assert list(value) == ["tensor", "nested"]
        assert value["tensor"] is tensor
        assert value["nested"][0] is items
        assert (tensor.tolist(), items) == ([1, 1, 1], [1, 2])


def test_an_ordered_dict_gets_its_order_back():
    hooks, empty = OrderedDict(a=1, b=2), OrderedDict()
    hooks.move_to_end("a")
    snapshot = snapshot_of([hooks, empty])
    assert changed(snapshot) == []
    hooks.move_to_end("b")
    empty["new"] = 3
    assert changed(snapshot) == [hooks, empty]
    snapshot.restore()
    assert (list(hooks), empty) == (["b", "a"], {})


def test_a_tensor_gets_its_shape_back():
    tensor = torch.arange(3.0)
    snapshot = snapshot_of(tensor)
    tensor.data = torch.zeros(5, dtype=torch.half)
    snapshot.restore()
    assert (tensor.tolist(), tensor.dtype) == ([0, 1, 2], torch.float32)


class Plain(dict):
    pass


class Backwards(dict):
    def __iter__(self):
        return reversed(self)

    def __getitem__(self, key):
        return [super().__getitem__(key)]


@pytest.mark.parametrize("kind", [dict, OrderedDict, Plain, Backwards, Counter, partial(defaultdict, int)])
@pytest.mark.parametrize("content", [{}, {"a": 1, "b": 2}])
def test_any_kind_of_dict_is_put_back(kind, content):
    snapshot = snapshot_of([mapping := kind(content)])
    assert not changed(snapshot)
    mapping["a"] = 3
    assert changed(snapshot)
    snapshot.restore()
    assert list(mapping.items()) == list(content.items())


@pytest.mark.parametrize(
    "change",
    [
        lambda mapping, items: mapping.update(b=2.0),
        lambda mapping, items: mapping.update(c=mapping.pop("b")),
        lambda mapping, items: mapping.update(a=mapping.pop("a")),
        lambda mapping, items: items.append(None),
        lambda mapping, items: items.pop(),
        lambda mapping, items: items.reverse(),
    ],
)
def test_a_snapshot_is_current_until_anything_changes(change):
    mapping, items = {"a": 1, "b": 2}, [torch.ones(2), torch.ones(2)]
    snapshot = snapshot_of([mapping, items])
    assert not changed(snapshot)
    change(mapping, items)
    assert changed(snapshot)
    snapshot.restore()
    assert not changed(snapshot)
