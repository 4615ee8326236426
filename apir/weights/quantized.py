"""Refusing quantized weights that would be loaded without their scales."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from apir.errors import Error
from apir.weights.slots import listed

_PACKED = (torch.int8, torch.uint8, torch.int32, torch.uint32)


def check_scales(
    matched: Mapping[str, tuple[torch.dtype, Tensor]],
    unused: Mapping[str, torch.dtype],
    missing: Collection[str],
    is_declared: bool = False,
) -> None:
    """`matched` has each stored dtype and the tensor that it is for. `is_declared`: the files say they are quantized.

    Libraries agree neither on the names of scales nor on their meaning, so any tensor that is left over may be one.
    """
    for name, (stored, tensor) in matched.items():
        if isinstance(tensor, nn.Parameter) and _is_integer(stored) != _is_integer(tensor.dtype):
            raise _refusal(f"{name} is stored as {stored}, and is {tensor.dtype} in the model")
        others = _beside(name, missing) if _is_narrow(tensor.dtype) else []
        if _is_narrow(stored):
            is_widened = stored.is_floating_point and stored != tensor.dtype
            if is_widened and is_declared:
                raise _refusal(f"{name} is stored as {stored}, beside a config.json with a quantization_config")
            others += list(unused) if is_widened else _beside(name, unused)
        if others:
            raise _refusal(f"{name}, stored as {stored}, would be loaded without {listed(others)}")
    for name, stored in unused.items():
        if stored in _PACKED and (others := list(missing) if is_declared else _beside(name, missing)):
            raise _refusal(f"it has {name}, of {stored}, in place of {listed(others)}")


def module_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _beside(name: str, others: Collection[str]) -> list[str]:
    return [each for each in others if each.startswith(f"{name}.") or module_of(each) == module_of(name)]


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype != torch.bool


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _refusal(problem: str) -> Error:
    return Error(
        f"quantized weights mean nothing without their scales, and {problem}. Dequantize the checkpoint first, or "
        "build the model with the layers that it was saved from"
    )
