"""PyTorch's functions with a dynamic number in a tensor, where the model has given them a Python number.

The two take part in type promotion differently, so every operand is cast to the dtype that the kernel would have used.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from apir.frontend.guards.scalars import is_proxy, plain

AsTensor = Callable[[Any], Tensor]
"""From a dynamic number to a tensor without dimensions that holds it exactly."""

_SCALING = {"mul", "multiply", "div", "divide", "true_divide", "truediv", "floordiv", "floor_divide", "lerp"}
_ADDING = {"add", "sub", "subtract", "rsub"}
_ELEMENTWISE = {
    *_SCALING, *_ADDING, "pow", "rpow", "rfloordiv", "remainder", "mod", "rmod", "fmod",
    "eq", "ne", "lt", "le", "gt", "ge", "clamp", "clip", "clamp_min", "clamp_max", "where", "xlogy",
}  # fmt: skip
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
"""The keyword by which the second operand is multiplied."""
_FILLED = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0, "tensor": 0, "as_tensor": 0, "new_tensor": 1}
"""The position of the contents."""
_OPTIONS = ("alpha", "value", "condition", "rounding_mode")


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The arguments of a call, with `function` of each dynamic number."""
    if type(value) in (tuple, list):
        return type(value)(mapped(function, each) for each in value)
    if type(value) is slice:
        return slice(*mapped(function, (value.start, value.stop, value.step)))
    if type(value) is dict:
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value) if is_proxy(value) else value


def with_tensors(function: Any, args: Any, kwargs: dict[str, Any], as_tensor: AsTensor) -> Any:
    """The result, or `NotImplemented` if the function needs a number."""
    spelled = getattr(function, "__name__", "")
    name = spelled.strip("_")
    if "out" in kwargs or kwargs.get("requires_grad") or not _is_torchs(function, spelled):
        return NotImplemented
    if name == "ipow" or (spelled == f"{name}_" and name in (*_ELEMENTWISE, *_FACTORS, "masked_fill")):
        copying = getattr(Tensor, name.removeprefix("i"))
        result = with_tensors(copying, (args[0].clone(), *args[1:]), kwargs, as_tensor)
        return result if result is NotImplemented else args[0].copy_(result)
    if name in _FACTORS and list(kwargs) == [_FACTORS[name]] and is_proxy(factor := kwargs[_FACTORS[name]]):
        return _with_factor(function, name, args, as_tensor(factor))
    if name in ("rdiv", "rtruediv"):
        return args[0].reciprocal() * args[1]
    if name in _ELEMENTWISE:
        return _elementwise(function, name, args, kwargs, as_tensor)
    if name in _FILLED:
        return _filled(function, _FILLED[name], args, kwargs, as_tensor)
    if name in ("masked_fill", "fill", "setitem") and is_proxy(value := kwargs.get("value", args[-1])):
        x, filling = args[0], as_tensor(value).to(args[0])
        if name == "masked_fill":  # Given a tensor, it would read that on the host.
            return torch.where(kwargs["mask"] if "mask" in kwargs else args[1], filling, x)
        return function(x, *args[1:-1], filling)
    return NotImplemented


def _is_torchs(function: Any, name: str) -> bool:
    """A library may hand modes a function of its own, of the same name."""
    module = getattr(function, "__module__", None) or getattr(function, "__objclass__", object).__module__
    return module.partition(".")[0] == "torch" and (hasattr(Tensor, name) or hasattr(torch, name))


def _elementwise(function: Any, name: str, args: Any, kwargs: dict[str, Any], as_tensor: AsTensor) -> Any:
    first = int(name == "where")
    if first and function is not torch.where:
        return NotImplemented
    named = {key: item for key, item in kwargs.items() if key not in _OPTIONS}
    operands = [each for each in (*args[first:], *named.values()) if each is not None]
    if any(map(is_proxy, map(kwargs.get, _OPTIONS))) or not any(map(is_proxy, operands)):
        return NotImplemented
    leader = next((each for each in operands if isinstance(each, Tensor)), plain(operands[0]))
    dtype = reduce(torch.promote_types, (torch.result_type(leader, plain(each)) for each in operands))
    if not (dtype.is_floating_point or dtype is torch.int64):
        return NotImplemented
    device = leader.device if isinstance(leader, Tensor) else (args[0] if args else kwargs["condition"]).device
    # These kernels do not round the number to half precision.
    is_widened = dtype.itemsize < 4 and (name in _SCALING or (name in _ADDING and device.type != "cpu"))
    wide = torch.float32 if is_widened else dtype

    def cast(operand: Any) -> Any:
        if is_proxy(operand) or isinstance(operand, Tensor):
            return as_tensor(operand).to(device, wide) if is_proxy(operand) else operand.to(wide)
        return None if operand is None else torch.full((), operand, dtype=wide, device=device)

    result = function(*args[:first], *map(cast, args[first:]), **kwargs | {key: cast(x) for key, x in named.items()})
    return result.to(dtype) if is_widened else result


def _with_factor(function: Any, name: str, args: Any, factor: Tensor) -> Any:
    if not all(isinstance(each, Tensor) and each.dtype == args[0].dtype and each.is_floating_point() for each in args):
        return NotImplemented
    dtype, device = args[0].dtype, args[0].device
    wide = torch.promote_types(dtype, torch.float32)
    factor = factor.to(device, dtype if name in _ADDING and device.type == "cpu" else wide)
    first, second, *rest = (each.to(wide) for each in args)
    return function(first, second * factor, *rest).to(dtype)


def _filled(function: Any, at: int, args: Any, kwargs: dict[str, Any], as_tensor: AsTensor) -> Any:
    keyword = next((key for key in ("fill_value", "data", "s") if key in kwargs), None)
    contents, found = kwargs[keyword] if keyword else args[at], list[Any]()
    mapped(found.append, contents)
    if not found:
        return NotImplemented
    if keyword:
        like = function(*args, **kwargs | {keyword: mapped(plain, contents)})
    else:
        like = function(*args[:at], mapped(plain, contents), *args[at + 1 :], **kwargs)

    def stacked(item: Any) -> Tensor:
        if type(item) in (tuple, list):
            return torch.stack([stacked(each) for each in item])
        return as_tensor(item).to(like) if is_proxy(item) else like.new_full((), item)

    return torch.empty_like(like).copy_(stacked(contents))
