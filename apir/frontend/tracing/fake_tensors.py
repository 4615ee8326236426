"""The fake tensors of a trace, and the mode that puts them in the place of real ones. The model keeps its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from apir.dialect.value_checks import restore_skipped_check
from apir.errors import Error
from apir.frontend.guards.side_effects import reachable_tensors
from apir.frontend.inner_tensors import is_wrapper
from apir.frontend.structure import tensor_attributes
from apir.frontend.torch_internals import (
    ASKS_ABOUT_MEMORY,
    FakeTensor,
    FakeTensorMode,
    base_of,
    is_real,
    mark_as_parameter,
    members_of,
    restore_forgotten_arguments,
    untraced,
)
from apir.frontend.tracing import subclasses
from apir.frontend.tracing.attention import SDPA, fused_attention
from apir.frontend.tracing.dynamic_shapes import DynamicShapes, summary
from apir.frontend.tracing.linear_cross_entropy import LINEAR_CROSS_ENTROPY, linear_cross_entropy
from apir.frontend.tracing.packed_sequences import lstm
from apir.frontend.user_code import Unwatched
from apir.ir.interface import Role
from apir.signals import raise_if_interrupted

READING_DATA = (
    torch.Tensor.tolist,
    torch.Tensor.numpy,
    torch.Tensor.__array__,
    torch.Tensor.__format__,
    torch.Tensor.__repr__,
)
_READS_DATA = "it reads a tensor's values in Python. Compute with tensors, or return the tensor and read it outside"
_GRAPH_BREAKS: dict[Any, str] = {
    **dict.fromkeys(ASKS_ABOUT_MEMORY, "it asks for a tensor's address, storage or version. Do that outside the model"),
    **dict.fromkeys(READING_DATA, _READS_DATA),
    torch.Tensor.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.autograd.backward: "it calls backward() inside forward. Call it on the model's result",
    torch.Tensor.retain_grad: "it calls retain_grad(). Return the tensor, and compute what follows from it outside",
    torch.Tensor.data.__set__: "it assigns to a tensor's .data. Use copy_() under torch.no_grad()",  # type: ignore[attr-defined]
}
_SETS_REQUIRES_GRAD = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_FROM_LISTS = {torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor}
_GRAPH_BREAKS_ON_STATE: dict[Any, str] = {
    torch.Tensor.grad.__get__: "it reads the .grad of a parameter or input. Pass that in as an argument",  # type: ignore[union-attr]
    torch.Tensor.grad.__set__: "it sets the .grad of a parameter or input. Do that outside the model",  # type: ignore[union-attr]
    torch.Tensor.register_post_accumulate_grad_hook: "it adds a hook to a parameter. Do that outside the model",
}


@dataclass(eq=False)
class FakeArg:
    """A real tensor that the model reads, and the fake tensor in its place. It may become an argument of the graph."""

    real: torch.Tensor
    fake: torch.Tensor
    role: str
    names: list[str]
    edge: GradientEdge | None
    """Where its gradient arrives, if it needs one. A later write to the tensor does not move that."""

    @property
    def is_written_with_gradient(self) -> bool:
        return self.fake.grad_fn is not None and (self.edge is None or self.edge.node is not self.fake.grad_fn)


class _Decoy(NamedTuple):
    """An alias of a real tensor that a module holds, while the trace takes it for the fake one that was assigned."""

    decoy: torch.Tensor
    fake: torch.Tensor
    replaced: torch.Tensor


class FakeArgs:
    def __init__(self, device: torch.device, symbols: DynamicShapes | None = None) -> None:
        self.device = device
        self.fake_mode = symbols.fake_mode if symbols else FakeTensorMode(allow_non_fake_inputs=True)
        self.by_fake: dict[int, FakeArg] = {}
        self._by_real: dict[int, FakeArg] = {}
        self._decoys: dict[int, _Decoy] = {}
        self.instances: dict[int, torch.Tensor] = {}
        """By `id`, for each fake tensor that stands for one of a subclass, an instance of that."""
        self.held_by_backward: set[int] | None = None
        """While backward is traced, the ids of the tensors that forward has handed to its Python."""
        self.early: set[FakeArg] = set()
        """Those, and the parameters, that backward's Python has used."""
        self.late: dict[int, FakeArg] = {}
        """For each other tensor that backward's Python finds, by `id`: what is in its place when backward runs."""

    def make(
        self, real: torch.Tensor, role: str, names: list[str], geometry: Any = None, device: torch.device | None = None
    ) -> FakeArg:
        """A new one, even for a tensor that has one: two inputs may be one tensor now and two in the next call."""
        if isinstance(real, nn.UninitializedParameter | nn.UninitializedBuffer):
            raise Error("the model has a lazy module that is not initialized; call the model once before compiling it")
        what = repr(names[0]) if names else "a tensor that the model uses"
        # Code may count on a constant's being on the CPU; it cannot know where the others will be.
        device = device or (real.device if role == Role.CONSTANT and not real.is_meta and not names else self.device)
        if real.layout is not torch.strided or real.is_nested:
            raise Error(f"{what} is sparse or nested, which is not supported; give the model a dense tensor")
        subclasses.check_can_be_faked(real, role == Role.INPUT, what)
        with untraced(), self.fake_mode, torch.enable_grad():
            fake = torch.empty_strided(*geometry or (real.shape, real.stride()), dtype=real.dtype, device=device)
            if role == Role.INPUT and not real.is_leaf and 0 not in real.stride():
                # No leaf either, so that the model may write to it.
                fake.copy_(torch.empty_like(fake, requires_grad=True))
            else:
                fake.requires_grad_(real.requires_grad)
            if isinstance(real, nn.Parameter):
                mark_as_parameter(fake)
            vars(fake).update(tensor_attributes(real) | vars(fake))
            edge = get_gradient_edge(fake) if real.requires_grad else None
            fake_arg = self.by_fake[id(fake)] = FakeArg(real, fake, role, names, edge)
        if (instance := subclasses.instance_like(real)) is not None:
            self.instances[id(fake)] = instance
        return fake_arg

    def of(self, real: torch.Tensor, role: str = Role.CONSTANT, name: str | None = None) -> FakeArg:
        if id(real) not in self._by_real:
            self._by_real[id(real)] = self.make(real, role, [name] if name else [])
        elif name and role == self._by_real[id(real)].role:
            self._by_real[id(real)].names.append(name)
        return self._by_real[id(real)]

    def swap(self, value: Any) -> Any:
        """The arguments of a call, with no real tensor left in them but wrappers."""
        if is_wrapper(value):
            return subclasses.checked_frozen(value)
        if isinstance(value, torch.Tensor):
            return self._fake_for(value) if is_real(value) else value
        if type(value) in (tuple, list):
            return type(value)(map(self.swap, value))
        return {key: self.swap(item) for key, item in value.items()} if type(value) is dict else value

    def decoy_for(self, module: nn.Module, name: str, value: Any) -> Any:
        """What to assign in place of a fake tensor, so that other threads go on finding the old values there."""
        if not isinstance(value, FakeTensor) or isinstance(value, nn.Parameter):
            return value
        old = vars(module).get(name, members_of(vars(module))[1].get(name)) if "_modules" in vars(module) else None
        if not (isinstance(old, torch.Tensor) and is_real(old)):
            return value
        with untraced():
            decoy = old.detach()
        replaced = self._decoys[id(old)].replaced if id(old) in self._decoys else old
        self._decoys[id(decoy)] = _Decoy(decoy, value, replaced)
        return decoy

    def stand_in(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        """From now on the trace takes the one for the other."""
        self._decoys[id(real)] = _Decoy(real, fake, real)

    def attributes_added_to(self, fake: torch.Tensor) -> dict[str, Any]:
        if id(fake) in self.by_fake:
            return {}
        with untraced(), self.fake_mode:
            usual = vars(torch.empty(0))
        return {name: value for name, value in tensor_attributes(fake).items() if name not in usual}

    def behind(self, value: Any) -> Any:
        """The fake tensor, for a decoy."""
        return self._decoys[id(value)].fake if id(value) in self._decoys else value

    def _fake_for(self, tensor: torch.Tensor) -> torch.Tensor:
        _, fake, real = self._decoys.get(id(tensor)) or (None, self.of(tensor).fake, tensor)
        if self.held_by_backward is None or (id(tensor) in self._decoys and real is tensor):
            return fake
        with untraced():
            is_alike = not fake.requires_grad and (fake.shape, fake.dtype) == (real.shape, real.dtype)
        if id(tensor) in self.held_by_backward or _is_weight(self.of(real)) or not is_alike:
            self.early.add(self.of(real))
            return fake
        if id(real) not in self.late:
            names = [f"{name}.in_backward" for name in self.of(real).names[:1]]
            self.late[id(real)] = self.make(real, Role.CONSTANT, names)
        return self.late[id(real)].fake


def _truth(x: torch.Tensor) -> bool:
    """Whatever its dtype, only one bit of it is read."""
    return torch.Tensor.__bool__(x if x.dtype == torch.bool or x.numel() != 1 else x != 0)


def _equal(input: torch.Tensor, other: torch.Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


_TRACED_AS: dict[Any, Any] = {
    LINEAR_CROSS_ENTROPY: linear_cross_entropy,
    SDPA: fused_attention,
    torch.Tensor.__bool__: _truth,
    **dict.fromkeys((torch.equal, torch.Tensor.equal), _equal),
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), _allclose),
}


def _is_weight(fake_arg: FakeArg) -> bool:
    return fake_arg.role == Role.PARAMETER or isinstance(fake_arg.real, nn.Parameter)


class FakeSubstitution(TorchFunctionMode):
    """Swaps real tensors before autograd sees them, and breaks the graph at what would bypass the recorder."""

    def __init__(self, fake_args: FakeArgs, graph_break: Callable[[str], Exception]) -> None:
        super().__init__()
        self._fake_args, self._graph_break = fake_args, graph_break
        self.hooked: dict[int, torch.Tensor] = {}
        """By `id`, the tensors that were given hooks."""
        self._used: set[int] = set()
        self.calls: list[Any] | None = None
        """If it is a list, it gets a summary of each call that gives or changes a tensor."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with Unwatched():
            raise_if_interrupted()
            if subclasses.is_for_a_wrapper(types):
                return NotImplemented
            if function is torch.Tensor.__deepcopy__:
                return self._deep_copy(self._fake_args.swap(args[0]), args[1])
            restore_forgotten_arguments(function, kwargs)
            given, (args, kwargs) = args, self._fake_args.swap((args, kwargs or {}))
        if self._fake_args.instances:
            subclasses.check_passed_on(function, args, kwargs, self._fake_args.instances)
        fake_arg = self._fake_args.by_fake.get(id(args[0])) if args else None
        if problem := _GRAPH_BREAKS.get(function) or (fake_arg and _GRAPH_BREAKS_ON_STATE.get(function)):
            raise self._graph_break(problem)
        if function in _FROM_LISTS and any(isinstance(arg, list | tuple) and reachable_tensors(arg) for arg in args):
            raise self._graph_break("it reads a tensor's values to build another from a list. Use torch.stack")
        if function is torch.Tensor.register_hook:
            if fake_arg and fake_arg.edge:
                raise self._graph_break("it adds a hook to a parameter or input. Do that outside the model")
            self.hooked[id(args[0])] = args[0]
        is_input = fake_arg is not None and fake_arg.role == Role.INPUT
        needed_gradient = is_input and args[0].requires_grad
        is_padded_lstm = function is torch.lstm and not isinstance(args[1], torch.Tensor) and not kwargs
        plain = lstm if is_padded_lstm else _TRACED_AS.get(function, function)
        result = self._call(plain, args, kwargs)
        if function in _SETS_REQUIRES_GRAD:
            if is_input and args[0].requires_grad != needed_gradient and (needed_gradient or id(args[0]) in self._used):
                raise self._graph_break(
                    "it changes whether an input requires a gradient, after using it. Do that first"
                )
        elif _has_tensor(result):
            self._used.update(map(id, args))
        restore_skipped_check(function, args, kwargs)
        if self.calls is not None and (result is None or _has_tensor(result)):
            self.calls.append((getattr(function, "__name__", None), summary((args, kwargs, result))))
        # A write through a view reaches its base.
        fake_arg = fake_arg or (self._fake_args.by_fake.get(id(base_of(args[0]))) if args else None)
        if fake_arg and fake_arg.role != Role.INPUT and fake_arg.fake.requires_grad != bool(fake_arg.edge):
            raise self._graph_break(
                "it changes whether a parameter or buffer requires a gradient. Call requires_grad_() outside the "
                "model, and detach() what is stored in a buffer"
            )
        return given[0] if args and result is args[0] else result

    def _deep_copy(self, x: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
        """PyTorch's own way copies the storage, which corrupts the heap if that is fake."""
        with untraced():
            is_alone = memo.setdefault(("storage", id(x.untyped_storage())), x) is x
        own = self._fake_args.by_fake.get(id(x))
        has_attributes = tensor_attributes(own.real) if own else self._fake_args.attributes_added_to(x)
        if x.requires_grad or has_attributes or not is_alone or id(x) in self._fake_args.instances:
            raise self._graph_break(
                "it takes a deepcopy of a tensor that needs a gradient, has attributes or shares memory. Use clone()"
            )
        return self._call(torch.clone, (x,), {})

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)


def _has_tensor(result: Any) -> bool:
    return any(isinstance(each, torch.Tensor) for each in (result if isinstance(result, tuple | list) else [result]))
