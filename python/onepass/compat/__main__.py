"""Runs an unchanged program with onepass in FlashAttention's place."""

import argparse
import runpy
import sys
from pathlib import Path

from onepass.compat import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m onepass.compat", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", help="a script's path, or a module's name")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to the program")
    options = parser.parse_args()
    if not options.is_module and not Path(options.program).exists():
        parser.error(f"{options.program} does not exist")

    install()
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = str(Path(options.program).resolve().parent)  # As `python script.py` does.
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
