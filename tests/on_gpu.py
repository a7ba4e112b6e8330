"""Runs the tests of kernels and a benchmark on CUDA, within ten minutes, and writes one table.

    python -m tests.on_gpu [--output FILE]

It installs and downloads nothing. Each part is a process of its own, so one that fails or hangs costs only its row.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
# Seconds for all the tests, which run side by side, and then for the benchmark, which needs the GPU to itself.
FOR_TESTS, FOR_BENCHMARK = 360, 200
BENCHMARK = ["benchmarks/overhead.py", "--workloads", "gpt2-size", "--variants", "PrecisionGuard()"]


def run(arguments, deadline):
    """Returns whether Python ran well with these arguments, and the lines that it printed."""
    environment = os.environ | {"TEST_DEVICE": "cuda", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT), "COLUMNS": "200"}
    with tempfile.TemporaryFile("w+") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=environment, **options)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        if is_late := process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return process.wait() == 0, output.read().splitlines() + ["out of time"] * is_late


def row(part, is_ok, lines):
    text = "<br>".join(lines).replace("|", "\\|")
    return f"| {part} | {'ok' if is_ok else '**failed**'} | {text} |"


def row_of_tests(path, deadline):
    is_ok, lines = run(["-m", "pytest", "-q", "--tb=line", "-W", "ignore", "-p", "no:cacheprovider", path], deadline)
    return row(path, is_ok, [line for line in lines[:-1] if line.startswith(("FAILED", "ERROR"))] + lines[-1:])


def rows_of_tests(paths, seconds):
    with ThreadPoolExecutor(len(paths)) as pool:
        return list(pool.map(partial(row_of_tests, deadline=time.monotonic() + seconds), paths))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(os.environ.get("OUT", "."), "gpu.md"))
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        sys.exit("make gpu needs a GPU, and a torch built for CUDA. Name that torch's Python with PYTHON=.")
    files = [path for folder in ("cuda", "kernels") for path in sorted(ROOT.glob(f"tests/{folder}/test_*.py"))]
    rows = rows_of_tests([str(path.relative_to(ROOT)) for path in files], FOR_TESTS)
    is_ok, lines = run(BENCHMARK, time.monotonic() + FOR_BENCHMARK)
    rows.append(row(BENCHMARK[0], is_ok, [line for line in lines if line.startswith("| ")] or lines[-1:]))
    head = [f"| torch {torch.__version__}, {torch.cuda.get_device_name()} | result | details |", "|---|---|---|"]
    output.write_text(table := "\n".join(head + rows) + "\n")
    print(table)
    sys.exit("**failed**" in table)


if __name__ == "__main__":
    main()
