import gc
import logging
import os
from dataclasses import replace

import pytest
import torch
from hypothesis import settings

from precision_guard._reporting import publishing

pytest.register_assert_rewrite("tests.training")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# For the processes that tests start. With more threads than cores, OpenMP's spinning makes a step ten times slower.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _own_folder_and_one_thread(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Or each collection walks all that the tests have imported.


_pictures = []


@pytest.fixture(autouse=True)
def _one_overview(request, monkeypatch):
    """Drawing takes longer than most fits here. So only tests of reports draw their own, and the others share one."""

    def draw_once(overview, draw=publishing.draw):
        _pictures[:] = _pictures or [draw(overview)]
        return replace(_pictures[0], step=overview.step)

    if not {"reporting", "tools", "libraries"} & set(request.path.parts[-3:]):
        monkeypatch.setattr(publishing, "draw", draw_once)


@pytest.fixture
def console(caplog):
    """Call it for the warnings that the guard has printed."""
    caplog.set_level(logging.WARNING, "precision_guard")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "precision_guard"]
