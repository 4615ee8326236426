"""The uses of PyTorch's private API by `ShardedTensor`."""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.optim.optimizer import Optimizer

from apir.overrides import original_of, overridden

_T = TypeVar("_T", bound=Tensor)
_F = TypeVar("_F", bound=Callable[..., Any])
_HOOKED_STEP = Optimizer.profile_hook_step(print).__code__
_LIBRARY = torch.library.Library("aten", "IMPL")

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def make_wrapper(
    cls: type[_T],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
    offset: int | None = None,
) -> _T:
    """A tensor with no memory, whose ops all go to the class's `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


def refuse_address(wrapper: Tensor) -> None:
    """Native code that asks for its memory then raises. It would get a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)


def swap_contents(first: Tensor, second: Tensor) -> None:
    """As `torch.utils.swap_tensors`, but attributes stay, and views and weak references are no obstacle."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    torch._C._swap_tensor_impl(first, second)


@contextmanager
def before_torchscript(prepare: Callable[[], None]) -> Iterator[None]:
    """On this thread, it is called before each scripting or tracing, whatever function of PyTorch's leads there."""

    def prepared(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        prepare()
        return function(*args, **kwargs)

    tracers = [(torch._C, name) for name in ("_create_function_from_trace", "_create_graph_by_tracing")]
    with ExitStack() as stack:
        for holder, name in [(torch.jit._recursive, "create_script_module"), *tracers]:
            stack.enter_context(overridden(holder, name, partial(prepared, original_of(holder, name))))
        yield


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give one wrapper another's shape, strides, dtype and device, unseen by autograd."""
    Tensor.data.__set__(target, source)  # type: ignore[attr-defined]


def copy_geometry(target: Tensor, source: Tensor) -> None:
    """Give one wrapper another's shape and strides in the middle of an op, keeping its place in autograd."""
    with torch._C._DisableTorchDispatch():
        target.as_strided_(source.shape, source.stride(), source.storage_offset())


def untracked_alias(tensor: Tensor) -> Tensor:
    """What `tensor.data` is unless a subclass overrides it."""
    return Tensor.data.__get__(tensor)  # type: ignore[attr-defined]


def on_data_assignment(check: Callable[[Tensor, Tensor], None]) -> None:
    """Call `check(target, source)` before `target.data = source`, if either has a `__torch_dispatch__`."""
    _checks_of_data().append(check)


@cache
def _checks_of_data() -> list[Callable[[Tensor, Tensor], None]]:
    op, checks = torch.ops.aten._has_compatible_shallow_copy_type.default, list[Callable[[Tensor, Tensor], None]]()

    def kernel(target: Tensor, source: Tensor) -> bool:
        for check in checks:
            check(target, source)
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, target, source)

    _LIBRARY.impl(op, kernel, "PythonTLSSnapshot")
    return checks


def before_op(op: OpOverload, check: Callable[[Sequence[Any], dict[str, Any]], None]) -> None:
    """Call `check(args, kwargs)` before autograd takes the op apart, if it is bound for a `__torch_dispatch__`."""
    original = torch.library.get_kernel(op, "PythonTLSSnapshot")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        check(args, kwargs)
        return original.call_boxed(keys, *args, **kwargs)

    _LIBRARY.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The definition of an op that autograd, where it is on, replaces by other ops."""
    key = DispatchKey.CompositeImplicitAutograd
    name = op.name()
    is_composite = torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
    return partial(op._op_dk, key) if is_composite else None


def hidden_from_compile(function: _F) -> _F:
    """`torch.compile` runs the function, and all that it calls, as it is. This costs nothing for each call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class _MetOpaqueTensor(BaseException):
    """It passes by the handlers that would report a failed compilation. Its argument is the way to the tensor."""


def run_uncompiled_on(cls: type[Tensor]) -> None:
    """Where `torch.compile` meets a tensor of this class, the function runs as it is, even with `fullgraph=True`."""
    from torch._dynamo import convert_frame, guards, types
    from torch._dynamo.variables.builder import VariableBuilder

    frames: Any = torch._C._dynamo.eval_frame
    wrap, convert = VariableBuilder._wrap, convert_frame.CatchErrorsWrapper.__call__
    # Unrelated models share code, such as PyTorch's own wrappers, so each call is checked as a guard would check it.
    ways = WeakKeyDictionary[Any, list[Any]]()

    def is_opaque(value: Any) -> bool:
        return type(value) is cls or (isinstance(value, nn.Parameter) and type(value.grad) is cls)

    def leads_to_one(way: Any, frame: Any) -> bool:
        try:
            return is_opaque(eval(way, {**guards._get_closure_vars(), "L": frame.f_locals, "G": frame.f_globals}))
        except Exception:
            return False

    def wrap_ordinary(builder: Any, value: Any) -> Any:
        if is_opaque(value):
            raise _MetOpaqueTensor(builder.source.name)
        return wrap(builder, value)

    def convert_ordinary(wrapper: Any, frame: Any, *rest: Any) -> Any:
        if not any(way is None or leads_to_one(way, frame) for way in ways.get(frame.f_code, ())):
            try:
                return convert(wrapper, frame, *rest)
            except _MetOpaqueTensor as met:
                way = compile(met.args[0], "<guard>", "eval") if leads_to_one(met.args[0], frame) else None
                ways.setdefault(frame.f_code, []).append(way)
        # A count that is not negative belongs to `fullgraph=True`, which refuses a call that has compiled nothing.
        if (count := frames.set_fullgraph_compiled_frame_count(-1)) >= 0:
            frames.set_fullgraph_compiled_frame_count(count + 1)
        skip = frames._FrameAction.SKIP
        return types.ConvertFrameReturn(frames._FrameExecStrategy(skip, skip), apply_to_code=False)

    VariableBuilder._wrap = wrap_ordinary  # type: ignore[method-assign, assignment]
    convert_frame.CatchErrorsWrapper.__call__ = convert_ordinary  # type: ignore[method-assign, assignment]


def wrap_step(kind: type[Optimizer], around: Callable[..., Any]) -> None:
    """Have `around(step, *args, **kwargs)` run between the hooks of the class's steps, from the running one on."""
    hooked: Any = inspect.unwrap(kind.step, stop=lambda each: each.__code__ is _HOOKED_STEP)
    if getattr(hooked, "__code__", None) is _HOOKED_STEP:
        (cell,) = hooked.__closure__
        if getattr(cell.cell_contents, "func", None) is not around:
            cell.cell_contents = partial(around, cell.cell_contents)


@contextmanager
def without_torch_compile() -> Iterator[None]:
    """On this thread, what is wrapped in `torch.compile` runs as it is."""
    frames = importlib.import_module("torch._dynamo.eval_frame")
    with overridden(frames, "_stance", frames.DynamoStance("force_eager")):
        yield


@contextmanager
def profiled(is_shown: bool) -> Iterator[None]:
    """Whether a profile shows this thread's ops meanwhile. Afterwards it is the other way round."""
    torch.autograd._enable_record_function(is_shown)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(not is_shown)


def withhold_memory(tensor: Tensor) -> None:
    """Free it, so that native code which asks for the address raises. Views can still be taken."""
    storage = tensor.untyped_storage()
    nothing: Any = torch._C._construct_storage_from_data_pointer(0, storage.device, storage.nbytes())
    swap_memory(storage, nothing)
    refuse_address(tensor)


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """A refusal of the address goes with it."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def entries_of(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and the values of a COO tensor, which need not be coalesced."""
    return sparse._indices(), sparse._values()


def allow_foreach(cls: type[Tensor]) -> None:
    """Let optimizers and clipping pass whole lists of this class to one op."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(module)._foreach_supported_types.append(cls)


def widen_isinstance(class_of: Callable[[Any], type]) -> None:
    """For the subclasses of `nn.Parameter`, `isinstance` also goes by `class_of(value)`."""
    metaclass: Any = type(nn.Parameter)
    own = metaclass.__instancecheck__
    metaclass.__instancecheck__ = lambda kind, value: own(kind, value) or issubclass(class_of(value), kind)


def save_through(archive: Callable[..., Any], plain: Callable[..., Any]) -> None:
    """Have `torch.save` write its records to `archive(open_archive, file)`, where it would to `open_archive(file)`.

    In the format from before PyTorch 1.6 it writes to `plain(open_file, file)`.
    """
    serialization: Any = torch.serialization
    own = serialization._open_file_like
    serialization._open_file_like = lambda file, mode: (
        plain(partial(own, mode=mode), file) if mode == "wb" else own(file, mode)
    )
    serialization._open_zipfile_writer = partial(archive, serialization._open_zipfile_writer)
    serialization.register_package(9, lambda storage: vars(storage).get("location"), lambda storage, location: None)


def archive_being_pickled_for() -> Any:
    """That of the `torch.save` whose own pickler is asking. An object's `__getstate__` may have started another."""
    frame: Any = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(("apir.tensor.", "pickle", "dill", "cloudpickle")):
        frame = frame.f_back
    return frame.f_locals["zip_file"] if frame and frame.f_code is torch.serialization._save.__code__ else None


def placeholder(like: Tensor, device: torch.device, behind: object) -> Tensor:
    """A tensor with no memory, for `torch.save` alone. That records `device`, and passes its storage to the archive."""
    byte = torch.empty(1, dtype=torch.uint8, device="cpu")
    storage: Any = torch._C._construct_storage_from_data_pointer(byte.data_ptr(), byte.device, like.nbytes)
    vars(storage).update(byte=byte, location=str(device), behind=behind)
    return byte.new_empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())


def behind_placeholder(record: object) -> Any:
    return vars(record).get("behind") if isinstance(record, torch.UntypedStorage) else None


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return torch._C._is_alias_of(first, second)  # type: ignore[attr-defined]


def holder_count(tensor: Tensor) -> int:
    """How many things besides the Python object hold the tensor: views, autograd nodes, caches."""
    return tensor._use_count() - 1  # type: ignore[attr-defined]


def storage_of(tensor: Tensor) -> int:
    """The identity of its memory. Asking for the address would copy memory that a lazy clone shares."""
    return tensor.untyped_storage()._cdata


def storage_and_users(tensor: Tensor) -> tuple[int, int]:
    """The identity of a tensor's memory, and how many tensors have it, such as those of `.data` or `state_dict()`."""
    storage = tensor.untyped_storage()
    return storage._cdata, torch._C._storage_Use_Count(storage._cdata) - 1


def renew_hooks(tensor: Any) -> None:
    """After a swap the hooks are still listed, but autograd calls them only once they are assigned again."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


@contextmanager
def weak_references_dropped(model: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, which forbid a swap."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs.clear()  # In place, since a trace that is not yet collected may have the list.
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()
