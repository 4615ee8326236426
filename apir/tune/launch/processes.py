"""The processes of one launch, on this node."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from apir.errors import Error
from apir.tune.launch import keeper


class Processes:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], directory: Path, output: Path, grace: float, lock: int
    ) -> None:
        """The keeper inherits the descriptor `lock`, so that no other search starts until it has cleaned up."""
        self._grace, self._known, self._start = grace, set[psutil.Process](), time.monotonic()
        self._workers: list[psutil.Process] = []
        self._next_look = self._start
        try:
            with output.open("wb") as file:
                # In a session of its own, it outlives a signal to the search's whole process group.
                self._keeper = subprocess.Popen(
                    [sys.executable, "-P", keeper.__file__, str(grace), *command],
                    stdin=subprocess.PIPE, stdout=file, stderr=file,
                    cwd=directory, env=env, start_new_session=True, pass_fds=[lock],
                )  # fmt: skip
        except OSError as error:
            raise Error(f"cannot start the job in {directory}: {error.strerror}") from None
        self._root = psutil.Process(self._keeper.pid)

    def poll(self) -> int | None:
        """The exit status, once all have ended."""
        # Listing processes takes time from the job, so it grows rarer.
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + min(1.0, (now - self._start) / 20)
            with contextlib.suppress(psutil.Error):
                found = self._root.children(recursive=True)
                self._known = {each for each in self._known if each.is_running()} | set(found)
                # Until it runs its own program, a child shows the launcher's memory.
                self._workers = [each for each in found[1:] if each.cmdline() != found[0].cmdline()]
        return self._keeper.poll()

    def resident_peak(self) -> int:
        """The most bytes that one process under the launcher has had in memory."""
        sizes = [0]
        for each in self._workers:
            with contextlib.suppress(psutil.Error):
                sizes.append(_figure(f"/proc/{each.pid}/status", "VmHWM:") * 1024 or each.memory_info().rss)
        return max(sizes)

    def end(self, meanwhile: Callable[[], None]) -> None:
        assert self._keeper.stdin is not None
        self._keeper.stdin.close()
        while self._keeper.poll() is None:
            meanwhile()
            time.sleep(0.02)
        # In case the keeper itself was killed.
        keeper.end(self._known, self._grace)


def kernel_kills() -> int:
    """How many processes Linux has killed for lack of memory."""
    return _figure("/proc/vmstat", "oom_kill")


def _figure(path: str, label: str) -> int:
    try:
        found = re.search(rf"^{label}\s+([0-9]+)", Path(path).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0
