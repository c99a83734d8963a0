"""The ``nbops`` command.

Each module is a subcommand: its docstring is the help, and it has ``add_arguments(parser)`` and
``run(args) -> int``. Importing one loads no heavy library, so ``nbops --help`` is quick.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from nbops.cli import bench, cache, doctor, emulate, tune
from nbops.errors import NbopsError
from nbops.version import RELEASE

_USER_ERROR = 2  # as argparse's; 1 means that a check failed
_INTERRUPTED = 130
_TOO_LARGE = (MemoryError, OverflowError, RecursionError)


class _OneLineErrorParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_USER_ERROR, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (NbopsError, ValueError, OSError, *_TOO_LARGE) as error:
        if args.traceback:
            raise
        cause = f"the input is too large ({error!r})" if isinstance(error, _TOO_LARGE) else error
        print(f"nbops {args.command}: {cause}", file=sys.stderr)
        return _USER_ERROR
    except KeyboardInterrupt:
        print(f"nbops {args.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = _OneLineErrorParser(
        prog="nbops", description="Tensor-core GPU kernels in pure Python."
    )
    parser.add_argument("--version", action="version", version=f"nbops {RELEASE}")
    parser.add_argument("--traceback", action="store_true", help="show where an error was raised")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, cache, doctor, emulate, tune):
        name, about = module.__name__.rpartition(".")[2], module.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser
