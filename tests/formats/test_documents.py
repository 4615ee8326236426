"""Files as people type them, through every door that takes one."""

import pytest

import apir
from apir.tune.job.settings import Settings, current_settings
from apir.tune.launch.config import read_config
from apir.tune.launch.runner import settings_of
from apir_tools.tune import main

PLAN = """\
mesh: {dp: 2.0, tp: "1"}
strategy:
step_time: 1e-3
peak_memory: 2E9
traffic: 1_000
is_rough: no
cluster: {devices: 010, memory: 80GB, flops: 4e14, bandwidth: 300 GB/s, latency: 2us, network_bandwidth: none,
  traits: {op_overhead: 1e-5, is_cpu: Yes, speeds: {torch.float32: 5e-1}}}
"""


@pytest.fixture
def typed(tmp_path):
    def write(text, name="file.yaml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("timeout: 1e3\nrecompute: none", {"timeout": 1000}),
        ("timeout: 10min\nbucket_mb: 512KiB", {"timeout": 600, "bucket_mb": 0.5}),
        (
            "microbatches: 010\nzero_stage: '2'\nvirtual_stages: 1.0",
            {"microbatches": 10, "zero_stage": 2, "virtual_stages": 1},
        ),
        ("recompute: off\ndevice: None\nstages: NONE\nshard:\nrng:\nautotune: no", {}),
        (
            "recompute: Full-Attn\nschedule: GPipe\ncheck: YES",
            {"recompute": "full_attn", "schedule": "gpipe", "check": True},
        ),
        ("stages: [2, 1.10, no]", {"stages": ["2", "1.10", "no"]}),
        ("shard: {0.weight: [tp, None], b: [none, ~]}", {"shard": {"0.weight": ["tp", None], "b": [None, None]}}),
        (
            "shard: &a {w: &b [tp]}\ninputs: {<<: *a, x: *b}",
            {"shard": {"w": ["tp"]}, "inputs": {"w": ["tp"], "x": ["tp"]}},
        ),
    ],
)
def test_a_strategy(typed, text, options):
    assert apir.Strategy.load(typed(text)) == apir.Strategy(**options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("microbatches: 1:30", "microbatches='1:30'"),
        ("microbatches: 2.5", "whole number"),
        ("zero_stage: none", "1, 2 or 3"),
        ("timeout: off", "positive number"),
        ("check: !!bool maybe", "True or False"),
        ("shard: {*.weight: [tp]}", "needs quotes"),
    ],
)
def test_what_is_unclear_is_refused(typed, text, words):
    with pytest.raises(apir.Error, match=words):
        apir.Strategy.load(typed(text))


def test_a_plan_and_its_cluster(typed):
    plan = apir.Plan.load(typed(PLAN))
    assert (plan.mesh, plan.strategy, plan.is_rough) == (apir.Mesh(dp=2, tp=1), apir.Strategy(), False)
    assert (plan.step_time, plan.peak_memory, plan.traffic) == (0.001, 2 * 10**9, 1000)
    cluster, traits = plan.cluster, plan.cluster.traits
    assert (cluster.devices, cluster.memory, cluster.network_bandwidth, cluster.latency) == (10, 8e10, 3e11, 2e-6)
    assert (traits.op_overhead, traits.is_cpu, traits.speeds) == (1e-5, True, {"torch.float32": 0.5})


def test_settings(typed, monkeypatch):
    path = typed("mesh: {dp: 2}\nmicro_batch_size: 1e1\noptions: {recompute: none, bucket_mb: 1e2, stages: [1]}")
    monkeypatch.setenv("APIR_SETTINGS", str(path))
    assert current_settings() == Settings({"dp": 2}, {"recompute": None, "bucket_mb": 100, "stages": ["1"]}, 10)


def test_a_search(typed):
    own = "search: {own: {bucket_mb: none, ratio: [1:2, 010, on]}}\nflags: {ratio: --ratio}"
    config = read_config(typed(f"command: [job]\ndevices_per_node: 1\nlimits: {{memory: None}}\ntrial: none\n{own}"))
    assert [each.settings["ratio"] for each in config.space.candidates()] == ["1:2", 10, True]
    assert config.limits.memory is None
    assert settings_of(config, config.space.candidates()[0]).options == {"bucket_mb": None}


def nested(first, each):
    return "\n".join([f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} " + each.replace("*", f"*a{i}") for i in range(40))])


@pytest.mark.parametrize(
    "text",
    [nested("[x]", "[*, *]"), nested("{x: 1}", "{<<: [*, *]}"), nested("x", "{* : *}"), "stages: &a [*a]"],
    ids=["lists", "merges", "keys", "circle"],
)
def test_aliases_that_spell_out_too_much(typed, capsys, text):
    path = typed(text)
    for load in (apir.Strategy.load, apir.Plan.load, read_config):
        with pytest.raises(apir.Error, match=r"line \d+: with its aliases"):
            load(path)
    config = typed("command: [job, file.yaml]\nbatch_size: 1\njob_config: {path: file.yaml}", "tune.yaml")
    assert main(["search", str(config), "--dry-run"]) == 1 and "with its aliases" in capsys.readouterr().err
