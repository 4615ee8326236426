"""One device's rates, from the times of the probes."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from typing import Any

import torch

from apir.cost.kernels import LARGEST_RECYCLED, OPERANDS_OF_PRODUCTS, OPTIMIZER, PRODUCT
from apir.cost.measuring import probes
from apir.cost.measuring.probes import Operands, Probe
from apir.cost.measuring.timing import beyond, typical_seconds
from apir.kernels.heap import keep_freed_memory
from apir.kernels.products import onednn_is_faster

LARGE, TINY, _WARMING = "large", "tiny", "warming"
_Key = tuple[str, str]
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_FEW_ROWS, _VIEWS, _NEW_PAGES, _OLD_PAGES = "few rows", "views", "new pages", "old pages"
_CACHED = "in the caches"
VIEWS_TIMED, TENSORS_UPDATED = 8, 32
OPS_PER_PARAMETER = 30
"""Checking a parameter and its module, passing it in and delivering its gradient take as long as this many views."""


def time_device(device: torch.device) -> tuple[dict[_Key, Probe], dict[_Key, float]]:
    is_cpu = device.type == "cpu"
    if is_cpu:
        keep_freed_memory()
    dtype, scale = (torch.float32, 1) if is_cpu else (torch.bfloat16, 8)
    large = Operands(1024 * scale, 512 * scale, 32 // scale, dtype, device)
    tiny = Operands(16, 32, 1, dtype, device)
    by_size = {
        LARGE: probes.streaming(large)
        | probes.attention(large, 8 * scale, 192 * scale)
        | probes.convolution(large, 8 * scale, 64 * min(scale, 4), 24)
        | {PRODUCT: probes.linear_layer(large, 512 * scale), OPTIMIZER: probes.update(large, 16 // scale)},
        TINY: probes.streaming(tiny)
        | probes.attention(tiny, 1, 4)
        | probes.convolution(tiny, 2, 4, 4)
        | {PRODUCT: probes.linear_layer(tiny, 4), OPTIMIZER: probes.update(tiny, TENSORS_UPDATED)},
    }
    by_size[TINY][_VIEWS] = Probe(lambda: [tiny.fresh.view(32, 16).t() for _ in range(VIEWS_TIMED // 2)], 0)
    by_size[LARGE][_VIEWS] = by_size[LARGE]["aten.add"]
    # In a step a kernel has run a moment ago, and since then another op's tensors have been through the caches.
    turns = (_WARMING, TINY), (LARGE, LARGE), (TINY, TINY)
    chosen = {(name, turn): by_size[size][name] for name in by_size[LARGE] for turn, size in turns}
    chosen |= {(_CACHED, turn): by_size[TINY]["aten.add"] for turn in (_WARMING, _WARMING + " again", LARGE)}
    chosen[_FEW_ROWS, LARGE] = probes.linear_layer(large, 64)
    for each in _DTYPES:
        chosen[str(each), _WARMING] = probes.square_product(large, 64, each)
        chosen[str(each), LARGE] = probes.square_product(large, 256 if is_cpu else 4096, each)
    if is_cpu:
        block = torch.empty(LARGEST_RECYCLED, dtype=torch.uint8, device=device)
        chosen[_OLD_PAGES, LARGE] = Probe(block.zero_, block.nbytes)
        chosen[_NEW_PAGES, LARGE] = Probe(lambda: torch.zeros_like(block), block.nbytes)
    return chosen, typical_seconds({key: probe.call for key, probe in chosen.items()}, device)


def device_figures(chosen: Mapping[_Key, Probe], seconds: Mapping[_Key, float], is_cpu: bool) -> dict[str, Any]:
    """`flops`, `memory_bandwidth`, and under `traits` the rest."""
    names = [name for name, size in chosen if size == TINY and name not in (OPTIMIZER, _VIEWS)]
    fixed = {name: seconds[name, TINY] / chosen[name, TINY].kernels for name in names}
    varying = {name: beyond(seconds[name, LARGE], seconds[name, TINY]) for name in names}
    rates = {name: chosen[name, LARGE].nbytes / varying[name] for name in names if not chosen[name, LARGE].flops}
    rates[OPTIMIZER] = chosen[OPTIMIZER, LARGE].nbytes / seconds[OPTIMIZER, LARGE]
    bandwidth, overhead = (statistics.mean([each["aten.add"], each["aten.mul"]]) for each in (rates, fixed))

    many, few = chosen[PRODUCT, LARGE], chosen[_FEW_ROWS, LARGE]
    per_byte = 0.0
    if is_cpu:
        # Two products give two equations for the cost of an operation and that of an operand's byte.
        share = few.flops / many.flops
        rest = beyond(beyond(seconds[_FEW_ROWS, LARGE], seconds[PRODUCT, TINY]), share * varying[PRODUCT])
        per_byte = rest / (few.nbytes - share * many.nbytes)

    def rate(name: str) -> float:
        return chosen[name, LARGE].flops / beyond(varying[name], per_byte * chosen[name, LARGE].nbytes)

    speeds = {name: each / bandwidth for name, each in rates.items()}
    speeds |= {name: rate(name) / rate(PRODUCT) for name in names if name not in rates and name != PRODUCT}
    own = str(torch.float32 if is_cpu else torch.bfloat16)
    speeds |= {str(each): seconds[own, LARGE] / seconds[str(each), LARGE] for each in _DTYPES}
    speeds |= {OPERANDS_OF_PRODUCTS: 1 / (per_byte * bandwidth)} if is_cpu else {}
    view = seconds[_VIEWS, TINY] / VIEWS_TIMED
    faults = max(seconds[_NEW_PAGES, LARGE] - seconds[_OLD_PAGES, LARGE], 0.0) if is_cpu else 0.0
    traits = {
        "is_cpu": is_cpu,
        "has_own_products": is_cpu and onednn_is_faster(),
        "op_overhead": overhead,
        "view_overhead": view,
        "cached_share": min(seconds[_CACHED, LARGE] / overhead, 1.0),
        "tensor_overhead": seconds[OPTIMIZER, TINY] / TENSORS_UPDATED + OPS_PER_PARAMETER * view,
        "page_fault": faults / LARGEST_RECYCLED,
        "speeds": speeds,
        "overheads": {name: each / overhead for name, each in fixed.items()},
    }
    return {"flops": rate(PRODUCT), "memory_bandwidth": bandwidth, "traits": traits}
