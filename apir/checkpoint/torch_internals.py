"""The checkpoints' use of PyTorch's private API."""

from __future__ import annotations

from typing import Any


def storage_info(file: str, start: int, length: int) -> Any:
    """Where `FileSystemReader` finds an item. The class is part of the format on disk, but has no public name."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, length)
