import re
import runpy
import sys
from pathlib import Path

import pytest


def test_it_learns_and_resumes_on_another_mesh(tmp_path, monkeypatch, capsys):
    def distance(*arguments):
        monkeypatch.setattr(sys, "argv", ["train_gan.py", *arguments])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_gan.py"), run_name="__main__")
        return float(re.search(r"lie ([\d.]+) from", capsys.readouterr().out)[1])

    early = distance("--mesh=dp=1", "--steps=1", f"--checkpoints={tmp_path}")
    resumed = distance("--mesh=dp=2", "--steps=12", f"--checkpoints={tmp_path}")
    assert resumed == pytest.approx(distance("--mesh=dp=1", "--steps=12"), abs=0.005)
    assert resumed < early - 0.1
