import os
from unittest import mock

import pytest
import torch

from precision_guard import compare
from tests.tools.fingerprint.runs import fit


@pytest.fixture(autouse=True)
def _one_thread_and_no_leaked_seed():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with mock.patch.dict(os.environ):
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def a(tmp_path):
    return tmp_path / "a"


@pytest.fixture
def b(tmp_path):
    return tmp_path / "b"


@pytest.fixture
def versus(a, b):
    """Compares the runs of two models. `second` holds arguments for the second run alone."""

    def run(ours, theirs, second=None, **both):
        fit(a, ours, **both)
        fit(b, theirs, **both | (second or {}))
        forward, backward = compare(a, b), compare(b, a)
        assert (forward.verdict, forward.step, forward.module) == (backward.verdict, backward.step, backward.module)
        return forward

    return run
