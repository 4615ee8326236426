"""Ops that check their operands' values. In a model's Python they raise on every rank, or on none."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from apir.dialect.aten import aten_op
from apir.dialect.checks import condition_of, may_check
from apir.dialect.torch_internals import OpOverload
from apir.frontend.annotate import OP_BY_OP
from apir.runtime.tensor.ruled import is_expanding
from apir.runtime.tensor.sharded import Handler, first_sharded
from apir.runtime.tensor.whole import run_whole


def with_checks(op: OpOverload, handler: Handler) -> Handler:
    return partial(_checked, op, handler) if may_check(op) else handler


def _checked(op: OpOverload, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """On other devices a failed check ends the process, so there is nothing to catch."""
    if OP_BY_OP.get() is not None and not is_expanding.get() and first_sharded(args, kwargs).device.type == "cpu":
        named = aten_op(op).schema.named(args, kwargs)
        masks = condition(torch.ops.aten, named) if (condition := condition_of(op, named)) else []
        if named.get("check_errors") or not all(mask.all() for mask in masks):
            return run_whole(op, args, kwargs)
    return handler(args, kwargs)
