"""What the `rng` ops do. The process's own generators are never advanced here."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from apir.dialect.torch_internals import OpOverload, TorchDispatchMode, lifted, on_this_thread, schema_of
from apir.frontend.overrides import overridden
from apir.ir.mesh import Coordinates
from apir.ir.shards import shard_of
from apir.ir.types import TensorType

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)


class _Thread(threading.local):
    generators: Mapping[str, torch.Generator] = {}
    """By kind of device, those that stand in for the default ones."""
    mode: OwnDraws | None = None


_thread = _Thread()


def has_own_generators() -> bool:
    return bool(_thread.generators)


def default_generator(device: torch.device) -> torch.Generator:
    if device.type in _thread.generators:
        return _thread.generators[device.type]
    return _shared_generator(device)


def _shared_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


def fill(
    source: Tensor,
    device: torch.device,
    method: str,
    args: Sequence[Any],
    size: Sequence[int],
    dtype: torch.dtype,
    stride: Sequence[int] | None = None,
    draw: int | None = None,
    piece: Sequence[int] = (),
) -> list[Tensor]:
    generator = _start(torch.Generator(device), source, draw, piece)
    blank = torch.empty(size, dtype=dtype, device=device)
    if stride is not None and draw is None:
        blank = torch.empty_strided(size, stride, dtype=dtype, device=device)
    drawn = getattr(blank, method)(*args, generator=generator)
    return [drawn, generator.get_state()] if draw is None else [drawn]


def fill_piece(
    source: Tensor, device: torch.device, whole: TensorType, at: Coordinates, draws_whole: bool, **attrs: Any
) -> list[Tensor]:
    """Each piece has a stream of its own, and its replicas the same."""
    if draws_whole:
        attrs["size"] = whole.shape
        return [shard_of(fill(source, device, **attrs)[0], whole, at)]
    return fill(source, device, **attrs, piece=[at[axis.name] for axis in whole.split_axes])


def call(source: Tensor, device: torch.device, draw: int | None, op: Callable[[], Any]) -> list[Tensor]:
    """Run a random op."""
    generator = _start(torch.Generator(device), source, draw, ())
    with drawing_from(generator):
        returned = op()
    drawn = [item for item in (returned if isinstance(returned, list | tuple) else [returned]) if torch.is_tensor(item)]
    return [*drawn, generator.get_state()] if draw is None else drawn


@contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    with on_this_thread(DrawingFrom(generator)):
        yield


@contextmanager
def own_generator(device: torch.device) -> Iterator[None]:
    """For this thread, a copy stands in for the device's default generator."""
    outer, generator = _thread.generators, torch.Generator(device).set_state(default_generator(device).get_state())
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "generators", outer)
        _thread.generators = {**outer, device.type: generator}
        if device.type == "cpu":
            # What `torch.manual_seed` and its kind go through.
            stack.enter_context(overridden(torch.random, "default_generator", generator))
        stack.callback(setattr, _thread, "mode", _thread.mode)
        _thread.mode = mode = OwnDraws(generator)
        stack.enter_context(on_this_thread(mode))
        yield


def at_full_speed() -> AbstractContextManager[None]:
    """To time code that has run before. If none of it drew, `own_generator` need not look at each op."""
    return nullcontext() if _thread.mode is None or _thread.mode.has_drawn else lifted(_thread.mode)


class OwnDraws(TorchDispatchMode):
    """Ops that would draw from the default generator of the generator's device draw from that one."""

    supports_higher_order_operators = True

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator, self.has_drawn = generator, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
            return op(*args, **kwargs)
        if types:
            # A subclass comes back here with plain tensors.
            return NotImplemented
        device = kwargs.get("device") or next((each.device for each in args if isinstance(each, Tensor)), "cpu")
        has_generator = any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
        if has_generator or torch.device(device).type != self._generator.device.type:
            return op(*args, **kwargs)
        before = None if self.has_drawn else self._generator.get_state()
        result = DrawingFrom(self._generator).__torch_dispatch__(op, types, args, kwargs)
        self.has_drawn = before is None or not torch.equal(before, self._generator.get_state())
        return result


class DrawingFrom(TorchDispatchMode):
    """This thread's ops draw from the generator. The default one is left to the other threads."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, generator = kwargs or {}, self._generator
        names = [argument.name for argument in schema_of(op).arguments]
        if "generator" in names:
            if (index := names.index("generator")) < len(args):
                return op(*args[:index], generator, *args[index + 1 :], **kwargs)
            return op(*args, **{**kwargs, "generator": generator})
        if torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        if op.namespace == "aten" and generator.device.type == "cpu":
            # Such a kernel draws by calling ops that do take a generator.
            with on_this_thread(self):
                return op.redispatch(_CPU, *args, **kwargs)
        # Fused kernels read the device's default generator themselves.
        default = _shared_generator(generator.device)
        borrowed = default.get_state()
        default.set_state(generator.get_state())
        try:
            return op(*args, **kwargs)
        finally:
            generator.set_state(default.get_state())
            default.set_state(borrowed)


def _start(generator: torch.Generator, source: Tensor, draw: int | None, piece: Sequence[int]) -> torch.Generator:
    if draw is None:
        return generator.set_state(source.cpu())
    stream = hashlib.blake2b(repr((int(source), draw, *piece)).encode(), digest_size=8).digest()
    return generator.manual_seed(int.from_bytes(stream))
