"""apir-tune: tune by measurement, with a search over launch settings or a service for running jobs.

Each subcommand imports its implementation only after it has found the optional packages that it needs.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from apir.errors import Error
from apir.formats import values
from apir.formats.address import TOKEN_VARIABLE
from apir.tune.online.tuner import require

from .support.diagnostics import CommandParser, exit_status, warnings_shown


def main(argv: Sequence[str] | None = None) -> int:
    return exit_status("apir-tune", run, argv)


def run(argv: Sequence[str]) -> int:
    options = _parser().parse_args(argv)
    with warnings_shown("apir-tune"):
        options.run(options)
    return 0


def _parser() -> CommandParser:
    summary = "Tune by measurement, with a search over launch settings or a service for running jobs."
    parser = CommandParser(prog="apir-tune", description=summary, allow_abbrev=False)
    commands = parser.add_subparsers(required=True)

    def subcommand(name: str, function: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__, allow_abbrev=False)
        command.set_defaults(run=function)
        command.add_argument("--traceback", action="store_true", help="show Python's traceback of an error")
        return command

    add = subcommand("search", _search).add_argument
    add("config", type=Path, help="a .yaml or .json file")
    add("-o", "--output", type=Path, default="apir-search", metavar="DIR", help="default: %(default)s")
    add("--dry-run", action="store_true", help="list the candidates; launch and write nothing")
    add("--max-trials", metavar="N", help="in place of limits.trials")
    add("--retry", action="store_true", help="repeat the trials that crashed or timed out")
    add("--restart", action="store_true", help="move the search that DIR holds into a subfolder, and begin again")
    add("--run-best", action="store_true", help="end with the final run of the best candidate")
    add("--node-rank", metavar="N", help="with several nodes: this one's number, from 0")
    add("--master", metavar="HOST:PORT", help="with several nodes: in place of master")

    add = subcommand("serve", _serve).add_argument
    add("--port", type=int, default=8123, metavar="N", help="0 takes a free one (default: %(default)s)")
    reach = f"any but loopback needs a token in {TOKEN_VARIABLE}"
    add("--host", default="127.0.0.1", help=f"the address to listen on; {reach} (default: %(default)s)")
    add("--state", type=Path, default="apir-tune.sqlite", metavar="FILE", help="default: %(default)s")
    add("--max-models", type=int, default=1000, metavar="N", help="default: %(default)s")
    return parser


def _search(options: argparse.Namespace) -> None:
    """Launch a job under torchrun once for each candidate, and find its best settings."""
    if sys.platform == "win32":
        raise Error("apir-tune search needs Linux or macOS")
    require("apir-tune search", "psutil", "pydantic", "yaml")
    from apir.tune.launch.config import read_config
    from apir.tune.launch.coordinator import list_candidates, run_search

    config = read_config(options.config.expanduser(), options.max_trials, options.master)
    output, show = options.output.expanduser().absolute(), partial(print, flush=True)
    if options.dry_run:
        show(list_candidates(config, None if options.restart else output))
        return
    if config.nodes > 1 and (config.master is None or options.node_rank is None):
        raise Error(f"nodes is {config.nodes}, so each needs --node-rank, and master or --master with HOST:PORT")
    node = values.count("--node-rank", options.node_rank or 0, 0, config.nodes - 1)
    with _signals_as_exits():
        run_search(config, output, node, show, restart=options.restart, retry=options.retry, final=options.run_best)


def _serve(options: argparse.Namespace) -> None:
    """Tune the gradient buckets of jobs that train with autotune="http://host:port"."""
    if not 0 <= options.port <= 65535:
        raise Error(f"--port {options.port}: give a number from 0 to 65535")
    if options.max_models < 1:
        raise Error(f"--max-models {options.max_models}: give at least 1")
    require("apir-tune serve", "fastapi", "optuna", "uvicorn")
    from apir.tune.service.server import serve

    serve(options.host, options.port, options.state, options.max_models)


@contextlib.contextmanager
def _signals_as_exits() -> Iterator[None]:
    """So that the job has ended, and the other nodes know, by the time that this process has."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    usual = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in usual:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except KeyboardInterrupt:
        print("\ninterrupted; the same command resumes", file=sys.stderr)
        raise
    finally:
        for number in usual:
            signal.signal(number, signal.SIG_DFL)


if __name__ == "__main__":
    sys.exit(main())
