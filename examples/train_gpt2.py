"""Fine-tune GPT-2 on a mesh, and check that its losses are those of one device.

All ranks in one process:  python examples/train_gpt2.py --text book.txt
A process per rank:        torchrun --nproc-per-node 2 examples/train_gpt2.py --mesh tp=2
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

import apir

ROWS, LENGTH = 8, 64
TOLERANCE = 1e-4


def train(model: torch.nn.Module, batches: torch.Tensor) -> Iterator[float]:
    """An ordinary training loop, which knows nothing of the mesh."""
    torch.manual_seed(0)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for ids in batches:
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    options = parse_options()
    mesh = apir.Mesh.parse(options.mesh)
    batches = make_batches(read_text(options.text), options.model, options.steps).to(mesh.device)
    model = load_model(options.model, mesh.device)
    if mesh.rank == 0:
        print(f"Training {options.model} on {mesh}: {options.steps} steps of {ROWS} x {LENGTH} tokens\n", flush=True)

    # The one line that apir adds. With rng="exact", dropout draws the same masks as on one device.
    model = apir.compile(model, mesh, rng="exact")

    losses = list(train(model, batches))
    if mesh.rank == 0:
        print(apir.explain(model))
        compare(losses, train(load_model(options.model, mesh.device), batches))


def compare(losses: list[float], uncompiled: Iterator[float]) -> None:
    print(f"\n{'step':>4}  {'apir':>10}  {'uncompiled':>10}  {'difference':>10}")
    agree = True
    for step, (loss, expected) in enumerate(zip(losses, uncompiled, strict=True), 1):
        difference = abs(loss - expected)
        agree &= difference <= TOLERANCE
        print(f"{step:4}  {loss:10.6f}  {expected:10.6f}  {difference:10.1e}", flush=True)
    if not agree:
        sys.exit(f"error: the losses differ by more than {TOLERANCE:g}")
    print(f"\nThe losses are equal within {TOLERANCE:g}.")


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"error: cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        sys.exit(f"error: {path} is not UTF-8 text; save it as UTF-8")
    if not text.strip():
        sys.exit(f"error: {path} is empty; give a file with text to train on")
    return text


def make_batches(text: str, model_name: str, steps: int) -> torch.Tensor:
    """Random passages of the text, as token ids of shape (steps, ROWS, LENGTH). Every rank gets the same."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load the tokenizer of {model_name}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < LENGTH:
        sys.exit(f"error: the text is too short: it has {len(tokens)} tokens, and training needs at least {LENGTH}")
    passages = tokens.unfold(0, LENGTH, 1)
    return passages[torch.randint(len(passages), (steps, ROWS), generator=torch.Generator().manual_seed(0))]


def load_model(name: str, device: torch.device) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model: torch.nn.Module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model {name}: {error}")
    return model.to(device)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's own help topics)")
    parser.add_argument("--mesh", default="dp=2,tp=2,pp=2", help="axes and their sizes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=6, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or folder (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


if __name__ == "__main__":
    try:
        main()
    except apir.Error as error:
        sys.exit(f"error: {error}")
