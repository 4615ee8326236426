"""The ops of the IR. Importing this package registers them and their sharding rules."""

from apir.dialect import aten, background, collectives, control, draws, experts, kernels, pipe, rules

__all__ = ["aten", "background", "collectives", "control", "draws", "experts", "kernels", "pipe", "rules"]
