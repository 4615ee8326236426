"""The callbacks of `Engine.fit`."""

from apir.engine.callbacks.base import Callback
from apir.engine.callbacks.control import Checkpoint, EarlyStopping, LearningRate
from apir.engine.callbacks.reporting import History, Profiler, ProgressBar, TensorBoard

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "History",
    "LearningRate",
    "Profiler",
    "ProgressBar",
    "TensorBoard",
]
