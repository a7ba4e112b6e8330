"""The command as users get it: from a wheel, outside the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.launch.programs import ROOT, environment


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "precision_guard", source / "precision_guard")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", source, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *source.glob("*.whl")], check=True)
    return site


@pytest.fixture
def run(installed):
    """Returns a function that runs `precision-guard run` with these arguments."""

    def run_command(*arguments, **variables):
        command = [installed / "bin" / "precision-guard", "run", *arguments]
        variables = environment(PYTHONPATH=str(installed), **variables)
        return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=300)

    return run_command
