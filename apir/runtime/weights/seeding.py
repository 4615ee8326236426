"""Random numbers for one module's initializers."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from apir.dialect.torch_internals import OpOverload, TorchDispatchMode, schema_of
from apir.runtime.randomness import DrawingFrom, default_generator
from apir.runtime.tensor import ShardedTensor
from apir.runtime.weights.constructors import needs_global_generators


@contextlib.contextmanager
def seeded(seed: int, device: torch.device, calls: Sequence[Callable[[], Any]]) -> Iterator[None]:
    """Both ways give the same numbers. Other threads would see the global generators seeded, and then rewound."""
    devices = {torch.device("cpu"), device}
    if threading.active_count() > 1 and not any(map(needs_global_generators, calls)):
        with _OwnStreams({each.type: torch.Generator(each).manual_seed(seed) for each in devices}):
            yield
        return
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        random.seed(seed)
        numpy.random.seed(seed % 2**32)
        for generator in map(default_generator, devices):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


class _OwnStreams(TorchDispatchMode):
    def __init__(self, generators: dict[str, torch.Generator]) -> None:
        super().__init__()
        self._generators = generators

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_generator = any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
        device = kwargs.get("device") or next((each.device for each in args if isinstance(each, Tensor)), "cpu")
        generator = self._generators.get(torch.device(device).type)
        if torch.Tag.nondeterministic_seeded not in op.tags or has_generator or generator is None:
            return op(*args, **kwargs)
        if ShardedTensor in types and all(argument.name != "generator" for argument in schema_of(op).arguments):
            # It comes back here with plain tensors.
            return NotImplemented
        return DrawingFrom(generator).__torch_dispatch__(op, types, args, kwargs)
