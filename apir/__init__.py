"""apir: an auto-parallel compiler for PyTorch."""

from apir import callbacks
from apir.callbacks import Callback
from apir.checkpoint import load, load_weights, save, save_weights
from apir.cost.cluster import Cluster
from apir.dialect.rule import each, rule
from apir.dialect.rule_check import check_rule
from apir.dialect.signature import Spec
from apir.driver.api import capture, compile, explain, from_local, initialize, no_sync, plan, uncompile
from apir.engine.data.loader import dataloader
from apir.engine.engine import Engine
from apir.engine.trial import Trial
from apir.errors import CheckError, Error
from apir.frontend.graph_break import CaptureWarning
from apir.frontend.tracing.annotate import fetch, shard
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.mesh import Mesh
from apir.ir.module import Module
from apir.ir.parser import parse
from apir.ir.pass_manager import Pass, PassGroup
from apir.ir.patterns import PatternPass, pattern
from apir.ir.traits import Trait
from apir.materialize.recording import deferred_init
from apir.passes.registry import default_passes
from apir.planner.plan import Plan
from apir.strategy import Strategy
from apir.tensor import ShardedTensor, full, local

__all__ = [
    "Builder",
    "Callback",
    "CaptureWarning",
    "CheckError",
    "Cluster",
    "Engine",
    "Error",
    "Mesh",
    "Module",
    "Op",
    "Pass",
    "PassGroup",
    "PatternPass",
    "Plan",
    "ShardedTensor",
    "Spec",
    "Strategy",
    "Trait",
    "Trial",
    "Value",
    "callbacks",
    "capture",
    "check_rule",
    "compile",
    "dataloader",
    "default_passes",
    "deferred_init",
    "each",
    "explain",
    "fetch",
    "from_local",
    "full",
    "initialize",
    "load",
    "load_weights",
    "local",
    "no_sync",
    "parse",
    "pattern",
    "plan",
    "rule",
    "save",
    "save_weights",
    "shard",
    "uncompile",
]
