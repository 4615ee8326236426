import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from apir.errors import Error
from apir.tune.job.protocol import read_result

METRIC = {"pattern": r"speed: ([\d,.]+)", "direction": "max"}
ROWS = {
    "batch_size": 4,
    "search": {"micro_batch_size": "auto", "recompute": ["none", "full"]},
    "flags": {"micro_batch_size": "--rows", "recompute": "--recompute"},
}
APIR_SCRIPT = """
import torch
import apir

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh().mean()

model = apir.compile(Model(8, 256), apir.Mesh(dp=-1))
while True:
    model(torch.ones(4096, 8)).backward()
"""


def modes(*names):
    return {"search": {"own": {"mode": list(names)}}}


def calls(project):
    return [ast.literal_eval(line) for line in project.lines("calls")]


@pytest.mark.slow
def test_under_torchrun_itself(project):
    # torchrun would take --m for a short form of its own flags.
    changes = {"launcher": None, "devices_per_node": 2, "command": ["job.py", "--m", "$$"], **modes("crash", "fine")}
    assert project.search(**changes) == 0
    assert calls(project)[-1][:2] == ["--m", "$$"]
    crash, fine = project.history()
    assert (fine["status"], fine["metric"], fine["dp"]) == ("ok", "1003.0", "2")
    assert crash["reason"] == "rank 1 exited with status 1: RuntimeError: =bad <b>shape</b>"
    assert (project.output / "trials/002.log").read_text().count("speed: 1,003") == 2


@pytest.mark.slow
def test_failures_are_told_apart(project):
    bystander = subprocess.Popen([sys.executable, "-S", "-c", "input()", "job.py"], stdin=subprocess.PIPE)
    names = modes("fine", "oom", "crash", "hang", "silent", "large", "endless")
    limits = {"trial_time": "4s", "memory": "48MiB"}
    assert project.search(**names, devices_per_node=2, limits=limits, metric=METRIC | {"steps": 3}) == 0
    rows = {row["mode"]: row for row in project.history()}
    assert {name: row["status"] for name, row in rows.items()} == {
        "fine": "ok", "endless": "ok", "oom": "out_of_memory", "large": "out_of_memory",
        "crash": "crashed", "silent": "crashed", "hang": "timed_out",
    }  # fmt: skip
    assert rows["endless"]["metric"] == "1003.0" and int(rows["large"]["peak_memory"]) > 48 * 2**20
    assert rows["silent"]["reason"] == "metric.pattern matched nothing"
    assert "<b>" not in (page := (project.output / "report.html").read_text()) and "&lt;b&gt;shape" in page
    assert bystander.poll() is None
    bystander.communicate(b"\n")


def test_the_stages_have_their_own_overrides(project):
    trial, final = {"args": ["--steps", 5], "env": {"STAGE": "trial"}}, {"args": ["--to", "$HOME; x"], "run": True}
    assert project.search(**ROWS, trial=trial, final=final) == 0
    last = ["--rows", "4", "--recompute", "none", "--to", "$HOME; x", None]
    assert calls(project) == [[*last[:4], "--steps", "5", "trial"], last]
    assert {row["rule"] for row in project.history()[1:]} == {"slower"}
    best = json.loads((project.output / "best.json").read_text())
    assert (best["settings"], best["metric"]) == ({"dp": 1, "micro_batch_size": 4, "recompute": None}, 4003)
    (weights := project.output / "best/weights.pt").touch()
    assert project.search() == 0 and len(calls(project)) == 2 and weights.exists()
    subprocess.run([project.output / "best/run.sh"], check=True, capture_output=True, cwd="/")
    assert calls(project)[2:] == [last]


def test_a_memory_limit_that_cannot_be_watched(project, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert project.search(**modes("fine"), limits={"memory": "1GiB"}) == 0
    assert "limits.memory does not hold" in project.err


def test_the_leanest_of_the_fastest_few(project):
    metric = METRIC | {"memory_pattern": r"memory (\d+)", "memory_unit": "MiB"}
    changes = ROWS | {"search": {"micro_batch_size": "auto", "recompute": "none"}}
    assert project.search(**changes, metric=metric, objective="memory", fastest=2) == 0
    (best,) = [row for row in project.history() if row["best"] == "true"]
    assert (best["micro_batch_size"], best["peak_memory"]) == ("2", str(20 * 2**20))


@pytest.mark.parametrize("name", ["train.yaml", "train.json"])
def test_keys_are_set_in_a_copy(project, name):
    contents = {"data": {"rows": 1, "name": "é"}, "steps": 1000, "groups": [{"mode": "a"}]}
    original = json.dumps(contents).encode("utf-8-sig")
    (project.folder / name).write_bytes(original)
    keys = {"micro_batch_size": "data.rows", "microbatches": "accumulate", "mode": "groups.0.mode"}
    search = {"micro_batch_size": 2, "own": {"mode": "fine"}}
    changes = {"command": ["job.py", f"--config=./{name}"], "batch_size": 8, "search": search, "flags": None}
    assert project.search(**changes, job_config={"path": name, "keys": keys}, trial={"set": {"steps": 5}}) == 0
    assert "has no key accumulate" in project.err and (project.folder / name).read_bytes() == original
    assert calls(project) == [[f"--config={project.output / 'trials/001/config' / name}", None]]
    wanted = {"data": {"rows": 2, "name": "é"}, "groups": [{"mode": "fine"}], "accumulate": 4}
    for folder, steps in (("trials/001", 5), ("best", 1000)):
        assert yaml.safe_load((project.output / folder / "config" / name).read_bytes()) == wanted | {"steps": steps}


def test_each_value_may_set_keys_of_its_own(project):
    (project.folder / "train.json").write_text('{"saves": false, "level": "attention"}')
    keys = {"recompute": {"none": {"saves": False}, "full": {"saves": True, "level": "layer"}}}
    job_config = {"path": "train.json", "flag": "--config", "keys": keys}
    assert project.search(search={"recompute": ["none", "full"]}, flags=None, job_config=job_config, prune=False) == 0
    assert [json.loads(Path(call[1]).read_text()) for call in calls(project)] == [
        {"saves": False, "level": "attention"},
        {"saves": True, "level": "layer"},
    ]


def test_a_changed_config_is_noticed(project):
    assert project.search("--max-trials", "1", **modes("a", "b")) == 0
    (script := project.folder / "job.py").write_text(script.read_text() + "\n")
    assert project.search() == 1 and "the script has changed" in project.err
    script.write_text(script.read_text()[:-1])
    assert project.search() == 0 and "resuming after 1 trial, with changes in limits\n" in project.out
    assert [call[1] for call in calls(project)] == ["a", "b"]
    before = project.history()
    assert project.search(**modes("c")) == 1 and "the config has changed in search.mode" in project.err
    assert project.history() == before
    assert project.search("--restart") == 0 and [row["mode"] for row in project.history()] == ["c"]
    assert (project.output / "earlier-1/trials/002.log").exists()


def test_a_search_of_version_1_resumes(project):
    project.output.mkdir()
    shutil.copy(Path(__file__).with_name("state_version1.json"), project.output / "state.json")
    assert project.search("--max-trials", "2", **modes("fine", "crash", "other")) == 0 and not calls(project)
    wanted = Path(__file__).with_name("history_version1.csv").read_text().splitlines()
    assert (project.output / "history.csv").read_text().splitlines() == wanted
    assert project.search("--retry") == 0 and sorted(call[1] for call in calls(project)) == ["crash", "other"]


def test_a_search_of_version_1_resumes_with_every_section_of_the_config(project):
    """Each value must be read as it was then, or the config would count as changed."""
    here, project.config = Path(__file__).parent, project.folder / "tune.yaml"
    launcher = json.dumps([sys.executable, "-S", str(here / "quick_torchrun.py")])
    project.config.write_text((here / "every_section.yaml").read_text() + f"launcher: {launcher}\n")
    (project.folder / "job.yaml").write_text("optim: {lr: 1e-3, kernel: []}\naccumulate: 1\nsteps: 010\nsave: yes\n")
    project.output.mkdir()
    shutil.copy(here / "every_section_version1.json", project.output / "state.json")
    assert project.search("--max-trials", "3") == 0 and "resuming after 2 trials" in project.out
    assert [row["metric"] for row in project.history()[:4]] == ["10002.0", "10002.0", "5002.0", ""]
    assert not calls(project), "the trial's notes must not last"


def test_a_job_on_another_release_is_named(tmp_path):
    (tmp_path / "rank-0.json").write_text('{"version": 2}')
    with pytest.raises(Error, match="the job runs another release of apir than its launcher"):
        read_result(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("state.json", "is damaged"), ("history.csv", "is not from a search")])
def test_nothing_is_overwritten(project, name, cause):
    project.output.mkdir()
    (project.output / name).write_text("[1]")
    assert project.search(**modes("fine")) == 1 and cause in project.err
    assert (project.output / name).read_text() == "[1]"


def test_the_total_time_does_not_count_against_a_candidate(project):
    assert project.search(**modes("hang"), limits={"total_time": 0.3}) == 1
    assert "total time is reached" in project.out and [row["status"] for row in project.history()] == ["not_tried"]


def test_predicting_that_timed_out_is_repeated_only_on_request(project):
    project.write(**modes("hang", "wait"), metric=None, limits={"trials": 1, "trial_time": 0.05})
    (project.folder / "job.py").write_text("import time; time.sleep(60)")
    for flags, predicts in (((), True), ((), False), (("--retry",), True)):
        assert project.search(*flags) == 1 and ("predicting 2 candidates" in project.out) == predicts


def test_a_broken_job_is_given_up(project):
    assert project.search(**modes(*"abcd"), command=["job.py", "--rows", "x"]) == 1
    assert "crashed alike" in project.err and "invalid literal" in project.err and len(project.history()) == 4
    assert len(project.lines("pids")) == 0 and project.history()[-1]["status"] == "not_tried"


@pytest.mark.parametrize("predicts", [True, False])
def test_a_setting_that_did_not_reach_the_job_stops_the_search(project, predicts):
    assert project.search(**ROWS | {"flags": {"micro_batch_size": "--rows"}}, predict=predicts) == 1
    assert "recompute must be under flags" in project.err and len(calls(project)) == 1


@pytest.mark.parametrize(("steps", "status"), [(5, "ok"), (4, "crashed")])
def test_a_failure_after_the_timed_steps_does_not_count(project, steps, status):
    project.search(**modes("crash"), command=["job.py", "--timed", steps], metric=None)
    assert [row["status"] for row in project.history()] == [status]


def test_step_times_of_unlike_batches_are_not_compared(project):
    changes = ROWS | {"search": {"micro_batch_size": [4, 1]}, "flags": {"micro_batch_size": "--rows"}}
    assert project.search(**changes, command=["job.py", "--timed", 5], metric=None, predict=False, prune=False) == 1
    assert "4 samples in trial 1 and 1 in trial 2" in project.err and not (project.output / "best").exists()


@pytest.mark.slow
def test_an_apir_script_needs_no_wiring(project):
    (project.folder / "train.py").write_text(APIR_SCRIPT)
    changes = {"command": ["python", "train.py"], "flags": None, "metric": None, "env": {"GLOO_SOCKET_IFNAME": "lo"}}
    search = {"micro_batch_size": [4096, 1024, 256]}
    assert project.search(**changes, batch_size=4096, search=search, limits={"memory": "6MiB"}) == 0
    rows = {row["micro_batch_size"]: row for row in project.history()}
    assert [rows[size]["rule"] for size in ("4096", "1024", "256")] == ["predicted_memory", "", "slower"]
    assert float(rows["1024"]["metric"]) > 0 and 2**20 < int(rows["1024"]["peak_memory"]) < 6 * 2**20
    assert json.loads((project.output / "best/settings.json").read_text())["micro_batch_size"] == 1024
    assert project.search() == 0 and "predicting" not in project.out
    assert json.loads((project.output / "state.json").read_text())["predicted"][0]["capacity"] > 0
