"""`precision-guard run`, on real processes."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment

from precision_guard import __version__
from precision_guard._cli import main
from precision_guard._launch.command import read_options
from tests.launch.programs import LIGHTNING, ROOT, RUN, TRANSFORMERS, environment, policy_of, script

CURE = {"net.0": "fp32"}
WAITS = """
import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9))
print("torch" in sys.modules, sys.own_site_ran, flush=True)
time.sleep(60)
"""


def test_a_program_keeps_its_output_signals_status_and_sitecustomize_and_is_told_that_nothing_was_guarded():
    Path("sitecustomize.py").write_text("import sys; sys.own_site_ran = True")
    variables = environment(PYTHONPATH=f"{ROOT}{os.pathsep}{Path.cwd()}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, sys.executable, "-c", WAITS], env=variables, **pipes) as process:
        assert process.stdout.readline() == "False True\n"
        process.send_signal(signal.SIGUSR1)
        output, errors = process.communicate()
    assert (process.returncode, output, "nothing was guarded" in errors) == (9, "", True)


WAITS_FOR_CHILDREN = """
import contextlib, os
if os.fork() == 0:
    os._exit(0)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
"""


@pytest.mark.slow
def test_program_can_wait_for_all_its_children(run):
    assert run(sys.executable, script(WAITS_FOR_CHILDREN)).returncode == 0


@pytest.mark.slow
def test_programs_callbacks_keep_their_indices(run):
    text = LIGHTNING.replace("NAMESPACE", "lightning.pytorch").replace("logger=False", "logger=False, callbacks=[own]")
    text = text.replace("plugin =", "own = pl.Callback()\nplugin =") + "assert trainer.callbacks[0] is own\n"
    text += "assert 'Guard' not in repr([trainer.callbacks[-1], trainer.callbacks[len(trainer.callbacks) - 1]])"
    assert policy_of(run(sys.executable, script(text))) == CURE


@pytest.mark.slow
def test_interpreter_without_package_trains_unguarded(run):
    text = "import sys; sys.modules['precision_guard'] = None" + LIGHTNING.replace("NAMESPACE", "lightning.pytorch")
    done = run(sys.executable, script(text))
    assert (done.returncode, "this Trainer is not guarded" in done.stderr) == (0, True), done.stderr


def test_sitecustomize_has_no_syntax_of_recent_python():
    source = (ROOT / "precision_guard" / "_launch" / "site" / "sitecustomize.py").read_text()
    nodes = ast.walk(ast.parse(source, feature_version=(3, 7)))
    assert not any(isinstance(node, ast.FunctionDef | ast.JoinedStr) for node in nodes)


@pytest.mark.slow
def test_the_programs_of_these_tests_get_the_wheel(run, installed):
    done = run(sys.executable, "-c", "import precision_guard; print(precision_guard.__file__)")
    assert Path(done.stdout.strip()).is_relative_to(installed)


@pytest.mark.slow
def test_a_lightning_script_is_cured_with_the_options_of_a_file(run):
    Path("guard.yaml").write_text("fallback: bf16\ndirpath: run\n")
    text = "import os; os.mkdir('away'); os.chdir('away')" + LIGHTNING.replace("NAMESPACE", "pytorch_lightning")
    assert policy_of(run("--config", "guard.yaml", sys.executable, script(text)), "run") == {"net.0": "bf16"}


@pytest.mark.slow
def test_each_rank_of_torchrun_is_guarded(run):
    text = LIGHTNING.replace("NAMESPACE", "lightning.pytorch").replace("max_epochs=1", "max_epochs=1, devices=2")
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    done = run(sys.executable, *torchrun, f"--master-port={LightningEnvironment().main_port}", script(text))
    assert policy_of(done) == CURE


@pytest.mark.slow
def test_lightning_cli_is_guarded(run):
    arguments = (f"--config={ROOT / 'examples' / 'fp16.yaml'}", "--data.steps=12", "--data.rare_from=5")
    done = run(sys.executable, str(ROOT / "examples" / "train.py"), "fit", *arguments)
    assert policy_of(done, "lightning_logs/version_0") == {"blocks.1.down": "fp32"}


@pytest.mark.integration
def test_a_transformers_script_is_cured_under_accelerate_launch(run):
    launch = (sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1")
    assert policy_of(run(*launch, script(TRANSFORMERS))) == CURE


@pytest.mark.integration
def test_a_programs_own_guard_is_the_only_one(run):
    own = "from precision_guard import PrecisionGuard\nPrecisionGuard(dirpath='own').attach(trainer)\ntrainer.train()"
    assert policy_of(run(sys.executable, script(TRANSFORMERS.replace("trainer.train()", own))), "own") == CURE
    assert not Path("policy.json").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("on_overflw: raise", "no argument 'on_overflw'. Use on_overflow."),
        ("on_overflow: rise", "`on_overflow`"),
        ("on_overflow = raise", "one to a line"),
        ("layers:\n\t- Linear", "line 2"),
        ("#" * 2**17, "too large"),
    ],
    ids=["key", "value", "no mapping", "tab", "size"],
)
def test_a_wrong_option_is_named_before_anything_runs(text, cause, capsys):
    Path("guard.yaml").write_text(text)
    assert main(["run", "--config", "guard.yaml", "no-such-program"]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("command", [[], ["train.py"]])
def test_a_command_that_is_no_program_is_refused(command, capsys):
    assert main(["run", *command]) == 2
    assert "precision-guard run python train.py" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_as_an_editor_saves_them(encoding):
    options = {"every_n_steps": 5, "policy": {"tête": "fp32"}}
    Path("guard.yaml").write_bytes("# Mine\r\nevery_n_steps: 5 \r\n\r\npolicy:\r\n  tête: fp32".encode(encoding))
    Path("guard.json").write_bytes(json.dumps(options).encode(encoding))
    assert read_options("guard.yaml") == read_options("guard.json") == options


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    newest = re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0]
    assert (capsys.readouterr().out, __version__) == (f"precision-guard {newest}\n", newest)
