"""`generate()` of Hugging Face models, whose cache the model changes at every call."""

from collections import OrderedDict, deque

import pytest
import torch
import transformers
from training import assert_mesh_changes_nothing
from watching import Watch

pytestmark = pytest.mark.any_device

PROMPT = {
    "input_ids": torch.tensor([[0, 0, 5, 9], [7, 3, 4, 8]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
}


def llama(layers=2, kind="Llama", **sizes):
    sizes |= {"hidden_size": 24, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 3}
    config = getattr(transformers, f"{kind}Config")(
        **sizes,
        vocab_size=19,
        num_hidden_layers=layers,
        initializer_range=0.3,
        pad_token_id=0,
        tie_word_embeddings=True,
    )
    return getattr(transformers, f"{kind}ForCausalLM")(config).double().eval()


@pytest.mark.slow
def test_as_eager_and_the_cache_is_split_by_head_and_stays_on_its_stage():
    watch, caches = Watch(), []

    def scenario(parallel):
        model, results = parallel(llama()), []
        for length in (6, 4):
            output = model.generate(**PROMPT, max_new_tokens=length, return_dict_in_generate=True, output_logits=True)
            results.append((output.sequences, output.logits))
            caches.append(output.past_key_values)
        return results

    passes = watch.before("plan-axes")
    assert_mesh_changes_nothing(scenario, "tp=2,pp=2", 1e-5, stages=["model.layers.1"], passes=passes)
    assert len(watch.seen) == 3
    for stage, layer in enumerate(caches[-1].layers):
        assert str(layer.keys.dist_type) == str(layer.values.dist_type) == f"f64[2, 3@tp, 7, 4] on({stage})"


def test_sampled_beams():
    def scenario(parallel):
        return parallel(llama(1)).generate(**PROMPT, num_beams=2, do_sample=True, max_new_tokens=4)

    assert_mesh_changes_nothing(scenario, "dp=2,tp=2")


@pytest.mark.slow
@pytest.mark.filterwarnings("error::apir.CaptureWarning")
@pytest.mark.parametrize(
    ("window", "cache", "compiles"), [(None, "static", 2), (3, None, 3), (9, None, 6), (7, "static", 4)]
)
def test_static_and_sliding_caches_compile_a_few_times_however_long_they_run(window, cache, compiles):
    watch, options = Watch(), {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": cache}

    def scenario(parallel):
        model = parallel(llama(1, kind="Mistral", sliding_window=window))
        outputs = [model.generate(**PROMPT, max_new_tokens=16, eos_token_id=None, **options) for _ in range(2)]
        return [(each.sequences, each.logits) for each in outputs]

    assert_mesh_changes_nothing(scenario, "tp=2", 1e-5, passes=watch.after("lower-to-ranks"))
    assert len(watch.seen) <= compiles


def test_a_count_in_what_is_passed_and_a_mark_on_an_input():
    class Counting(torch.nn.Linear):
        def forward(self, x, state):
            x.seen, state["calls"] = "yes", state["calls"] + len(x)
            return super().forward(x) / state["calls"]

    @torch.no_grad()
    def scenario(parallel):
        model, state, batches = parallel(Counting(3, 3).double()), {"calls": 0}, torch.randn(5, 4, 3).double().unbind()
        results = [model(x, state) for x in batches]
        assert repr(state) == "{'calls': 20}" and all(x.seen == "yes" for x in batches)
        return results

    watch = Watch()
    assert_mesh_changes_nothing(scenario, "dp=2", passes=watch.before("plan-axes"))
    assert len(watch.seen) == 2


class Remembering(torch.nn.Linear):
    def forward(self, state, seen):
        state["total"] = state["total"] + super().forward(state.pop("x"))
        seen.append(state["total"])
        return state


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_changes_reach_the_callers_own_objects_and_a_growing_list_ends_the_compiling():
    watch = Watch()

    @torch.no_grad()
    def scenario(parallel):
        model, state, seen = parallel(Remembering(3, 3).double()), {"total": torch.zeros(4, 3).double()}, []
        for _ in range(12):
            state["x"] = torch.randn(4, 3).double()
            assert model(state, seen) is state and list(state) == ["total"] and seen[-1] is state["total"]
        return seen

    assert_mesh_changes_nothing(scenario, "dp=2", passes=watch.before("plan-axes"))
    assert 1 < len(watch.seen) < 12


class Keeping(torch.nn.Linear):
    def __init__(self, keep):
        super().__init__(3, 3, dtype=torch.float64)
        self.keep = keep

    def forward(self, x, memory):
        self.keep(memory, super().forward(x))
        return torch.cat(list(memory.values() if isinstance(memory, dict) else memory))


def shorten(memory, y):
    memory[:] = [y + memory[0]]


def renew_oldest(memory, y):
    key, _ = memory.popitem(last=False)
    memory[key] = y


@pytest.mark.filterwarnings("error::apir.CaptureWarning")
@pytest.mark.parametrize(
    ("make", "keep"),
    [
        (lambda items: deque(items[:1], maxlen=2), deque.append),
        (list, shorten),
        (lambda items: OrderedDict(enumerate(items)), renew_oldest),
    ],
)
def test_containers_keep_their_limit_length_and_order(make, keep):
    @torch.no_grad()
    def scenario(parallel):
        model, memory = parallel(Keeping(keep)), make(torch.randn(4, 2, 3).double().unbind())
        return [model(x, memory) for x in torch.randn(3, 2, 3).double()]

    assert_mesh_changes_nothing(scenario, "dp=2")


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_a_list_that_the_model_also_holds():
    @torch.no_grad()
    def scenario(parallel):
        memory = [torch.randn(2, 3).double()]
        model = parallel(Keeping(lambda given, y: (given.append(y), given.append(2 * memory[-1]))))
        return model(torch.randn(2, 3).double(), memory)

    assert_mesh_changes_nothing(scenario, "dp=2")
