"""The nominal figures of common GPUs, without sparsity, and of the network that each usually comes with."""

from typing import NamedTuple

SUSTAINED_SHARE = 0.7
"""The part of a nominal rate that a preset counts on."""


class Gpu(NamedTuple):
    gigabytes: int
    half_flops: float
    single_flops: float
    """Without TF32, which PyTorch leaves off for matrix products."""
    memory_bandwidth: float
    link: float
    network: float


GPUS = {
    "v100": Gpu(32, 125e12, 15.7e12, 900e9, 150e9, 6.25e9),
    "a100-40gb": Gpu(40, 312e12, 19.5e12, 1555e9, 300e9, 25e9),
    "a100": Gpu(80, 312e12, 19.5e12, 2039e9, 300e9, 25e9),
    "h100": Gpu(80, 989e12, 67e12, 3350e9, 450e9, 50e9),
    "h200": Gpu(141, 989e12, 67e12, 4800e9, 450e9, 50e9),
    "b200": Gpu(180, 2250e12, 75e12, 8000e9, 900e9, 50e9),
    "l40s": Gpu(48, 362e12, 91.6e12, 864e9, 32e9, 6.25e9),
    "rtx4090": Gpu(24, 165e12, 82.6e12, 1008e9, 32e9, 1.25e9),
    "mi300x": Gpu(192, 1307e12, 163e12, 5300e9, 448e9, 50e9),
}
