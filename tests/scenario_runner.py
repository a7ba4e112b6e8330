"""Running scenarios in a process of their own, which leaves each one's outcome in a file."""

import faulthandler
import json
import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

# Seconds after which a scenario is taken to hang. Its process then prints where, and ends.
_LONGEST = 150
_messages = logging.handlers.BufferingHandler(1000)


def said():
    """The guard's messages in this scenario."""
    return [record.getMessage() for record in _messages.buffer]


class Scenarios(dict):
    def add(self, function):
        self[function.__name__] = function
        return function

    def run(self, suffix=""):
        """Those named on the command line, or all. Each has a folder to work in, which its ranks share."""
        logging.getLogger("precision_guard").addHandler(_messages)
        home = Path.cwd()
        for number, name in enumerate(sys.argv[1:] or self):
            _messages.flush()
            (folder := home / "work" / str(number)).mkdir(parents=True, exist_ok=True)
            os.chdir(folder)
            faulthandler.dump_traceback_later(_LONGEST, exit=True)
            try:
                self[name]()
                failure = None
            except BaseException:  # pytest's own failures are no `Exception`.
                failure = traceback.format_exc(-6)
            (home / f"{name}{suffix}").write_text(json.dumps(failure))


def launch(module, folder, *names, seconds=550):
    """Run a module that runs its `Scenarios`, and return its folder. When time is up, its children end too."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", module, *names]
    with open(folder / "output", "w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
    return folder


def assert_passed(folder, name):
    assert (folder / name).exists(), f"It hung or crashed:\n{(folder / 'output').read_text()[-3000:]}"
    assert (failure := json.loads((folder / name).read_text())) is None, failure
