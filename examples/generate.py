"""Generate text on a mesh, and check that it is the text of one device.

All ranks in one process:  python examples/generate.py --mesh tp=2,pp=2
A process per rank:        torchrun --nproc-per-node 2 examples/generate.py --mesh tp=2
"""

import argparse
import sys
from typing import Any

import torch
import transformers

import apir


def main() -> None:
    options = parse_options()
    mesh = apir.Mesh.parse(options.mesh)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(mesh.device)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {error}")
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, return_tensors="pt", add_special_tokens=not tokenizer.chat_template).to(mesh.device)

    def generate() -> tuple[Any, Any]:
        torch.manual_seed(0)
        search = {"max_new_tokens": options.tokens, "num_beams": options.beams, "do_sample": options.sample}
        output = model.generate(**prompt, **search, return_dict_in_generate=True)
        new_tokens = output.sequences[0, prompt["input_ids"].shape[1] :].tolist()
        return tokenizer.decode(new_tokens, skip_special_tokens=True), output.past_key_values

    apir.compile(model, mesh)
    answer, cache = generate()
    apir.uncompile(model)
    if mesh.rank == 0:
        print(f"On {mesh}: {answer}\n")
        for name, layer in (("first", cache.layers[0]), ("last", cache.layers[-1])):
            print(f"Cached keys of the {name} layer: {getattr(layer.keys, 'dist_type', 'whole on every rank')}")
        if (expected := generate()[0]) != answer:
            sys.exit(f"error: the uncompiled model says something else: {expected}")
        print("The uncompiled model generates the same text.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt", default="Why is the sky blue?", help="(default: %(default)s)")
    parser.add_argument("--mesh", default="tp=2", help="axes and their sizes (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=20, help="the most new tokens (default: %(default)s)")
    parser.add_argument("--beams", type=int, default=1, help="(default: %(default)s)")
    parser.add_argument("--sample", action="store_true", help="draw each token, in place of taking the likeliest")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or folder")
    options = parser.parse_args()
    if min(options.tokens, options.beams) < 1 or not options.prompt:
        parser.error("--tokens and --beams must be at least 1, and --prompt not empty")
    return options


if __name__ == "__main__":
    try:
        main()
    except apir.Error as error:
        sys.exit(f"error: {error}")
