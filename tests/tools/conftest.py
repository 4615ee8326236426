import io
import sys
from typing import NamedTuple

import pytest

from apir_tools.opt import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def opt(capsys, monkeypatch, tmp_path):
    """Runs apir-opt in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv, stdin=""):
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        outcome = Outcome(main(argv), *capsys.readouterr())
        assert "--traceback" in argv or "Traceback" not in outcome.err
        return outcome

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
