"""What a model remembers of its compiles: the programs, when to use dynamic shapes, and the graph breaks."""

from __future__ import annotations

import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.comm import World
from apir.driver.program import Program
from apir.errors import warn
from apir.frontend.graph_break import CaptureWarning, GraphBreak
from apir.frontend.guards.invocation import Invocation
from apir.frontend.torch_internals import global_hooks, hooks_of
from apir.frontend.tracing.dynamic_shapes import DynamicShapes, SymbolNames
from apir.ir.sizes import Values
from apir.tensor import ShardedTensor, type_of

MAX_PROGRAMS = 64
"""Past that, the one unused for longest is dropped."""
MAX_DYNAMIC_ATTEMPTS = 12
MAX_GRAPH_BREAKS = 4
"""Past that, calls that differ only in the numbers and strings that they pass are not traced."""
COMPILES_BEFORE_WARNING = 8
_SHAPES_REMEMBERED = 16

Compile = Callable[[DynamicShapes | None], Program]
Shapes = tuple[tuple[int, ...], ...]


@dataclass(eq=False)
class _Family:
    """Calls that differ only in the sizes of their inputs."""

    key: Hashable
    programs: list[tuple[Hashable, Program]] = field(default_factory=list)
    """Each with the exact sizes and layouts that it is for, or None if it has dynamic shapes."""
    shapes: deque[Shapes] = field(default_factory=lambda: deque(maxlen=_SHAPES_REMEMBERED))
    attempts: int = 0
    failures: Counter[tuple[int, int]] = field(default_factory=Counter)
    too_small: dict[tuple[int, int], int] = field(default_factory=dict)
    cause: str | None = None
    """Why a size has stayed static."""

    def varying(self) -> SymbolNames:
        """Dimensions that have always changed alike share a symbol. One failure may be an accident of the size."""
        # What changes its arguments is a step of a loop, in which they will go on growing.
        is_step = any(program.capture.changes_arguments for _, program in self.programs)
        if len(self.shapes) == 2 and not is_step and _is_short_batch(*self.shapes):
            return {}
        # Two lengths that differ may well change alike once.
        may_differ = is_step or len(self.shapes) > 2
        names: dict[tuple[int, ...], str] = {}
        found = {}
        for number, shape in enumerate(self.shapes[-1]):
            for dim, size in enumerate(shape):
                history = tuple(shapes[number][dim] - size for shapes in self.shapes)
                is_possible = self.failures[number, dim] < 2 and size > self.too_small.get((number, dim), 1)
                if any(history) and is_possible:
                    found[number, dim] = names.setdefault((*history, 0 if may_differ else size), f"s{len(names)}")
        return found


def _is_short_batch(first: Shapes, second: Shapes) -> bool:
    """As the last of an epoch is. That is no reason for dynamic shapes, with which compiling is slower."""
    return all(new[1:] == old[1:] and new[:1] <= old[:1] for old, new in zip(first, second))


class ProgramCache:
    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}
        self._by_age: OrderedDict[Program, _Family] = OrderedDict()
        self._recompiles = 0
        """The compiles for static shapes since a program was last used again."""
        self._has_warned = False

    def find(self, invocation: Invocation, setting: Hashable) -> tuple[Program, Values] | None:
        """A program for the call, and the values of its symbols. `setting` is what else the program depends on."""
        key, exact = _keys(invocation, setting)
        for own, program in family.programs if (family := self._families.get(key)) else ():
            if (own is not None and own != exact) or not (
                program.capture.is_predicted and program.capture.holds(invocation)
            ):
                continue
            if (values := program.capture.sizes_for(invocation)) is not None and program.fits(values, invocation.model):
                self._by_age.move_to_end(program)
                self._recompiles = 0
                return program, values
        return None

    def add(self, invocation: Invocation, setting: Hashable, world: World, build: Compile) -> tuple[Program, Values]:
        key, exact = _keys(invocation, setting)
        family = self._families.get(key) or _Family(key)
        shapes = tuple(tuple(each.shape) for each in invocation.inputs)
        is_new = shapes not in family.shapes
        if not is_new:
            family.shapes.remove(shapes)
        family.shapes.append(shapes)
        if (program := _with_dynamic_shapes(family, invocation, world, build)) is None:
            program = build(None)
            self._note_compile(program, family, invocation, is_new)
            family.programs.insert(0, (exact, program))
        else:
            # An earlier one was made for larger sizes, or else it would have served.
            family.programs.append((None, program))
        self._families[key] = self._by_age[program] = family
        while len(self._by_age) > MAX_PROGRAMS:
            self._drop(*self._by_age.popitem(last=False))
        return program, program.module.sizes.hints if program.module.sizes else {}

    def _note_compile(self, program: Program, family: _Family, invocation: Invocation, is_new_shape: bool) -> None:
        self._recompiles += 1
        if self._recompiles <= COMPILES_BEFORE_WARNING and len(self._by_age) < MAX_PROGRAMS:
            return
        cause = "a Python argument, or an attribute or global that the model reads, has a new value each time"
        if is_new_shape and len(family.shapes) > 1:
            cause = f"the shapes of its inputs change, and cannot be dynamic: {family.cause}"
        if program.capture.changes_arguments:
            raise GraphBreak(f"cannot capture the model once and for all: it changes its arguments, and {cause}")
        if not self._has_warned:
            warn(f"{type(invocation.model).__name__} keeps compiling, which is slow: {cause}")
            self._has_warned = True

    def _drop(self, program: Program, family: _Family) -> None:
        family.programs = [entry for entry in family.programs if entry[1] is not program]
        if not family.programs:
            del self._families[family.key]


def _keys(invocation: Invocation, setting: Hashable) -> tuple[Hashable, Hashable]:
    """That of the call's family, and what tells it from the others there."""
    types = [type_of(each) if isinstance(each, ShardedTensor) else None for each in invocation.inputs]
    splits = [held and (tuple(dim.axes for dim in held.dims), held.partials, held.stages) for held in types]
    return (invocation.family, tuple(splits), setting), (invocation.geometries, tuple(types))


def _with_dynamic_shapes(family: _Family, invocation: Invocation, world: World, build: Compile) -> Program | None:
    """If it fails, static shapes will do. Dimensions whose values are needed drop out; the rest try again."""
    names = family.varying()
    while names and family.attempts < MAX_DYNAMIC_ATTEMPTS:
        family.attempts += 1
        symbols, program = DynamicShapes(names, invocation.inputs), None
        try:
            program = build(symbols)
        except Exception as error:
            family.cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if symbols.needed:
            program, family.cause = None, family.cause or "a pass or a rule needs the size as a number"
        if not ranks_agree(world, symbols, program is not None):
            family.cause, family.attempts = "the ranks arrive at different conditions on them", MAX_DYNAMIC_ATTEMPTS
            return None
        if program is not None:
            family.cause = f"each program holds only for some, such as where {_conditions(symbols)}"
            return program
        blamed = {place for place, name in names.items() if name in symbols.needed} or set(names)
        small = {symbol.name for symbol in symbols.table.too_small}
        for number, dim in blamed:
            if names[number, dim] in small:
                family.too_small[number, dim] = invocation.inputs[number].shape[dim]
            else:
                family.failures[number, dim] += 1
        names = {place: name for place, name in names.items() if place not in blamed}
    return None


def _conditions(symbols: DynamicShapes) -> str:
    return ", ".join(sorted(map(str, symbols.table.conditions)))


def ranks_agree(world: World, symbols: DynamicShapes, has_program: bool) -> bool:
    """They must, to go on choosing the same program."""
    outcome = _conditions(symbols) if has_program else f"failed {sorted(symbols.needed)}"
    return not world.handshake("compiling for dynamic shapes", "", zlib.crc32(outcome.encode())).differing


class Kind(NamedTuple):
    """Far coarser than the key of a capture, which a side effect or a growing cache changes at every call."""

    switches: Hashable
    values: Hashable


def kind_of(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    given = [*enumerate(args), *kwargs.items()]
    switches: list[Any] = [torch.is_grad_enabled(), torch.is_anomaly_enabled(), *map(len, global_hooks())]
    switches += [(name, _summary(value)) for name, value in given]
    for module in model.modules():
        switches += [item for item in vars(module).items() if type(item[1]) is bool]
        switches += map(len, hooks_of(vars(module)))
    return Kind(tuple(switches), tuple(value for _, value in given if type(value) in (int, float, str)))


def _summary(value: Any) -> object:
    return value if type(value) is bool else "tensor" if isinstance(value, torch.Tensor) else type(value)


class GraphBreaks:
    """The kinds of call that have had one, so that they are not traced again."""

    def __init__(self) -> None:
        self.has_any = False
        self._reasons: dict[Hashable, dict[Hashable, str]] = {}
        self._compiled: set[Hashable] = set()
        self._warned: set[str] = set()

    def add(self, kind: Kind, graph_break: GraphBreak) -> str:
        self.has_any = True
        text = str(graph_break)
        reason = text if text.startswith("cannot") else f"cannot capture the model: {text}"
        return self._reasons.setdefault(kind.switches, {}).setdefault(kind.values, reason)

    def reason_for(self, kind: Kind) -> str | None:
        known = self._reasons.get(kind.switches, {})
        return known.get(kind.values) or (next(iter(known.values())) if len(known) >= MAX_GRAPH_BREAKS else None)

    def note_program(self, kind: Kind) -> None:
        self._compiled.add(kind.switches)

    def has_program(self, kind: Kind) -> bool:
        return kind.switches in self._compiled

    def warn(self, message: str) -> None:
        """Once for each line. If a filter makes it an error, every time."""
        if (cause := message.partition(": ")[0].partition(" at ")[2].partition(" (")[0] or message) not in self._warned:
            warn(CaptureWarning(message))
            self._warned.add(cause)
