"""One training step of a module whose pipeline is split: forward, backward and the optimizer's update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

from apir.analysis.dependence import role_of
from apir.cost.cluster import Cluster
from apir.cost.kernels import optimizer_time, shard_of
from apir.cost.step.clocks import Board, Clock, Turn, play_all
from apir.cost.step.effects import Effects
from apir.cost.step.records import Estimate, Resting, StageEstimate
from apir.cost.step.tape import COMPUTE, MEET, Tape
from apir.cost.step.walk import Walk
from apir.cost.step.wiring import Wiring
from apir.cost.transfers import Group, collective_time
from apir.errors import Error
from apir.ir import facts
from apir.ir.graph import Function, Value
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module, Role
from apir.passes.lowering.prune import is_absent, prune
from apir.passes.lowering.streamline import streamlined
from apir.schedule.steps import BACKWARD, FORWARD, PHASES, REPEATED, WEIGHTS, Part, Row, Step, part_of, rows_of
from apir.schedule.virtual_stages import parse_schedule


def estimate(
    module: Module,
    cluster: Cluster,
    functions: Sequence[Function] | None = None,
    *,
    backward_inside: bool | None = None,
    optimizer_states: int = 2,
    detail: bool = False,
) -> Estimate:
    """For each stage, the rank and the micro-batch with the largest pieces stand for all.

    `functions` are those of the stages or of a rank of each, by default the module's. `backward_inside` says whether
    the schedule mixes both directions, by default if it can. `detail` adds the timeline and memory over time.
    """
    if not isinstance(cluster, Cluster):
        raise Error(f"the cluster must be an apir.Cluster, not a {type(cluster).__name__}")
    if facts.PIPELINE_SPLIT not in module.guarantees:
        raise Error("a step has no cost until split-pipeline has run")
    run = next(op.attrs for op in module.entry.ops if op.name == "pipe.run")
    present = given_tangents(module)
    parts = _by_part(module, module.functions[1:] if functions is None else functions, present)
    parts = {part: streamlined(each, lambda _: cluster.traits.has_own_products) for part, each in parts.items()}
    runs: list[tuple[str, ...]] = [(FORWARD,), (BACKWARD,)] if present else [(FORWARD,)]
    if present and "loss" in run and backward_inside is not False:
        runs = [(FORWARD, BACKWARD)]
    rows = [rows_of(parse_schedule(run["schedule"]), directions) for directions in runs]
    wiring, board = Wiring(parts, module.mesh, cluster), Board()
    entry = module.entry
    gradients = (attrs for attrs in entry.result_attrs if attrs.get("role") == Role.GRADIENT)
    trained = {entry.args[attrs["of"]] for attrs in gradients if not is_absent(attrs, present)}

    stages, clocks, players = [], [], []
    for number in range(module.stage_count):
        held = [arg for arg in entry.args if arg.type.is_held_at({STAGE_AXIS: number})]
        updated = [shard_of(arg.type).nbytes for arg in held if arg in trained and role_of(arg) == Role.PARAMETER]
        walk = Walk(Effects(wiring, cluster, module.microbatches), detail)
        tapes = _tapes(walk, {part: each for part, each in parts.items() if part.rank == number}, module.microbatches)
        turns = [turn for row in rows for turn in (_meeting(module, cluster), *_turns(row[number], tapes, module))]
        turns.append(Turn("call", "", walk.hand_over()))
        if updated:
            update = optimizer_time(sum(updated), len(updated), cluster, optimizer_states)
            turns.append(Turn("optimizer", "optimizer", _computing(update)))
        stages.append(StageEstimate(_resting(entry.args, held, optimizer_states * sum(updated))))
        clocks.append(Clock(stages[-1], board, cluster, detail))
        players.append(clocks[-1].play(turns))
    play_all(board, players)
    step_time = max(clock.now for clock in clocks)
    for stage in stages:
        stage.idle = max(step_time - stage.compute - stage.exposed, 0.0)
    return Estimate(step_time, stages, [each for each in wiring.exchanges.values() if each.calls])


def given_tangents(module: Module) -> frozenset[int]:
    """The numbers of the gradients that a step brings: that of the loss if there is one, and otherwise all."""
    tangents = {index: arg for index, arg in enumerate(module.entry.args) if role_of(arg) == Role.TANGENT}
    return frozenset([index for index, arg in tangents.items() if arg.type.numel == 1] or tangents)


def _by_part(module: Module, functions: Sequence[Function], present: Set[int]) -> dict[Part, Function]:
    parts: dict[Part, Function] = {}
    for function in sorted(functions, key=lambda each: each.attrs.get("rank", 0)):
        attrs = function.attrs
        stage = attrs["stage"] if "stage" in attrs else dict(attrs["at"]).get(STAGE_AXIS, 0)
        parts.setdefault(part_of(attrs, stage), function)
    lowered = {module.mesh.coordinates(rank).get(STAGE_AXIS, 0) for rank in module.options.get("ranks", ())}
    if any("rank" in each.attrs for each in functions) and 0 < len(lowered) < module.stage_count:
        raise Error("the cost of a pipeline needs a rank of each stage; lower more ranks, or none")
    is_all = len(present) == sum(role_of(arg) == Role.TANGENT for arg in module.entry.args)
    return {
        part: each if is_all or part.phase.startswith(FORWARD) else prune(each, present) for part, each in parts.items()
    }


def _standing_for(microbatch: int, count: int) -> int:
    """Those between the first and the last are alike."""
    return microbatch if microbatch in (0, count - 1) else 1


def _tapes(walk: Walk, functions: Mapping[Part, Function], count: int) -> dict[Step, Tape]:
    def order(part: Part) -> tuple[int, int]:
        return PHASES.index(part.phase), part.stage if part.phase == FORWARD else -part.stage

    parts = sorted(functions, key=order)
    repeated = [part for part in parts if part.phase in REPEATED]
    steps = [Step(part) for part in parts if part.phase.endswith("_setup")]
    steps += [Step(part, index) for index in sorted({0, min(1, count - 1), count - 1}) for part in repeated]
    steps += [Step(part) for part in parts if part.phase.endswith("_finish")]
    last = [part for part in repeated[-1:] if part.phase in (BACKWARD, WEIGHTS)]
    return {step: walk.run(functions[step.part], step.microbatch, step.part in last) for step in steps}


def _turns(row: Row, tapes: Mapping[Step, Tape], module: Module) -> list[Turn]:
    def tape_of(step: Step) -> Tape:
        return tapes.get(Step(step.part, _standing_for(step.microbatch, module.microbatches))) or Tape()

    is_virtual = any(step.part.stage != step.part.rank for step in row.steps)
    turns, unsettled = [], dict.fromkeys(row.steps)
    for step in row.steps:
        settled = row.settles.get(step, ())
        for earlier in settled:
            del unsettled[earlier]
        name = str(step) if is_virtual else str(step).partition("@")[0]
        turns.append(Turn(step.part.phase, name, tape_of(step), step.microbatch, list(map(tape_of, settled))))
    return [*turns, Turn("call", "", Tape(), settles=list(map(tape_of, unsettled)))]


def _meeting(module: Module, cluster: Cluster) -> Turn:
    """Each direction of a call starts with one small exchange between all ranks."""
    size = module.mesh.size
    tape = _computing(collective_time("all_gather", 0, Group(size, min(size, cluster.devices_per_node)), cluster))
    tape.add(MEET, None, tuple(range(module.stage_count)))
    return Turn("call", "", tape)


def _computing(seconds: float) -> Tape:
    tape = Tape(seconds=seconds, curve=[(seconds, (0, 0, 0))])
    tape.add(COMPUTE)
    return tape


def _resting(args: Sequence[Value], held: Sequence[Value], optimizer: int) -> Resting:
    """Every rank is given the whole batch."""
    state = (arg for arg in held if role_of(arg) in (Role.PARAMETER, Role.BUFFER, Role.CONSTANT))
    inputs = sum(arg.type.nbytes for arg in args if role_of(arg) == Role.INPUT)
    return Resting(sum(shard_of(arg.type).nbytes for arg in state), optimizer, inputs)
