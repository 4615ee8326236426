"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib import resources


class Markup(str):
    """Text that is HTML already."""


def joined(items: Iterable[object]) -> Markup:
    """Lists are flattened, and None is left out."""
    return Markup("".join(_escaped(item) for item in items if item is not None))


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_="a"` is `class="a"`, and `aria_label` is `aria-label`."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{listed}>" + ("" if name in ("input", "meta") else f"{joined(children)}</{name}>"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> Markup:
    kinds = ["number" if name in numeric else None for name in header]
    head = tag("tr", [tag("th", name, class_=kind) for name, kind in zip(header, kinds)])
    body = [tag("tr", [tag("td", cell, class_=kind) for cell, kind in zip(row, kinds)]) for row in rows]
    return tag("div", tag("table", tag("thead", head), tag("tbody", body)), class_="scroll")


def bar(text: str, share: float, kind: str) -> Markup:
    return joined([text, tag("span", tag("i", class_=kind, style=f"width:{min(share, 1):.1%}"), class_="bar")])


def legend(entries: Iterable[tuple[str, str]]) -> Markup:
    """Each entry is a class and its meaning."""
    return tag("div", [tag("span", tag("i", class_=kind), meaning) for kind, meaning in entries], class_="legend")


def section(name: str, heading: str, note: str, content: object, control: Markup | None = None) -> Markup:
    return tag("section", tag("header", tag("h2", heading), tag("p", note, class_="note"), control), content, id=name)


def card(label: str, value: str, note: str, is_bad: bool = False) -> Markup:
    return tag("div", tag("small", label), tag("strong", value), tag("small", note), class_="card" + " bad" * is_bad)


def document(title: str, body: object, style: str = "", has_script: bool = False) -> str:
    """A page that loads nothing, and runs no script but page.js."""
    shared, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("title", title),
        tag("style", Markup(shared + style)),
    ]
    content = tag("body", body, tag("script", Markup(script)) if has_script else None)
    return f"<!doctype html>\n{tag('html', tag('head', head), content, lang='en')}\n"


def _escaped(item: object) -> str:
    if isinstance(item, Markup):
        return item
    return joined(item) if isinstance(item, list) else html.escape(str(item), quote=False)
