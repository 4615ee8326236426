"""The callbacks of `Engine.fit`."""

from apir.engine.callbacks import (
    Callback,
    Checkpoint,
    EarlyStopping,
    History,
    LearningRate,
    Profiler,
    ProgressBar,
    TensorBoard,
)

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
