"""The batch that trl's online trainers generate at once, as their configs would derive it on one device.

A config derives one of `generation_batch_size` and `steps_per_generation` from the other and the number of processes.
That happens before any trainer sees it, and hides which was given. So importing this makes configs note it.
"""

from __future__ import annotations

from functools import wraps
from typing import Any

from transformers import TrainingArguments

from apir.errors import Error

_GIVEN = "_given_generation_batch_size"
_post_init = TrainingArguments.__post_init__


@wraps(_post_init)
def _noting_what_was_given(args: Any) -> None:
    if hasattr(args, "generation_batch_size"):
        setattr(args, _GIVEN, args.generation_batch_size)
    _post_init(args)


TrainingArguments.__post_init__ = _noting_what_was_given  # type: ignore[method-assign]


def derive_generation_batch(args: Any) -> None:
    size, steps = getattr(args, "generation_batch_size", None), getattr(args, "steps_per_generation", None)
    if size is None or steps is None or size == (batch := args.per_device_train_batch_size) * steps:
        return
    if not hasattr(args, _GIVEN):
        raise Error(f"import apir.huggingface before you make the {type(args).__name__}, which counts the processes")
    if getattr(args, _GIVEN) == size:
        args.steps_per_generation = size // batch
    else:
        args.generation_batch_size = batch * steps
    sizes = {"generation_batch_size": (args.generation_batch_size, args.num_generations)}
    if args.do_eval and args.eval_strategy != "no":
        group = args.num_generations_eval or args.num_generations
        sizes["per_device_eval_batch_size"] = args.per_device_eval_batch_size, group
    for name, (size, group) in sizes.items():
        if size % group:
            raise Error(
                f"{name} is {size}, which is no multiple of the {group} generations of a prompt. "
                "The mesh acts as one device, so the batch size per device is the global one"
            )
