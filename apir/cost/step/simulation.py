"""One training step of a module whose pipeline is split: forward, backward and the optimizer's update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from operator import add
from typing import NamedTuple

from apir.analysis.dependence import role_of
from apir.analysis.gradients import is_absent, training_tangents
from apir.cost.cluster import Cluster
from apir.cost.ops import OPTIMIZER_STATES, shard_of
from apir.cost.step.events import Communications, EventKind, EventLog
from apir.cost.step.interpreter import OpEffects, StageInterpreter
from apir.cost.step.records import Communication, Estimate, Levels, Resting, Span, StageEstimate
from apir.errors import Error
from apir.ir.graph import Function, Value
from apir.ir.interface import Role
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module
from apir.schedule.schedule import parse_schedule
from apir.schedule.simulator import Simulator, Task, barrier
from apir.schedule.steps import BACKWARD, FORWARD, PHASES, REPEATED, WEIGHTS, Part, Row, Step, part_of, rows_of

POINTS_PER_STEP = 200
_Moment = tuple[int, float]
"""So many seconds after the task of this number has ended."""


class _Turn(NamedTuple):
    """One step of a stage."""

    phase: str
    name: str
    log: EventLog
    microbatch: int = 0
    settles: Sequence[EventLog] = ()


def estimate_step(
    module: Module,
    parts: Mapping[Part, Function],
    cluster: Cluster,
    *,
    backward_inside: bool | None = None,
    optimizer_states: int = OPTIMIZER_STATES,
    detail: bool = False,
) -> Estimate:
    """For each stage, the rank and the micro-batch with the largest shards stand for all.

    `parts` are the functions as they will run. `backward_inside` says whether the schedule mixes both directions, by
    default if it can. `detail` adds the timeline and memory over time.
    """
    entry, present = module.entry, training_tangents(module)
    run = next(op.attrs for op in entry.ops if op.name == "pipe.run")
    runs: list[tuple[str, ...]] = [(FORWARD,), (BACKWARD,)] if present else [(FORWARD,)]
    if present and "loss" in run and backward_inside is not False:
        runs = [(FORWARD, BACKWARD)]
    rows = [rows_of(parse_schedule(run["schedule"]), directions) for directions in runs]
    communications = Communications(parts, module.mesh, cluster)
    gradients = (attrs for attrs in entry.result_attrs if attrs.get("role") == Role.GRADIENT)
    trained = {entry.args[attrs["of"]] for attrs in gradients if not is_absent(attrs, present)}
    handshake = _computing(cluster.handshake_time(module.mesh.size))
    handshake.add(EventKind.BARRIER, None, tuple(range(module.stage_count)))

    timelines = []
    for stage in range(module.stage_count):
        held = [arg for arg in entry.args if arg.type.is_held_at({STAGE_AXIS: stage})]
        updated = [shard_of(arg.type).nbytes for arg in held if arg in trained and role_of(arg) == Role.PARAMETER]
        interpreter = StageInterpreter(OpEffects(communications, cluster, module.microbatches), detail)
        functions = {part: each for part, each in parts.items() if part.rank == stage}
        logs = _logs(interpreter, functions, module.microbatches)
        turns = [turn for row in rows for turn in (_Turn("call", "", handshake), *_turns(row[stage], logs, module))]
        turns.append(_Turn("call", "", interpreter.hand_over()))
        if updated:
            update = cluster.optimizer_time(sum(updated), len(updated), optimizer_states)
            turns.append(_Turn("optimizer", "optimizer", _computing(update)))
        resting = _resting(entry.args, held, optimizer_states * sum(updated))
        timelines.append(_Timeline(stage, StageEstimate(resting), turns, cluster.traits.overlap, detail))

    simulator = Simulator([each.tasks for each in timelines])
    seconds = [length for each in timelines for length in each.seconds]
    ends, arrivals = simulator.run(seconds, [length for each in timelines for length in each.transfers])
    for timeline, first in zip(timelines, simulator.offsets):
        own = slice(first, first + len(timeline.tasks))
        timeline.read(ends[own], arrivals[own], max(ends))
    collectives = [each for each in communications.by_op.values() if each.calls]
    return Estimate(max(ends), [each.estimate for each in timelines], collectives)


def functions_by_part(module: Module, functions: Sequence[Function]) -> dict[Part, Function]:
    """From those of the stages, or those of ranks. The first rank of a stage stands for all."""
    parts: dict[Part, Function] = {}
    for function in sorted(functions, key=lambda each: each.attrs.get("rank", 0)):
        attrs = function.attrs
        stage = attrs["stage"] if "stage" in attrs else dict(attrs["at"]).get(STAGE_AXIS, 0)
        parts.setdefault(part_of(attrs, stage), function)
    lowered = {module.mesh.coordinates(rank).get(STAGE_AXIS, 0) for rank in module.options.get("ranks", ())}
    if any("rank" in each.attrs for each in functions) and 0 < len(lowered) < module.stage_count:
        raise Error("the cost of a pipeline needs a rank of each stage; lower more ranks, or none")
    return parts


class _Timeline:
    """One stage's turns as tasks for the simulator, and its estimate from their times.

    What waits for nothing is no task of its own, but adds to the seconds of the next.
    """

    def __init__(self, stage: int, estimate: StageEstimate, turns: list[_Turn], overlap: float, detail: bool) -> None:
        self.estimate, self.tasks, self.seconds, self.transfers = estimate, [Task()], [0.0], [0.0]
        self._stage, self._busy_share, self._detail = stage, 1 - overlap, detail
        self._pending = 0.0
        """Seconds since the last task."""
        self._barriers = Counter[Hashable]()
        self._started: dict[Communication, Hashable] = {}
        self._waits: list[tuple[int, Communication, float | None]] = []
        """The task that waits, what for, and for a receive the seconds that it has spent on the message before."""
        self._calls: list[tuple[Communication, _Moment, bool]] = []
        self._turns: list[tuple[_Turn, Levels, _Moment, _Moment, list[tuple[int, float, float]]]] = []

        levels: Sequence[int] = (0, 0, 0)
        for turn in turns:
            for earlier in turn.settles:
                levels = [level - sent for level, sent in zip(levels, earlier.sending)]
            estimate.peak_memory = max(estimate.peak_memory, sum(estimate.resting) + sum(levels) + turn.log.rise)
            estimate.compute += turn.log.seconds
            estimate.flops += turn.log.flops
            self._add_turn(turn, tuple(levels))
            levels = [level + change for level, change in zip(levels, turn.log.change)]
        self._add(Task())

    def read(self, ends: Sequence[float], arrivals: Sequence[float], step_time: float) -> None:
        """Finish the estimate, from the times of this stage's tasks."""
        estimate = self.estimate
        for task, communication, spent in self._waits:
            waited = ends[task] - ends[task - 1]
            # Until the other stage has sent, a receiver is idle rather than communicating.
            self._expose(communication, waited if spent is None else min(waited + spent, communication.duration))
        estimate.idle = max(step_time - estimate.compute - estimate.exposed, 0.0)
        for each, (task, seconds), blocks in self._calls:
            start = ends[task] + seconds if blocks else arrivals[task] - each.duration
            lane = "blocking" if blocks else "network" if each.crosses_nodes else "background"
            name = f"{each.name} over {each.over}"
            estimate.spans.append(Span(lane, name, start, start + each.duration, each.location))
        for turn, levels, first, last, receives in self._turns:
            start, end = (ends[task] + seconds for task, seconds in (first, last))
            for task, spent, done in receives:
                # A step that has hardly begun is shown from when its input comes.
                if ends[task] - ends[task - 1] + spent > done:
                    start = ends[task] - done
            self._draw(turn, levels, start, end)

    def _now(self) -> _Moment:
        return len(self.tasks) - 1, self._pending

    def _add(self, task: Task, transfer: float = 0.0) -> int:
        """Returns its number. A task waits before it computes, so what is pending gets one of its own first."""
        if task.needs:
            self._add(Task())
        self.tasks.append(task)
        self.seconds.append(self._pending)
        self.transfers.append(transfer)
        self._pending = 0.0
        return len(self.tasks) - 1

    def _add_turn(self, turn: _Turn, levels: Levels) -> None:
        first, done, receives = self._now(), 0.0, []
        for kind, seconds, communication, key in turn.log.events:
            self._pending += seconds
            done += seconds
            if kind is EventKind.BARRIER:
                assert isinstance(key, tuple)
                self._barriers[key] += 1
                for task in barrier((key, self._barriers[key]), self._stage, key):
                    self._add(task)
            if communication is None:
                continue
            if kind is EventKind.WAIT:
                self._waits.append((self._add(Task([self._started[communication]])), communication, None))
            elif kind is EventKind.RECEIVE:
                # Sender and receiver share the work of a message.
                spent = communication.duration * self._busy_share / 2
                self._pending += spent
                number = self._add(Task([(key, turn.microbatch)]))
                self._waits.append((number, communication, spent))
                receives.append((number, spent, done))
            else:
                self._communicate(kind, communication, (key, turn.microbatch))
        if self._detail:
            self._turns.append((turn, levels, first, self._now(), receives))

    def _communicate(self, kind: EventKind, communication: Communication, message: Hashable) -> None:
        communication.calls += 1
        self.estimate.traffic += communication.nbytes
        busy, blocks = communication.duration, kind in (EventKind.BLOCKING, EventKind.BARRIER)
        if kind is EventKind.START:
            message = self._started[communication] = communication, communication.calls
        if not blocks:
            self._add(Task((), message, communication.crosses_nodes), communication.duration)
            busy *= self._busy_share if kind is EventKind.START else self._busy_share / 2
        if self._detail:
            self._calls.append((communication, self._now(), blocks))
        self._pending += busy
        self._expose(communication, busy)

    def _expose(self, communication: Communication, seconds: float) -> None:
        self.estimate.exposed += seconds
        communication.exposed += seconds

    def _draw(self, turn: _Turn, levels: Levels, start: float, end: float) -> None:
        log, estimate = turn.log, self.estimate
        if log.seconds and turn.name:
            estimate.spans.append(Span(turn.phase, turn.name, start, end))
        stretch, run = (end - start) / (log.seconds or 1), len(log.curve) // POINTS_PER_STEP + 1
        estimate.memory.append((start, levels))
        for index in range(0, len(log.curve), run):
            seconds, change = max(log.curve[index : index + run], key=lambda point: sum(point[1]))
            estimate.memory.append((start + seconds * stretch, tuple(map(add, levels, change))))


def _representative(microbatch: int, count: int) -> int:
    """Those between the first and the last are alike."""
    return microbatch if microbatch in (0, count - 1) else 1


def _logs(interpreter: StageInterpreter, functions: Mapping[Part, Function], count: int) -> dict[Step, EventLog]:
    def order(part: Part) -> tuple[int, int]:
        return PHASES.index(part.phase), part.stage if part.phase == FORWARD else -part.stage

    parts = sorted(functions, key=order)
    repeated = [part for part in parts if part.phase in REPEATED]
    steps = [Step(part) for part in parts if part.phase.endswith("_setup")]
    steps += [Step(part, index) for index in sorted({0, min(1, count - 1), count - 1}) for part in repeated]
    steps += [Step(part) for part in parts if part.phase.endswith("_finish")]
    last = [part for part in repeated[-1:] if part.phase in (BACKWARD, WEIGHTS)]
    return {step: interpreter.run(functions[step.part], step.microbatch, step.part in last) for step in steps}


def _turns(row: Row, logs: Mapping[Step, EventLog], module: Module) -> list[_Turn]:
    def log_of(step: Step) -> EventLog:
        return logs.get(Step(step.part, _representative(step.microbatch, module.microbatches))) or EventLog()

    is_virtual = any(step.part.stage != step.part.rank for step in row.steps)
    turns, unsettled = [], dict.fromkeys(row.steps)
    for step in row.steps:
        settled = row.settles.get(step, ())
        for earlier in settled:
            del unsettled[earlier]
        name = str(step) if is_virtual else str(step).partition("@")[0]
        turns.append(_Turn(step.part.phase, name, log_of(step), step.microbatch, list(map(log_of, settled))))
    return [*turns, _Turn("call", "", EventLog(), settles=list(map(log_of, unsettled)))]


def _computing(seconds: float) -> EventLog:
    log = EventLog(seconds=seconds, curve=[(seconds, (0, 0, 0))])
    log.add(EventKind.END)
    return log


def _resting(args: Sequence[Value], held: Sequence[Value], optimizer: int) -> Resting:
    """Every rank is given the full batch."""
    state = (arg for arg in held if role_of(arg) in (Role.PARAMETER, Role.BUFFER, Role.CONSTANT))
    inputs = sum(arg.type.nbytes for arg in args if role_of(arg) == Role.INPUT)
    return Resting(sum(shard_of(arg.type).nbytes for arg in state), optimizer, inputs)
