"""apir-tune: tune by measurement, with a search over launch settings or a service for running jobs."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence

from apir.tune.launch import command as search
from apir.tune.service import command as serve

from .diagnostics import diagnose, exit_status
from .options import Parser


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-tune", _run, argv)


def _run(argv: Sequence[str]) -> int:
    parser = Parser(prog="apir-tune", description=(__doc__ or "").partition(": ")[2].capitalize(), allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    for name, module in (("search", search), ("serve", serve)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show Python's traceback of an error")
        command.set_defaults(run=module.run)
    options = parser.parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(diagnose(message, command="apir-tune").shown, file=sys.stderr)
        return int(options.run(options))


if __name__ == "__main__":
    sys.exit(main())
