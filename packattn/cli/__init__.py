"""The `packattn` command.

Each subcommand is a module with `add_arguments(parser)` and `run(arguments) -> exit status`. Only
the one that was asked for is imported. Status 1 is a subcommand's verdict, so any error gives 2.
"""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback
from collections.abc import Sequence

import packattn

__all__: list[str] = []

COMMANDS = {
    "check": "compare each usable backend with dense attention on this machine",
    "tune": "build, check and time the GPU kernels, and save the best for this GPU",
    "bench": "time forward and backward beside every peer that is installed",
    "pack": "report what packing saves on a data set, and write the packs",
    "verify": "see whether a transformers model keeps packed documents apart",
}


def warn(command: str, text: str) -> None:
    print(f"packattn {command}: warning: {text}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="packattn", description=packattn.__doc__)
    parser.add_argument("--version", action="version", version=f"packattn {packattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    try:
        for name, summary in COMMANDS.items():
            command = commands.add_parser(name, help=summary, description=summary)
            if name in argv[:1]:
                module = importlib.import_module(f"packattn.cli.{name}")
                module.add_arguments(command)
        arguments = parser.parse_args(argv)
        return int(module.run(arguments))
    except (ValueError, OSError, ImportError) as error:
        print(f"packattn {argv[0]}: error: {error}", file=sys.stderr)
        return 2
    except Exception as error:
        traceback.print_exc()
        print(f"packattn {argv[0]}: error: {type(error).__name__}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
