"""Where the tuning service is, and the token for it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from apir.errors import Error

TOKEN_VARIABLE = "APIR_TUNE_TOKEN"
_FORM = 'give True, False or the address of `apir-tune serve`, like "http://127.0.0.1:8123" or "...:8123?model=NAME"'


class Address(NamedTuple):
    is_https: bool
    host: str
    port: int | None
    path: str
    model: str | None

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http{'s' * self.is_https}://{host}{f':{self.port}' if self.port else ''}{self.path}"


def parse_address(text: object) -> Address:
    """No message repeats the text, which may hold a secret by mistake."""
    if not isinstance(text, str) or not re.fullmatch(r"(?i:https?)://[!-~]{1,1000}", text):
        raise Error(f"autotune: {_FORM}")
    try:
        parts = urlsplit(text)
        port, query = parts.port, dict(parse_qsl(parts.query, keep_blank_values=True))
    except ValueError:
        raise Error(f"autotune: the host or the port is not valid; {_FORM}") from None
    if "@" in text or parts.fragment or query.keys() - {"model"}:
        raise Error(
            "autotune: only ?model=NAME may follow the address, and nothing may precede the host. Options are saved "
            f"in files, so a token goes in the environment variable {TOKEN_VARIABLE}"
        )
    if not parts.hostname or port == 0:
        raise Error(f"autotune: the host or the port is missing; {_FORM}")
    model = query.get("model")
    if model is not None and not (model.isprintable() and 0 < len(model) <= 128):
        raise Error("autotune: the name after ?model= must have 1 to 128 printable characters")
    return Address(parts.scheme == "https", parts.hostname, port, parts.path.rstrip("/"), model)


def read_token() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]{0,1024}", token):
        raise Error(f"{TOKEN_VARIABLE} must be at most 1,024 printable ASCII characters, with no spaces")
    return token or None
