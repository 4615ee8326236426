import csv
import json
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from apir_tools.tune import main

HERE = Path(__file__).parent


class Project:
    """A folder with job.py and a config for it."""

    def __init__(self, folder, capsys):
        self.folder, self.output, self.config = folder, folder / "out", folder / "tune.json"
        self._capsys, self.out, self.err = capsys, "", ""
        shutil.copy(HERE / "job.py", folder)

    def write(self, **changes):
        config = {
            "command": ["job.py"],
            "launcher": [sys.executable, "-S", str(HERE / "quick_torchrun.py")],
            "devices_per_node": 1,
            "search": {"own": {"mode": "fine"}},
            "flags": {"mode": "--mode"},
            "metric": {"pattern": r"speed: ([\d,.]+)", "direction": "max"},
        }
        # The job notes its calls in its own folder.
        trial = {"writable": ["."]} | changes.get("trial", {})
        self.config.write_text(json.dumps(config | changes | {"trial": trial}))

    def argv(self, *more):
        return ["search", str(self.config), "--output", str(self.output), *more]

    def search(self, *more, **changes):
        if changes:
            self.write(**changes)
        status = main(self.argv(*more))
        self.out, self.err = self._capsys.readouterr()
        assert "traceback" not in self.err.lower()
        return status

    def history(self):
        with (self.output / "history.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def lines(self, name):
        return path.read_text().splitlines() if (path := self.folder / name).exists() else []

    def survivors(self):
        found = [psutil.Process(pid) for pid in map(int, self.lines("pids")) if psutil.pid_exists(pid)]
        return [each for each in found if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture
def project(tmp_path, capsys):
    # No shell reads any path.
    (folder := tmp_path / "a b;$(c)'é").mkdir()
    yield (project := Project(folder, capsys))
    assert project.survivors() == []
