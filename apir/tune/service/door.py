"""Who may call, and how much they may send."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from apir.tune.online.address import TOKEN_VARIABLE

MAX_BODY_BYTES = 4 * 2**20
SECONDS_TO_SEND = 30.0
_SECONDS_TO_DISCARD, _SILENCE = 5.0, 0.5


class Door:
    def __init__(self, token: str | None, host: str) -> None:
        self._token, self._host = token, host.lower()

    async def admit(self, request: Request) -> bytes:
        """Returns the body."""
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
            with contextlib.suppress(TimeoutError, ClientDisconnect, StopAsyncIteration):
                async with asyncio.timeout(_SECONDS_TO_DISCARD):
                    while True:
                        await asyncio.wait_for(anext(chunks), _SILENCE)
            raise
        return bytes(body)

    def _check_caller(self, request: Request) -> None:
        """Any page may make a browser post to loopback, and can read the answer by pointing its own name there."""
        headers = request.headers
        if self._token is not None:
            if not hmac.compare_digest(_token_in(headers.get("authorization", "")), self._token.encode()):
                raise HTTPException(
                    401,
                    f"the token is missing or wrong: send `Authorization: Bearer TOKEN`, or set {TOKEN_VARIABLE}",
                    {"WWW-Authenticate": "Bearer"},
                )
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
        with contextlib.suppress(ValueError):
            return base64.b64decode(given).partition(b":")[2]
    return given.strip().encode() if scheme.lower() == "bearer" else b""


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is too large: the limit is {MAX_BODY_BYTES:,} bytes")
