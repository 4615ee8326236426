from pathlib import Path

import pytest

from apir_tools.support import loading

GOOD = "func @f(%x: f32[2]) {\n  %y = aten.neg %x\n}\n"
BAD = GOOD.replace("neg %x", "neg %z")


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_line_ends_and_a_byte_order_mark(opt, mark, newline):
    Path("a.apir").write_bytes((mark + f"{GOOD}// -----\n{BAD}".replace("\n", newline)).encode())
    status, out, err = opt("a.apir", "--split-input-file")
    assert (status, out) == (1, opt(stdin=GOOD).out)
    assert err.splitlines() == [
        "a.apir:6:17: error: %z is not defined before this use",
        "  %y = aten.neg %z",
        "                ^",
    ]


@pytest.mark.parametrize(
    ("data", "start"),
    [
        (b"", "<stdin>:1:1: error: the text ends here"),
        (b"\n// caf\xe9", "<stdin>:2:7: error: this is not UTF-8"),
        (GOOD.encode("utf-16"), "<stdin>:1:1: error: this is not UTF-8"),
        (b"\0\1", "<stdin>:1:1: error: unexpected character"),
    ],
)
def test_what_is_not_text(opt, data, start):
    status, _, err = opt(stdin=data)
    assert status == 1 and err.startswith(start) and err.endswith("^\n")


def test_an_error_is_not_blamed_on_the_commands_own_lines(opt, monkeypatch):
    monkeypatch.setattr(loading, "MAX_CHARACTERS", None)
    assert opt(stdin=GOOD).err.startswith("apir-opt: error: TypeError: ")


def test_the_size_limit(opt, monkeypatch):
    monkeypatch.setattr(loading, "MAX_CHARACTERS", len(GOOD))
    assert opt(stdin=GOOD).status == 0 and "larger than the limit" in opt(stdin=GOOD + " ").err


def test_a_message_of_a_pass_points_at_its_op(opt):
    text = "mesh dp=2\nfunc @f(%x: f32[4@dp, 3]) {\n  %y = aten._pdist_forward %x\n}"
    status, _, err = opt("--default-pipeline", stdin=text)
    assert status == 0 and err.startswith("<stdin>:3:3: warning: ") and err.endswith("%x\n  ^\n")


def test_parts_are_independent(opt):
    status, out, _ = opt("--split-input-file", stdin=f"// a title\n// -----\n{GOOD}// -----\n{GOOD}")
    assert status == 0 and out.split("// -----\n") == [opt(stdin=GOOD).out] * 2


@pytest.mark.parametrize(
    ("above", "beside", "complaint"),
    [
        ("", "// expected-error {{%z is not defined}}", None),
        ("// expected-error @+1 {{not defined}}", "", None),
        ("// expected-error@below {{not defined}}", "", None),
        ("", "// expected-error-re {{%{{[a-z]}} is not}}", None),
        ("// expected-error {{not defined}}", "", "was not produced"),
        ("", "// expected-error {{other words}}", "was not produced"),
        ("", "// expected-warning {{not defined}}", "unexpected error"),
        ("", "", "unexpected error"),
        ("", "// expected-error not defined", "write it like"),
        ("", "// expected-error-re {{{{(}}}}", "bad regular expression"),
    ],
)
def test_verify_diagnostics(opt, above, beside, complaint):
    text = f"{GOOD}// -----\nfunc @f() {{\n{above}\n%y = aten.neg %z {beside}\n}}"
    status, _, err = opt("--split-input-file", "--verify-diagnostics", stdin=text)
    assert (status, err) == (0, "") if complaint is None else status == 1 and complaint in err


def test_an_expected_error_that_does_not_come(opt):
    assert opt("--verify-diagnostics", stdin=f"// expected-error {{{{anything}}}}\n{GOOD}").status == 1
