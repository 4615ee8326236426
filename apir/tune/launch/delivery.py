"""How a candidate's settings reach the job: as flags, in a copy of its config, or through apir."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.report.files import write_whole
from apir.tune.launch.flags import arguments_for, by_value, read_flag
from apir.tune.launch.job_config import JobConfig
from apir.tune.launch.text import arguments, text, variables
from apir.tune.search import Candidate, Space
from apir.tune.search.candidate import BUILT_IN

MAX_DEPTH = 32


@dataclass(frozen=True)
class Stage:
    """What only the trials, or only the final run, are given."""

    args: Sequence[str]
    env: Mapping[str, str]
    set: Mapping[str, Any]


def read_stage(name: str, given: Any, typed: Any) -> Stage:
    section = values.table(name, given, ("args", "env", "set", "run" if name == "final" else "writable"))
    changes = _read_changes(f"{name}.set", (typed or {}).get("set"))
    return Stage(arguments(f"{name}.args", section.get("args")), variables(f"{name}.env", section.get("env")), changes)


class Delivery:
    def __init__(
        self, given: Mapping[str, Any], typed: Mapping[str, Any], space: Space, directory: Path, stages: Sequence[Stage]
    ) -> None:
        self.command, self._directory = _command(given.get("command"), directory), directory
        launchable = [each for each in space.candidates() if each.ranks == space.devices] or space.candidates()
        seen: dict[str, dict[str, Any]] = {}
        for each in launchable:
            for name, value in _deliverable(each, Path()).items():
                seen.setdefault(name, {})[repr(value)] = value
        names = dict.fromkeys((*space.choices, *seen))
        self._flags = {
            name: read_flag(f"flags.{name}", flag, list(seen.get(name, {}).values()))
            for name, flag in _by_setting("flags", given.get("flags"), names).items()
        }
        section = values.table("job_config", given.get("job_config"), ("path", "flag", "keys"))
        self._keys = {
            name: _read_keys(f"job_config.keys.{name}", keys, list(seen.get(name, {}).values()))
            for name, keys in _by_setting("job_config.keys", section and typed["job_config"].get("keys"), names).items()
        }
        self._job_config: JobConfig | None = None
        self._config_flag = section.get("flag")
        if section or any(stage.set for stage in stages):
            self._read_job_config(section, launchable, stages)
        self.wired = {*self._flags, *self._keys}
        told = self.wired | {"dp"} | ({"micro_batch_size"} if "microbatches" in self.wired else set())
        self.left_to_apir = [
            name for name in space.choices if name not in told and (name not in BUILT_IN or len(seen.get(name, ())) > 1)
        ]
        """What differs between trials, and has no other way into the job. A job can tell `dp` from the other axes."""
        plain = Candidate({})
        self.fixed_and_unwired = [
            f"{name}={values.text_of(value)}"
            for name in BUILT_IN
            for value in seen.get(name, {}).values()
            if name not in (*told, *self.left_to_apir) and value != getattr(plain, name)
        ]

    def script_digest(self) -> str | None:
        script = next((self._directory / each for each in self.command[:2] if each.endswith(".py")), None)
        return hashlib.sha256(script.read_bytes()).hexdigest() if script and script.is_file() else None

    def identity(self) -> dict[str, Any]:
        contents = self._job_config and hashlib.sha256(self._job_config.with_values({}).encode()).hexdigest()
        job_config = {"contents": contents, "flag": self._config_flag, "keys": self._keys}
        return {"command": self.command, "flags": self._flags, "job_config": job_config}

    def program(self, candidate: Candidate, stage: Stage, folder: Path) -> list[str]:
        """What follows torchrun's own options. It writes the copy of the job's config into `folder`."""
        settings, command = _deliverable(candidate, folder), [*self.command]
        if self._job_config:
            copy = folder / "config" / self._job_config.path.name
            copy.parent.mkdir(exist_ok=True)
            write_whole(copy, self._job_config.with_values(self._changes(settings, stage)))
            command = [self._pointed_at(str(copy), each) for each in command]
            command += arguments_for(self._config_flag, str(copy)) if self._config_flag else []
        command += [each for name, flag in self._flags.items() for each in arguments_for(flag, settings[name])]
        # torchrun reads each argument as a template, in which `$$` stands for `$`.
        command[1:] = [each.replace("$$", "$$$$") for each in (*command[1:], *stage.args)]
        if command[0] == "-m":
            return ["--module", "--", *command[1:]]
        if re.fullmatch(r"python3?", command[0]):
            command[0] = sys.executable
        # Without `--`, torchrun takes some of the job's flags for short forms of its own.
        return [*["--no-python"] * (not command[0].endswith(".py")), "--", *command]

    def _read_job_config(self, section: dict[str, Any], candidates: list[Candidate], stages: Sequence[Stage]) -> None:
        if section.get("path") is None:
            raise Error("job_config.path is needed: the file in whose copy the keys are set")
        self._job_config = JobConfig(self._directory / Path(text("job_config.path", section["path"])).expanduser())
        if self._config_flag is not None:
            if isinstance(self._config_flag, dict):
                values.refuse("job_config.flag", self._config_flag, "a flag, such as --config")
            self._config_flag = read_flag("job_config.flag", self._config_flag, ())
        elif all(self._pointed_at("", each) == each for each in self.command):
            raise Error(f"command does not name {section['path']}, so give job_config.flag, such as --config")
        changes = (self._changes(_deliverable(each, Path()), stage) for each in candidates for stage in stages)
        self._job_config.with_values({key: value for each in changes for key, value in each.items()}, warns=True)

    def _changes(self, settings: Mapping[str, Any], stage: Stage) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name, keys in self._keys.items():
            value = settings.get(name)
            changes |= keys.get(values.text_of(value), {}) if isinstance(keys, dict) else dict.fromkeys(keys, value)
        if both := [key for key in stage.set if key in changes]:
            raise Error(f"{both[0]} is under job_config.keys, so it cannot also be under set")
        return changes | dict(stage.set)

    def _pointed_at(self, copy: str, argument: str) -> str:
        """With the copy in place of the job's config, alone or as in `--config=train.yaml`."""
        for name in (argument, argument.partition("=")[2]):
            try:
                if name and self._job_config and (self._directory / name).samefile(self._job_config.path):
                    return argument.removesuffix(name) + copy
            except OSError:
                continue
        return argument


def _deliverable(candidate: Candidate, folder: Path) -> dict[str, Any]:
    derived = {"batch_size": candidate.batch_size, "microbatches": candidate.microbatches}
    known = {name: value for name, value in derived.items() if value is not None}
    return candidate.settings | known | {"data_size": candidate.data_size, "folder": str(folder)}


def _by_setting(key: str, section: Any, names: Mapping[str, None]) -> dict[str, Any]:
    for name in (name for name in values.table(key, section) if name not in names):
        if name in BUILT_IN:
            raise Error(f"{key}.{name} is given, but search has no {name}")
        if name in ("batch_size", "microbatches"):
            raise Error(f"{key}.{name} needs batch_size" + " and search.micro_batch_size" * (name == "microbatches"))
    return values.table(key, section, names)


def _read_keys(key: str, given: Any, choices: Sequence[Any]) -> list[str] | dict[str, dict[str, Any]]:
    """Those that get the setting's value; or for each value, keys with values of their own."""
    if isinstance(given, dict):
        return by_value(key, given, choices, _read_changes, "keys", "{}")
    return [_dotted(key, each) for each in (given if isinstance(given, list) else [given])]


def _read_changes(key: str, given: Any) -> dict[str, Any]:
    changes = {}
    for name, value in values.table(key, given).items():
        listed = values.plain_values(f"{key}.{name}", value if isinstance(value, list) else [value])
        changes[_dotted(f"a key in {key}", name)] = listed if isinstance(value, list) else listed[0]
    return changes


def _dotted(what: str, key: Any) -> str:
    if not all(names := text(what, key).split(".")) or len(names) > MAX_DEPTH:
        values.refuse(what, key, f"at most {MAX_DEPTH} names with dots between, such as trainer.max_steps")
    return str(key)


def _command(given: Any, directory: Path) -> tuple[str, ...]:
    if not (command := arguments("command", given)) or command == ("-m",):
        raise Error("command is needed: the job's script and its arguments, such as [train.py, --data, corpus]")
    if Path(command[0]).name == "torchrun" or "torch.distributed.run" in command[:3]:
        raise Error("command starts with torchrun; give what follows its options, and set devices_per_node and nodes")
    if (command[0].endswith(".py") or len(command[0].split()) > 1) and not (directory / command[0]).is_file():
        advice = "; give each argument as an item of its own" * (len(command[0].split()) > 1)
        raise Error(f"command: there is no file {directory / command[0]}{advice}")
    return command
