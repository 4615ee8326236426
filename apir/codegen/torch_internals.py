"""The uses of PyTorch's private API in running Inductor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from apir.dialect.torch_internals import MODES


def compile_for(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], options: Mapping[str, Any]
) -> Callable[..., Sequence[Tensor]]:
    """The result is for operands with the examples' dtypes, sizes and strides, and does not check them."""
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.utils._python_dispatch import _disable_current_modes

    with MODES, _disable_current_modes():
        # A tensor that is passed twice would be traced as one operand.
        operands: list[Any] = [example.detach() for example in examples]
        graph = make_fx(lambda *args: function(*args), tracing_mode="fake")(*operands)
        patches = {"config_patches": {**options, "size_asserts": False}}
        return standalone_compile(graph, operands, dynamic_shapes="from_example_inputs", options=patches)


def compile_for_any_sizes(function: Callable[..., Sequence[Tensor]], options: Mapping[str, Any]) -> Any:
    # The first `torch.compile` of a process switches off the checks of all distributions.
    validates = Distribution._validate_args
    try:
        return torch.compile(function, fullgraph=True, options=dict(options))
    finally:
        Distribution.set_default_validate_args(validates)


def has_cpp_compiler() -> bool:
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except (RuntimeError, OSError):
        return False
    return True


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()
