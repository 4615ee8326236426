"""A module: the mesh, the functions, and what the passes have established so far."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from apir.errors import Error
from apir.ir.graph import Function, Op
from apir.ir.mesh import MICROBATCH_AXIS, STAGE_AXIS, Axis, Mesh
from apir.ir.printer import print_module
from apir.ir.size_table import SizeTable
from apir.ir.sizes import Size


class Role:
    """The `role` attribute of the entry function's arguments and results. The defaults are `input` and `output`."""

    INPUT = "input"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    CONSTANT = "constant"
    RANDOM = "random"
    """As an argument, the seed or the generator's state; as a result, the state afterwards."""
    TANGENT = "tangent"
    """The gradient that arrives for the result numbered `of`."""

    OUTPUT = "output"
    UPDATE = "update"
    """The new contents of the argument numbered `of`."""
    GRADIENT = "gradient"
    """The gradient of the argument numbered `of`."""
    CHECK = "check"
    """The number of elements that fail a check of values. Unless it is 0, the other results mean nothing."""


class Module:
    runner: ClassVar[Callable[..., tuple[torch.Tensor, ...]]]
    """Set by the runtime, which the IR does not import."""

    def __init__(self, mesh: Mesh, entry: Function) -> None:
        self.mesh = mesh
        self.microbatches = 1
        self.functions = [entry]
        self.options: dict[str, Any] = {}
        """The options of `apir.compile` that concern the passes, as attribute values."""
        self.guarantees: list[str] = []
        self.bound: dict[int, torch.Tensor] = {}
        """Tensors for arguments of the entry function, by number. The text form leaves them out."""

    @property
    def entry(self) -> Function:
        return self.functions[0]

    @entry.setter
    def entry(self, function: Function) -> None:
        self.functions[0] = function

    @property
    def sizes(self) -> SizeTable | None:
        """The symbols in the shapes of the entry function's arguments, if there are any."""
        shapes = (arg.type.shape for arg in reversed(self.entry.args) if arg.type.is_symbolic)
        return next((size.table for shape in shapes for size in shape if isinstance(size, Size)), None)

    @property
    def stage_count(self) -> int:
        return self.mesh.get(STAGE_AXIS, 1)

    @property
    def microbatch_axis(self) -> Axis:
        return Axis(MICROBATCH_AXIS, self.microbatches)

    def axis(self, name: str) -> Axis:
        if name == MICROBATCH_AXIS and self.microbatches > 1:
            return self.microbatch_axis
        if name not in self.mesh:
            raise Error(f"there is no axis {name!r} in {self.mesh!r}")
        return Axis(name, self.mesh[name])

    def walk(self) -> Iterator[Op]:
        """Every op, in order, in regions too. A pass may erase and insert ops as it goes; new ones are not visited."""
        for function in list(self.functions):
            yield from function.walk_all()

    def run(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run every rank in this process, and return the entry function's results as ordinary tensors.

        Give a tensor for each argument, or, for a captured module, only for the model's inputs.
        """
        return Module.runner(self, *inputs)

    def __str__(self) -> str:
        return print_module(self)


class ModuleSnapshot:
    """Two are equal only if nothing but the module's guarantees changed between them. Far cheaper than verifying.

    It compares objects by identity, so a function that was rebuilt counts as changed.
    """

    def __init__(self, module: Module) -> None:
        parts: list[object] = [module.mesh, module.microbatches, *module.options, *module.options.values()]
        pending = list(module.functions)
        for function in pending:
            parts += function, function.name, function.device, *function.args, *function.results
            for attrs in (function.attrs, *(arg.attrs for arg in function.args), *function.result_attrs):
                parts += attrs, *attrs, *attrs.values()
            for op in function.ops:
                parts += op, op.definition, op.operands, op.attrs, op.results, op.stages, op.is_backward, op.location
                if op.definition.regions:
                    pending += op.regions
        self._parts = parts

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ModuleSnapshot) or len(self._parts) != len(other._parts):
            return False
        return all(map(operator.is_, self._parts, other._parts))
