"""The command line and the environment that run one candidate on this node."""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from apir.errors import Error
from apir.formats import values
from apir.report.files import write_whole
from apir.tune.job.protocol import VARIABLE, Settings
from apir.tune.launch.config import Config
from apir.tune.launch.delivery import Stage
from apir.tune.launch.nodes import LOOPBACK, Nodes
from apir.tune.search import Candidate
from apir.tune.search.candidate import BUILT_IN

SETTINGS = "settings.json"
USUAL_PORT = 29500
GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


class Launch(NamedTuple):
    launcher: list[str]
    program: list[str]
    env: dict[str, str]
    """Beside the search's own."""


def launch_of(config: Config, nodes: Nodes, port: int, candidate: Candidate, stage: Stage, folder: Path) -> Launch:
    """It writes the files that the command names into `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror or error}") from None
    launcher = [*config.launcher, f"--nnodes={nodes.count}", f"--node-rank={nodes.rank}"]
    launcher += [f"--nproc-per-node={config.space.devices_per_node}"]
    launcher += [f"--master-addr={nodes.host}", f"--master-port={port}"]
    env = {**config.env, **stage.env}
    if nodes.host == LOOPBACK and GLOO_INTERFACE not in os.environ:
        # Gloo would listen at the address of the machine's name.
        env.setdefault(GLOO_INTERFACE, "lo" if sys.platform == "linux" else "lo0")
    if config.uses_apir:
        settings_of(config, candidate).save(folder / SETTINGS)
        env[VARIABLE] = str(folder / SETTINGS)
    return Launch(launcher, config.delivery.program(candidate, stage, folder), env)


def settings_of(config: Config, candidate: Candidate) -> Settings:
    """An own setting with a flag or a key is the job's business, even if apir has an option of its name."""
    theirs = {"microbatches", *config.delivery.wired} - set(BUILT_IN)
    options = {name: value for name, value in candidate.options.items() if name not in theirs}
    return Settings(dict(candidate.mesh), values.loose(options), candidate.micro_batch_size)


def write_script(config: Config, nodes: Nodes, candidate: Candidate, folder: Path) -> Path:
    """The final run, for a shell."""
    launch, path = launch_of(config, nodes, USUAL_PORT, candidate, config.final, folder), folder / "run.sh"
    lines = ["#!/bin/sh", f"cd {shlex.quote(str(config.directory))} || exit"]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in launch.env.items()]
    write_whole(path, "\n".join([*lines, f'exec {shlex.join([*launch.launcher, *launch.program])} "$@"\n']))
    path.chmod(path.stat().st_mode | 0o111)
    return path
