"""Fine-tune a language model with LoRA on a mesh, on Python's help topics, and save an ordinary adapter.

All ranks in one process:  python examples/train_lora.py --output adapter
A process per rank:        torchrun --nproc-per-node 2 examples/train_lora.py --mesh fsdp=2 --output adapter
"""

import argparse
import sys
from pydoc_data.topics import topics

import peft
import torch
import transformers

import apir

ROWS, LENGTH, CHARACTERS = 4, 64, 50_000


def main() -> None:
    options = parse_options()
    mesh = apir.Mesh.parse(options.mesh)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {error}")
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    passages = torch.tensor(tokenizer("\n".join(topics.values())[:CHARACTERS])["input_ids"]).unfold(0, LENGTH, 1)
    batches = passages[torch.randint(len(passages), (options.steps, ROWS))].to(mesh.device)

    model = apir.compile(model.to(mesh.device).train(), mesh)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    for step, ids in enumerate(batches, 1):
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if mesh.rank == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if options.output:
        apir.uncompile(model)
        if mesh.rank == 0:
            model.save_pretrained(options.output)
            print(f"The adapter is in {options.output}.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", default="fsdp=2", help="axes and their sizes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=8, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--output", metavar="FOLDER", help="where to save the adapter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    return options


if __name__ == "__main__":
    try:
        main()
    except apir.Error as error:
        sys.exit(f"error: {error}")
