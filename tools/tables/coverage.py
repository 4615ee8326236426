"""Train every causal, sequence-to-sequence and image-text model of `transformers` that can be shrunk, on one mesh.

python -m apir_tools.tables.coverage              # all of them
python -m apir_tools.tables.coverage llama llava  # some
python -m apir_tools.tables.coverage --part 1/2   # every second one

Each outcome goes to docs/coverage.json as soon as it is known, and the counts to docs/models.md. Parts may run at once.
"""

from __future__ import annotations

import argparse
import copy
import fcntl
import gc
import json
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers as hf
from transformers.models.auto import modeling_auto

import apir

from .architectures import PAGE, first_difference, train
from .pages import rewrite, table
from .shrinking import shrink

OUTCOMES = PAGE.with_name("coverage.json")
SECTION = "## All language models of transformers"
MESH = "fsdp=2,tp=2,pp=2"
JITTERS = 8
PATIENCE = 900
"""The seconds that one model may take."""
FAMILIES: dict[str, tuple[Any, Any]] = {
    "causal": (hf.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "sequence-to-sequence": (hf.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image-text": (hf.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
WHOLE, BREAKS, WRONG, RAISES, LARGE = VERDICTS = "captured whole", "graph break", "wrong", "raises", "not shrunk"
TEXT_ALONE = " on text alone"


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def try_model(family: str, name: str) -> Outcome:
    if (found := shrink(name, FAMILIES[family][0])) is None:
        return Outcome(LARGE)
    model, batch = found
    batches = [batch, {key: value.flip(0) if torch.is_tensor(value) else value for key, value in batch.items()}]
    initial = copy.deepcopy(model)
    expected = train(copy.deepcopy(initial), batches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            actual = train(apir.compile(model, apir.Mesh.parse(MESH), rng="exact"), batches)
        except Exception as error:
            traceback.print_exc()
            return Outcome(RAISES, f"{type(error).__name__}: {error}")
    jittered = (train(_rounded_otherwise(initial, seed), batches) for seed in range(JITTERS))
    difference = first_difference(actual, expected)
    if difference and all(first_difference(actual, x) for x in jittered) and not _agrees_in_float64(initial, batches):
        return Outcome(WRONG, difference)
    breaks = [str(each.message) for each in caught if issubclass(each.category, apir.CaptureWarning)]
    remark = TEXT_ALONE if family == "image-text" and "pixel_values" not in batch else ""
    return Outcome((BREAKS if breaks else WHOLE) + remark, "".join(breaks[:1]))


def _rounded_otherwise(model: torch.nn.Module, seed: int) -> torch.nn.Module:
    """A copy whose weights differ in their last bit. That may turn a near tie in a top-k, as any rounding may."""
    torch.manual_seed(seed)
    for each in (model := copy.deepcopy(model)).parameters():
        each.data.mul_(1 + 1e-7 * torch.randn_like(each))
    return model


def _agrees_in_float64(model: torch.nn.Module, batches: Sequence[dict[str, Any]]) -> bool:
    """Some models magnify float32's rounding beyond the tolerance."""
    model = copy.deepcopy(model).double()
    try:
        expected = train(copy.deepcopy(model), batches)
    except RuntimeError:  # Some kernels lack it.
        return False
    return not first_difference(train(apir.compile(model, apir.Mesh.parse(MESH), rng="exact"), batches), expected)


def _report(family: str, name: str, pipe: Connection) -> None:
    pipe.send(try_model(family, name))


def _in_own_process(family: str, name: str) -> Outcome:
    """No model's crash or global state reaches the next."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    (process := multiprocessing.get_context("fork").Process(target=_report, args=(family, name, sender))).start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(PATIENCE) else Outcome(RAISES, "it does not end")
    except EOFError:
        return Outcome(RAISES, "its process dies")
    finally:
        process.kill()
        process.join()


def _record(family: str, name: str, outcome: Outcome) -> None:
    with OUTCOMES.open(encoding="utf-8") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        outcomes = json.load(file)
        outcomes[family][name] = outcome.verdict
        OUTCOMES.write_text(json.dumps(outcomes, indent=0, sort_keys=True) + "\n", encoding="utf-8")
        rewrite(PAGE, summary(outcomes), SECTION)


def summary(outcomes: dict[str, dict[str, str]]) -> str:
    counts, notes = [], []
    for family in FAMILIES:
        found = Counter(each.removesuffix(TEXT_ALONE) for each in outcomes[family].values())
        counts.append([family, str(found.total()), *(str(found[verdict]) for verdict in VERDICTS)])
        for verdict in sorted(set(outcomes[family].values()) - {WHOLE}):
            names = sorted(name for name, each in outcomes[family].items() if each == verdict)
            notes.append(f"- **{family}, {verdict}:** {', '.join(f'`{name}`' for name in names)}")
    versions = f"With torch {torch.__version__} and transformers {hf.__version__}:"
    return "\n\n".join([versions, table(["family", "model types", *VERDICTS], counts), "\n".join(notes)])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; by default all")
    parser.add_argument("--family", choices=FAMILIES, nargs="+", default=list(FAMILIES))
    parser.add_argument("--part", default="1/1", metavar="K/N", help="every Nth model, from the Kth on")
    names = (args := parser.parse_args(argv)).names
    every = [(family, name) for family in args.family for name in FAMILIES[family][1]]
    if unknown := set(names) - {name for _, name in every}:
        parser.error(f"transformers has no such model as {min(unknown)!r}")
    if not (part := re.fullmatch(r"(\d+)/(\d+)", args.part)) or not 1 <= int(part[1]) <= int(part[2]):
        parser.error(f"--part takes K/N with 1 <= K <= N, not {args.part!r}")
    chosen = [pair for pair in every if not names or pair[1] in names][int(part[1]) - 1 :: int(part[2])]
    try_model("causal", "llama")  # Each forked process finds PyTorch's lazy imports done.
    gc.freeze()
    has_failed = False
    for family, name in chosen:
        outcome = _in_own_process(family, name)
        print(family, name, outcome.verdict, outcome.reason, sep="  ", flush=True)
        _record(family, name, outcome)
        has_failed |= outcome.verdict in (WRONG, RAISES)
    return int(has_failed)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    sys.exit(main())
