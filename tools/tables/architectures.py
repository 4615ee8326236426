"""Train tiny architectures from `transformers` on each axis, and compare them with the uncompiled models.

python -m apir_tools.tables.architectures            # all of them
python -m apir_tools.tables.architectures llama t5   # some

Each gets its row in the table of docs/models.md.
"""

from __future__ import annotations

import argparse
import copy
import gc
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import apir
from apir.cost.ops import multiplications
from apir.ir.graph import Function
from apir.ir.module import Module
from apir.schedule.steps import REPEATED

from .pages import rewrite, rows_of, table
from .tiny_models import ARCHITECTURES, MIXTURE, Batch, build

AXES = ("dp", "fsdp", "tp", "pp", "ep")
"""The last is tried only on mixtures of experts."""
PAGE = Path(__file__).resolve().parents[2] / "docs" / "models.md"
FULL_GRAPH = "full graph"
TOLERANCE = 1e-3
"""Of a tensor's largest element. The models are in float32, since many cast to it whatever their own dtype is."""
NOISE = 1e-6
"""For tensors that are zero but for rounding, such as the gradient of a key's bias."""


class AxisResult(NamedTuple):
    wrong: str = ""
    """The first value that differs from the uncompiled model's."""
    refusal: str = ""
    share: float | None = None
    """The busiest rank's share of the matmul work. None unless the model was captured as a full graph."""
    warned: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.wrong or self.refusal:
            return "wrong" if self.wrong else "refused"
        return "-" if self.share is None else f"{self.share:.0%}"


def _matmul_work(function: Function) -> int:
    return sum(multiplications(op) for op in function.ops)


class CountMatmulWork(apir.Pass):
    """Reads the work of the full step off the IR, or that of the busiest rank once there are ranks."""

    name = "count-matmul-work"
    work = 0

    def run(self, module: Module) -> None:
        by_rank = Counter[int]()
        for function in module.functions[1:]:
            repeats = len(function.attrs["microbatches"]) if function.attrs["phase"] in REPEATED else 1
            by_rank[function.attrs["rank"]] += repeats * _matmul_work(function)
        self.work = max(by_rank.values()) if by_rank else _matmul_work(module.entry)


def train(model: torch.nn.Module, batches: Sequence[Batch]) -> dict[str, torch.Tensor]:
    """Each step's loss, logits and gradients, then the weights and buffers."""
    torch.manual_seed(1)
    np.random.seed(1)
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), dict[str, Any]()
    for step, batch in enumerate(batches):
        output = model(**batch)
        output.loss.backward()
        values = {"loss": output.loss, "logits": output.logits}
        values |= {f"the gradient of {name}": each.grad for name, each in model.named_parameters()}
        seen |= {f"{name} in step {step}": apir.full(x).detach().clone() for name, x in values.items() if x is not None}
        optimizer.step()
        optimizer.zero_grad()
    return seen | apir.full(dict(model.state_dict()))


def first_difference(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]) -> str:
    if unmatched := actual.keys() ^ expected.keys():
        return f"only one run has {min(unmatched)}"
    for name, wanted in expected.items():
        if actual[name].shape != wanted.shape:
            return f"{name} has another shape"
        error = (actual[name].double() - wanted.double()).abs().max()
        if not error <= TOLERANCE * wanted.double().abs().max() + NOISE:
            return f"{name} is off by {error:.2g}"
    return ""


def compare(name: str, axes: Sequence[str] = AXES) -> dict[str, AxisResult]:
    torch.manual_seed(0)
    model, batches = build(name), [ARCHITECTURES[name].batch() for _ in range(2)]
    expected = train(copy.deepcopy(model), batches)
    return {axis: _compare_on(copy.deepcopy(model), axis, batches, expected) for axis in axes}


def _compare_on(
    model: torch.nn.Module, axis: str, batches: Sequence[Batch], expected: dict[str, torch.Tensor]
) -> AxisResult:
    total, busiest = CountMatmulWork(), CountMatmulWork()
    passes = apir.default_passes().insert_after("canonicalize", total).insert_after("lower-to-ranks", busiest)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = train(apir.compile(model, apir.Mesh(**{axis: 2}), rng="exact", passes=passes), batches)
        except apir.Error as error:
            return AxisResult(refusal=str(error))
    warned = tuple(dict.fromkeys(str(each.message) for each in caught))
    is_full_graph = busiest.work and not any(issubclass(each.category, apir.CaptureWarning) for each in caught)
    return AxisResult(
        first_difference(actual, expected), "", busiest.work / total.work if is_full_graph else None, warned
    )


def row_of(name: str, outcomes: dict[str, AxisResult]) -> list[str]:
    found = outcomes.values()
    right = "no" if any(each.wrong for each in found) else "refused" if any(each.refusal for each in found) else "yes"
    captured = FULL_GRAPH if all(each.share for each in found) else "-" if right == "refused" else "eager fallback"
    return [name, ARCHITECTURES[name].family, right, captured, *map(str, found)]


def _write(new: list[str]) -> None:
    by_name = {row[0]: row for row in [*rows_of(PAGE), new]}
    rows = [by_name[name] for name in ARCHITECTURES if name in by_name]
    right, captured = sum(row[2] == "yes" for row in rows), sum(row[3] == FULL_GRAPH for row in rows)
    summary = (
        f"Of {len(rows)} architectures, {right} are right on every axis, and {captured} are captured as a full graph "
        f"(torch {torch.__version__}, transformers {transformers.__version__})."
    )
    header = ["model type", "family", "right", "captured", *(f"`{axis}=2`" for axis in AXES)]
    rows = [[*row, *[""] * (len(header) - len(row))] for row in rows]
    rewrite(PAGE, f"{summary}\n\n{table(header, rows)}")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    names = parser.parse_args(argv).names or list(ARCHITECTURES)
    if unknown := set(names) - set(ARCHITECTURES):
        parser.error(f"there is no {min(unknown)!r}; choose from {', '.join(ARCHITECTURES)}")
    is_wrong = False
    for name in names:
        outcomes = compare(name, AXES if ARCHITECTURES[name].family == MIXTURE else AXES[:-1])
        notes = dict.fromkeys(note for each in outcomes.values() for note in (each.wrong, each.refusal, *each.warned))
        shown = "  ".join(f"{axis}: {outcome}" for axis, outcome in outcomes.items())
        print(f"{name}  {shown}", *filter(None, notes), sep="\n    ", flush=True)
        _write(row_of(name, outcomes))
        is_wrong |= any(each.wrong for each in outcomes.values())
    return int(is_wrong)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    gc.freeze()  # Or else every full collection walks all of PyTorch.
    sys.exit(main())
