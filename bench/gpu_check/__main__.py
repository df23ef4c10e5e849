"""Runs the parts in turn. Each has its own process, time limit, log and file of results."""

import sys
from argparse import ArgumentParser
from pathlib import Path

from gpu_check.parts import PARTS, ROOT, Setting, run_part


def main() -> int:
    parser = ArgumentParser(prog="gpu-check", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    add("--out", type=Path, help="the folder for results; default: bench/results/gpu")
    add("--commit", help="for a copy of the tree that has no git history")
    add("--rehearse", action="store_true", help="tiny sizes on the CPU; it needs --out")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is named {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if arguments.rehearse and not arguments.out:
        parser.error("--rehearse needs --out, so that its results cannot pass for a GPU's")
    out = (arguments.out or ROOT / "bench/results/gpu").resolve()
    setting = Setting(out, arguments.commit, arguments.rehearse)
    passed = [run_part(name, setting) for name in arguments.parts or PARTS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
