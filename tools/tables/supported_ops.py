"""The long check of the rules: every op with a rule or a decomposition, on the calls that PyTorch's OpInfo cases make.

python -m apir_tools.tables.supported_ops               # all ops; rewrites the table of docs/ops.md if none fails
python -m apir_tools.tables.supported_ops cumsum sort   # some; only prints
"""

from __future__ import annotations

import argparse
import gc
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

import apir
from apir.dialect.decompose import DECOMPOSITIONS
from apir.dialect.rule import RULES

from .pages import rewrite, table

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "ops.md"
NOT_FOR_DENSE_CPU_TENSORS = ("jiterator", "sparse", "to_sparse", "torch.ops")
SAMPLES = 60
OWN_RULE, OWN_DECOMPOSITION, LIBRARY = "rule", "decomposition", "PyTorch's decomposition"


def name_of(op: Any) -> str:
    return op.overloadpacket.__name__


def ways_by_name() -> dict[str, str]:
    """How apir handles each ATen op that it registers something for."""
    names = [{name_of(op) for op in each if op.namespace == "aten"} for each in (RULES, DECOMPOSITIONS)]
    ways = list(zip((OWN_RULE, OWN_DECOMPOSITION), names))
    return {name: ", ".join(way for way, each in ways if name in each) for name in names[0] | names[1]}


def check(op: Any, samples: list[Any], failures: list[str]) -> Counter[str]:
    """Counts the samples on which a claim was checked, and the claims."""
    counts = Counter[str]()
    for sample in samples:
        try:
            claims = apir.check_rule(op, sample)
        except apir.Error as error:
            # An op whose shapes depend on the data never reaches the IR.
            if "cannot infer its result" not in str(error):
                failures.append(str(error))
                print(error, flush=True)
            continue
        counts.update(samples=bool(claims), claims=len(claims))
    return counts


def row_of(name: str, counts: Counter[str], ways: dict[str, str]) -> list[str]:
    return [name, ways.get(name, LIBRARY), str(counts["samples"]), str(counts["claims"])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="ATen ops; by default all")
    parser.add_argument(
        "--samples", type=int, default=SAMPLES, help="the most to check for each overload (default: %(default)s)"
    )
    options = parser.parse_args()
    if options.samples < 1:
        parser.error("--samples must be at least 1")
    if unknown := [name for name in options.names if not hasattr(torch.ops.aten, name)]:
        parser.error(f"there is no ATen op {unknown[0]!r}")
    sys.path.append(str(ROOT / "tests"))
    from recorded_calls import opinfo_calls, spread  # type: ignore[import-not-found]

    warnings.simplefilter("ignore")
    calls = opinfo_calls(skipped=NOT_FOR_DENSE_CPU_TENSORS)
    gc.freeze()  # Or else every full collection walks all the samples.
    counts, failures = defaultdict[str, Counter[str]](Counter), list[str]()
    for op, samples in calls.items():
        if op.namespace == "aten" and name_of(op) in (options.names or [name_of(op)]):
            counts[name_of(op)] += check(op, spread(samples, options.samples), failures)
    ways = ways_by_name()
    checked = {name for name, each in counts.items() if each["claims"]}
    rows = [row_of(name, counts[name], ways) for name in sorted(checked.union(options.names or ways))]
    total = sum(counts.values(), Counter[str]())
    summary = (
        f"{len(checked)} ops were checked on OpInfo samples: {len(checked & ways.keys())} with a rule or a "
        f"decomposition of apir's, and {len(checked - ways.keys())} by way\nof PyTorch's decomposition. "
        f"The run made {total['claims']:,} checks on {total['samples']:,} samples, with torch {torch.__version__}."
    )
    text = f"{summary}\n\n{table(['op', 'split by', 'samples', 'checks'], rows)}"
    print(text if options.names else summary, f"{len(failures)} failed.", sep="\n")
    if not options.names and not failures:
        rewrite(PAGE, text)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
