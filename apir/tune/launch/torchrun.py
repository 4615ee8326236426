"""torchrun, with a store that listens at `--master-addr` alone. By itself it would listen on every interface.

It runs as a script, and does not import apir.
"""

from __future__ import annotations

import socket
import sys
from datetime import timedelta

import torch.distributed as dist


def store_at(host: str, port: int, timeout: timedelta, multi_tenant: bool = False) -> dist.TCPStore:
    family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.create_server(address, family=family).detach()
    return dist.TCPStore(host, port, None, True, timeout, False, multi_tenant, master_listen_fd=listener)


def _main() -> None:
    from torch.distributed import run

    options = run.parse_args(sys.argv[1:])
    held = None
    if not options.node_rank:
        # While this one lives, a store on the same port shares its server.
        held = store_at(options.master_addr, options.master_port, timedelta(minutes=10), multi_tenant=True)
    run.main(sys.argv[1:])
    del held


if __name__ == "__main__":
    _main()
