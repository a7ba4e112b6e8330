"""The `precision-guard` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from precision_guard import __version__
from precision_guard._launch.command import run
from precision_guard._tools.fingerprint import compare
from precision_guard._tools.report import report


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="precision-guard", description="Tools for safe 16-bit training.")
    parser.add_argument("--version", action="version", version=f"precision-guard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser(
        "run",
        help="run a command, with a guard on each of its Trainers",
        description="Run a command, with a guard on each Trainer of Lightning or transformers that has none.",
        epilog="Exit status: the command's own; 2 for a wrong option.",
    )
    command.add_argument("--config", metavar="FILE", help="PrecisionGuard's arguments, in YAML")
    command.add_argument("program", metavar="COMMAND ...", nargs=argparse.REMAINDER, help="such as: python train.py")
    command = commands.add_parser(
        "report",
        help="print what happened in a run, as Markdown",
        description="Print a run's verdict, its incidents, its policy and what was checked, as Markdown.",
        epilog="Exit status: 0 for any report; 1 where --check fails; 2 for a folder without a guarded run.",
    )
    command.add_argument("folder", metavar="FOLDER", help="the run's folder, such as lightning_logs/version_0")
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    command.add_argument("--check", action="store_true", help="fail if a fault was not cured, or a large error stands")
    command = commands.add_parser(
        "compare",
        help="find where two runs first differ, and why",
        description="Find where two runs first differ, and why, from the records of their Fingerprint callbacks.",
        epilog="Exit status: 0 for identical and rounding; 1 for weights, data, randomness and mismatch; "
        "2 for a missing, damaged or unrelated record.",
    )
    command.add_argument("a", metavar="A", help="the dirpath of one run's Fingerprint")
    command.add_argument("b", metavar="B", help="that of the other run")
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            program = arguments.program
            run(program[1:] if program[:1] == ["--"] else program, arguments.config)
        if arguments.command == "report":
            found = report(arguments.folder)
            print(json.dumps(found.to_dict(), indent=2) if arguments.json else found)
            return 1 if arguments.check and not found.passes else 0
        comparison = compare(arguments.a, arguments.b)
    except (ValueError, OSError) as error:
        print(f"precision-guard: {error}", file=sys.stderr)
        return 2
    print(json.dumps(comparison.to_dict(), indent=2) if arguments.json else comparison)
    return 0 if comparison.verdict in ("identical", "rounding") else 1
