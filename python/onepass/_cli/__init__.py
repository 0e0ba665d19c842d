"""The `onepass` command. Each subcommand is a module with `add_arguments` and `main`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import onepass
from onepass._cli import check, info, run, warm

REFUSED = 2
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(REFUSED, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="onepass", description=onepass.__doc__)
    parser.add_argument("--version", action="version", version=f"onepass {onepass.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {"info": info, "check": check, "warm": warm, "run": run}
    for name, module in commands.items():
        summary = module.__doc__
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        return int(commands[arguments.command].main(arguments))
    except (MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"onepass {arguments.command}:", *str(error).split(), file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED
