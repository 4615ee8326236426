"""Every rule and decomposition that apir registers, checked by machine."""

import itertools
import warnings

import pytest
import torch
from recorded_calls import Recorder, opinfo_calls, spread, tensors_of
from rule_samples import run_extra_cases

import apir
from apir.dialect.aten import aten_op
from apir.dialect.decompose import DECOMPOSITIONS, canonical_form, expand
from apir.dialect.rule import RULES
from apir.dialect.rules.helpers import pointwise
from apir.dialect.schema import overloads
from apir.ir.types import TensorType

aten = torch.ops.aten
REGISTERED = sorted((op for op in {*RULES, *DECOMPOSITIONS} if op.namespace in ("aten", "apir")), key=str)
# These have no CPU kernel. test_cuda_kernels.py covers them.
CUDA_ONLY = {
    getattr(aten, f"_scaled_dot_product_{kernel}_attention{suffix}").default
    for kernel in ("flash", "efficient", "cudnn")
    for suffix in ("", "_backward")
} | {aten._fused_rms_norm_backward.default}
NEVER_SPLIT = {*overloads([aten.arange, aten.linspace, aten.eye]), aten.prod.default, torch.ops.apir.group_ends.default}
# These are slow, and call no op with a rule that others do not call.
UNRELATED = (
    "sparse", "jiterator", "svd", "pca", "signal", "to_sparse", "ormqr", "torch.ops", "as_strided", "resize", "masked.",
    "gradient", "histogram", "fft.h", "fft.ih", "linalg.svd", "linalg.pinv", "linalg.lstsq", "linalg.norm",
    "linalg.matrix_norm", "linalg.matrix_rank", "linalg.matrix_power", "linalg.ldl", "linalg.cond", "linalg.tensor",
    "linalg.eig",
)  # fmt: skip


def has_fixed_shape(op, sample):
    return op is not aten.index.Tensor or all(tensor.dtype != torch.bool for tensor in tensors_of(sample[1]))


def is_pointwise(op):
    return op in RULES and RULES[op].spec is pointwise


def some(op, samples):
    return spread([sample for sample in samples if has_fixed_shape(op, sample)], 1 if is_pointwise(op) else 3)


def pointwise_sample(op):
    """For overloads that no Python function calls: broadcasting operands of the first dtype that the op takes."""
    for dtype in (torch.float64, torch.int64):
        shapes = itertools.cycle([(4, 6), (6,)])
        required = [argument for argument in aten_op(op).schema.arguments if argument.default is not None]
        required = required if len(required) > 1 or "cl" not in str(op) else aten_op(op).schema.arguments[:2]
        named = {a.name: (4 * torch.rand(next(shapes)) + 1).to(dtype) if a.kind == "tensor" else 2 for a in required}
        if "rounding_mode" in named:
            named["rounding_mode"] = "floor"
        try:
            op(**named)
        except (RuntimeError, NotImplementedError):
            continue
        return [(named,)]
    return []


def expansions_of(op, sample):
    """The functions that stand for the op on this sample."""
    definition = aten_op(op)
    operands, attrs = definition.bind(sample[:-1], sample[-1])
    call = tuple(TensorType.of(operand.dtype, operand.shape) for operand in operands), attrs, "cpu"
    signature = definition.describe(*call)[0]
    return call, {definition.rule.expansion(label) for label in signature.expanded - signature.unsplittable}


@pytest.fixture(scope="module")
def samples():
    recorded, extra = opinfo_calls(6, UNRELATED), Recorder()
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        torch.manual_seed(0)
        with extra:
            run_extra_cases()
        chosen = {op: some(op, recorded.get(op, [])) for op in {*REGISTERED, *recorded}}
        for op, found in extra.samples.items():
            is_covered = chosen.setdefault(op, []) and op not in DECOMPOSITIONS and is_pointwise(op)
            chosen[op] += [] if is_covered else found.values()
        for op in REGISTERED:
            if is_pointwise(op) and not any(map(is_splittable, chosen[op])):
                chosen[op] += pointwise_sample(op)
        # The ops of the namespace apir get their samples from the expansions that use them.
        with (inner := Recorder()):
            for op in (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default, aten._grouped_mm.default):
                for *args, kwargs in chosen[op]:
                    DECOMPOSITIONS[op](*args, **kwargs)
        for op in (op for op in REGISTERED if op in RULES and RULES[op].when_split):
            for sample in chosen[op]:
                for expansion in expansions_of(op, sample)[1]:
                    with inner:
                        expansion(*sample[:-1], **sample[-1])
    for op in (op for op in inner.samples if op.namespace == "apir"):
        chosen[op] += inner.samples[op].values()
    return chosen


def is_splittable(sample):
    return any(tensor.numel() > 1 for tensor in tensors_of(sample))


@pytest.mark.parametrize("op", [op for op in REGISTERED if op not in CUDA_ONLY], ids=str)
def test_rule_agrees_with_the_whole_op(op, samples):
    assert samples[op], "no sample exercises this op; add one to rule_samples.py"
    checked = apir.check_rule(op, *samples[op])
    if op in DECOMPOSITIONS:
        assert "the decomposition" in checked
    if op in RULES:
        assert any(claim.startswith(("splitting", "the expansion")) for claim in checked) != (op in NEVER_SPLIT)
        for label in RULES[op].when_split:
            assert any(claim.startswith(f"the expansion for '{label}") for claim in checked)
        assert not RULES[op].linear or any(claim.startswith("linearity") for claim in checked)


@pytest.mark.slow
def test_the_decompositions_taken_from_pytorch_agree_with_its_kernels(samples):
    agreed = set()
    # Capture replaces `native_batch_norm`, which hides that it writes to its operands.
    for op in samples.keys() - {*REGISTERED, aten.native_batch_norm.default}:
        for sample in samples[op]:
            try:
                agreed.update([op] * len(apir.check_rule(op, sample)))
            except apir.Error as error:
                # An op whose shapes depend on data is never decomposed.
                assert "cannot infer its result" in str(error)
    assert {aten.pixel_shuffle.default, aten.renorm.default, aten.rrelu_with_noise_backward.default} <= agreed


def test_expansions_and_decompositions_end_in_ops_with_rules(samples):
    for op in (op for op in REGISTERED if op in DECOMPOSITIONS or RULES[op].when_split):
        for sample in samples[op]:
            call, expansions = expansions_of(op, sample)
            functions = [expand(expansion, aten_op(op), *call) for expansion in expansions]
            for function in filter(None, [*functions, canonical_form(aten_op(op), *call)]):
                for inner in function.ops:
                    assert inner.definition.has_rule(inner.operand_types, inner.attrs, "cpu"), (op, inner)
