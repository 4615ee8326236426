import itertools
import math
import random

import pytest

from apir.tune.online.settings import Gradient, Model, Setting, buckets_of
from apir.tune.online.tuner import REPORTS_TO_TAKE_OVER, Tuner

GRADIENTS = tuple(Gradient(f"g{n}", 2 ** (8 + n // 3), ("f32", "f16", "bf16")[n % 3]) for n in range(48))
MODEL = Model(GRADIENTS, Setting())


def peak_at(power, hierarchy=1.0):
    def speed(setting):
        return (hierarchy if setting.is_hierarchical_reduce else 1) / (1 + abs(math.log2(setting[0]) - power) / 4)

    return speed


def tuned(speed, model=MODEL, seed=0, noise=0.0, drifts=False):
    """With `drifts` the machine starts cold, and then gets faster and slower by a fifth."""
    tuner, rng = Tuner(model), random.Random(seed)
    for step in range(120):
        setting, is_final = tuner.ask("", 0, step)
        if is_final:
            return setting
        machine = (0.1 if step < 2 else 1 + 0.2 * math.sin(seed + step / 15)) if drifts else 1
        tuner.report("", step, setting, speed(setting) * machine * rng.lognormvariate(0, noise))
    raise AssertionError("it does not end")


@pytest.mark.parametrize(("power", "hierarchy"), [(11, 0.9), (15, 1.1), (19, 0.9), (22, 1.1)])
def test_it_finds_the_peak(power, hierarchy):
    assert tuned(peak_at(power, hierarchy)) == Setting(2**power, hierarchy > 1)


@pytest.mark.parametrize("seed", range(4))
def test_through_noise_and_drift(seed):
    speed = peak_at(16, 0.8)
    assert speed(tuned(speed, seed=seed, noise=0.03, drifts=True)) == 1


@pytest.mark.parametrize("seed", range(12))
def test_noise_and_drift_alone_leave_the_default(seed):
    few = Model(GRADIENTS[:15], Setting(3000), tunes_hierarchy=False)
    assert tuned(lambda _: 1, few, seed, noise=0.05, drifts=True) == few.default


@pytest.mark.parametrize(("factor", "stays"), [(1.01, True), (1.05, False)])
def test_a_gain_must_be_worth_having(factor, stays):
    model = Model(GRADIENTS[:6], Setting())
    assert (tuned(lambda setting: 1 if setting == model.default else factor, model) == model.default) == stays


def test_scores_may_be_negative_or_zero():
    model = Model(GRADIENTS[:15], Setting(), tunes_hierarchy=False)
    assert tuned(lambda setting: -abs(setting.bucket_size - 4096), model) == Setting(4096)
    assert tuned(lambda _: 0, model) == model.default


def test_the_sizes_begin_at_the_smallest_gradient():
    def sizes(*counts):
        gradients = tuple(Gradient(f"g{n}", count, "u8") for n, count in enumerate(counts))
        return [each.bucket_size for each in Model(gradients, Setting(), tunes_hierarchy=False).candidates(gradients)]

    assert sizes(2**20 + 1, 2**21, 2**21) == [2**20, 2**21, Setting().bucket_size]
    assert sizes(2**40, 2**40) == sizes(0, 0) == [Setting().bucket_size]


def test_buckets_keep_the_order_and_one_dtype_and_group():
    rng = random.Random(0)
    for _ in range(50):
        gradients = [each._replace(group=rng.randrange(2)) for each in rng.sample(GRADIENTS, 20)]
        buckets = buckets_of(gradients, size := 2 ** rng.randrange(8, 28))
        assert sorted(itertools.chain(*buckets)) == sorted(gradients)
        for bucket in buckets:
            assert len({(each.dtype, each.group) for each in bucket}) == 1
            assert bucket == sorted(bucket, key=gradients.index) and sum(each.nbytes for each in bucket[:-1]) < size


def test_ranks_get_one_answer_for_an_iteration():
    tuner, seen = Tuner(Model(GRADIENTS[:15], Setting())), set()
    for step in range(20):
        first = tuner.ask("", 1, step)
        tuner.report("", step, first.setting, 1.0)
        assert tuner.ask("", 0, step) == tuner.ask("", 1, step) == first
        seen.add(first)
    assert len(seen) > 4


def test_only_one_job_is_measured_until_it_falls_silent():
    tuner = Tuner(MODEL)
    tuner.register("first")
    tuner.register("second")
    for step in range(6):
        tuner.report("first", step, tuner.advice.setting, 1000.0)
        tuner.report("second", step, Setting(7), 1000.0) if step == 3 else None
        tuner.report("second", step, tuner.advice.setting, 1.0)
        tuner.report("second", step, tuner.advice.setting, 1000.0)
    assert [speed for _, speed in tuner.searched[0]] == [1.0] * 3
    for step in range(REPORTS_TO_TAKE_OVER + 5):
        tuner.report("first", 6 + step, tuner.advice.setting, 1000.0)
    assert [speed for _, speed in tuner.searched[1]] == [1000.0] * 3


def test_the_order_may_come_in_parts_or_anew():
    tuner = Tuner(Model(GRADIENTS[:4], Setting()))
    for step, (names, expected) in enumerate([("2", "2013"), ("3 9 2 3", "2301"), ("1 0 3 2", "1032")]):
        tuner.note_order([f"g{each}" for each in names.split()])
        tuner.ask("", 0, step)
        assert "".join(each.name[1] for each in tuner.ordered) == expected
