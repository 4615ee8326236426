from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from decoding import main

    main(["--quick", "--cache", "static"])
    assert "| static |" in capsys.readouterr().out
