"""The output folder: who is using it, and `state.json`, from which a search resumes."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from apir.errors import Error
from apir.formats.documents import write_atomically
from apir.formats.values import check_version
from apir.tune.search.outputs import BEST, HISTORY, REPORT, STATE, make_folder
from apir.tune.search.records import CRASHED, INTERRUPTED, OK, OUT_OF_MEMORY, TIMED_OUT, Outcome, Prediction
from apir.tune.search.space import Candidate

VERSION = 1
LOCK_SECONDS = 10
SCRIPT = "the script"
"""The key of its digest in the policy."""
_WRITTEN = (STATE, HISTORY, REPORT, BEST, "trials", "best", "best-node*", "final", "final.log", "final-node*")


@dataclass
class SearchState:
    identity: dict[str, Any]
    policy: dict[str, Any]
    trials: list[tuple[int, Candidate, Outcome]] = field(default_factory=list)
    predicted: list[tuple[Candidate, Prediction]] = field(default_factory=list)
    other_seconds: float = 0.0
    """Spent on predictions, and on trials that were dropped to be tried again."""
    finished: Candidate | None = None
    """The candidate whose final run succeeded."""

    def __post_init__(self) -> None:
        self.identity, self.policy = json.loads(json.dumps([self.identity, self.policy]))

    def save(self, folder: Path) -> None:
        document = {
            "version": VERSION,
            "identity": self.identity,
            "policy": self.policy,
            "trials": [{"number": n, "settings": c.settings, **dataclasses.asdict(each)} for n, c, each in self.trials],
            "predicted": [{"settings": c.settings, **dataclasses.asdict(each)} for c, each in self.predicted],
            "other_seconds": self.other_seconds,
            "finished": self.finished and self.finished.settings,
        }
        write_atomically(folder / STATE, json.dumps(document, indent=1) + "\n")

    def resumed(self, folder: Path, candidates: Sequence[Candidate]) -> SearchState:
        """What the folder holds of this same search. Its policy is still the earlier one."""
        if not (path := folder / STATE).exists():
            if taken := _written_in(folder):
                raise Error(f"{taken[0]} is not from a search; give another --output, or --restart to move it aside")
            return self
        advice = "give another --output, or --restart to move that search aside"
        try:
            document = json.loads(path.read_bytes())
            check_version(document["version"], VERSION, str(path))
            if changed := differences(self.identity, document["identity"]):
                raise Error(f"the config has changed in {', '.join(changed)} since the search in {folder}; {advice}")
            state = self._read(document, {each: each for each in candidates})
            if state.policy.get(SCRIPT) not in (None, self.policy.get(SCRIPT)):
                if any(outcome.status in (OK, OUT_OF_MEMORY) for _, _, outcome in state.trials):
                    raise Error(f"the script has changed since the search in {folder} measured it; {advice}")
                state.predicted = []
            return state
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Error(f"{path} is damaged; {advice}") from None

    def drop_failures(self) -> None:
        dropped = [trial for trial in self.trials if trial[2].status in (CRASHED, TIMED_OUT)]
        self.trials = [trial for trial in self.trials if trial not in dropped]
        self.other_seconds += sum(outcome.seconds for _, _, outcome in dropped)
        if all(prediction == Prediction() for _, prediction in self.predicted):
            self.predicted = []

    def _read(self, document: dict[str, Any], known: dict[Candidate, Candidate]) -> SearchState:
        state = SearchState(self.identity, dict(document["policy"]), other_seconds=float(document["other_seconds"]))
        for each in document["trials"]:
            number, candidate = int(each.pop("number")), known[Candidate(each.pop("settings"))]
            outcome = Outcome(**each)
            if outcome.status not in (OK, OUT_OF_MEMORY, CRASHED, TIMED_OUT, INTERRUPTED):
                raise ValueError(outcome.status)
            state.trials.append((number, candidate, outcome))
        state.predicted = [(known[Candidate(e.pop("settings"))], Prediction(**e)) for e in document["predicted"]]
        state.finished = document["finished"] and known[Candidate(document["finished"])]
        return state


def differences(new: dict[str, Any], old: dict[str, Any]) -> list[str]:
    """Their keys, to one level inside a section."""
    found = []
    for key in (key for key in new | old if new.get(key) != old.get(key)):
        this, that = new.get(key), old.get(key)
        if isinstance(this, dict) and isinstance(that, dict):
            found += [f"{key}.{name}" for name in this | that if this.get(name, ...) != that.get(name, ...)]
        else:
            found.append(key)
    return found


def move_aside(folder: Path) -> Path | None:
    if not (paths := _written_in(folder)):
        return None
    aside = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    aside.mkdir()
    # The state goes last, so that an interrupted move leaves a folder that still resumes.
    for path in reversed(paths):
        path.rename(aside / path.name)
    return aside


@contextlib.contextmanager
def locked(folder: Path, node: int) -> Iterator[int]:
    """The descriptor of the lock. After a search was killed, its supervisor holds that for a few seconds more."""
    try:
        lock = os.open(make_folder(folder) / f".lock{node}", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    try:
        deadline = time.monotonic() + LOCK_SECONDS
        while not _take(lock):
            if time.monotonic() > deadline:
                raise Error(f"another search is running in {folder}")
            time.sleep(0.1)
        yield lock
    finally:
        os.close(lock)


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems have no locks.
        return not isinstance(error, BlockingIOError)
    return True


def _written_in(folder: Path) -> list[Path]:
    return [path for pattern in _WRITTEN for path in sorted(folder.glob(pattern))]
