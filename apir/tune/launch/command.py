"""Launch a job under torchrun once for each candidate, and find its best settings."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from apir.errors import Error

show = partial(print, flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", type=Path, help="a .yaml or .json file")
    add("-o", "--output", type=Path, default="apir-search", metavar="DIR", help="default: %(default)s")
    add("--dry-run", action="store_true", help="list the candidates; launch and write nothing")
    add("--max-trials", metavar="N", help="in place of limits.trials")
    add("--retry", action="store_true", help="repeat the trials that crashed or timed out")
    add("--restart", action="store_true", help="move the search that DIR holds into a subfolder, and begin again")
    add("--run-best", action="store_true", help="end with the final run of the best candidate")
    add("--node-rank", metavar="N", help="with several nodes: this one's number, from 0")
    add("--master", metavar="HOST:PORT", help="with several nodes: in place of master")


def run(options: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise Error("apir-tune search needs Linux or macOS")
    for module, package in (("psutil", "psutil"), ("yaml", "pyyaml")):
        if importlib.util.find_spec(module) is None:
            raise Error(f"apir-tune search needs the package {package}; install apir with the extra tune")
    from apir.formats.values import count
    from apir.tune.launch import session
    from apir.tune.launch.config import read_address, read_config

    config, output = read_config(options.config.expanduser()), options.output.expanduser().absolute()
    if options.max_trials is not None:
        limits = dataclasses.replace(config.limits, trials=count("--max-trials", options.max_trials))
        config = dataclasses.replace(config, limits=limits)
    if options.master is not None:
        config = dataclasses.replace(config, master=read_address("--master", options.master))
    if options.dry_run:
        show(session.listing(config, None if options.restart else output))
        return 0
    if config.nodes > 1 and (config.master is None or options.node_rank is None):
        raise Error(f"nodes is {config.nodes}, so each needs --node-rank, and master or --master with HOST:PORT")
    node = count("--node-rank", options.node_rank or 0, 0, config.nodes - 1)
    with _signals_as_exits():
        session.run(config, output, node, show, restart=options.restart, retry=options.retry, final=options.run_best)
    return 0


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
