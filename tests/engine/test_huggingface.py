import accelerate
import pytest
import safetensors.torch
import torch
import transformers
from processes import run_in_processes
from small_jobs import padded, ragged, seeded
from torch import nn
from training import assert_same, snapshot

import apir
import apir.huggingface

ROWS = ragged(*[4] * 8)


class Config(transformers.PreTrainedConfig):
    pass


class Model(transformers.PreTrainedModel):
    config_class, _tied_weights_keys = Config, {"head.weight": "embed.weight"}

    def __init__(self):
        super().__init__(Config(tie_word_embeddings=True))
        self.embed, self.head = nn.Embedding(23, 4), nn.Linear(4, 23, bias=False)
        self.post_init()

    def forward(self, input_ids, labels, num_items_in_batch=None, **others):
        logits = self.head(self.embed(input_ids))
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / num_items_in_batch, "logits": logits}


def collate(rows):
    return dict(zip(("input_ids", "labels"), padded(rows).values()))


def trainer_of(kind, folder, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        learning_rate=0.05,
        save_steps=2,
        use_cpu=True,
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    metrics = {"compute_metrics": lambda found: {"mean": float(found.predictions.mean())}}
    return kind(options.pop("model", None) or seeded(Model), arguments, collate, ROWS, ROWS, **metrics, **options)


def outcome(trainer, **options):
    trainer.train(**options)
    found = trainer.evaluate()
    saved = safetensors.torch.load_file(f"{trainer.args.output_dir}/checkpoint-3/model.safetensors")
    return snapshot(dict(trainer.model.state_dict())), saved, found["eval_loss"], found["eval_mean"]


def on_a_mesh(folder):
    mesh = apir.Mesh(fsdp=2)
    with pytest.raises(apir.Error, match=r"apir\.huggingface\.Trainer"):
        trainer_of(transformers.Trainer, folder, model=apir.compile(seeded(Model), mesh)).train()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(apir.Error, match=r"apir\.huggingface\.Trainer"):
        accelerate.Accelerator().prepare(apir.compile(seeded(Model), mesh))(**collate(ROWS))
    unbroken = outcome(trainer_of(apir.huggingface.Trainer, folder, mesh=mesh))
    resumed = trainer_of(apir.huggingface.Trainer, f"{folder}-again", mesh=apir.Mesh(dp=2))
    return unbroken, outcome(resumed, resume_from_checkpoint=f"{folder}/checkpoint-2")


@pytest.mark.slow
def test_the_adapter_trains_saves_and_resumes_as_one_device_does(tmp_path):
    results = run_in_processes(on_a_mesh, 2, str(tmp_path / "mesh"))
    expected = outcome(trainer_of(transformers.Trainer, str(tmp_path / "alone")))
    assert not torch.equal(expected[0]["head.weight"], seeded(Model).head.weight)
    assert_same(results, [(expected, expected)] * 2)


def test_other_kinds_of_parallelism_are_refused(tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), auto_find_batch_size=True, use_cpu=True)
    with pytest.raises(apir.Error, match="auto_find_batch_size"):
        apir.huggingface.Trainer(seeded(Model), arguments)
