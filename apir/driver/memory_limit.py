"""The option `memory`: what a rank holds beside its program, and the savings with which a call stays in the limit."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence, Set
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from apir.analysis.dependence import gradients, role_of
from apir.analysis.routes import shard_bytes
from apir.comm import World
from apir.cost.cluster import nominal_cluster
from apir.cost.measure import device_memory, reserved_share
from apir.cost.ops import OPTIMIZER_STATES
from apir.cost.step import Estimate
from apir.cost.units import bytes_text
from apir.errors import Error, warn
from apir.ir.binding import bind_functions, bind_module
from apir.ir.graph import Function, Value
from apir.ir.interface import Role
from apir.ir.mesh import STAGE_AXIS
from apir.ir.module import Module
from apir.ir.pass_manager import Pipeline, gc_paused
from apir.ir.sizes import Values, hint
from apir.planner.exact import estimate
from apir.planner.fitting import SCRATCH_MARGIN, Trial, Trials, fastest_that_fits
from apir.strategy import Strategy
from apir.tune.job.predicting import optimizers_for, states_kept

GROWTH = 1.5
"""A program with dynamic shapes leaves room for larger batches, or each new one would compile."""
MOST_STATES = 4
"""Where there is room for so many copies of the weights, the optimizer need not be looked for."""
NEARLY_LEANEST = 1.05

_capacities: dict[str, int] = {}
"""By type of device, the bytes for tensors on the smallest of the job's."""


def agree_on_capacity(world: World, device: torch.device) -> None:
    """Every rank calls it. Only the first call communicates."""
    if device.type == "cuda" and not world.is_embedded and device.type not in _capacities:
        _capacities[device.type] = min(world.gather_objects(_own_capacity(device), "comparing the devices' memory"))


def _own_capacity(device: torch.device) -> int:
    total = device_memory(device)
    return int(total * (1 - reserved_share(total)))


class _Stage(NamedTuple):
    weights: int
    trained: int
    """Those of the weights that have optimizer state."""
    gradients: int
    working: float
    """The most that a step adds to the weights."""


class _Demand(NamedTuple):
    """What to leave room for."""

    states: int
    accumulates: bool = False
    """The gradients of an earlier backward pass are still held."""
    growth: float = 1.0

    def bytes_of(self, stages: Iterable[_Stage]) -> int:
        return max(
            each.weights
            + self.states * each.trained
            + self.accumulates * each.gradients
            + math.ceil(self.growth * each.working)
            for each in stages
        )


class MemoryLimit:
    """That of one program. Its choices depend on no measurement, so all ranks make the same."""

    def __init__(self, limit: float, is_given: bool, device: torch.device, entry: Function, tensors: Sequence[Tensor]):
        self.bytes, self.is_given, self._device = limit, is_given, device
        pairs = enumerate(zip(entry.args, tensors))
        learning = set(gradients(entry).values())
        trained = {
            index: each
            for index, (arg, each) in pairs
            if role_of(arg) == Role.PARAMETER and (each.requires_grad or arg in learning)
        }
        self._trained, self._ids = set(trained), set(map(id, trained.values()))
        self._accumulates, self._trains = _holds_gradients(trained.values()), bool(learning)
        self._states: int | None = None
        """As many as the program has room for, if that is fewer than it should."""
        self._known: dict[tuple[int, ...], list[_Stage]] = {}
        """By the values of the dynamic sizes."""

    @classmethod
    def of(
        cls, strategy: Strategy, world: World, device: torch.device, entry: Function, tensors: Sequence[Tensor]
    ) -> MemoryLimit | None:
        if strategy.memory is not None:
            return cls(int(strategy.memory), True, device, entry, tensors)
        if device.type != "cuda" and device.type not in _capacities:
            return None
        # Embedded ranks share the device.
        capacity = (_capacities.get(device.type) or _own_capacity(device)) // len(world.ranks)
        return cls(capacity, False, device, entry, tensors)

    def watch(self, module: Module, functions: Sequence[Function]) -> None:
        """Take the compiled program, by the functions of its stages."""
        self._module, self._functions = module, functions
        self._hints = module.sizes.hints if module.sizes else {}
        self._bound = _stages(module, self._trained, [_all_values(module, functions)] * module.stage_count)
        self._known = {}

    def serves(self, sizes: Values, model: nn.Module) -> bool:
        """Whether a later call may run the program. It may have larger inputs, or find gradients to add to."""
        if self._has_room(sizes, True):
            return True
        accumulates = _holds_gradients(each for each in model.parameters() if id(each) in self._ids)
        if self._has_room(sizes, accumulates):
            return True
        # Compiling again would find nothing better.
        return accumulates <= self._accumulates and all(sizes[name] <= hint for name, hint in self._hints.items())

    @gc_paused()
    def savings(
        self, captured: Module, pipeline: Pipeline, plain: Module, functions: Sequence[Function]
    ) -> dict[str, Any]:
        """The options with which the captured module fits. `plain` is what the pipeline has made of it without any."""
        self.watch(plain, functions)
        with self._refusing_nothing_by_default():
            return {} if self._has_room(self._hints, self._accumulates) else self._search(captured, pipeline)
        return {}

    @contextlib.contextmanager
    def _refusing_nothing_by_default(self) -> Iterator[None]:
        """A program may well run although the cost model cannot follow it."""
        try:
            yield
        except Exception as error:
            if self.is_given or isinstance(error, Warning):
                raise
            self.bytes = math.inf

    def _search(self, captured: Module, pipeline: Pipeline) -> dict[str, Any]:
        static = bind_module(captured, self._hints)
        trials = Trials(static, pipeline, nominal_cluster(self._device, captured.mesh.size), optimizer_states=0)
        for demand in self._demands(is_dynamic=static is not captured):
            if (chosen := fastest_that_fits(trials, partial(self._excess, demand, self.bytes))) is not None:
                break
        else:
            chosen = self._last_resort(trials, demand)
        self._states = demand.states if demand.states < self._states_wanted(demand.accumulates) else None
        return chosen.options

    def _demands(self, is_dynamic: bool) -> Iterator[_Demand]:
        """From what is wanted down to what is needed."""
        found, held = self._states_found or 0, self._accumulates
        wanted = _Demand(self._states_wanted(held), held)
        yield from dict.fromkeys([wanted._replace(growth=GROWTH if is_dynamic else 1.0), wanted, _Demand(found, held)])

    def _last_resort(self, trials: Trials, demand: _Demand) -> Trial:
        """A prediction is no reason to refuse a job that has asked for no limit."""
        leanest = min(trials.extremes(), key=partial(self._excess, demand, 0))
        least, stages = self._excess(demand, 0, leanest), self._stages(leanest.module, leanest.estimate)
        state = demand.bytes_of(each._replace(working=0) for each in stages)
        options = ", ".join(f"{name}={value}" for name, value in leanest.savings.options.items())
        message = (
            f"{self._name()} is too little for this call. The least that would do is {bytes_text(least)} "
            f"({least} bytes){options and ', with '}{options}; weights and optimizer state take {bytes_text(state)} "
            "of that. Shard them over more ranks with fsdp, tp or pp, or use a smaller batch"
        )
        if demand.accumulates:
            message += ". Gradients from the last backward() count too, unless zero_grad() comes before the call"
        # A submodule has only a share of the limit, and what it needs while it runs may well be free.
        if "parts" not in leanest.module.options:
            if self.is_given:
                raise Error(message)
            warn(message)
        return fastest_that_fits(trials, partial(self._excess, demand, NEARLY_LEANEST * least)) or leanest

    def _name(self) -> str:
        size = bytes_text(self.bytes)
        return f"memory={size!r}" if self.is_given else f"the device's memory ({size})"

    def _excess(self, demand: _Demand, limit: float, trial: Trial) -> float:
        return demand.bytes_of(self._stages(trial.module, trial.estimate)) - limit

    def _has_room(self, sizes: Values, accumulates: bool) -> bool:
        """The cheap answers come first: a program with room to spare needs no estimate."""
        key = tuple(sizes[name] for name in self._hints)
        if _Demand(MOST_STATES, True, _growth(self._hints.values(), key)).bytes_of(self._bound) <= self.bytes:
            return True
        if any(self._fits(stages, accumulates, _growth(known, key)) for known, stages in self._known.items()):
            return True
        if key in self._known:
            return False
        module, functions = bind_module(self._module, sizes), self._functions
        functions = bind_functions(functions, table, sizes) if (table := self._module.sizes) else functions
        with self._refusing_nothing_by_default():
            found = estimate(module, nominal_cluster(self._device, module.mesh.size), functions, optimizer_states=0)
            self._known[key] = self._stages(module, found)
        return key not in self._known or self._fits(self._known[key], accumulates, 1.0)

    def _fits(self, stages: Sequence[_Stage], accumulates: bool, growth: float) -> bool:
        demand = _Demand(MOST_STATES, accumulates, growth)
        if demand.bytes_of(stages) > self.bytes:
            demand = demand._replace(states=self._states_wanted(accumulates) if self._states is None else self._states)
        return demand.bytes_of(stages) <= self.bytes

    def _states_wanted(self, accumulates: bool) -> int:
        """An optimizer may yet be made for a model that trains. Until then, held gradients may use its room."""
        return (OPTIMIZER_STATES - accumulates) * self._trains if self._states_found is None else self._states_found

    @cached_property
    def _states_found(self) -> int | None:
        return max((states_kept([each]) for each in optimizers_for(self._ids)), default=None)

    def _stages(self, module: Module, found: Estimate) -> list[_Stage]:
        # The default limit has left room already.
        margin = SCRATCH_MARGIN if self.is_given else 1
        return _stages(
            module, self._trained, [margin * (each.peak_memory - each.resting.weights) for each in found.stages]
        )


def _stages(module: Module, trained: Set[int], working: Sequence[float]) -> list[_Stage]:
    entry = module.entry
    weights = [arg for arg in entry.args if role_of(arg) in (Role.PARAMETER, Role.BUFFER, Role.CONSTANT)]
    updated = [entry.args[index] for index in trained]
    kinds = weights, updated, [entry.results[index] for index in gradients(entry)] or updated

    def held(values: Iterable[Value], stage: int) -> int:
        return sum(shard_bytes(each.type) for each in values if each.type.is_held_at({STAGE_AXIS: stage}))

    return [_Stage(*(held(each, stage) for each in kinds), rest) for stage, rest in enumerate(working)]  # type: ignore[call-arg]


def _all_values(module: Module, functions: Sequence[Function]) -> int:
    """More than a step can add: the inputs, and every value twice, for each micro-batch."""
    made = sum(shard_bytes(each.type) for function in functions for op in function.walk_all() for each in op.results)
    inputs = sum(hint(arg.type.nbytes) for arg in module.entry.args if role_of(arg) == Role.INPUT)
    return inputs + 2 * module.microbatches * made


def _growth(old: Iterable[int], new: Iterable[int]) -> float:
    """No value grows faster than the square of a size."""
    return math.prod(max(after / before, 1) ** 2 for before, after in zip(old, new))


def _holds_gradients(parameters: Iterable[Tensor]) -> bool:
    return any(each.grad is not None for each in parameters)
