import csv
import math
import random

import pytest

import apir
from apir.tune.search.loop import TrialSearch
from apir.tune.search.pruning import RULES, switches
from apir.tune.search.records import CRASHED, OK, OUT_OF_MEMORY, Limits, Objective, Outcome, Prediction
from apir.tune.search.space import EVERYTHING, SearchSpace

TWO = {"dp": "auto", "fsdp": "auto", "tp": "auto", "zero_stage": [2, 3]}
TWO |= {"micro_batch_size": [8, 4, 2, 1], "recompute": [None, "full"]}


def reasons(result):
    return {str(each.candidate): (each.rule, each.reason) for each in result.pruned}


def fits(number, candidate):
    return Outcome(OK, 1 + number / 100, seconds=10)


def test_auto_fills_the_devices_and_the_batch():
    candidates = SearchSpace(EVERYTHING, 4, 8).candidates()
    assert len(set(candidates)) == len(candidates) and len({each.mesh for each in candidates}) == 10
    assert {(c.mesh.size, c.microbatches * c.micro_batch_size * c.data_size) for c in candidates} == {(4, 8)}
    assert not any((c.sequence_parallel and c.tp == 1) or (c.virtual_stages > c.pp == 1) for c in candidates)
    for each in candidates[::20]:
        apir.Strategy(**each.options)
    assert len(SearchSpace(EVERYTHING, 1, 8).candidates()) == 4 * 4


def test_too_many_candidates_are_refused():
    with pytest.raises(apir.Error, match="more than 50000"):
        SearchSpace({"own": {name: range(100) for name in "abcdefg"}}, 1)


@pytest.mark.parametrize(
    ("space", "rule", "pruned"),
    [
        (SearchSpace({"micro_batch_size": [2, 3]}, 2, 8), "shapes", "dp=2 micro_batch_size=3"),
        (SearchSpace({"tp": [1, 2]}, 2, model={"heads": 3}), "shapes", "tp=2"),
        (SearchSpace({"pp": 2, "virtual_stages": [1, 2]}, 2, model={"layers": 6}), "shapes", "pp=2 virtual_stages=2"),
        (SearchSpace({"tp": "auto"}, 4, devices_per_node=2), "tp_across_nodes", "tp=4"),
        (SearchSpace({"pp": 2, "micro_batch_size": [4, 1]}, 2, 4), "needless_pp", "pp=2 micro_batch_size=4"),
        (SearchSpace({"pp": "auto"}, 2), "needless_pp", "pp=2"),
        (SearchSpace({"recompute": [None, "full"]}, 1), "slower", "dp=1 recompute=full"),
        (SearchSpace({"micro_batch_size": "auto"}, 1, 2), "slower", "dp=1 micro_batch_size=1"),
    ],
)
def test_each_rule_has_a_reason_and_a_switch(space, rule, pruned):
    found = reasons(TrialSearch(space).run(fits))
    assert found[pruned][0] == rule and found[pruned][1]
    off = dict.fromkeys(RULES, False) if rule == "shapes" else {rule: "off"}
    assert pruned not in reasons(TrialSearch(space, prune=switches(off)).run(fits))


def test_a_mesh_of_the_wrong_size_never_starts():
    result = TrialSearch(SearchSpace({"dp": [1, 2], "tp": [1, 2]}, 2), prune=()).run(fits)
    assert set(reasons(result)) == {"dp=1", "dp=2 tp=2"} and len(result.tried) == 2
    with pytest.raises(apir.Error, match="3 ranks, but there are 2"):
        TrialSearch(SearchSpace({"tp": 3}, 2))


def test_what_needs_more_than_one_that_ran_out_is_pruned():
    space = SearchSpace({"micro_batch_size": [4, 2, 1], "own": {"amp": [False, True]}}, 1, 4)
    search = TrialSearch(space)
    search.record(1, space.candidates()[2], Outcome(OUT_OF_MEMORY))
    assert reasons(search.result()) == {
        "dp=1 micro_batch_size=4 amp=false": ("more_memory", "needs more memory than trial 1, which ran out")
    }
    search.record(1, space.candidates()[2], Outcome(CRASHED))
    assert not search.result().pruned


@pytest.mark.parametrize(("stage", "pruned"), [(2, 1), (3, 0)])
def test_recomputing_may_need_more_memory_under_zero_3(stage, pruned):
    search = TrialSearch(space := SearchSpace({"fsdp": 2, "zero_stage": stage, "recompute": [None, "full"]}, 2))
    search.record(1, space.candidates()[1], Outcome(OUT_OF_MEMORY))
    assert len(search.result().pruned) == pruned


def test_predictions_prune_until_a_trial_corrects_them():
    def predict(candidates):
        return [Prediction(1, 150), Prediction(2, 90), Prediction(invalid="no"), Prediction(2, 90, same_as=1)]

    search = TrialSearch(SearchSpace({"own": {"x": [0, 1, 2, 3]}}, 1), limits=Limits(memory=100), predict=predict)
    assert [each.rule for each in search.result().pruned] == ["predicted_memory", "shapes", "duplicates"]
    result = search.run(lambda number, c: Outcome(OK, 1 + c.settings["x"], [75, 45][c.settings["x"]]))
    assert [each.candidate.settings["x"] for each in result.tried] == [1, 0] and result.best.number == 2


@pytest.mark.parametrize(("is_rough", "pruned"), [(False, 2), (True, 1)])
def test_rough_memory_prunes_only_what_is_far_too_large(is_rough, pruned):
    figures = [Prediction(1, size, is_rough=is_rough) for size in (105, 130, 150)]
    search = TrialSearch(space := SearchSpace({"tp": "auto"}, 4), limits=Limits(memory=100), predict=lambda _: figures)
    assert len(search.result().pruned) == pruned
    search.record(1, space.candidates()[0], Outcome(OUT_OF_MEMORY))
    assert len(search.result().pruned) == pruned


@pytest.mark.parametrize(("limits", "count"), [(Limits(trials=3), 3), (Limits(total_seconds=35), 4)])
def test_limits(limits, count):
    assert len(TrialSearch(SearchSpace({"own": {"x": range(9)}}, 1), limits=limits).run(fits).tried) == count


def test_pruning_keeps_the_fastest_few_for_the_memory_objective():
    def trial(number, c):
        return Outcome(OK, 100 * c.micro_batch_size, c.micro_batch_size)

    result = TrialSearch(SearchSpace({"micro_batch_size": "auto"}, 1, 32), Objective("memory", "max", fastest=3)).run(
        trial
    )
    assert result.best.candidate.micro_batch_size == 8 and len(result.tried) < 6


def machine(seed):
    """Time and memory by formulas that the search does not know, and predictions that are off."""
    draw = random.Random(seed)
    tp, fsdp, launch, state = (
        draw.uniform(1, 1.4),
        draw.uniform(0.95, 1.15),
        draw.uniform(0.01, 0.05),
        draw.uniform(4, 9),
    )

    def truth(c):
        time = (1.3 if c.recompute else 1) * tp ** (c.tp - 1) * fsdp ** (c.fsdp - 1)
        time *= 1 + launch * c.microbatches * (1.5 if c.zero_stage == 3 else 1)
        held = state / c.tp * (1 if c.fsdp == 1 else 0.65 if c.zero_stage == 2 else 0.5)
        return time, held + c.micro_batch_size * (0.4 if c.recompute else 1) / c.tp**0.7

    def predict(candidates):
        error = {mesh: draw.gauss(0, 0.07) for mesh in ("dp=2", "fsdp=2", "tp=2")}
        times = [truth(c)[0] * math.exp(error[str(c.mesh)] + draw.gauss(0, 0.02)) for c in candidates]
        return [Prediction(time, truth(c)[1] * draw.uniform(0.98, 1.02)) for time, c in zip(times, candidates)]

    return truth, predict


@pytest.mark.parametrize(("predicts", "trials", "least"), [(True, 8, 12), (False, 8, 10)])
def test_a_quarter_of_the_trials_comes_within_5_percent(predicts, trials, least):
    space, hits = SearchSpace(TWO, 2, 16), 0
    assert len(space.candidates()) == 4 * trials
    for seed in range(12):
        truth, predict = machine(seed)
        limit = sorted(truth(c)[1] for c in space.candidates())[10 + seed]

        def trial(number, c, truth=truth, limit=limit):
            return Outcome(OK, *truth(c)) if truth(c)[1] <= limit else Outcome(OUT_OF_MEMORY)

        result = TrialSearch(space, limits=Limits(trials, memory=limit), predict=predict if predicts else None).run(
            trial
        )
        hits += result.best.metric <= 1.05 * min(trial(0, c).metric or math.inf for c in space.candidates())
    assert hits >= least


def test_text_stays_text_in_the_files(tmp_path):
    texts = ["=1+1", " @x", "-y", 'a,"b"\nc', "<script>alert(1)</script>"]
    space = SearchSpace({"own": {"status": texts, "+x": -1}}, 1)
    TrialSearch(space, Objective(name="<i>"), output=tmp_path).run(lambda n, c: Outcome(OK, -n, n, detail="=cmd|x"))
    with (tmp_path / "history.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["own.status"] for row in rows} == {"'=1+1", "' @x", "'-y", *texts[3:]}
    assert {(row["status"], row["'+x"], row["reason"]) for row in rows} == {("ok", "-1", "'=cmd|x")}
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "<i> " not in page and page.count('class="dot ') == 2 * len(texts)
