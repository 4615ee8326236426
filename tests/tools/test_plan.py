import json
import sys

import pytest
import torch
import transformers

import apir
from apir_tools.plan import example_from_config, main

MODEL = """
import torch

class Net(torch.nn.Sequential):
    def forward(self, x, target, scale=1.0):
        return (super().forward(x) - target).square().mean() * scale

def build():
    print("building")
    model = Net(torch.nn.Linear(2**18, 2**18), torch.nn.Linear(2**18, 2**18))
    return model, (torch.zeros(8, 2**18),), {"target": torch.zeros(8, 2**18)}
"""
LLAMA = {
    "model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "hidden_size": 16,
    "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 50,
    "max_position_embeddings": 12,
}  # fmt: skip
CLASSIFIER = "LlamaForSequenceClassification"
VIT = {"model_type": "vit", "num_hidden_layers": 1, "image_size": 32}
H100 = "--cluster", "h100"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "planned_net.py").write_text(MODEL)
    (tmp_path / "config.json").write_bytes(json.dumps(LLAMA, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    yield lambda *argv: (main(argv), *capsys.readouterr())
    sys.modules.pop("planned_net", None)


def test_a_function_is_planned_without_its_weights(run, tmp_path):
    (tmp_path / "machines.yaml").write_text("devices: 2\nmemory: 80GB\nflops: 400e12\nbandwidth: 300 GB/s\n")
    outputs = "-o", "plan.json", "-o", "plan.html", "--trace", "trace.json"
    status, out, err = run("planned_net.py:build", "--cluster", "machines.yaml", "--memory", "2TiB", *outputs)
    plan = apir.Plan.load("plan.json")
    assert (status, err) == (0, "building\n") and out.startswith(str(plan).partition("\n")[0])
    assert (plan.mesh.size, plan.cluster.memory, plan.cluster.flops, plan.cluster.bandwidth) == (2, 2**41, 4e14, 3e11)
    assert "Runners-up" in (tmp_path / "plan.html").read_text()
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    status, out, err = run("planned_net.py:build", *H100, "--mesh", "dp=1", "-o", "plan.json")
    assert (status, out) == (1, "") and "memory" in err
    assert apir.Plan.load("plan.json") == plan


def test_a_folder_with_a_config_is_planned_for_a_mesh(run):
    status, out, err = run(".", *H100, "--mesh", "dp=1", "--batch-size", "3")
    assert status == 0 and "dp=1" in out
    assert "input_ids [3, 12], labels [3, 12]" in err


@pytest.mark.parametrize(
    ("config", "name", "shapes"),
    [
        (LLAMA | {"architectures": None}, "LlamaForCausalLM", [(4, 12), (4, 12)]),
        (LLAMA | {"architectures": [CLASSIFIER]}, CLASSIFIER, [(4, 12), (4,)]),
        (VIT, "ViTForImageClassification", [(4, 3, 32, 32), (4,)]),
    ],
)
def test_the_batch_suits_the_architecture(config, name, shapes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model, _, batch = example_from_config(str(tmp_path), 4, None, None)
    assert (type(model).__name__, [each.shape for each in batch.values()]) == (name, shapes)
    dtype = torch.bfloat16 if "torch_dtype" in config else torch.float32
    assert {(each.is_meta, each.dtype) for each in model.parameters()} == {(True, dtype)}


def test_a_name_goes_to_transformers_without_leave_to_run_its_code(monkeypatch):
    asked = []

    def load(name, **options):
        asked.append((name, options))
        return transformers.LlamaConfig.from_dict(LLAMA)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", load)
    assert example_from_config("someone/model", 1, 5, torch.float16)[0].dtype == torch.float16
    with pytest.raises(apir.Error, match="cannot read"):
        example_from_config("confg.json", 1, 5, None)
    assert asked == [("someone/model", {"trust_remote_code": False})]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (("config.json", "--devices", "2"), "give --memory, --flops, --bandwidth, or a preset"),
        (("config.json", "--cluster", "h1"), "no preset 'h1'"),
        (("config.json", *H100, "--memory", "lots"), "'lots'; give a figure"),
        (("config.json", *H100, "--network-bandwidth", "400Gb/s"), "looks like bits"),
        (("config.json", *H100, "--devices", "0"), "no whole number"),
        (("config.json", *H100, "-o", "config.json"), "also an input"),
        (("config.json", *H100, "-o", "plan.pdf"), "must end in"),
        (("config.json", *H100, "--trace", "no/trace.json"), "there is no folder"),
        (("config.json", "--cluster", "config.json"), "config.json: a cluster has no figure 'model_type'"),
        (("planned_net.py:build", *H100, "--batch-size", "2"), "are for a config"),
        (("planned_net.py:nothing", *H100), "no function called 'nothing'"),
    ],
)
def test_a_mistake_gets_one_line(run, argv, cause):
    status, out, err = run(*argv)
    assert (status, out, err.count("\n")) == (1, "", 1) and err.startswith("apir-plan: error: ") and cause in err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "unheard_of"}, "no model type 'unheard_of'"),
        ({"model_type": None}, "no Hugging Face config"),
        ({"num_hidden_layers": 10**9}, "the limit is 1024"),
        ({"num_labels": 10**9}, "num_labels=1000000000; the limit"),
        ({"text_config": {"depths": [2, 10**9]}}, "depths=1000000000; the limit"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_a_bad_config_is_refused(run, tmp_path, change, cause):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | change))
    status, _, err = run("config.json", *H100)
    assert status == 1 and cause in err
