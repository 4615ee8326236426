"""One name for numbered siblings."""

import re
from collections.abc import Sequence


def unnumbered(name: str) -> str:
    return re.sub(r"\b\d+\b", "#", name, count=1)


def merged(names: Sequence[str]) -> str:
    """`h.0.mlp`, `h.1.mlp` and `h.2.mlp` as `h.{0-2}.mlp`."""
    numbers = sorted({int(found[0]) for name in names if (found := re.search(r"\b\d+\b", name))})
    if len(numbers) < 2:
        return names[0]
    is_run = numbers[-1] - numbers[0] == len(numbers) - 1
    listed = f"{numbers[0]}-{numbers[-1]}" if is_run else ",".join(map(str, numbers))
    return re.sub(r"\b\d+\b", f"{{{listed}}}", names[0], count=1)
