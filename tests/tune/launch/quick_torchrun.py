"""What the search uses of torchrun, without the seconds that importing torch takes."""

import os
import subprocess
import sys

split = sys.argv.index("--")
options = dict(each.partition("=")[::2] for each in sys.argv[1:split])
program = [sys.executable, "-S"] * ("--no-python" not in options) + sys.argv[split + 1 :]
size, ranks = int(options["--nproc-per-node"]), {}
for local in range(size):
    env = {"RANK": int(options["--node-rank"]) * size + local, "WORLD_SIZE": int(options["--nnodes"]) * size}
    env |= {"LOCAL_RANK": local, "MASTER_ADDR": options["--master-addr"], "MASTER_PORT": options["--master-port"]}
    streams = {}
    if "--log-dir" in options:
        os.makedirs(folder := f"{options['--log-dir']}/run/attempt_0/{local}")
        streams = {name: os.open(f"{folder}/{name}.log", os.O_WRONLY | os.O_CREAT) for name in ("stdout", "stderr")}
    env = os.environ | {name: str(value) for name, value in env.items()}
    rank = subprocess.Popen(program, env=env, start_new_session=True, **streams)
    ranks[rank.pid] = local, rank
while ranks:
    pid, status = os.wait()
    local, _ = ranks.pop(pid)
    if status:
        sys.exit(f"failed (exitcode: {os.waitstatus_to_exitcode(status)}) local_rank: {local}")
