"""Calls that PyTorch's own samples lack, or that matter too much to be left to a few of them."""

import itertools

import torch
import torch.nn.functional as F
from recorded_calls import run_with_backward

aten = torch.ops.aten


def randn(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype).requires_grad_()


def attention():
    for groups, mask in [(3, None), (1, randn(2, 1, 5, 7)), (6, randn(5, 7)), (2, randn(1, 6, 5, 7))]:
        query, key, value = randn(2, 6, 5, 4), randn(2, groups, 7, 4), randn(2, groups, 7, 4)
        is_causal, mask = mask is None, None if mask is None else mask.detach()
        out, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=mask
        )
        out.backward(grad := torch.randn_like(out))
        tensors = [tensor.detach() for tensor in (grad, query, key, value, out, logsumexp)]
        torch.ops.apir.attention_backward("flash_attention_for_cpu", *tensors, mask, is_causal, None, False)
    ops, at = torch.ops.apir, torch.arange(7)
    terms = [at.view(1, 1, 1, 7), at[2:].view(1, 1, 5, 1), torch.rand(2, 6, 1, 7) < 0.8]
    formula = "v0 = le.Tensor(t0, t1); bitwise_and.Tensor(v0, t2)"
    masked = ops.mask_spans(terms, formula), terms, "flash_attention_for_cpu", formula
    ops.sdpa_backward(*tensors[:4], *ops.sdpa(*tensors[1:4], *masked), *masked)
    # With negative seeds the numbers do not depend on the shards.
    seeds = -1 - torch.arange(12).view(2, 6)
    dropped = ops.dropout_sdpa(*tensors[1:4], seeds, *masked, False, None, 0.3)
    ops.dropout_sdpa_backward(*tensors[:4], *dropped, *masked, False, None, 0.3)
    ops.block_lists(terms, formula, [2, 6, 5, 7], [2, 3], True)
    learned = [torch.randn(6, 1, 1).double()[None], torch.randn(7).double()]
    score = "v0 = mul.Tensor(t0, t1); v1 = take(t2, t3); add.Tensor(v0, v1)"
    scored = *tensors[1:4], masked[0], terms, [*learned, terms[1]], formula, score, 0.5
    out, logsumexp, _ = ops.flex_sdpa(*scored)
    ops.flex_sdpa_backward(grad, torch.randn_like(logsumexp), out, logsumexp, *scored, [0, 1])
    aten.constant_pad_nd(grad, [0, -1, -2, 0])


def vocabulary():
    ids = torch.tensor([[0, 11, 3, 3], [7, 3, 11, 5]])
    for options in ({}, {"padding_idx": 3}, {"padding_idx": 11, "scale_grad_by_freq": True}):
        run_with_backward(F.embedding, ids, randn(12, 4), **options)
    labels = torch.tensor([2, -100, 0, 11, 5, -100])
    for weight, reduction in itertools.product([None, torch.rand(12).double()], ["none", "mean", "sum"]):
        run_with_backward(F.nll_loss, randn(6, 12), labels, weight, reduction=reduction)
    run_with_backward(
        F.nll_loss,
        randn(6, 12).detach().index_fill(1, torch.tensor([0]), -torch.inf),
        labels.roll(1) | 1,
        ignore_index=-99,
    )
    run_with_backward(F.nll_loss, randn(6, 12), torch.full((6,), -100))
    run_with_backward(F.nll_loss, randn(12), torch.tensor(3), reduction="none")
    run_with_backward(F.nll_loss, randn(2, 12, 2, 2), ids.view(2, 2, 2), ignore_index=3)
    for dtype in (torch.bfloat16, torch.float16):
        run_with_backward(F.cross_entropy, randn(6, 12, dtype=dtype), labels, label_smoothing=0.1)
    aten._safe_softmax(torch.tensor([[-torch.inf] * 4, [0.0, 1.0, -torch.inf, -torch.inf]]), 1)


def batch_norm():
    half = torch.bfloat16
    shapes = [((6, 4), torch.float64, torch.float64), ((3, 2), half, half), ((3, 2, 2), half, torch.float32)]
    for (shape, dtype, kept), is_affine, training in itertools.product(shapes, [True, False], [True, False]):
        x, count = randn(*shape, dtype=dtype), shape[1]
        weight, bias = (randn(count, dtype=kept) if is_affine else None for _ in range(2))
        mean, var = torch.randn(count, dtype=kept), torch.rand(count, dtype=kept) + 0.5
        run_with_backward(F.batch_norm, x, mean.clone(), var.clone(), weight, bias, training)
        with torch.no_grad():
            aten._native_batch_norm_legit_functional(x, weight, bias, mean, var, training, 0.1, 1e-5)
            aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, 0.1, 1e-5)
            aten._native_batch_norm_legit(x, weight, bias, True, 0.1, 1e-5)


def norms():
    for kept in (torch.bfloat16, torch.float32):
        x, weight, bias = randn(3, 4, 4, dtype=torch.bfloat16), randn(4, dtype=kept), randn(4, dtype=kept)
        run_with_backward(F.layer_norm, x, [4], weight, bias)
        run_with_backward(F.group_norm, x, 2, weight, bias)
    for dim, shape in [(0, (3, 1, 1)), (2, (1, 1, 5))]:
        for dtype in (torch.float64, torch.bfloat16):
            run_with_backward(torch._weight_norm, randn(3, 4, 5, dtype=dtype), randn(*shape, dtype=dtype), dim)
    # Autograd decomposes this op on the CPU.
    with torch.inference_mode():
        aten._fused_rms_norm.default(torch.randn(4, 6).double(), [6], torch.randn(6).double(), 1e-6)


def convolution():
    for groups, bias in [(1, randn(6)), (2, None), (2, randn(6))]:
        run_with_backward(F.conv2d, randn(3, 4, 5, 5), randn(6, 4 // groups, 2, 3), bias, 2, 1, groups=groups)
        run_with_backward(F.conv_transpose1d, randn(3, 4, 5), randn(4, 6 // groups, 2), bias, 2, groups=groups)
    for mask in ([True, False, False], [False, True, False]):
        tensors = [torch.randn(shape).double() for shape in [(3, 6, 4), (3, 4, 5), (6, 2, 2)]]
        aten.convolution_backward(*tensors, None, [1], [0], [1], False, [0], 2, mask)
        tensors = [torch.randn(shape).double() for shape in [(3, 6, 6), (3, 4, 5), (4, 3, 2)]]
        aten.convolution_backward(*tensors, None, [1], [0], [1], True, [0], 2, mask)


def shapes():
    x = torch.randn(6, 4, dtype=torch.float64)
    for size in [(4, 6), (2, 3, 2, 2), (24,), (3, 8), (1, 2, 12, 1), (6, 4)]:
        x.view(size)
    torch.randn(6, 4, 5).view(4, 30)
    torch.randn(3, 2, 4).view(2, 3, 4)
    x.expand(6, 4), x.repeat(2, 3, 1), x.repeat(4, 2)
    for view in (x[2:4], x[:3], x[1:], x[::2], aten.slice(x, 0, 0, 99), x[:, -2:]):
        torch.cat([view, torch.empty(0), view.float()])
    torch.cat([x, x[:2], x[:0], x[:3]])
    torch.cat([torch.empty(0, dtype=torch.float64), x.float()], -2)
    aten.slice_backward(x, [6, 4], 0, 0, 6, 1)
    aten.slice_backward(x, [11, 4], 0, 2, 8, 1)
    x.slice_scatter(x[:2], 0, 2, 4)
    F.pad(x, (2, 3, -1, 0), value=1.5)
    aten._reshape_alias(x, [24], [1])
    aten.unsafe_split_with_sizes(x, [2, 4])
    aten.squeeze_copy(x[None, :, None], [0, 1])
    aten.slice_copy(x, 0, 1, 3), aten.select_copy(x, 1, 2), aten.split_copy(x, 4)
    aten.detach_copy(x), aten.lift_fresh_copy(x), aten.clone(x), aten._to_copy(x, dtype=x.dtype)
    aten._to_copy(x.float(), dtype=torch.float64, memory_format=torch.preserve_format)
    aten.copy(x, x[0].float()), aten.copy(x, x + 1), aten.fill(x, x[0, 0]), aten.zero(x)


def indexing():
    x, rows, columns = randn(5, 4, 6), torch.tensor([[4, 0, -1], [2, 2, 1]]), torch.tensor([5, 0, 0])
    for index in [(rows,), (slice(None), slice(None), columns), (rows, slice(None), columns), (rows, columns % 4)]:
        run_with_backward(x.__getitem__, index)
    run_with_backward(x.index_select, 2, columns)
    run_with_backward(x.gather, 2, torch.randint(6, (5, 4, 3)))
    x = x.detach()
    x.index_add(2, columns, x[..., :3], alpha=2)
    aten.index_put(x, [rows], x[0], True)
    aten._unsafe_index(x, [rows]), aten._unsafe_index_put(x, [rows], x[0], True), aten._index_put_impl(x, [rows], x[0])


def grouped_products():
    ends = torch.tensor([3, 3, 7, 12], dtype=torch.int32)
    for shapes in [((12, 8), (4, 8, 4)), ((4, 8, 4), (4, 12)), ((8, 12), (12, 4)), ((3, 4, 8), (3, 8, 4))]:
        left, right = map(torch.randn, shapes)
        aten._grouped_mm(left, right, None if left.ndim == right.ndim == 3 else ends)
    rows, groups, held = torch.randn(12, 8), torch.randint(5, (12,)), torch.arange(4)
    ops = torch.ops.apir
    ops.grouped_mm(rows, torch.randn(4, 8, 6), groups, held), ops.grouped_outer(rows, rows[:, :6], groups, held)
    ops.group_ends(torch.tensor([2, 0, 3, 1]), 6)
    ops.grouped_lookup(rows[:4], groups, held), ops.grouped_sum(rows, groups, held)


def others():
    x = randn(4, 6)
    F.avg_pool2d(torch.arange(48).view(3, 4, 4).square(), 2)
    aten.eye.default(3), x.roll(2, 1), x.detach().histc(5, -1, 1)
    for order in (2, 1, 0, 3.5, -1, torch.inf, -torch.inf):
        torch.linalg.vector_norm(x, order, 1)
    torch.full((70_000,), 2.0, dtype=torch.float16).mean()
    for loss, reduction in itertools.product(
        [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy_with_logits],
        ["none", "mean", "sum"],
    ):
        run_with_backward(loss, x, torch.rand(4, 6).double(), reduction=reduction)
    for reduction in ("none", "mean"):
        run_with_backward(
            F.binary_cross_entropy, x.sigmoid(), torch.rand(4, 6).double(), x[0].detach(), reduction=reduction
        )
    run_with_backward(F.multilabel_margin_loss, x, torch.tensor([[3, 0, -1, 1, 1, 2], [-1] * 6, [*range(6)], [2] * 6]))
    for reduction in ("none", "sum"):
        run_with_backward(F.multilabel_margin_loss, x, torch.randint(-1, 6, (4, 6)), reduction=reduction)
        run_with_backward(F.multi_margin_loss, x, torch.randint(6, (4,)), 2, 1.0, x[0].detach(), reduction=reduction)
    for mode in ("bilinear", "bicubic"):
        run_with_backward(F.interpolate, randn(3, 2, 5, 5), 3, mode=mode, antialias=True)
    aten.rrelu_with_noise_functional(x.detach(), torch.zeros(4, 6).double())
    torch.addmm(torch.full((4,), torch.nan).double(), x, x.t(), beta=0)
    torch.baddbmm(*[torch.randint(9, (2, 2, 2)) for _ in range(3)], beta=2.0, alpha=3.0)


def ctc():
    ops, log_probs = torch.ops.apir, torch.randn(5, 4, 6).double().log_softmax(-1)
    frames, lengths = torch.tensor([5, 4, 5, 3]), torch.tensor([2, 0, 7, 1])
    for targets in (torch.randint(1, 6, (4, 7)), torch.randint(1, 6, (10,))):
        losses, log_alpha = ops.ctc_loss(log_probs, targets, frames, lengths, 0, True)
        ops.ctc_loss_backward(torch.randn(4).double(), log_probs, targets, frames, lengths, losses, log_alpha, 0, True)


def run_extra_cases():
    for case in (
        attention,
        vocabulary,
        batch_norm,
        norms,
        convolution,
        shapes,
        indexing,
        grouped_products,
        others,
        ctc,
    ):
        case()
