import re
import subprocess
import sys
from pathlib import Path

import pytest

from apir.tune.launch.config import read_config
from apir.tune.launch.job_command import arguments_for, read_flag
from apir.tune.launch.job_config import JobConfig

ROOT = Path(__file__).parents[3]
PLAIN = """\
command: [job.py, --tag, "010", --amp, "no"]
devices_per_node: 2
batch_size: 1000
search:
  tp: auto
  micro_batch_size: [100, 250]
  recompute: [none, full_attn]
  sequence_parallel: false
  own: {lr: [0.001, 0.5], size: 1000}
flags: {lr: --lr, size: --size}
limits: {trials: 10, trial_time: 120, memory: 2000000000}
"""
RESPELLED = """\
command: [job.py, --tag, 010, --amp, no]
devices_per_node: "2"
batch_size: 1e3
search:
  sequence_parallel: No
  tp: Auto
  micro_batch_size: [2.5E+2, 100.0, 100]
  recompute: [Full-Attn, off]
  own: {lr: [1e-3, 0.5], size: 1e3}
flags: {lr: --lr, size: --size}
prune:
objective: Speed
limits: {trials: 010, trial_time: 2 min, memory: 2GB}
"""
AS_JSON = """{"command": ["job.py", "--tag", "010", "--amp", "no"], "devices_per_node": 2, "batch_size": 1e3,
"search": {"tp": "AUTO", "micro_batch_size": [100, 250], "recompute": [null, "full_attn"], "sequence_parallel": false,
"own": {"lr": [1e-3, 0.5], "size": 1e3}}, "flags": {"lr": "--lr", "size": "--size"},
"limits": {"trials": 10, "trial_time": "120s", "memory": 2e9}}"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.YML", PLAIN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.yaml", PLAIN.encode("utf-16")),
        ("a.yaml", RESPELLED.encode()),
        ("a.json", AS_JSON.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
    ids=["windows", "utf-16", "respelled", "json"],
)
def test_a_config_is_the_same_however_it_was_saved(project, name, data):
    found = []
    for path, contents in ((project.folder / "plain.yaml", PLAIN.encode()), (project.folder / name, data)):
        path.write_bytes(contents)
        config = read_config(path)
        found.append(repr([config.identity(), config.policy(), [each.settings for each in config.space.candidates()]]))
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comand": []}, "no key 'comand'; did you mean command?"),
        ({"limits": {"trails": 3}}, "no key 'limits.trails'; did you mean trials?"),
        ({"search": {"tp_degree": 2}}, "no key 'search.tp_degree'; did you mean tp?"),
        ({"search": {"lr": 2}}, "put a setting of your own under own"),
        ({"search": {"recompute": "ful"}}, "did you mean full?"),
        ({"search": {"tp": "1,2"}}, "search.tp is '1,2'; give a whole number, a list"),
        ({"search": {"tp": []}}, "search.tp is []"),
        ({"search": {"micro_batch_size": "auto"}}, "needs batch_size"),
        ({"search": {"own": {"tp": 1}}}, "put it directly under search"),
        ({"search": {"own": {"bucket_mb": -1}}, "flags": None}, "bucket_mb=-1"),
        ({"prune": {"slowr": False}}, "did you mean slower?"),
        ({"flags": {"mod": "--mode"}}, "did you mean mode?"),
        ({"flags": {"mode": {"other": []}}}, "no arguments for the value fine"),
        ({"flags": None}, "search.own.mode would not reach the job"),
        ({"command": "python job.py"}, "a list of arguments"),
        ({"command": ["job.py --x"]}, "each argument as an item"),
        ({"command": ["torchrun", "job.py"]}, "what follows its options"),
        ({"metric": {"pattern": "(", "direction": "max"}}, "no regular expression"),
        ({"metric": {"pattern": "x", "direction": "max"}}, "one group"),
        ({"metric": {"pattern": "(x)"}}, "needs metric.direction"),
        ({"limits": {"memory": "80G"}}, "such as 500MiB or 80GB"),
        ({"trial": {"set": {"a": 1}}}, "job_config.path is needed"),
        ({"job_config": {"path": "tune.json"}}, "give job_config.flag"),
        (
            {"job_config": {"path": "tune.json", "flag": "-c", "keys": {"mode": "devices_per_node.x"}}},
            "no place for 'x'",
        ),
        ({"nodes": 2}, "needs --node-rank"),
        ({"version": 2, "new_key": 1}, "reads version 1"),
        ({"nodes": 0, "batchsize": 1}, "no key 'batchsize'; did you mean batch_size?"),
        ({"limits": {"trials": 1.5}}, "limits.trials is '1.5'; give a whole number from 1 up"),
        ({"limits": {"trial_time": "none"}}, "limits.trial_time is 'none'; give seconds"),
        ({"limits": [1]}, "limits is ['1']; give names with values"),
        ({"predict": "maybe"}, "predict is 'maybe'; give true or false"),
        ({"master": "host:70000"}, "master is 'host:70000'; give the first node's host and a port"),
        ({"command": ["job.py", {"x": None}]}, "command[1] is {'x': None}; give text, in quotes"),
        ({"env": {"A-B": "1"}}, "a key in env is 'A-B'; give the name of an environment variable"),
        ({"final": {"env": {"A": "\0"}}}, "final.env.A is '\\x00'; give text"),
        ({"final": {"set": {"a." * 32 + "a": 1}}}, "at most 32 names"),
        ({"final": {"set": {"a": [[1]]}}}, "final.set.a is [1]; give text, a number"),
        ({"flags": {"mode": {"fine": "--fine"}}}, "flags.mode.fine is '--fine'; give a list of arguments"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(project, changes, message):
    assert project.search(**changes) == 1
    assert message in project.err and project.err.count("\n") == 1 and not project.output.exists()


@pytest.mark.parametrize(
    "changes",
    [{"command": [[]] * 50_000}, {"limits": {f"key{n}": 1 for n in range(20_000)}}, {"x" * 50_000: 1}],
    ids=["list", "keys", "long key"],
)
def test_many_mistakes_give_one_short_line(project, changes):
    assert project.search(**changes) == 1 and len(project.err) < 600


def test_the_command_line_overrides_the_file(project):
    project.write(limits={"trials": 9}, master="first:1")
    config = read_config(project.config, "3", "[::1]:29400")
    assert (config.limits.trials, config.master) == (3, ("::1", 29400))
    assert project.search("--max-trials", "0") == 1 and "error: --max-trials is '0'" in project.err


@pytest.mark.slow
def test_only_the_command_needs_pydantic():
    lines = [
        "import sys; sys.modules['pydantic'] = None",
        "import apir, apir.engine.engine, apir_tools.tune",
        "from apir.tune.search import SearchSpace, TrialSearch",
        "print(TrialSearch(SearchSpace({'tp': 'auto'}, 2)).result().counts())",
        "sys.exit(apir_tools.tune.main(['search', 'tune.yaml']))",
    ]
    done = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert done.stdout == "2 candidates: 2 not tried\n" and "search needs pydantic: pip install" in done.stderr


@pytest.mark.parametrize(
    ("flag", "value", "wanted"),
    [
        ("--tp", 2, ["--tp", "2"]),
        ("model.tp={}", 2, ["model.tp=2"]),
        ("--sp", True, ["--sp"]),
        ("--sp", False, []),
        (["--sp", "{}"], False, ["--sp", "false"]),
        ({"off": [], "full": ["--checkpoint", "all"]}, None, []),
        ({"a": ["--small"], "A": ["--large"]}, "A", ["--large"]),
        ({"off": [], "full": ["--checkpoint", "all"]}, "full", ["--checkpoint", "all"]),
    ],
)
def test_flags(flag, value, wanted):
    assert arguments_for(read_flag("flag", flag, [value]), value) == wanted


def test_quoted_values_stay_text(project):
    (path := project.folder / "tune.yaml").write_text(
        "{command: [job.py], flags: {run: --run}, search: {own: {run: ['12e3', 12e3, 2030-01-31]}}}"
    )
    assert [each.settings["run"] for each in read_config(path).space.candidates()] == ["12e3", 12000, "2030-01-31"]


@pytest.mark.parametrize(("apir", "warns"), [("auto", True), (False, False), (True, False)])
def test_a_fixed_setting_that_may_not_reach_the_job(project, apir, warns):
    assert project.search("--dry-run", search={"tp": 1, "recompute": "full"}, flags=None, apir=apir) == 0
    assert ("gives the job recompute=full;" in project.err) == warns


def test_a_copy_of_yaml_keeps_what_is_not_set(tmp_path):
    lines = ["lr: 1e-3", "tag: '1e3'", "mode: 010", "amp: on", "data: !include 'data.yaml'"]
    shared = ["base: &base {size: {rows: 1}}", "train: {<<: *base}", "valid: *base"]
    (path := tmp_path / "job.yaml").write_text("\n".join(lines + shared))
    copy = JobConfig(path).with_values({"train.size.rows": 4, "decay": 1e-5})
    assert copy.splitlines()[:5] == lines and "decay: 1.0e-05" in copy
    assert (copy.count("rows: 1"), copy.count("rows: 4")) == (1, 1) and "valid: *id001" in copy


def test_the_example_from_another_folder(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.config = ROOT / "examples/tune.yaml"
    assert project.search("--dry-run") == 0 and not project.output.exists()
    assert "24 candidates: 24 not tried" in project.out and "fsdp=2 zero_stage=3 micro_batch_size=4" in project.out


def test_the_manuals_configs(project):
    blocks = re.findall(r"^```yaml\n(.*?)^```", (ROOT / "docs/search.md").read_text(), re.MULTILINE | re.DOTALL)
    (project.folder / "train.py").touch()
    (project.folder / "train.yaml").write_text("{parallel: {tp: 1}, data: {rows: 1}, max_steps: 1, save: true}")
    project.config = project.folder / "tune.yaml"
    for block in blocks:
        project.config.write_text(block)
        assert (project.search("--dry-run"), project.err) == (0, "")
    assert len(blocks) == 2
