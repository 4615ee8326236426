"""Samples for the rules: the ATen calls that PyTorch's own test cases make, forward and backward."""

import contextlib
import functools
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import RULES
from apir.dialect.torch_internals import library_decomposition, schema_of


@functools.cache
def is_checkable(op):
    is_pure = not schema_of(op).is_mutable and torch.Tag.nondeterministic_seeded not in op.tags
    return op in RULES or op in DECOMPOSITIONS or (is_pure and library_decomposition(op) is not None)


class Recorder(TorchDispatchMode):
    """Keeps each call of an op that has a rule or a decomposition, ours or PyTorch's, as a sample for `check_rule`."""

    def __init__(self):
        super().__init__()
        self.samples = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        sample = (*args, kwargs or {})
        tensors = [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
        is_wanted = is_checkable(op) and all(t.layout == torch.strided for t in tensors)
        copied = tree_map_only(torch.Tensor, torch.clone, sample) if is_wanted else None
        result = op(*args, **sample[-1])
        if is_wanted:
            key = str(tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tensor.shape), sample))
            self.samples.setdefault(op, {}).setdefault(key, copied)
        return result


def run_with_backward(function, *args, **kwargs):
    results = [leaf for leaf in tree_leaves(function(*args, **kwargs)) if getattr(leaf, "requires_grad", False)]
    # Some of PyTorch's ops have no derivative.
    with contextlib.suppress(NotImplementedError):
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])


def record_opinfo(recorder, info, count=None):
    """Run `count` of the op's samples, spread over all that it has."""
    supported = info.supported_dtypes("cpu")
    dtype = next(dtype for dtype in (torch.float64, torch.float32, torch.int64, *supported) if dtype in supported)
    needs_grad = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    # `info.sample_inputs` gives the same, but walks the whole Python stack first.
    samples = list(info.sample_inputs_func(info, "cpu", dtype, needs_grad))
    for sample in samples[:: -max(len(samples) // (count or len(samples) or 1), 1)]:
        with recorder:
            run_with_backward(info.op, sample.input, *sample.args, **sample.kwargs)


def opinfo_calls(count=None, skipped=()):
    """For each op, the distinct calls that `count` samples of every OpInfo make. `skipped` are starts of names."""
    from torch.testing._internal.common_methods_invocations import op_db

    recorder = Recorder()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        torch.manual_seed(0)
        for info in op_db:
            if info.supported_dtypes("cpu") and not info.name.startswith(skipped):
                record_opinfo(recorder, info, count)
    # Capture replaces `native_batch_norm`, which hides that it writes to its operands.
    recorder.samples.pop(torch.ops.aten.native_batch_norm.default, None)
    return {op: list(found.values()) for op, found in recorder.samples.items()}


def tensors_of(sample):
    return [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]


def spread(samples, count):
    """The sample with the most to split, and a spread of the others."""
    small = [sample for sample in samples if all(t.numel() <= 1000 for t in tensors_of(sample))] or samples
    ranked = sorted(small, key=lambda sample: -sum(size > 1 for t in tensors_of(sample) for size in t.shape))
    return ranked[:: max(len(ranked) // count, 1)][:count]
