"""The HTTP server of `apir-tune serve`: where it listens, who may call and how much they may send, and its routes."""

import asyncio
import base64
import hmac
import ipaddress
import socket
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from apir.errors import Error
from apir.formats.address import TOKEN_VARIABLE, Address, read_token
from apir.tune.online.settings import Advice, hyperparameters
from apir.tune.online.tuner import Tuner
from apir.tune.service.messages import AdviceRequest, ExecutionOrder, MetricsReport, Registration, parse
from apir.tune.service.store import TunerStore

MAX_BODY_BYTES = 4 * 2**20
SECONDS_TO_SEND = 30.0
_SECONDS_TO_DISCARD, _SECONDS_OF_SILENCE = 5.0, 0.5
_SECONDS_TO_FINISH = 3


def serve(host: str, port: int, state: Path, max_models: int) -> None:
    """Serve until interrupted."""
    token = read_token()
    with _listen(host, port, token) as listener, closing(TunerStore(state.expanduser(), max_models)) as store:
        app = _make_app(store, token, host)
        config = uvicorn.Config(
            app, log_level="warning", proxy_headers=False, timeout_graceful_shutdown=_SECONDS_TO_FINISH
        )
        bound_host, bound_port = listener.getsockname()[:2]
        print(f"listening on {Address(False, bound_host, bound_port, '', None)} with the state in {state}", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([listener])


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


def _make_app(store: TunerStore, token: str | None, host: str) -> FastAPI:
    checked_body, router = Depends(AccessControl(token, host).read_body), APIRouter(prefix="/api/v1")

    @router.post("/register_tensors")
    def register_tensors(body: Annotated[bytes, checked_body]) -> JSONResponse:
        message = parse(body, Registration)
        with store.tuner(message.model_name, message.model(), replaces=not message.job_id) as tuner:
            return _reply(tuner.register(message.job_id), tuner)

    @router.post("/report_metrics")
    def report_metrics(body: Annotated[bytes, checked_body]) -> dict[str, Any]:
        message = parse(body, MetricsReport)
        with store.tuner(message.model_name) as tuner:
            message.check_against(tuner.model)
            was_open = tuner.chosen is None
            setting = message.hyperparameters.over(tuner.last_told(message.job_id, message.train_iter))
            tuner.report(message.job_id, message.train_iter, setting, message.speed)
        if was_open and tuner.chosen is not None:
            with suppress(OSError):  # Standard output may have been closed.
                print(f"{message.model_name!a}: {tuner.advice.setting}", flush=True)
        return {}

    @router.post("/ask_hyperparameters")
    def ask_hyperparameters(body: Annotated[bytes, checked_body]) -> JSONResponse:
        message = parse(body, AdviceRequest)
        with store.tuner(message.model_name) as tuner:
            return _reply(tuner.ask(message.job_id, message.rank, message.train_iter), tuner)

    @router.post("/report_tensor_execution_order")
    def report_tensor_execution_order(body: Annotated[bytes, checked_body]) -> dict[str, Any]:
        message = parse(body, ExecutionOrder)
        names = message.names()
        for model in [message.model_name] if message.model_name else store.anonymous_with(names):
            with store.tuner(model) as tuner:
                tuner.note_order(names)
        return {}

    @router.get("/health_check", dependencies=[checked_body])
    async def health_check() -> dict[str, Any]:
        return {"status": "ok"}

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.include_router(router)
    app.add_exception_handler(sqlite3.Error, _cannot_store)
    return app


def _reply(advice: Advice, tuner: Tuner) -> JSONResponse:
    recommended = hyperparameters(advice.setting, tuner.ordered)
    return JSONResponse({"recommended_hyperparameters": recommended, "is_autotune_completed": advice.is_final})


def _cannot_store(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": f"the state cannot be read or stored: {error}"}, 503)


class AccessControl:
    """Checks the caller and the size of each request before its route sees it."""

    def __init__(self, token: str | None, host: str) -> None:
        self._token, self._host = token, host.lower()

    async def read_body(self, request: Request) -> bytes:
        """The body of a request that passes."""
        chunks, body = request.stream(), bytearray()
        try:
            self._check_caller(request)
            _check_size(int(request.headers.get("content-length", 0)))
            async with asyncio.timeout(SECONDS_TO_SEND):
                async for chunk in chunks:
                    _check_size(len(body) + len(chunk))
                    body += chunk
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive within {SECONDS_TO_SEND:g} s") from None
        except HTTPException:
            # A client that is cut off while it sends sees a broken pipe, and never the cause.
            with suppress(TimeoutError, ClientDisconnect, StopAsyncIteration):
                async with asyncio.timeout(_SECONDS_TO_DISCARD):
                    while True:
                        await asyncio.wait_for(anext(chunks), _SECONDS_OF_SILENCE)
            raise
        return bytes(body)

    def _check_caller(self, request: Request) -> None:
        """Any page may make a browser post to loopback, and can read the answer by pointing its own name there."""
        headers = request.headers
        if self._token is not None:
            if not hmac.compare_digest(_token_in(headers.get("authorization", "")), self._token.encode()):
                advice = f"send `Authorization: Bearer TOKEN`, or set {TOKEN_VARIABLE}"
                raise HTTPException(401, f"the token is missing or wrong: {advice}", {"WWW-Authenticate": "Bearer"})
        elif not self._is_own_name(headers.get("host", self._host)):
            raise HTTPException(403, "without a token, the header Host must name a loopback address")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise HTTPException(403, "requests from web pages (with the header Origin or Sec-Fetch-Site) are refused")
        if headers.get("content-type", "").lower().startswith(("text/plain", "multipart/")):
            raise HTTPException(415, "send Content-Type: application/json")

    def _is_own_name(self, header: str) -> bool:
        try:
            name = urlsplit(f"//{header}").hostname or header
            return name in ("localhost", self._host) or ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _token_in(header: str) -> bytes:
    """Bagua's client sets no headers, but sends a password that is in `~/.netrc` or in the service's address."""
    scheme, _, given = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.strip().encode() if scheme.lower() == "bearer" else b""


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is too large: the limit is {MAX_BODY_BYTES:,} bytes")
