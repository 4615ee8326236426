"""From text to a syntax tree, and errors that point into the text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable
from functools import cache

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from apir.errors import Error
from apir.ir.printer import VERSION

MAX_CHARACTERS = 2**25
_SHOWN_AROUND = 200
_TERMINALS = {
    "$END": "the end of the text", "KEY": "an axis such as dp=2", "NAME": "a name", "NUMBER": "a number",
    "OP": "an op such as aten.add", "STRING": "a string", "SYMBOL": "an @name", "VALUE": "a %value",
    "SIZE": "a $size", "RELATION": "one of >=, <=, == and !=",
}  # fmt: skip
_VERSION_LINE = re.compile(r"(?:\s|//[^\n]*)*+version\s+([0-9]+)")

Node = Tree | Token


class ParseError(Error):
    def __init__(self, problem: str, filename: str, line: int, column: int, source_line: str) -> None:
        super().__init__(problem, filename, line, column, source_line)
        self.problem, self.filename, self.line, self.column, self.source_line = self.args

    def __str__(self) -> str:
        start = max(self.column - 1 - _SHOWN_AROUND, 0)
        before = _visible(self.source_line[start : self.column - 1])
        after = _visible(self.source_line[self.column - 1 :][:_SHOWN_AROUND])
        indent = " " * sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in before)
        return f"{self.filename}:{self.line}:{self.column}: error: {self.problem}\n{before}{after}\n{indent}^"


def _visible(text: str) -> str:
    return "".join(each if each.isprintable() else " " if each.isspace() else "?" for each in text)


class Source:
    def __init__(self, text: str, filename: str) -> None:
        self.text, self.filename = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), filename

    def error(self, where: Node | int, problem: str) -> ParseError:
        """An error at an offset, or where a node begins."""
        offset = where if isinstance(where, int) else _first_token(where).start_pos or 0
        start = self.text.rfind("\n", 0, offset) + 1
        line = self.text[start:].partition("\n")[0]
        return ParseError(problem, self.filename, self.text.count("\n", 0, start) + 1, offset - start + 1, line)

    def tree(self) -> Tree:
        if len(self.text) > MAX_CHARACTERS:
            raise self.error(0, f"the text has more than {MAX_CHARACTERS} characters")
        # Before the rest, whose syntax may be that of the other version.
        if (found := _VERSION_LINE.match(self.text)) and found[1] != str(VERSION):
            problem = f"this text is of version {found[1][:20]}, and this apir reads version {VERSION}; upgrade apir"
            raise self.error(found.start(1), problem)
        try:
            return _parser().parse(self.text)
        except UnexpectedCharacters as error:
            assert error.pos_in_stream is not None
            culprit = self.text[error.pos_in_stream]
            problem = "this string does not end on its line" if culprit == '"' else f"unexpected character {culprit!r}"
            raise self.error(error.pos_in_stream, problem) from None
        except UnexpectedToken as error:
            expected = _described(error.accepts or error.expected)
            if error.token.type == "$END":
                raise self.error(error.token.end_pos or 0, f"the text ends here, but {expected} must follow") from None
            raise self.error(error.token, f"expected {expected}, not {str(error.token)[:40]!r}") from None


def _first_token(node: Node) -> Token:
    """A node without tokens, such as `[]`, counts as the start of the text."""
    pending = [node]
    while pending:
        if isinstance(first := pending.pop(), Token):
            return first
        pending += [child for child in reversed(first.children) if child is not None]
    return Token("", "", 0)


def _described(terminals: Iterable[str]) -> str:
    *others, last = sorted(
        _TERMINALS.get(name) or repr(_parser().get_terminal(name).pattern.value) for name in terminals
    )
    return f"{', '.join(others)} or {last}" if others else last


@cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")
