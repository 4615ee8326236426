"""Choose the layouts over all free axes together, and write them down as annotations.

func @step(%x: f32[64, 8], %w: f32[8, 8] {role = "parameter"}) {       %h = aten.mm %x, %w
  %h = aten.mm %x, %w                                            =>    %0 = dist.reshard %h {to = f32[64@x, 8]}
  %y = aten.tanh %h                                                    %y = aten.tanh %0

Forward is solved first, with the cost of its gradients, and then backward. Parameters get their layouts as types. An
annotation goes only where a split begins or changes, which leaves `propagate-sharding` nothing to guess.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence

from apir.analysis.dependence import args_with, computed_from, from_weights_alone, gradients, parameter_dependent
from apir.analysis.layers import first_alike
from apir.analysis.propagation import Propagation, SignatureGraph, only_axes, probe_sizes, sharding_regions
from apir.dialect.placement import Layout, Splits, axes_in
from apir.dialect.signature import Signature
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import STAGE_AXIS, Axis
from apir.ir.module import Module, Role
from apir.ir.sizes import hint
from apir.passes.sharding.solver.choices import Choice, State, choices_for, place_of
from apir.passes.sharding.solver.problem import Problem, Setting

AXES_AT_ONCE = 2
"""Each one multiplies an op's choices by about six. Further axes are solved afterwards, the largest first."""


def solve_free_axes(module: Module, axes: Sequence[Axis], settled: Collection[Value]) -> Function:
    """`settled` are the parameters and inputs whose layouts the user or an earlier call gave."""
    solver, largest = Solver(module, axes, settled), sorted(axes, key=lambda axis: -axis.size)
    for problem in (solver.forward_problem, solver.backward_problem):
        for start in range(0, len(axes), AXES_AT_ONCE):
            together, later = largest[start : start + AXES_AT_ONCE], largest[start + AXES_AT_ONCE :]
            solver.keep(problem([axis for axis in axes if axis in together], later))
    return solver.annotated()


class Solver:
    def __init__(self, module: Module, axes: Sequence[Axis], settled: Collection[Value]) -> None:
        self.function, self.axes, self.settled = module.entry, axes, settled
        self._all_axes = tuple(Axis(*axis) for axis in module.mesh.items() if axis[1] > 1 and axis[0] != STAGE_AXIS)
        self._weights, self._learned = from_weights_alone(self.function), parameter_dependent(self.function)
        # What follows from the batch alone, every rank can compute in any layout.
        self._ops = [op for op in self.function.ops if not self._learned.isdisjoint(op.results)]
        self._graph = SignatureGraph(self.function.ops)
        self._given = self._layouts_over_other_axes()
        self._factors = self._find_factors()
        self._known: dict[Hashable, tuple[Choice, ...]] = {}
        self._forward_dims: set[Dim] = set()
        self.chosen: dict[Op, Choice] = {}
        self.held = {
            arg: State(arg.type.dims if arg in settled else self._given.layout(arg))
            for arg in args_with(self.function, Role.PARAMETER)
        }

    def forward_problem(self, axes: Sequence[Axis], later: Sequence[Axis] = ()) -> Problem:
        function, parameters = self.function, args_with(self.function, Role.PARAMETER)
        trained = computed_from(function, list(gradients(function).values()) or parameters)
        setting = Setting(
            tuple(axis for axis in self._all_axes if axis not in later),
            self._weights,
            trained={value for value in trained if value.type.dtype.is_floating_point},
            available={arg: (self.held[arg],) for arg in parameters if arg in self.settled},
            unplaced={arg: self.held[arg] for arg in parameters if arg not in self.settled},
            returned=dict.fromkeys(function.results),
        )
        return Problem({op: self._choices(op, axes) for op in self._ops if not op.is_backward}, setting)

    def backward_problem(self, axes: Sequence[Axis], later: Sequence[Axis] = ()) -> Problem:
        function = self.function
        for arg in args_with(function, Role.TANGENT):
            self.held[arg] = State(self.held.get(function.results[arg.attrs["of"]], State(arg.type.dims)).layout)
        earlier = [value for value in self.held if value.producer is None or not value.producer.is_backward]
        versions = {value: {State(self.held[value].layout): None} for value in earlier}
        for op, choice in self.chosen.items():
            for operand, state in zip(op.operands, () if op.is_backward else choice.states):
                versions.get(operand, {})[State(state.layout)] = None
        dims = {dim for states in versions.values() for state in states for dim in state.layout}
        self._forward_dims = {dim.only(set(dim.axes).difference(later)) or dim for dim in dims}
        available = {value: tuple(states) for value, states in versions.items()}
        returned = {function.results[index]: self.held.get(arg) for index, arg in gradients(function).items()}
        priced = tuple(axis for axis in self._all_axes if axis not in later)
        setting = Setting(priced, self._weights, set(), available, {}, returned)
        return Problem({op: self._choices(op, axes) for op in self._ops if op.is_backward}, setting)

    def keep(self, problem: Problem) -> None:
        chosen, parameters = problem.solve()
        self.chosen |= chosen
        self.held |= parameters
        for op, choice in chosen.items():
            self.held.update(zip(op.results, choice.states[len(op.operands) :]))

    def annotated(self) -> Function:
        parameters = args_with(self.function, Role.PARAMETER)
        rebuild = Rebuild(self.function, {arg: arg.type.with_dims(self.held[arg].layout) for arg in parameters})
        builder, values = rebuild.builder, rebuild.values

        def marked(value: Value, layout: Layout) -> Value:
            return builder.create("dist.reshard", [value], {"to": value.type.replicated.with_dims(layout)}).result

        for op in self.function.ops:
            builder.like(op)
            states = self.chosen[op].states if op in self.chosen else ()
            operands, arriving = [values[operand] for operand in op.operands], set[Axis]()
            for slot, (operand, needed) in enumerate(zip(op.operands, states)):
                if (held := self.held.get(operand)) is None:
                    continue
                arriving |= axes_in(needed.layout)
                if any(place_of(held.layout, axis) != place_of(needed.layout, axis) for axis in self.axes):
                    # The first keeps the second from spreading back to the value's other users.
                    is_pinned = operand.producer is not None and not (held.partial and held.may_scatter)
                    source = marked(operands[slot], held.layout) if is_pinned else operands[slot]
                    operands[slot] = marked(source, needed.layout)
            made = builder.create(op.definition, operands, op.attrs)
            for old, new in zip(op.results, made.results):
                values[old], new.name = new, old.name
                if states and not arriving.issuperset(axes_in(self.held[old].layout).intersection(self.axes)):
                    values[old] = marked(new, self.held[old].layout)
        return rebuild.finish()

    def _layouts_over_other_axes(self) -> Propagation:
        args = set(self.function.args)
        marks = {op.result: op.attrs["to"].dims for op in self.function.walk_all() if op.name == "dist.reshard"}

        def allowed(value: Value, dim: Dim) -> Dim | None:
            if value in args:
                return dim.only({*value.attrs["open"], *value.type.split_axes}) if "open" in value.attrs else None
            return None if value in marks else dim

        seeds = {arg: arg.attrs.get("prefer", arg.type.dims) for arg in self.function.args} | marks
        others = axes_in(*seeds.values()).difference(self.axes)
        return (
            Propagation(self._graph, allowed).seed({x: only_axes(layout, others) for x, layout in seeds.items()}).run()
        )

    def _find_factors(self) -> dict[Signature, dict[Hashable, Splits]]:
        """Ops that are alike have one signature, so one of the repeated layers serves for all."""
        signatures = self._graph.signatures
        ops = [op for op in self._ops if not op.is_backward and op in signatures]
        firsts = [ops[index] for index in dict.fromkeys(first_alike([signatures[op] for op in ops]))]
        inputs = [arg for arg in args_with(self.function, Role.INPUT) if arg in self.settled]
        found: dict[Signature, dict[Hashable, Splits]] = {}
        for region in sharding_regions(
            self._graph, firsts, self._learned, Axis("probe", next(probe_sizes(self.function)))
        ):
            for op, splits in region.splits.items() if region.layouts.keys().isdisjoint(inputs) else ():
                found.setdefault(signatures[op], {})[frozenset(splits.items())] = splits
        return found

    def _choices(self, op: Op, axes: Sequence[Axis]) -> tuple[Choice, ...]:
        """Ops that are alike get the very same tuple."""
        if (signature := self._graph.signatures.get(op)) is None:
            ends = op.results * 2 if op.name == "dist.reshard" else (*op.operands, *op.results)
            only = (Choice(tuple(State(self._given.layout(value)) for value in ends)),)
            return self._known.setdefault(only, only)
        given = self.chosen.get(op) or Choice((), splits=tuple(self._given.splits.get(op, {}).items()))
        size = sum(hint(result.type.numel) for result in op.results)
        may_pass = tuple(range(len(op.operands))) in signature.linear and all(
            x.producer is not None and x in self._learned and len(x.uses) == 1 and size <= hint(x.type.numel)
            for x in op.operands
        )
        key = signature, given, tuple(axes), may_pass, op.is_backward
        if key not in self._known:
            choices = choices_for(signature, given, list(self._factors.get(signature, {}).values()), axes, may_pass)
            self._known[key] = tuple(x for x in choices if not op.is_backward or self._follows_forward(x, axes))
        return self._known[key]

    def _follows_forward(self, choice: Choice, axes: Sequence[Axis]) -> bool:
        """In backward an axis splits only what it splits somewhere in forward."""
        dims = tuple(dim for state in choice.states for dim in state.layout)
        return axes_in(dims).intersection(axes) <= axes_in(tuple(self._forward_dims.intersection(dims)))
