"""The entry point of `gpm-fast`. It runs a command, and reports bad input in one line."""

import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from gpm_fast import __version__
from gpm_fast._backends.interface import BackendUnavailableError
from gpm_fast._cli import bench, demo, info, inspect, plan
from gpm_fast._utils import printable

# A command's module has `add_arguments` and `run`, and its docstring is the help text.
_COMMANDS = {"demo": demo, "info": info, "bench": bench, "inspect": inspect, "plan": plan}


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        prog="gpm-fast",
        description="Gradient Projection Memory on fused kernels.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in _COMMANDS.items():
        text = module.__doc__
        command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except (ValueError, OSError, MemoryError, BackendUnavailableError) as error:
        print(f"gpm-fast: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
