"""Runs a launch's processes, and ends them all, with whatever they started, however the search ends.

Run as a script, `supervisor.py GRACE_SECONDS COMMAND...`, this file is the parent of the command. It ends the command
when its standard input closes. The search holds the other end of that pipe, so that happens even after SIGKILL.
`SupervisedJob` is the search's side. To start quickly, the file does not import apir.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import psutil  # type: ignore[import-untyped]

SCRATCH_VARIABLE = "APIR_SCRATCH"
"""It names a folder for the command, which is deleted once all have ended."""
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class SupervisedJob:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], directory: Path, output: Path, grace: float, lock: int
    ) -> None:
        """The supervisor inherits the descriptor `lock`, so that no other search starts until it has cleaned up."""
        self._grace, self._known, self._start = grace, set[psutil.Process](), time.monotonic()
        self._workers: list[psutil.Process] = []
        self._next_look = self._start
        with output.open("wb") as file:
            # In a session of its own, it outlives a signal to the search's whole process group.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", __file__, str(grace), *command],
                stdin=subprocess.PIPE, stdout=file, stderr=file,
                cwd=directory, env=env, start_new_session=True, pass_fds=[lock],
            )  # fmt: skip
        self._root = psutil.Process(self._supervisor.pid)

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
        return self._supervisor.poll()

    def resident_peak(self) -> int:
        """The most bytes that one process under the launcher has had in memory."""
        sizes = [0]
        for each in self._workers:
            with contextlib.suppress(psutil.Error):
                sizes.append(_read_proc(f"/proc/{each.pid}/status", "VmHWM:") * 1024 or each.memory_info().rss)
        return max(sizes)

    def end(self, meanwhile: Callable[[], None]) -> None:
        assert self._supervisor.stdin is not None
        self._supervisor.stdin.close()
        while self._supervisor.poll() is None:
            meanwhile()
            time.sleep(0.02)
        # In case the supervisor itself was killed.
        _end_processes(self._known, self._grace)


def oom_kills() -> int:
    """How many processes Linux has killed for lack of memory."""
    return _read_proc("/proc/vmstat", "oom_kill")


def _read_proc(path: str, label: str) -> int:
    try:
        found = re.search(rf"^{label}\s+([0-9]+)", Path(path).read_text(errors="replace"), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) if found else 0


def _end_processes(known: Iterable[psutil.Process], grace: float, root: psutil.Process | None = None) -> None:
    """SIGTERM, and SIGKILL after `grace` seconds, for `known`, their descendants and those of `root`.

    A `psutil.Process` knows when it was started, so a process that has since taken its number is left alone.
    """
    family, asked, start = set(known), set[psutil.Process](), time.monotonic()
    while time.monotonic() < start + grace + 30:
        for parent in {each for each in family if _parent(each) not in family} | ({root} if root else set()):
            with contextlib.suppress(psutil.Error):
                family.update(parent.children(recursive=True))
        if not (family := set(filter(_is_alive, family))):
            return
        is_late = time.monotonic() > start + grace
        for each in family if is_late else family - asked:
            with contextlib.suppress(psutil.Error):
                each.send_signal(signal.SIGKILL if is_late else signal.SIGTERM)
        asked |= family
        time.sleep(0.05)


def _parent(process: psutil.Process) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        return process.parent()
    return None


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # The first thread counts as a zombie while others are still ending.
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    return False


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _reap() -> dict[int, int]:
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _supervise(grace: float, command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        end_with_parent = partial(_prctl, _PR_SET_PDEATHSIG, signal.SIGTERM)
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=end_with_parent)
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    me, known, code = psutil.Process(), set[psutil.Process](), None
    while code is None and not signals and not select.select([0], [], [], 0.05)[0]:
        if sys.platform != "linux":
            known.update(me.children(recursive=True))
        code = _reap().get(child.pid)
    _end_processes(known, grace, me)
    _reap()
    return 1 if code is None else code if code >= 0 else 128 - code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="apir-", ignore_cleanup_errors=True) as os.environ[SCRATCH_VARIABLE]:
        sys.exit(_supervise(float(sys.argv[1]), sys.argv[2:]))
