"""The job's command line for a candidate. Settings reach the job as flags, in a copy of its config, or through apir."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.formats import values
from apir.formats.documents import write_atomically
from apir.tune.launch.job_config import JobConfig
from apir.tune.launch.schema import Arguments, Assignments, ConfigFile, DottedKey, RunSection, Text, validate
from apir.tune.search.space import BUILT_IN, Candidate, SearchSpace

Flag = str | Sequence[str] | Mapping[str, Sequence[str]]
"""A flag, arguments with `{}` for the value, or the arguments for each value."""


class JobCommand:
    def __init__(self, file: ConfigFile, space: SearchSpace, directory: Path) -> None:
        self._words, self._directory = _checked_command(file.command, directory), directory
        launchable = [each for each in space.candidates() if each.ranks == space.devices] or space.candidates()
        seen: dict[str, dict[str, Any]] = {}
        for each in launchable:
            for name, value in _job_settings(each, Path()).items():
                seen.setdefault(name, {})[repr(value)] = value
        taken = {name: list(seen.get(name, {}).values()) for name in (*space.choices, *seen)}
        self._flags = _read_by_setting("flags", file.flags, taken, read_flag)
        self._keys = _read_by_setting("job_config.keys", file.job_config.keys, taken, _read_keys)
        self._job_config: JobConfig | None = None
        self._config_flag: Flag | None = None
        if file.job_config.model_fields_set or file.trial.set or file.final.set:
            self._read_job_config(file, launchable)
        self.wired = {*self._flags, *self._keys}
        """The settings that have a flag or a key."""
        told = self.wired | {"dp"} | ({"micro_batch_size"} if "microbatches" in self.wired else set())
        self.left_to_apir = [
            name for name in space.choices if name not in told and (name not in BUILT_IN or len(seen.get(name, ())) > 1)
        ]
        """What differs between trials, and has no other way into the job. A job can tell `dp` from the other axes."""
        defaults = Candidate({})
        self.fixed_and_unwired = [
            f"{name}={values.text_of(value)}"
            for name in BUILT_IN
            for value in seen.get(name, {}).values()
            if name not in (*told, *self.left_to_apir) and value != getattr(defaults, name)
        ]

    def script_digest(self) -> str | None:
        script = next((self._directory / each for each in self._words[:2] if each.endswith(".py")), None)
        return hashlib.sha256(script.read_bytes()).hexdigest() if script and script.is_file() else None

    def identity(self) -> dict[str, Any]:
        contents = self._job_config and hashlib.sha256(self._job_config.with_values({}).encode()).hexdigest()
        job_config = {"contents": contents, "flag": self._config_flag, "keys": self._keys}
        return {"command": self._words, "flags": self._flags, "job_config": job_config}

    def program(self, candidate: Candidate, run: RunSection, folder: Path) -> list[str]:
        """What follows torchrun's own options. It writes the copy of the job's config into `folder`."""
        settings, command = _job_settings(candidate, folder), [*self._words]
        if self._job_config:
            copy = folder / "config" / self._job_config.path.name
            copy.parent.mkdir(exist_ok=True)
            write_atomically(copy, self._job_config.with_values(self._changes(settings, run)))
            command = [self._pointed_at(str(copy), each) for each in command]
            command += arguments_for(self._config_flag, str(copy)) if self._config_flag else []
        command += [each for name, flag in self._flags.items() for each in arguments_for(flag, settings[name])]
        # torchrun reads each argument as a template, in which `$$` stands for `$`.
        command[1:] = [each.replace("$$", "$$$$") for each in (*command[1:], *run.args)]
        if command[0] == "-m":
            return ["--module", "--", *command[1:]]
        if re.fullmatch(r"python3?", command[0]):
            command[0] = sys.executable
        # Without `--`, torchrun takes some of the job's flags for short forms of its own.
        return [*["--no-python"] * (not command[0].endswith(".py")), "--", *command]

    def _read_job_config(self, file: ConfigFile, candidates: list[Candidate]) -> None:
        section, runs = file.job_config, (file.trial, file.final)
        if section.path is None:
            raise Error("job_config.path is needed: the file in whose copy the keys are set")
        self._job_config = JobConfig(self._directory / Path(section.path).expanduser())
        if isinstance(section.flag, dict):
            values.refuse("job_config.flag", section.flag, "a flag, such as --config")
        if section.flag is not None:
            self._config_flag = read_flag("job_config.flag", section.flag, ())
        elif all(self._pointed_at("", each) == each for each in self._words):
            raise Error(f"command does not name {section.path}, so give job_config.flag, such as --config")
        changes = (self._changes(_job_settings(each, Path()), run) for each in candidates for run in runs)
        self._job_config.with_values({key: value for each in changes for key, value in each.items()}, warns=True)

    def _changes(self, settings: Mapping[str, Any], run: RunSection) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        for name, keys in self._keys.items():
            value = settings.get(name)
            changes |= keys.get(values.text_of(value), {}) if isinstance(keys, dict) else dict.fromkeys(keys, value)
        if both := [key for key in run.set if key in changes]:
            raise Error(f"{both[0]} is under job_config.keys, so it cannot also be under set")
        return changes | dict(run.set)

    def _pointed_at(self, copy: str, argument: str) -> str:
        """With the copy in place of the job's config, alone or as in `--config=train.yaml`."""
        for name in (argument, argument.partition("=")[2]):
            try:
                if name and self._job_config and (self._directory / name).samefile(self._job_config.path):
                    return argument.removesuffix(name) + copy
            except OSError:
                continue
        return argument


def _job_settings(candidate: Candidate, folder: Path) -> dict[str, Any]:
    derived = {"batch_size": candidate.batch_size, "microbatches": candidate.microbatches}
    known = {name: value for name, value in derived.items() if value is not None}
    return candidate.settings | known | {"data_size": candidate.data_size, "folder": str(folder)}


def _checked_command(command: list[str], directory: Path) -> list[str]:
    if command in ([], ["-m"]):
        raise Error("command is needed: the job's script and its arguments, such as [train.py, --data, corpus]")
    if Path(command[0]).name == "torchrun" or "torch.distributed.run" in command[:3]:
        raise Error("command starts with torchrun; give what follows its options, and set devices_per_node and nodes")
    if (command[0].endswith(".py") or len(command[0].split()) > 1) and not (directory / command[0]).is_file():
        advice = "; give each argument as an item of its own" * (len(command[0].split()) > 1)
        raise Error(f"command: there is no file {directory / command[0]}{advice}")
    return command


def _read_by_setting(
    key: str, section: dict[str, Any], taken: Mapping[str, list[Any]], read: Callable[[str, Any, list[Any]], Any]
) -> dict[str, Any]:
    """`taken` has the values that each setting takes among the candidates."""
    for name in (name for name in section if name not in taken):
        if name in BUILT_IN:
            raise Error(f"{key}.{name} is given, but search has no {name}")
        if name in ("batch_size", "microbatches"):
            raise Error(f"{key}.{name} needs batch_size" + " and search.micro_batch_size" * (name == "microbatches"))
    return {name: read(f"{key}.{name}", each, taken[name]) for name, each in values.table(key, section, taken).items()}


def _read_keys(key: str, given: Any, choices: Sequence[Any]) -> list[str] | dict[str, dict[str, Any]]:
    """The keys that get the setting's value; or for each value, keys with values of their own."""
    if isinstance(given, dict):
        return _read_by_value(key, given, choices, Assignments, "keys", {})
    return [validate(DottedKey, each, key) for each in (given if isinstance(given, list) else [given])]


def read_flag(key: str, given: Any, choices: Sequence[Any]) -> Flag:
    """`choices` are the values that the setting takes."""
    if isinstance(given, dict):
        return _read_by_value(key, given, choices, Arguments, "arguments", [])
    if isinstance(given, list):
        arguments = validate(Arguments, given, key)
        if not any("{}" in each for each in arguments):
            values.refuse(key, given, 'an argument with "{}" where the value goes')
        return arguments
    if not (flag := validate(Text, given, key)) or len(flag.split()) > 1:
        values.refuse(key, given, 'one flag, such as --tp or "--tp={}", or a list of arguments')
    return [flag] if "{}" in flag else flag


def _read_by_value(
    key: str, given: Mapping[Any, Any], choices: Sequence[Any], kind: Any, what: str, empty: Any
) -> dict[str, Any]:
    """The entry for each of a setting's values, by its text. Entries for values that are not searched are ignored."""
    table = {}
    for value in choices:
        found = [name for name in given if name == value] or [name for name in given if _stands_for(name, value)]
        if not found:
            raise Error(f"{key} has no {what} for the value {values.text_of(value)}; give {empty} for none")
        entry = given[found[0]]
        table[values.text_of(value)] = empty if entry is None else validate(kind, entry, f"{key}.{found[0]}")
    return table


def arguments_for(flag: Flag, value: Any) -> list[str]:
    if isinstance(flag, Mapping):
        return list(flag[values.text_of(value)])
    if not isinstance(flag, str):
        return [each.replace("{}", values.text_of(value)) for each in flag]
    if isinstance(value, bool):
        return [flag] * value
    return [flag + values.text_of(value)] if flag.endswith("=") else [flag, values.text_of(value)]


def _stands_for(name: Any, value: Any) -> bool:
    if value is None:
        return values.word(name) in values.NOTHING
    if isinstance(value, bool):
        return values.TRUTHS.get(values.word(name)) is value
    if isinstance(value, str):
        return values.word(name) == values.word(value)
    return bool(values.number(name) == value)
