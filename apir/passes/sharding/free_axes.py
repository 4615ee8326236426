"""Choose the layouts over all free axes (those with neither a role nor an annotation), and write them as annotations.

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
from apir.analysis.propagation import (
    Propagation,
    SignatureGraph,
    keeping_annotations,
    only_axes,
    probe_sizes,
    sharding_regions,
)
from apir.dialect.placement import Layout, Splits, axes_in
from apir.dialect.signature import Signature
from apir.ir import facts
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import STAGE_AXIS, Axis
from apir.ir.module import Module
from apir.ir.sizes import hint
from apir.ir.traits import Trait
from apir.passes.sharding.annotations import ROLES, PlanningPass, annotated_axes, is_pinned, named_layouts, preferred
from apir.passes.sharding.layout_problem import Givens, OpChoice, Problem, ValueState, choices_for, place_of

AXES_AT_ONCE = 2
"""Each one multiplies an op's choices by about six. Further axes are solved afterwards, the largest first."""


class PlanFreeAxes(PlanningPass):
    """Choose the cheapest layouts over the axes that have neither a role nor an annotation."""

    name = "plan-free-axes"
    guarantees = (facts.AXES_PLANNED,)

    def run(self, module: Module) -> None:
        settled = {*filter(is_pinned, module.entry.args), *named_layouts(module, "inputs", Role.INPUT)}
        for arg in module.entry.args:
            arg.attrs.pop("pinned", None)  # No later pass chooses layouts for parameters.
        if not (axes := _free_axes(module)):
            return
        solver, largest = Solver(module, axes, settled), sorted(axes, key=lambda axis: -axis.size)
        for problem in (solver.forward_problem, solver.backward_problem):
            for start in range(0, len(axes), AXES_AT_ONCE):
                together, later = largest[start : start + AXES_AT_ONCE], largest[start + AXES_AT_ONCE :]
                solver.keep(problem([axis for axis in axes if axis in together], later))
        module.entry = solver.annotated()


def _free_axes(module: Module) -> list[Axis]:
    """A parameter that an earlier call placed is no annotation: the rest of each call is still to be chosen."""
    typed = [arg.attrs.get("rests", preferred(arg)) for arg in module.entry.args if not arg.attrs.get("placed")]
    taken = annotated_axes(module) | axes_in(*typed)
    axes = [Axis(name, size) for name, size in module.mesh.items() if size > 1 and name not in ROLES]
    return [axis for axis in axes if axis not in taken]


class Solver:
    """`settled` are the parameters and inputs whose layouts the user or an earlier call gave."""

    def __init__(self, module: Module, axes: Sequence[Axis], settled: Collection[Value]) -> None:
        self.function, self.axes, self.settled = module.entry, axes, settled
        self._all_axes = tuple(Axis(*axis) for axis in module.mesh.items() if axis[1] > 1 and axis[0] != STAGE_AXIS)
        self._weights, self._learned = from_weights_alone(self.function), parameter_dependent(self.function)
        # What follows from the batch alone, every rank can compute in any layout.
        self._ops = [op for op in self.function.ops if not self._learned.isdisjoint(op.results)]
        self._graph = SignatureGraph(self.function.ops)
        self._given = self._layouts_over_other_axes()
        self._factors = self._find_factors()
        self._known: dict[Hashable, tuple[OpChoice, ...]] = {}
        self._forward_dims: set[Dim] = set()
        self.chosen: dict[Op, OpChoice] = {}
        self.held = {
            arg: ValueState(arg.type.dims if arg in settled else self._given.layout(arg))
            for arg in args_with(self.function, Role.PARAMETER)
        }

    def forward_problem(self, axes: Sequence[Axis], later: Sequence[Axis] = ()) -> Problem:
        function, parameters = self.function, args_with(self.function, Role.PARAMETER)
        trained = computed_from(function, list(gradients(function).values()) or parameters)
        givens = Givens(
            tuple(axis for axis in self._all_axes if axis not in later),
            self._weights,
            trained={value for value in trained if value.type.dtype.is_floating_point},
            available={arg: (self.held[arg],) for arg in parameters if arg in self.settled},
            unplaced={arg: self.held[arg] for arg in parameters if arg not in self.settled},
            returned=dict.fromkeys(function.results),
        )
        return Problem({op: self._choices(op, axes) for op in self._ops if not op.is_backward}, givens)

    def backward_problem(self, axes: Sequence[Axis], later: Sequence[Axis] = ()) -> Problem:
        function = self.function
        for arg in args_with(function, Role.TANGENT):
            output = self.held.get(function.results[arg.attrs["of"]])
            self.held[arg] = ValueState(output.layout if output else arg.type.dims)
        earlier = [value for value in self.held if value.producer is None or not value.producer.is_backward]
        existing = {value: {ValueState(self.held[value].layout): None} for value in earlier}
        for op, choice in self.chosen.items():
            for operand, state in zip(op.operands, () if op.is_backward else choice.states):
                existing.get(operand, {})[ValueState(state.layout)] = None
        dims = {dim for states in existing.values() for state in states for dim in state.layout}
        self._forward_dims = {dim.only(set(dim.axes).difference(later)) or dim for dim in dims}
        available = {value: tuple(states) for value, states in existing.items()}
        returned = {function.results[index]: self.held.get(arg) for index, arg in gradients(function).items()}
        priced = tuple(axis for axis in self._all_axes if axis not in later)
        givens = Givens(priced, self._weights, set(), available, {}, returned)
        return Problem({op: self._choices(op, axes) for op in self._ops if op.is_backward}, givens)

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

        def annotate(value: Value, layout: Layout) -> Value:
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
                    # The first keeps the second from propagating back to the value's other users.
                    needs_barrier = operand.producer is not None and not (held.partial and held.may_scatter)
                    source = annotate(operands[slot], held.layout) if needs_barrier else operands[slot]
                    operands[slot] = annotate(source, needed.layout)
            made = builder.create(op.definition, operands, op.attrs)
            for old, new in zip(op.results, made.results):
                values[old], new.name = new, old.name
                if states and not arriving.issuperset(axes_in(self.held[old].layout).intersection(self.axes)):
                    values[old] = annotate(new, self.held[old].layout)
        return rebuild.finish()

    def _layouts_over_other_axes(self) -> Propagation:
        annotated = {op.result: op.attrs["to"].dims for op in self.function.walk_all() if op.has_trait(Trait.RESHARD)}
        seeds = {arg: preferred(arg) for arg in self.function.args} | annotated
        others = axes_in(*seeds.values()).difference(self.axes)
        propagation = Propagation(self._graph, keeping_annotations(self.function, annotated))
        return propagation.seed({value: only_axes(layout, others) for value, layout in seeds.items()}).run()

    def _find_factors(self) -> dict[Signature, dict[Hashable, Splits]]:
        """Ops that are alike have one signature, so one of the repeated layers serves for all."""
        signatures = self._graph.signatures
        ops = [op for op in self._ops if not op.is_backward and op in signatures]
        firsts = [ops[index] for index in dict.fromkeys(first_alike([signatures[op] for op in ops]))]
        inputs = [arg for arg in args_with(self.function, Role.INPUT) if arg in self.settled]
        found: dict[Signature, dict[Hashable, Splits]] = {}
        probe = Axis("probe", next(probe_sizes(self.function)))
        for region in sharding_regions(self._graph, firsts, self._learned, probe):
            for op, splits in region.splits.items() if region.layouts.keys().isdisjoint(inputs) else ():
                found.setdefault(signatures[op], {})[frozenset(splits.items())] = splits
        return found

    def _choices(self, op: Op, axes: Sequence[Axis]) -> tuple[OpChoice, ...]:
        """Ops that are alike get the very same tuple."""
        if (signature := self._graph.signatures.get(op)) is None:
            ends = op.results * 2 if op.has_trait(Trait.RESHARD) else (*op.operands, *op.results)
            only = (OpChoice(tuple(ValueState(self._given.layout(value)) for value in ends)),)
            return self._known.setdefault(only, only)
        given = self.chosen.get(op) or OpChoice((), splits=tuple(self._given.splits.get(op, {}).items()))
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

    def _follows_forward(self, choice: OpChoice, axes: Sequence[Axis]) -> bool:
        """In backward an axis splits only what it splits somewhere in forward."""
        dims = tuple(dim for state in choice.states for dim in state.layout)
        return axes_in(dims).intersection(axes) <= axes_in(tuple(self._forward_dims.intersection(dims)))
