import os
import sys
import tempfile

import pytest
import writing_job

from apir.tune.launch import runner

METRIC = {"pattern": r"speed: (\d)", "direction": "max", "warmup": 0}


@pytest.fixture
def scratch(monkeypatch):
    """With a name that is short enough for a socket's."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield folder


@pytest.mark.slow
@pytest.mark.parametrize(("method", "speed"), [("overlay", "2.0"), ("redirect", "1.0")])
def test_a_trial_changes_no_file(project, tmp_path, monkeypatch, scratch, method, speed):
    """The speed says whether a shell could write too."""
    monkeypatch.setattr(runner, "SANDBOX_METHODS", (method,))
    writing_job.lay_out(tmp_path / "work")
    before = writing_job.contents(tmp_path / "work")
    job = {"command": ["python", writing_job.__file__], "directory": str(tmp_path / "work"), "metric": METRIC}
    project.search(**job, trial={"writable": []}, limits={"trial_time": 120})
    if "this machine cannot" in project.err:
        pytest.skip(project.err)
    assert project.history()[0]["metric"] == speed, (project.output / "trials/001.log").read_text()
    assert writing_job.contents(tmp_path / "work") == before and not os.listdir(scratch)


def test_only_the_final_run_writes_and_each_trial_starts_afresh(project):
    (project.folder / "calls").write_text("mine\n")
    (project.folder / "kept").mkdir()
    search = {"search": {"own": {"mode": [1, 2]}}, "metric": METRIC, "final": {"run": True}}
    lines = ["import sys, shutil", "print(sys.argv[2], file=open('calls', 'a'), flush=True)"]
    lines += ["shutil.copyfile('calls', 'kept/' + sys.argv[2])", "print('speed:', sys.argv[2])"]
    job = [sys.executable, "-c", "; ".join(lines)]
    assert project.search(command=job, **search, trial={"writable": ["kept"]}) == 0
    assert [project.lines(name) for name in ("calls", "kept/1", "kept/2")] == [
        ["mine", "2"],
        ["mine", "1"],
        ["mine", "2"],
    ]


def test_nothing_is_launched_unprotected(project, monkeypatch):
    monkeypatch.setattr(runner, "SANDBOX_METHODS", ())
    assert project.search(trial={"writable": []}) == 1 and "trial.writable: [/]" in project.err
    assert not project.lines("calls")
    assert project.search(trial={"writable": ["/"]}) == 0 and len(project.lines("calls")) == 1
