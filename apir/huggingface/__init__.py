"""Adapters for Hugging Face's training loops."""

from apir.errors import Error

try:
    from apir.huggingface.accelerator import Accelerator
    from apir.huggingface.trainer import Trainer
except ImportError as error:
    raise Error("apir.huggingface needs transformers and accelerate: pip install 'apir[huggingface]'") from error

__all__ = ["Accelerator", "Trainer"]
