"""Why a candidate need not be tried: from its settings, from its prediction, or from the trials so far."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from apir.cost.units import bytes_text
from apir.formats import values
from apir.tune.search.records import OUT_OF_MEMORY, Limits, Objective, Record
from apir.tune.search.space import Candidate, SearchSpace

RULES = ("shapes", "tp_across_nodes", "needless_pp", "duplicates", "predicted_memory", "more_memory", "slower")


def switches(given: Mapping[str, Any] | bool | str | None = None) -> frozenset[str]:
    """The rules that are on. One that is not named is."""
    if not isinstance(given, Mapping | None):
        return frozenset(RULES if values.truth("prune", given) else ())
    named = values.table("prune", given, RULES)
    return frozenset(rule for rule in RULES if values.truth(f"prune.{rule}", named.get(rule, True)))


def by_settings(space: SearchSpace, enabled: Collection[str]) -> list[Record]:
    """A record for each candidate."""
    shaped = [(each, _bad_shape(each, space) if "shapes" in enabled else "") for each in space.candidates()]
    fullest: dict[tuple[int, ...], int] = {}
    for each in (each for each, flaw in shaped if not flaw):
        fullest[_axes(each)] = max(fullest.get(_axes(each), 0), each.microbatches or 0)
    records = []
    for each, flaw in shaped:
        rule = reason = ""
        if each.ranks != space.devices:
            # No switch would let this one start.
            rule, reason = "shapes", f"the mesh has {each.ranks} ranks, but there are {space.devices} devices"
        elif flaw:
            rule, reason = "shapes", flaw
        elif "tp_across_nodes" in enabled and space.devices_per_node % each.tp:
            rule, reason = "tp_across_nodes", f"tp={each.tp} would cross nodes of {space.devices_per_node} devices"
        elif "needless_pp" in enabled and (each.microbatches or each.pp) < each.pp <= fullest[_axes(each)]:
            rule, reason = "needless_pp", f"too few micro-batches ({each.microbatches}) to keep {each.pp} stages busy"
        records.append(Record(each, rule=rule, reason=reason))
    return records


def by_prediction(records: Sequence[Record], enabled: Collection[str]) -> list[Record]:
    """For the records that were predicted together."""
    found = []
    for record in records:
        if "shapes" in enabled and record.prediction.invalid:
            record = dataclasses.replace(record, rule="shapes", reason=record.prediction.invalid)
        elif "duplicates" in enabled and (index := record.prediction.same_as) is not None:
            reason = f"the same program as {records[index].candidate}"
            record = dataclasses.replace(record, rule="duplicates", reason=reason)
        found.append(record)
    return found


class Evidence:
    """What the trials so far rule out. A later trial can bring a candidate back, by correcting the predictions."""

    def __init__(
        self,
        tried: Sequence[Record],
        space: SearchSpace,
        objective: Objective,
        limits: Limits,
        enabled: Collection[str],
    ) -> None:
        self._enabled, self._limit = enabled, limits.memory
        self._nodes = space.devices // space.devices_per_node
        self._too_large = [each for each in tried if each.status == OUT_OF_MEMORY]
        ranked = objective.ranked(tried)
        # What is slower than one of these is not among the fastest few.
        self._to_beat = ranked[objective.places - 1 :]
        pairs = [(each.peak_memory, each.prediction.peak_memory) for each in ranked]
        self._correction = min([real / guess for real, guess in pairs if real and guess], default=1.0)

    def judge(self, record: Record) -> Record:
        rules = {
            "predicted_memory": self._predicted_memory,
            "more_memory": self._more_memory,
            "slower": self._slower,
            "needless_pp": self._needless_pp,
        }
        for rule, reason_for in rules.items():
            if rule in self._enabled and (reason := reason_for(record)):
                return dataclasses.replace(record, rule=rule, reason=reason)
        return record

    def _predicted_memory(self, record: Record) -> str:
        needed, budget = (record.prediction.peak_memory or 0) * self._correction, memory_budget(record, self._limit)
        if budget is None or needed <= budget * record.prediction.margin:
            return ""
        return f"predicted to need {bytes_text(needed)} of {bytes_text(budget)}"

    def _more_memory(self, record: Record) -> str:
        for other in self._too_large:
            ratio = _ratio(record.prediction.peak_memory, other.prediction.peak_memory)
            is_sure = not _may_gather_twice(record.candidate, other.candidate) if ratio is None else ratio >= 1
            is_larger = is_sure and _holds_more(record.candidate, other.candidate)
            is_far_larger = (ratio or 0) > record.prediction.margin
            if is_larger or (is_far_larger and record.candidate.extras == other.candidate.extras):
                return f"needs more memory than trial {other.number}, which ran out"
        return ""

    def _slower(self, record: Record) -> str:
        for other in self._to_beat:
            if (cause := _more_work(record.candidate, other.candidate)) and not _seems_faster(record, other):
                return f"slower than trial {other.number}, which fit: {cause}"
        return ""

    def _needless_pp(self, record: Record) -> str:
        """A pipeline saves memory, and traffic between nodes. Here it is needed for neither."""
        this = record.candidate
        for other in self._to_beat if this.pp > self._nodes else ():
            that = other.candidate
            is_alike = (this.tp, this.sp, this.ep, this.extras) == (that.tp, that.sp, that.ep, that.extras)
            is_easy = that.level <= this.level and (that.micro_batch_size or 0) >= (this.micro_batch_size or 0)
            has_no_pipeline = that.pp == 1 and that.fsdp <= this.fsdp
            if is_alike and is_easy and has_no_pipeline and not _seems_faster(record, other):
                return f"trial {other.number} fit without a pipeline"
        return ""


def memory_budget(record: Record, limit: float | None) -> float | None:
    return min(filter(None, (limit, record.prediction.capacity)), default=None)


def _axes(candidate: Candidate) -> tuple[int, ...]:
    return candidate.dp, candidate.fsdp, candidate.tp, candidate.pp, candidate.sp, candidate.ep


def _ratio(this: float | None, that: float | None) -> float | None:
    return this / that if this and that else None


def _seems_faster(this: Record, that: Record) -> bool:
    """A rule of thumb gives way to the cost model."""
    return (_ratio(this.prediction.step_time, that.prediction.step_time) or 1) < 1


def _bad_shape(candidate: Candidate, space: SearchSpace) -> str:
    c, sizes = candidate, space.model | ({"batch_size": space.batch_size} if space.batch_size else {})
    parts = {
        "batch_size": (c.data_size * (c.micro_batch_size or 1), "data ranks times micro_batch_size"),
        "layers": (c.pp * c.virtual_stages, "pp times virtual_stages"),
        **dict.fromkeys(("heads", "kv_heads", "hidden_size", "vocab_size"), (c.tp, "tp")),
        "sequence_length": (c.sp * (c.tp if c.sequence_parallel else 1), "the ranks that split it"),
    }
    for name, (count, what) in parts.items():
        if sizes.get(name, 0) % count:
            return f"{name}={sizes[name]} is no multiple of {count} ({what})"
    return ""


def _holds_more(this: Candidate, that: Candidate) -> bool:
    """Whether no setting of `this` saves memory that `that` does not save too."""
    return (
        (this.tp, this.pp, this.sp, this.ep, this.virtual_stages, this.extras)
        == (that.tp, that.pp, that.sp, that.ep, that.virtual_stages, that.extras)
        and (this.micro_batch_size or 0) >= (that.micro_batch_size or 0)
        and this.level <= that.level
        and this.sequence_parallel <= that.sequence_parallel
        and this.fsdp <= that.fsdp
        and (this.zero_stage <= that.zero_stage or this.fsdp == 1 < that.fsdp)
    )


def _may_gather_twice(this: Candidate, that: Candidate) -> bool:
    """Under ZeRO stage 3, recomputing holds more gathered weights, which can outweigh a small batch's activations."""
    return that.fsdp > 1 and that.zero_stage == 3 and this.level < that.level


def _more_work(this: Candidate, that: Candidate) -> str:
    if (_axes(this), this.virtual_stages, this.zero_stage, this.sequence_parallel, this.extras) != (
        (_axes(that), that.virtual_stages, that.zero_stage, that.sequence_parallel, that.extras)
    ):
        return ""
    fewer_samples = (that.micro_batch_size or 0) - (this.micro_batch_size or 0)
    # In a pipeline, smaller micro-batches shorten the idle time.
    if this.level < that.level or fewer_samples < 0 or (fewer_samples and this.pp > 1):
        return ""
    causes = ["more recomputation"] * (this.level > that.level) + ["smaller micro-batches"] * bool(fewer_samples)
    return " and ".join(causes)
