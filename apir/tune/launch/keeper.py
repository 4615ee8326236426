"""Runs a command, and ends it with all that it started when standard input closes.

The search holds the other end of that pipe, so this happens however the search ends, SIGKILL included. It runs as a
script, `keeper.py GRACE_SECONDS COMMAND...`, and does not import apir.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable

import psutil  # type: ignore[import-untyped]

SCRATCH_VARIABLE = "APIR_SCRATCH"
"""It names a folder for the command, which is deleted once all have ended."""
_SET_SIGNAL_AT_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36


def end(known: Iterable[psutil.Process], grace: float, root: psutil.Process | None = None) -> None:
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


def _set_on_linux(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _reap() -> dict[int, int]:
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _keep(grace: float, command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    _set_on_linux(_ADOPT_ORPHANS, 1)
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: _set_on_linux(_SET_SIGNAL_AT_PARENTS_DEATH, signal.SIGTERM),
        )
    except OSError as error:
        print(f"cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    me, known, code = psutil.Process(), set[psutil.Process](), None
    while code is None and not signals and not select.select([0], [], [], 0.05)[0]:
        if sys.platform != "linux":
            known.update(me.children(recursive=True))
        code = _reap().get(child.pid)
    end(known, grace, me)
    _reap()
    return 1 if code is None else code if code >= 0 else 128 - code


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="apir-", ignore_cleanup_errors=True) as os.environ[SCRATCH_VARIABLE]:
        sys.exit(_keep(float(sys.argv[1]), sys.argv[2:]))
