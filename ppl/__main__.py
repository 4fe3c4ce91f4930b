"""Runs a script or a module that was written for Pyro, with ``import pyro`` giving ppl."""

import argparse
import runpy
import sys
from pathlib import Path

from ppl.standin import replace_pyro


def main() -> None:
    """Takes the command line that ``python`` would."""
    parser = argparse.ArgumentParser("python -m ppl", description=__doc__)
    parser.add_argument("-m", action="store_true", help="run a module instead of a file")
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not (options.m or Path(options.script).exists()):
        parser.error(f"there is no file {options.script!r}")
    replace_pyro()
    sys.argv[:] = options.script, *options.arguments
    if options.m:
        runpy.run_module(options.script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(options.script).resolve().parent))
        runpy.run_path(options.script, run_name="__main__")


if __name__ == "__main__":
    main()
