"""A small model with adapters on frozen weights, in each of several quantized formats."""

import os

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing

WIDTH, HIDDEN = 128, 256


class Scaled(torch.Tensor):
    """A wrapper subclass that no library knows, and that acts only in `__torch_dispatch__`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Scaled(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        if op in (aten.detach.default, aten.t.default, aten.clone.default):
            return return_and_correct_aliasing(op, args, kwargs, Scaled(op(args[0].codes), op(args[0].scale)))
        return op(*(each.codes * each.scale if isinstance(each, Scaled) else each for each in args), **kwargs)


def _with_weight(layer, weight):
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def own(layer):
    scale = layer.weight.abs().amax(1, keepdim=True) / 127
    return _with_weight(layer, Scaled((layer.weight / scale).round().to(torch.int8), scale))


def int8(layer):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def nf4(layer):
    return _with_weight(layer, pytest.importorskip("torchao.quantization").to_nf4(layer.weight, 64, 16))


def _bnb(layer, **options):
    os.environ["HF_HUB_OFFLINE"] = "1"  # Importing it would ask the hub for a kernel.
    packed = pytest.importorskip("bitsandbytes").nn.Linear4bit(
        layer.in_features, layer.out_features, layer.bias is not None, torch.float32, **options
    )
    packed.load_state_dict(layer.state_dict())
    return packed.to("cpu").requires_grad_(False)


def bnb_nf4(layer, quant_type="nf4"):
    return _bnb(layer, quant_type=quant_type)


def bnb_fp4(layer):
    return _bnb(layer, compress_statistics=False)


FORMATS = [own, int8, nf4, bnb_nf4, bnb_fp4]


class Adapted(nn.Module):
    def __init__(self, quantize, inputs, outputs, bias):
        super().__init__()
        self.base = quantize(nn.Linear(inputs, outputs, bias).requires_grad_(False))
        self.a, self.b = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Net(nn.Module):
    def __init__(self, quantize, blocks=2):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(Adapted(quantize, WIDTH, HIDDEN, False), nn.GELU(), Adapted(quantize, HIDDEN, WIDTH, True))
            for _ in range(blocks)
        )

    def forward(self, x, target):
        for block in self.blocks:
            x = x + block(x)
        return F.mse_loss(x, target)


def batches(*sizes):
    return [(torch.randn(size, WIDTH), torch.randn(size, WIDTH)) for size in sizes]
