"""A launch's output: joined into one log as it comes, and read for the metric and for the cause of a failure.

torchrun writes each rank's streams to files of their own. So lines are not mixed, and steps are counted for one rank.
"""

from __future__ import annotations

import re
import signal
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from apir.errors import Error
from apir.formats import values
from apir.tune.launch.schema import MetricSection

LONGEST_LINE = 2**16
_WITH_SEPARATORS = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_EXCEPTION = re.compile(r"(?:\[rank[0-9]+\]: )?([\w.]*(?:Error|Exception|Interrupt)\b(?::.*)?)")
_FIRST_FAILURE = re.compile(r"failed \(exitcode: (-?[0-9]+)\) local_rank: ([0-9]+)")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|MemoryError|can(?:not|'t) allocate memory|not enough memory|bad_alloc|STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)


class _LogFile:
    def __init__(self, path: Path, rank: int | None) -> None:
        self.path, self.rank, self._position, self._rest = path, rank, 0, b""
        self.found: list[str] = []
        self.last = deque[str](maxlen=40)

    def new_lines(self, is_over: bool) -> Iterator[str]:
        """A progress bar ends its lines with a carriage return."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._position)
            # A job that never stops writing must not keep the search from its limits.
            for _ in range(2**30 if is_over else 16):
                data = file.read(LONGEST_LINE)
                *lines, self._rest = re.split(rb"[\r\n]", self._rest + data)
                if len(self._rest) > LONGEST_LINE or (is_over and not data):
                    lines, self._rest = [*lines, self._rest], b""
                self._position += len(data)
                yield from (_COLOUR.sub("", line.decode(errors="replace")) for line in lines if line)
                if not data:
                    return


class JobLog:
    def __init__(
        self, file: IO[str], raw: Path, ranks: range, metric: MetricSection, echo: Callable[[str], None] | None = None
    ) -> None:
        """`raw` is torchrun's folder of logs, and `ranks` are those of this node."""
        self._file, self._raw, self._ranks, self._metric, self._echo = file, raw, ranks, metric, echo
        self.launchers_output = raw / "launcher.log"
        self._streams = {self.launchers_output: _LogFile(self.launchers_output, None)}
        self._memory: list[str] = []
        self._first_failure: tuple[int, int] | None = None

    def read(self, is_over: bool = False) -> None:
        if len(self._streams) <= 2 * len(self._ranks):
            for path in sorted(self._raw.glob("*/attempt_0/*/std*.log")):
                self._streams.setdefault(path, _LogFile(path, self._ranks[int(path.parent.name)]))
        # The launcher comes last, since it reports on the ranks.
        for stream in sorted(self._streams.values(), key=lambda each: each.rank is None):
            for line in stream.new_lines(is_over):
                self._take(stream, line)
        self._file.flush()

    def matches(self) -> list[str]:
        """What the metric's pattern found, in the stream where it found the most."""
        streams = sorted(self._streams.values(), key=lambda each: each.rank or 0)
        return max((stream.found for stream in streams), key=len)

    def metric(self) -> float:
        """The median of the steps after the warm-up."""
        found, warmup = self.matches(), self._metric.warmup
        if len(found) <= warmup:
            matches = f"matched {len(found)} times, and warmup is {warmup}" if found else "matched nothing"
            raise Error(f"metric.pattern {matches}")
        measured = found[warmup:][: self._metric.measured_steps]
        return statistics.median([_number(each, "metric.pattern") for each in measured])

    def peak_memory(self) -> float | None:
        sizes = [_number(each, "metric.memory_pattern") for each in self._memory]
        return max(sizes) * self._metric.memory_unit if sizes else None

    def out_of_memory(self, only_errors: bool) -> str:
        """A line that says so, near the end. An earlier one, or a warning, may have been recovered from."""
        for stream in self._streams.values():
            errors = [line for line in stream.last if _EXCEPTION.fullmatch(line)]
            for line in errors if errors or only_errors else list(stream.last)[-3:]:
                if _OUT_OF_MEMORY.search(line) and "warn" not in line.lower():
                    return _short(line)
        return ""

    def was_killed(self) -> bool:
        return self._first_failure is not None and self._first_failure[1] == -signal.SIGKILL

    def cause(self, status: int) -> str:
        """The last error of the rank that failed first."""
        rank, code = self._first_failure or (None, status)
        streams = [each for each in self._streams.values() if each.rank == rank]
        lines = [line for each in sorted(streams, key=lambda each: each.path.name, reverse=True) for line in each.last]
        errors = [found[1] for line in lines if (found := _EXCEPTION.fullmatch(line))]
        who = "the launcher" if rank is None else f"rank {rank}"
        how = f"exited with status {code}" if code >= 0 else f"got signal {-code} ({signal.strsignal(-code)})"
        words = (errors or lines)[-1:] if code >= 0 else errors[-1:]
        return ": ".join([f"{who} {how}", *map(_short, words)])

    def _take(self, stream: _LogFile, line: str) -> None:
        shown = line if stream.rank is None else f"[rank {stream.rank}] {line}"
        print(shown, file=self._file)
        stream.last.append(line)
        if self._echo:
            self._echo(shown)
        elif stream.rank is not None:
            for pattern, found in ((self._metric.pattern, stream.found), (self._metric.memory_pattern, self._memory)):
                found.extend(re.findall(pattern, line) if pattern else ())
        if stream.rank is None and not self._first_failure and (failure := _FIRST_FAILURE.search(line)):
            self._first_failure = self._ranks[int(failure[2])], int(failure[1])


def _number(found: str, key: str) -> float:
    """A full stop or comma at the end belongs to the sentence."""
    found = found.strip().rstrip(".,")
    if (number := values.number(found.replace(",", "") if _WITH_SEPARATORS.fullmatch(found) else found)) is None:
        raise Error(f"{key} found {found[:40]!r}, which is no finite number")
    return number


def _short(line: str) -> str:
    return "".join(filter(str.isprintable, line.strip()))[:240]
