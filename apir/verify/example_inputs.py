"""Seeded inputs on which a module runs and gives finite results."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from apir.errors import Error
from apir.ir.binding import bind_module
from apir.ir.graph import Op, Value
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.verify.interpreter import evaluate
from apir.verify.widening import wide

MAX_ELEMENTS = 2**28
_FILLED_IN = (Role.RANDOM, Role.TANGENT)
_INDEX_ARGUMENTS = ("index", "indices", "target")


def example_inputs(module: Module, seed: int = 0) -> list[torch.Tensor]:
    """A tensor for each argument of the entry function: the bound one where there is one, and otherwise a drawn one."""
    dynamic, module = module, bind_module(module, module.sizes.hints) if module.sizes else module
    values = (*module.entry.args, *(result for op in module.walk() for result in op.results))
    if large := [value.type.replicated for value in values if value.type.numel > MAX_ELEMENTS]:
        raise Error(f"{large[0]} is too large to check: the limit is {MAX_ELEMENTS} elements; use smaller sizes")
    for index, tensor in module.bound.items():
        _check_input(module.entry.args[index], tensor)
    runs, failure = [], None
    # Logarithms and roots need positive numbers, indices that get an offset a smaller range, and divisors ones.
    for shrink, is_positive in itertools.product((1, 0.5, 0.1, 0), (False, True)):
        generator = torch.Generator().manual_seed(seed)
        inputs = [
            module.bound[index] if index in module.bound else _draw(arg, module, generator, is_positive, shrink)
            for index, arg in enumerate(module.entry.args)
        ]
        try:
            results = evaluate(dynamic, [tensor.detach().clone() for tensor in inputs])
        except (Error, RuntimeError, IndexError) as error:
            failure = failure or error
            continue
        runs.append((sum(int(result.to(wide(result.dtype)).isnan().sum()) for result in results), inputs))
        if not runs[-1][0]:
            break
    if not runs:
        raise Error(f"found no inputs on which the module runs, so give your own: {failure}") from failure
    return min(runs, key=lambda run: run[0])[1]


def complete_inputs(module: Module, given: Sequence[torch.Tensor], seed: int = 0) -> list[torch.Tensor]:
    """`given` holds a tensor for each argument, or for each but the random and tangent ones, which are then drawn."""
    module = bind_module(module, module.sizes.hints) if module.sizes else module
    args, rest, generator = module.entry.args, list(given), torch.Generator().manual_seed(seed)
    needed = [arg for arg in args if arg.attrs.get("role") not in _FILLED_IN]
    if len(rest) not in (len(args), len(needed)):
        raise Error(f"@{module.entry.name} takes {len(needed)} tensors, but {len(rest)} were given")
    taken = dict(zip(args if len(rest) == len(args) else needed, rest))
    for arg, tensor in taken.items():
        _check_input(arg, tensor)
    return [taken[arg].detach() if arg in taken else _draw(arg, module, generator) for arg in args]


def _check_input(arg: Value, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"the input for {arg} is of type {type(tensor).__name__}, not a tensor")
    if (tensor.dtype, tensor.shape) != (arg.type.dtype, arg.type.shape):
        raise Error(f"the input for {arg} is a tensor of {tensor.dtype} with shape {list(tensor.shape)}")


def _draw(
    arg: Value, module: Module, generator: torch.Generator, is_positive: bool = False, shrink: float = 1
) -> torch.Tensor:
    dtype, shape, role, device = arg.type.dtype, arg.type.shape, arg.attrs.get("role"), module.entry.device
    if role == Role.RANDOM:
        seed = torch.randint(2**31, shape if dtype != torch.uint8 else (), generator=generator)
        return torch.Generator(device).manual_seed(int(seed)).get_state() if dtype == torch.uint8 else seed.to(dtype)
    if dtype == torch.bool:
        drawn = torch.rand(shape, generator=generator) < 0.75
    elif not (dtype.is_floating_point or dtype.is_complex):
        # An integer that indexes nothing is most often a mask.
        count = min(_index_range(arg, module) or 2, torch.iinfo(dtype).max)
        low = int(is_positive and not shrink)
        drawn = torch.randint(low, max(int(count * shrink), low + 1), shape, generator=generator)
    elif is_positive or role == Role.BUFFER or (role == Role.TANGENT and not shape):
        drawn = 0.1 + 0.8 * torch.rand(shape, generator=generator, dtype=wide(dtype))
    else:
        drawn = torch.randn(shape, generator=generator, dtype=wide(dtype))
    if role == Role.PARAMETER and drawn.is_floating_point():
        # As in a layer's own initialisation, so that deep models neither overflow nor saturate.
        drawn /= math.sqrt(math.prod(shape[1:]) or 1)
    return drawn.to(device, dtype)


def _index_range(arg: Value, module: Module) -> int | None:
    """The size of the smallest dimension that the argument, or an integer computed from it, indexes."""
    sizes, pending, seen = [], [arg], {arg}
    while pending:
        value = pending.pop()
        for op in value.uses:
            if (size := _indexed_size(op, value)) is not None:
                sizes.append(size)
                continue
            integers = {result for result in op.results if result.type.dtype in (torch.int64, torch.int32)}
            pending += integers - seen
            seen |= integers
    return min(sizes, default=None)


def _indexed_size(op: Op, value: Value) -> int | None:
    named: dict[str, Any] = op.definition.arguments(op.operands, op.attrs)
    indices = next((named[name] for name in _INDEX_ARGUMENTS if name in named), None)
    if not any(each is value for each in (indices if isinstance(indices, list) else [indices])):
        return None
    if "num_weights" in named:
        return named["num_weights"]
    table = named.get("self", op.operands[0])
    if not (shape := table.type.shape) or table is value:
        return None
    if isinstance(indices, list):
        return shape[indices.index(value)]
    return shape[named.get("dim", min(1, len(shape) - 1) if "target" in named else 0)]
