"""Tune the buckets of gradients for jobs that train with autotune="http://host:port"."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import socket
from pathlib import Path

from apir.errors import Error
from apir.tune.online.address import TOKEN_VARIABLE, Address, read_token
from apir.tune.online.proposals import require

_SECONDS_TO_FINISH = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=8123, metavar="N", help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help=f"the address to listen on; any but loopback needs a token in {TOKEN_VARIABLE} (default: %(default)s)",
    )
    parser.add_argument("--state", type=Path, default="apir-tune.sqlite", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--max-models", type=int, default=1000, metavar="N", help="default: %(default)s")


def run(options: argparse.Namespace) -> int:
    """Serve until interrupted."""
    if not 0 <= options.port <= 65535:
        raise Error(f"--port {options.port}: give a number from 0 to 65535")
    if options.max_models < 1:
        raise Error(f"--max-models {options.max_models}: give at least 1")
    require("apir-tune serve", "fastapi", "optuna", "uvicorn")
    token = read_token()
    with _listen(options.host, options.port, token) as listener:
        import uvicorn

        from apir.tune.service.routes import make_app
        from apir.tune.service.store import Store

        with contextlib.closing(Store(options.state.expanduser(), options.max_models)) as store:
            app = make_app(store, token, options.host)
            config = uvicorn.Config(
                app, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
            )
            host, port = listener.getsockname()[:2]
            print(f"listening on {Address(False, host, port, '', None)} with the state in {options.state}", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
    return 0


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    """The address that is judged is the one that is bound, whatever name it was given by."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if token is None and not ipaddress.ip_address(address[0]).is_loopback:
            raise Error(
                f"--host {host} can be reached from other machines, so it needs a token. "
                f"Set the environment variable {TOKEN_VARIABLE} to a secret, here and for the jobs"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {host!r}, port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
