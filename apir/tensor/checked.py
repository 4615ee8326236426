"""Ops that check their operands' values. They raise on every rank, or on none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from apir.dialect.aten import aten_op
from apir.dialect.checks import condition_of, may_check, waits_for_device
from apir.dialect.torch_internals import OpOverload, assert_all
from apir.frontend.torch_internals import running_autograd_node
from apir.tensor.ruled import is_expanding
from apir.tensor.sharded import Handler, first_sharded
from apir.tensor.whole import run_whole


def with_checks(op: OpOverload, handler: Handler) -> Handler:
    return partial(_checked, op, handler) if may_check(op) else handler


def _checked(op: OpOverload, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A piece's kernel may not see what is wrong, such as an index that no rank's rows hold."""
    if not is_expanding.get() and running_autograd_node() is None:
        named = aten_op(op).schema.named(args, kwargs)
        masks = condition(torch.ops.aten, named) if (condition := condition_of(op, named)) else []
        if first_sharded(args, kwargs).device.type != "cpu" and not waits_for_device(op):
            for mask in masks:
                assert_all(mask.all(), f"{op} got a value that is out of range")
        elif named.get("check_errors") or not all(mask.all() for mask in masks):
            return run_whole(op, args, kwargs)
    return handler(args, kwargs)
