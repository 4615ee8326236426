"""What PyTorch's ops require of their operands' values. Fake tensors pass every such check.

A condition is written against a namespace of ops: a builder's `aten` for the IR, or `torch.ops.aten` for tensors.
It gives masks of the elements that are valid.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import RULES
from apir.dialect.schema import OWN_NAMESPACES
from apir.dialect.torch_internals import OpOverload, assert_all, is_batched
from apir.ir.graph import Value

Named = Mapping[str, Any]
Condition = Callable[[Any, Named], list[Any]]


def condition_of(op: OpOverload, named: Named) -> Condition | None:
    """None if the call takes any values."""
    condition = _CONDITIONS.get(_stem(op))
    if condition is _divisor and not _divides_integers(op, named):
        return None
    chance = named["self"] if op is torch.ops.aten.bernoulli.default else named.get("p")
    parameter = {"bernoulli": chance, "normal": named.get("std")}
    return condition if _stem(op) not in parameter or _is_operand(parameter[_stem(op)]) else None


def may_check(op: OpOverload) -> bool:
    return _stem(op) in _CONDITIONS or _stem(op).endswith("_ex")


def is_unknown(op: OpOverload) -> bool:
    """Whether the op's kernel may check anything. A custom op's rule says nothing of that."""
    is_known = op in DECOMPOSITIONS or torch.Tag.nondeterministic_seeded in op.tags or op in RULES
    return not is_known or op.namespace not in OWN_NAMESPACES


def waits_for_device(op: OpOverload) -> bool:
    """Whether the op raises in Python on a GPU too. The others leave an assertion to the device."""
    return "linalg" in _stem(op) or _stem(op) in ("cholesky_inverse", "normal", "apir.group_ends")


def _stem(op: OpOverload) -> str:
    name = op.overloadpacket.__name__
    return name.removesuffix("_") if op.namespace == "aten" else f"apir.{name}" if op.namespace == "apir" else ""


def restore_skipped_check(function: Any, args: Sequence[Any], kwargs: Named) -> None:
    """These functions check only ordinary tensors, and never reach `__torch_dispatch__`."""
    if function is torch.nn.functional.one_hot:
        given = dict(zip(("input", "num_classes"), args), **kwargs)
        labels, classes = given["input"], given.get("num_classes", -1)
        if is_batched(labels):
            return  # Nor does PyTorch check them.
        assert_all(labels >= 0, "Class values must be non-negative.")
        if classes != -1:
            assert_all(labels < classes, "Class values must be smaller than num_classes.")
    elif function in _QUANTILES and isinstance(q := dict(zip(("input", "q"), args), **kwargs)["q"], torch.Tensor):
        assert_all((q >= 0) & (q <= 1), f"{function.__name__}() q values must be in the range [0, 1]")


def _meta(operand: Any) -> Any:
    """What has the shape and dtype of a tensor, or of a value of the IR."""
    return operand if isinstance(operand, torch.Tensor) else operand.type


def _is_operand(item: Any) -> bool:
    return isinstance(item, torch.Tensor | Value)


def _in_range(aten: Any, index: Any, size: int, wraps: bool = False) -> Any:
    return aten.logical_and(aten.ge(index, -size if wraps else 0), aten.lt(index, size))


def _length(operand: Any, dim: int) -> int:
    shape = _meta(operand).shape
    return shape[dim] if shape else 1


def _along_dim(aten: Any, named: Named, wraps: bool = False) -> list[Any]:
    return [_in_range(aten, named["index"], _length(named["self"], named["dim"]), wraps)]


def _rows(aten: Any, named: Named) -> list[Any]:
    return [_in_range(aten, named["indices"], _length(named["weight"], 0))]


def _flat(aten: Any, named: Named) -> list[Any]:
    return [_in_range(aten, named["index"], math.prod(_meta(named["self"]).shape), wraps=True)]


def _advanced(aten: Any, named: Named) -> list[Any]:
    masks, dim = [], 0
    for index in named["indices"]:
        is_mask = index is not None and _meta(index).dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            masks.append(_in_range(aten, index, _length(named["self"], dim), wraps=True))
        dim += len(_meta(index).shape) if is_mask else 1
    return masks


def _classes(aten: Any, named: Named) -> list[Any]:
    target, classes = named["target"], _length(named["self"], min(len(_meta(named["self"]).shape) - 1, 1))
    valid = _in_range(aten, target, classes)
    return [aten.logical_or(valid, aten.eq(target, named["ignore_index"])) if "ignore_index" in named else valid]


def _label_lists(aten: Any, named: Named) -> list[Any]:
    return [aten.logical_and(aten.ge(named["target"], -1), aten.lt(named["target"], _length(named["self"], -1)))]


def _unpooled(aten: Any, named: Named) -> list[Any]:
    return [_in_range(aten, named["indices"], math.prod(named["output_size"]))]


def _probabilities(*names: str) -> Condition:
    return lambda aten, named: [aten.logical_and(aten.ge(named[each], 0), aten.le(named[each], 1)) for each in names]


def _chance(aten: Any, named: Named) -> list[Any]:
    return _probabilities("p" if "p" in named else "self")(aten, named)


def _finite(aten: Any, named: Named) -> list[Any]:
    return [aten.lt(aten.abs(next(iter(named.values()))), torch.inf)]


def _weights(aten: Any, named: Named) -> list[Any]:
    return [*_finite(aten, named), aten.ge(named["self"], 0), aten.gt(aten.sum(named["self"], [-1]), 0)]


def _lengths(aten: Any, named: Named) -> list[Any]:
    return [aten.ge(named["lengths"], 0), aten.eq(aten.sum(named["lengths"]), named["total"])]


def _divisor(aten: Any, named: Named) -> list[Any]:
    return [aten.ne(named["other"], 0)]


def _divides_integers(op: OpOverload, named: Named) -> bool:
    if not _is_operand(named["other"]) or (_stem(op) == "div" and not named.get("rounding_mode")):
        return False
    pair = named["self"], named["other"]
    return not any(_meta(x).dtype.is_floating_point if _is_operand(x) else isinstance(x, float) for x in pair)


SKIPPING_CHECKS: dict[OpOverload, Any] = {
    torch.ops.aten.one_hot.default: torch.nn.functional.one_hot,
    torch.ops.aten.quantile.default: torch.quantile,
    torch.ops.aten.nanquantile.default: torch.nanquantile,
}
"""The ops behind the functions of `restore_skipped_check`."""
_QUANTILES = (torch.quantile, torch.nanquantile, torch.Tensor.quantile, torch.Tensor.nanquantile)
_CONDITIONS: dict[str, Condition] = {
    "_assert_async": lambda aten, named: [named["self"]],
    "_linalg_check_errors": lambda aten, named: [aten.eq(named["info"], 0)],
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dim),
    "index_fill": lambda aten, named: _along_dim(aten, named, wraps=True),
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only"), _rows),
    **dict.fromkeys(("take", "put"), _flat),
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _advanced),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _classes),
    "multilabel_margin_loss_forward": _label_lists,
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpooled),
    "binary_cross_entropy": _probabilities("self", "target"),
    "cholesky_inverse": lambda aten, named: [aten.ne(aten.diagonal(named["self"], 0, -2, -1), 0)],
    "bernoulli": _chance,
    "normal": lambda aten, named: [aten.ge(named["std"], 0)],
    "poisson": lambda aten, named: [aten.ge(named["self"], 0)],
    "multinomial": _weights,
    "apir.group_ends": _lengths,
    **dict.fromkeys(("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_pinv"), _finite),
    **dict.fromkeys(("floor_divide", "remainder", "fmod", "div"), _divisor),
}
