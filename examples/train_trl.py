"""Teach a chat model Python's help topics with trl's SFTTrainer on a mesh, and save an ordinary model.

All ranks in one process:  python examples/train_trl.py --output tuned
A process per rank:        torchrun --nproc-per-node 2 examples/train_trl.py --mesh fsdp=2 --output tuned

It needs the extra apir[trl], and peft for --lora.
"""

import argparse
import sys
from pydoc_data.topics import topics

import datasets  # type: ignore[import-untyped]
import torch
import transformers
import trl

import apir
import apir.huggingface

ROWS, LENGTH, WORDS = 4, 128, 40


class Trainer(apir.huggingface.Trainer, trl.SFTTrainer):
    pass


def conversations() -> datasets.Dataset:
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": f"What does Python's help say on {name}?"}],
                "completion": [{"role": "assistant", "content": " ".join(text.replace("*", "").split()[:WORDS])}],
            }
            for name, text in topics.items()
        ]
    )


def main() -> None:
    options = parse_options()
    mesh = apir.Mesh.parse(options.mesh)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load {options.model}: {error}")
    adapter = None
    if options.lora:
        import peft

        adapter = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")

    has_gpu = torch.cuda.is_available()
    settings = trl.SFTConfig(
        options.output,
        per_device_train_batch_size=ROWS,  # For the whole mesh.
        per_device_eval_batch_size=ROWS,
        max_length=LENGTH,
        pad_to_multiple_of=LENGTH,  # With one shape, compiling is quickest.
        max_steps=options.steps,
        learning_rate=1e-3 if options.lora else 1e-4,
        use_cpu=not has_gpu,
        bf16=has_gpu,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    data = conversations().train_test_split(test_size=ROWS, seed=0)
    trainer = Trainer(
        options.model,
        settings,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        peft_config=adapter,
        mesh=mesh,
    )
    trainer.train()
    trainer.evaluate()
    trainer.save_model()
    if mesh.rank == 0:
        print(f"The {'adapter' if options.lora else 'model'} is in {options.output}.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", metavar="FOLDER", required=True, help="where to save the model")
    parser.add_argument("--mesh", default="fsdp=2", help="axes and their sizes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=8, help="optimizer steps (default: %(default)s)")
    parser.add_argument("--lora", action="store_true", help="train an adapter in place of all weights")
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
