"""Values of the IR have no identity, so generated code may return one memory twice. Callers write to what they get."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor


def apart(values: Sequence[Any], others: Iterable[Any]) -> list[Any]:
    """Copies of those that share memory with each other or with the others: no pass can see that they do."""
    seen = {each.untyped_storage().data_ptr() for each in others if isinstance(each, Tensor)}

    def own(tensor: Tensor) -> Tensor:
        if (address := tensor.untyped_storage().data_ptr()) in seen:
            return tensor.clone()
        seen.add(address)
        return tensor

    return [own(each) if isinstance(each, Tensor) else each for each in values]
