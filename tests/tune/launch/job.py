"""A job without apir or torch. It logs a speed that follows from its arguments, or fails as `--mode` says."""

import os
import sys
import time

rank = int(os.environ["RANK"])
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
mode, rows = given.get("--mode", "fine"), int(given.get("--rows", 1))


def note(name, text):
    with open(name, "a") as file:
        file.write(f"{text}\n")


note("pids", os.getpid())
if rank == 0:
    note("calls", repr([*sys.argv[1:], os.environ.get("STAGE")]))
if "--timed" in given:
    # As an apir script reports its steps.
    figures = f'"status": "ok", "step_time": {rows}, "rows": {rows}, "steps": {given["--timed"]}'
    note(f"{os.path.dirname(os.environ['APIR_SETTINGS'])}/rank-{rank}.json", f'{{"version": 1, {figures}}}')
if mode in ("hang", "wait") and not os.path.exists("go"):
    import signal

    # A grandchild in a session of its own, whose parent is gone, is the hardest to find.
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            if mode == "wait":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            note("pids", os.getpid())
            note("waiting", rank)
            time.sleep(120)
        os._exit(0)
    time.sleep(120)
if mode in ("crash", "oom"):
    if rank == int(os.environ["WORLD_SIZE"]) - 1:
        print("warning: out of memory in the cache, going on")
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB" if mode == "oom" else "=bad <b>shape</b>")
    time.sleep(120)
if mode == "large":
    held = b"x" * 2**26
    time.sleep(120)
for step in range(0 if mode == "silent" else 5):
    speed = 1 if step < 2 else 1000 * rows + step - (500 if given.get("--recompute", "none") != "none" else 0)
    sys.stdout.buffer.write(b"\xff\x1b[1m" + f"speed: \x1b[0m{speed:,}. memory {rows * 10} MiB\r".encode())
    sys.stdout.flush()
if mode == "late":
    sys.exit("connection closed by peer")
if mode == "endless":
    time.sleep(120)
