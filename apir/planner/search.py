"""Giving the best few candidates their exact cost, and choosing among them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from apir.cost.cluster import Cluster
from apir.cost.step import estimate
from apir.cost.units import bytes_text
from apir.errors import Error
from apir.ir.mesh import Mesh
from apir.planner.kinds import Kinds
from apir.planner.plan import Plan
from apir.planner.ranking import Candidate, Ranking
from apir.planner.space import Space
from apir.planner.subject import Subject
from apir.strategy import Strategy

RUNNERS_UP = 5
OPS_COSTED = 10_000
"""Candidates get the exact cost until about this many ops have been through the passes, within these limits."""
FEWEST_COSTED, MOST_COSTED = 4, 24
DOUBT = 1.15
"""How far the rough figures may be off."""


class Search:
    def __init__(self, subject: Subject, space: Space, strategy: Strategy, cluster: Cluster, mesh: Mesh | None) -> None:
        self._subject, self._strategy, self._cluster, self._is_free = subject, strategy, cluster, mesh is None
        self._budget = min(max(OPS_COSTED // (len(subject.function.ops) + 1), FEWEST_COSTED), MOST_COSTED)
        # A mesh gets as many tries whether it is given or not, so that giving one never finds a faster plan on it.
        self._tries_per_mesh = max(self._budget // 4, 1)
        self._kinds = Kinds(subject, space, strategy, cluster, mesh)
        self.ranking = Ranking(self._kinds, space, strategy, cluster, DOUBT)
        self._leanest: Plan | None = None
        self._levels = space.levels(self._kinds.trains)

    def best(self) -> Plan:
        best: tuple[Plan, Candidate] | None = None
        fitting: list[Plan] = []
        patience = self._budget if self._tries_per_mesh > 1 else 1
        tries = Counter[Mesh]()
        candidates, waiting = iter(self.ranking), list[Candidate]()
        for candidate in candidates:
            if best and (len(fitting) >= self._budget or candidate.rough.step_time > DOUBT * best[1].rough.step_time):
                waiting.append(candidate)
                break
            if (plan := self.exact(candidate)) is None:
                self.ranking.closed.add(candidate.mesh)
                continue
            if plan.peak_memory > self._cluster.memory:
                if (patience := patience - 1) <= 0:
                    self.ranking.distrust(plan.peak_memory / max(candidate.rough.peak_memory, 1))
                candidate.offer_leaner()
                continue
            fitting.append(dataclasses.replace(plan, module=None))
            if best is None or plan.step_time < best[0].step_time:
                best = plan, candidate
            tries[candidate.mesh] += 1
            if tries[candidate.mesh] >= self._tries_per_mesh and self._is_free:
                self.ranking.closed.add(candidate.mesh)
            elif tries[candidate.mesh] >= self._tries_per_mesh:
                break
        if best is None:
            return self._last_resort()
        others = [plan for plan in sorted(fitting, key=lambda plan: plan.step_time) if plan != best[0]]
        return dataclasses.replace(best[0], runners_up=self._runners_up(*best, others, chain(waiting, candidates)))

    def exact(self, candidate: Candidate) -> Plan | None:
        """None if the passes refuse it."""
        strategy = candidate.strategy(self._strategy)
        try:
            module = self._subject.compiled(candidate.mesh, strategy)
            cost = estimate(module, self._cluster)
        except Error as error:
            self._kinds.errors.append(error)
            return None
        figures = cost.step_time, cost.peak_memory, cost.traffic
        plan = Plan(candidate.mesh, strategy, *figures, self._cluster, module=module, title=self._subject.title)
        if self._leanest is None or plan.peak_memory < self._leanest.peak_memory:
            self._leanest = plan
        return plan

    def _runners_up(self, best: Plan, its: Candidate, exact: list[Plan], rest: Iterator[Candidate]) -> tuple[Plan, ...]:
        """One for each mesh, unless the mesh is given. Rough figures are scaled by the error in those of the best."""
        found: list[Plan] = []

        def add(plan: Plan) -> None:
            if not self._is_free or all(plan.mesh != each.mesh for each in (best, *found)):
                found.append(plan)
            self.ranking.closed.update([plan.mesh] if self._is_free else ())

        for plan in exact:
            add(plan)
        self.ranking.closed.update([best.mesh] if self._is_free else ())
        while len(found) < RUNNERS_UP and (candidate := next(rest, None)) is not None:
            rough, strategy = candidate.rough, candidate.strategy(self._strategy)
            seconds = best.step_time * max(rough.step_time / its.rough.step_time, 1)
            if rough.peak_memory <= self._cluster.memory:
                figures = seconds, round(rough.peak_memory), round(rough.traffic)
                add(Plan(candidate.mesh, strategy, *figures, self._cluster, is_rough=True))
        return tuple(sorted(found, key=lambda plan: plan.step_time)[:RUNNERS_UP])

    def _last_resort(self) -> Plan:
        """The leanest candidates may fit after all. If not, they say how much is missing."""
        for candidate in sorted(self.ranking.leanest.values(), key=lambda each: each.rough.peak_memory)[
            : self._tries_per_mesh
        ]:
            plan = self.exact(candidate)
            # Under ZeRO 3 a replay holds gathered weights, which may outweigh the activations of a small micro-batch.
            replays_gathers = candidate.mesh.get("fsdp", 1) > 1 and candidate.options["recompute"] != self._levels[0]
            if plan and plan.peak_memory > self._cluster.memory and replays_gathers and self._tries_per_mesh > 1:
                self.exact(candidate._replace(options={**candidate.options, "recompute": self._levels[0]}))
        if (plan := self._leanest) is None:
            raise self._kinds.errors[0] if self._kinds.errors else Error("no mesh suits the options that were given")
        if plan.peak_memory <= self._cluster.memory:
            return plan
        raise OutOfMemory(
            f"no plan fits in {bytes_text(self._cluster.memory)} of memory for each device: the best needs "
            f"{bytes_text(plan.peak_memory)} ({plan.peak_memory} bytes), with {plan.summary()}. "
            "Use more devices, a smaller batch or a narrower dtype"
        )


class OutOfMemory(Error):
    pass
