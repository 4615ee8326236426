"""`generate()` of Hugging Face models, whose cache the model changes at every call."""

import pytest
import torch
import transformers
from training import assert_mesh_changes_nothing

import apir

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
PROMPT = {
    "input_ids": torch.tensor([[0, 0, 5, 9], [7, 3, 4, 8]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
}


def llama():
    sizes = {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=19, num_hidden_layers=2, initializer_range=0.3, pad_token_id=0, tie_word_embeddings=True
    )
    return transformers.LlamaForCausalLM(config).double().eval()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_as_eager(options):
    def scenario(parallel):
        output = parallel(llama()).generate(
            **PROMPT, **options, max_new_tokens=3, return_dict_in_generate=True, output_logits=True
        )
        return output.sequences, output.logits

    assert_mesh_changes_nothing(scenario, "dp=2,tp=2,pp=2", 1e-5)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_cache_is_split_by_head_and_stays_on_its_stage(beams):
    model = apir.compile(llama(), apir.Mesh(dp=2, tp=2, pp=2), stages=["model.layers.1"])
    output = model.generate(**PROMPT, num_beams=beams, max_new_tokens=3, return_dict_in_generate=True)
    for stage, layer in enumerate(output.past_key_values.layers):
        assert (
            str(layer.keys.dist_type) == str(layer.values.dist_type) == f"f64[{2 * beams}@dp, 3@tp, 6, 4] on({stage})"
        )
