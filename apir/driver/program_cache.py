"""What a model remembers of its compiles: the programs and the graph breaks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.comm import World
from apir.driver.dynamism import Compile, Dynamism
from apir.driver.program import Program
from apir.errors import warn
from apir.frontend.graph_break import CaptureWarning, GraphBreak
from apir.frontend.guards.fingerprint import Focus
from apir.frontend.guards.identity import LastFingerprints
from apir.frontend.guards.invocation import Invocation
from apir.frontend.guards.scalars import Group
from apir.frontend.torch_internals import global_hooks, hooks_of
from apir.ir.sizes import Values
from apir.tensor import ShardedTensor, type_of

MAX_PROGRAMS = 64
"""Past that, the one unused for longest is dropped."""
MAX_GRAPH_BREAKS = 4
"""Past that, calls that differ only in the numbers and strings that they pass are not traced."""
COMPILES_BEFORE_WARNING = 8


class _Entry(NamedTuple):
    program: Program
    exact: Hashable
    """The sizes and layouts of the inputs that it is for, or None if they are dynamic."""
    is_dynamic: bool
    """In sizes or in numbers."""


@dataclass(eq=False)
class _Family:
    """Calls that differ only in the sizes of their inputs and in Python's numbers, as far as one focus shows."""

    key: tuple[Focus | None, Hashable]
    dynamism: Dynamism
    entries: list[_Entry] = field(default_factory=list)


class ProgramCache:
    def __init__(self) -> None:
        self._families: dict[Hashable, _Family] = {}
        self._foci: list[Focus | None] = []
        """Those of the families, the last used first."""
        self._by_age: OrderedDict[Program, _Family] = OrderedDict()
        self._recompiles = 0
        """The compiles for one shape or one value of a number, since a program was last used again."""
        self._has_warned, self._fingerprints = False, LastFingerprints()

    def invocation(
        self, model: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Invocation:
        """Under the focus that is the most likely to serve it."""
        return Invocation(model, forward, args, kwargs, self.focus, self._fingerprints if self.focus else None)

    @property
    def focus(self) -> Focus | None:
        return self._foci[0] if self._foci else None

    def find(self, invocation: Invocation, setting: Hashable) -> tuple[Program, Values] | None:
        """A program for the call, and the values of its symbols. `setting` is what else the program depends on."""
        for family, view, exact in self._families_of(invocation, setting):
            for program, own, is_dynamic in family.entries:
                capture = program.capture
                if (own is not None and own != exact) or not (capture.is_predicted and capture.holds(view)):
                    continue
                values = capture.sizes_for(view)
                if values is not None and program.fits(values, invocation.model):
                    self._note_use(program, family)
                    self._recompiles = 0
                    family.dynamism.attempts *= not is_dynamic
                    return program, values
        return None

    def add(self, invocation: Invocation, setting: Hashable, world: World, build: Compile) -> tuple[Program, Values]:
        related = [family for family, _, _ in self._families_of(invocation, setting)]
        dynamism = related[0].dynamism if related else Dynamism()
        is_new_shape = dynamism.note_shapes(invocation)
        # Those that were dynamic in the last program stay so.
        earlier = (program for program, family in reversed(self._by_age.items()) if family in related)
        found = (program.capture.changing_numbers(invocation) for program in earlier)
        numbers = next((each for each in found if each is not None), [])
        dynamic = dynamism.compile(invocation, numbers, world, build)
        program, has_dynamic_shapes = dynamic or (build(None), False)
        dynamism.is_step |= program.capture.changes_arguments
        if dynamic is None or program.capture.scalars.cause:
            self._note_compile(program, dynamism, invocation, is_new_shape, numbers)

        key, exact = _keys(invocation.under(program.capture.focus), setting)
        family = self._families.setdefault(key, _Family(key, dynamism))
        entry = _Entry(program, None if has_dynamic_shapes else exact, dynamic is not None)
        # An earlier one with dynamic shapes was made for larger sizes, or else it would have served.
        family.entries.insert(len(family.entries) if has_dynamic_shapes else 0, entry)
        self._note_use(program, family)
        while len(self._by_age) > MAX_PROGRAMS:
            self._drop(*self._by_age.popitem(last=False))
        return program, program.module.sizes.hints if program.module.sizes else {}

    def _families_of(self, invocation: Invocation, setting: Hashable) -> Iterator[tuple[_Family, Invocation, Hashable]]:
        for focus in self._foci:
            key, exact = _keys(view := invocation.under(focus), setting)
            if (family := self._families.get(key)) is not None:
                yield family, view, exact

    def _note_use(self, program: Program, family: _Family) -> None:
        self._by_age[program] = family
        self._by_age.move_to_end(program)
        if self._foci[:1] != [family.key[0]]:
            self._foci = list(dict.fromkeys(each.key[0] for each in reversed(self._by_age.values())))

    def _note_compile(
        self, program: Program, dynamism: Dynamism, invocation: Invocation, is_new_shape: bool, numbers: Sequence[Group]
    ) -> None:
        self._recompiles += 1
        if self._recompiles <= COMPILES_BEFORE_WARNING and len(self._by_age) < MAX_PROGRAMS:
            return
        cause = "a Python argument, or an attribute or global that the model reads, has a new value each time"
        if why := numbers and (program.capture.scalars.cause or dynamism.cause):
            cause = f"{cause}, and cannot be dynamic: {why}"
        elif is_new_shape and len(dynamism.shapes) > 1:
            cause = f"the shapes of its inputs change, and cannot be dynamic: {dynamism.cause}"
        if program.capture.changes_arguments:
            raise GraphBreak(f"cannot capture the model once and for all: it changes its arguments, and {cause}")
        if program.capture.reads_what_it_keeps:
            raise GraphBreak(f"cannot capture the model once and for all: it reads what it has kept, and {cause}")
        if not self._has_warned:
            warn(f"{type(invocation.model).__name__} keeps compiling, which is slow: {cause}")
            self._has_warned = True

    def _drop(self, program: Program, family: _Family) -> None:
        family.entries = [entry for entry in family.entries if entry.program is not program]
        if not family.entries:
            del self._families[family.key]


def _keys(invocation: Invocation, setting: Hashable) -> tuple[tuple[Focus | None, Hashable], Hashable]:
    """That of the call's family, and what tells it from the others there."""
    types = [type_of(each) if isinstance(each, ShardedTensor) else None for each in invocation.inputs]
    splits = [held and (tuple(dim.axes for dim in held.dims), held.partials, held.stages) for held in types]
    return (invocation.focus, (invocation.family, tuple(splits), setting)), (invocation.geometries, tuple(types))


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
