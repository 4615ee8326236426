"""Fused kernels at run time. Equal text means one kernel, whichever layer, rank or model it comes from."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from apir.codegen.torch_internals import compile_for, compile_for_any_sizes, has_cpp_compiler, has_triton
from apir.errors import Error, warn
from apir.kernels.memory import unaliased

Body = Callable[..., Sequence[Tensor]]

# Left to itself, Inductor drops a cast to a coarser dtype and back, which a model may make on purpose. It also
# folds `x * 0` to zeros, though `x` may have a NaN.
_OPTIONS: dict[str, Any] = {"emulate_precision_casts": True, "joint_graph_constant_folding": False}


class InductorKernel:
    """It compiles at its first call, and again for operands with other strides."""

    def __init__(self, source: str, is_dynamic: bool) -> None:
        namespace: dict[str, Any] = {"torch": torch, "tanh": tanh, "__name__": __name__}
        # PyTorch remembers which sizes have changed by a function's file and name.
        name = f"<apir kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
        exec(compile(source, name, "exec"), namespace)
        self._unfused: Body = namespace["kernel"]
        self._compiled: Body | None = compile_body(self._unfused, is_dynamic)

    def __call__(self, where: str, *args: Any) -> Sequence[Tensor]:
        """A body may give back an operand itself, or one tensor twice, and later ops write over results."""
        if self._compiled is None:
            return unaliased(self._unfused(*args), args)
        try:
            return unaliased(self._compiled(*args), args)
        except Exception as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        # If this raises too, the fault is not Inductor's.
        results = unaliased(self._unfused(*args), args)
        self._compiled = None
        warn(f"Inductor cannot compile the ops that begin at {where}, so they run unfused: {cause}")
        return results


@cache
def kernel_for(source: str, device: str, is_dynamic: bool) -> InductorKernel:
    require_compiler(device)
    return InductorKernel(source, is_dynamic)


def compile_body(body: Body, is_dynamic: bool) -> Body:
    """Fixed sizes need none of `torch.compile`'s checks, which take as long as a small kernel itself."""
    if is_dynamic:
        return compile_for_any_sizes(body, _OPTIONS)
    versions: dict[tuple[Any, ...], Body] = {}

    def run(device: torch.device, *operands: Tensor) -> Sequence[Tensor]:
        key = device, torch.get_num_threads(), *[(each.dtype, each.shape, each.stride()) for each in operands]
        if (version := versions.get(key)) is None:
            version = versions[key] = compile_for(partial(body, device), operands, _OPTIONS)
        return version(*operands)

    return run


def tanh(x: Tensor) -> Tensor:
    """For float32 on the CPU, where Inductor's own takes twice as long. Near zero, `1 - decay` would lose digits."""
    if x.dtype != torch.float32:
        return torch.tanh(x)
    square, decay = x * x, torch.exp(-2 * x.abs())
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    size = (1 - decay) / (1 + decay)
    return torch.where(square < 1 / 16, series, torch.where(x < 0, -size, size))


def require_compiler(device: str) -> None:
    if device == "cpu" and not has_cpp_compiler():
        raise Error(
            'backend="inductor" needs a C++ compiler, and found none. Install g++ or clang++, name it in the '
            'environment variable CXX, or use backend="eager"'
        )
    if device in ("cuda", "xpu") and not has_triton():
        raise Error(f'backend="inductor" needs Triton on {device}. Install it, or use backend="eager"')
