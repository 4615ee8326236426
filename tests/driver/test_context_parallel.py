"""The axis `sp`, with any number of ranks: results, each rank's share of the work, and what travels."""

import math
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from processes import run_in_processes
from torch import nn
from traffic import traffic
from training import assert_mesh_changes_nothing, gradients, train
from watching import Watch

import apir
from apir.dialect.attention import host


class Attention(nn.Module):
    def __init__(self, heads, key_heads, width=4):
        super().__init__()
        self.width, sizes = width, (heads, key_heads, key_heads)
        self.project = nn.ModuleList(nn.Linear(8, size * width) for size in sizes)
        self.out = nn.Linear(heads * width, 8)

    def forward(self, x, source=None, **mask):
        inputs = (x, *[x if source is None else source] * 2)
        heads = (each(y).unflatten(-1, (-1, self.width)).transpose(1, 2) for each, y in zip(self.project, inputs))
        mixed = F.scaled_dot_product_attention(*heads, enable_gqa=True, **mask)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(self, heads=4, key_heads=2, layers=1, width=4):
        super().__init__()
        self.layers = nn.ModuleList(Attention(heads, key_heads, width) for _ in range(layers))
        self.double()

    def forward(self, x, documents=None):
        mask = {"is_causal": True}
        if documents is not None:
            mask = {"attn_mask": (documents[:, None, :, None] == documents[:, None, None]).tril()}
        for layer in self.layers:
            x = layer(x, **mask)
        return x.square().mean()


def batch(samples, length, masked=True):
    x = torch.randn(samples, length, 8, dtype=torch.float64)
    return (x, torch.randint(3, (samples, length)).sort().values) if masked else (x,)


@pytest.mark.parametrize(
    ("mesh", "heads", "key_heads", "samples", "length"),
    [
        ("sp=2", 4, 2, 1, 37),
        ("sp=3", 4, 2, 2, 37),
        ("sp=3", 4, 2, 3, 37),
        ("sp=4", 4, 2, 1, 38),
        ("sp=4", 6, 6, 1, 259),
        ("sp=4", 2, 1, 2, 5),
        ("sp=5", 2, 2, 1, 3),
        ("sp=4,tp=2", 4, 2, 1, 21),
        ("sp=2,tp=2", 3, 3, 1, 21),
        ("sp=3,fsdp=2", 4, 2, 3, 20),
    ],
)
def test_any_number_of_ranks_gives_the_same_results(mesh, heads, key_heads, samples, length):
    def scenario(parallel):
        batches = [batch(samples, length, masked) for masked in (True, True, False)]
        return train(parallel(Decoder(heads, key_heads)), batches)

    assert_mesh_changes_nothing(scenario, mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("sp=3,pp=2", {"check": True, "microbatches": 2}),
        ("sp=3,pp=2", {"schedule": "zero-bubble", "recompute": "full"}),
        ("sp=4,tp=2", {"sequence_parallel": True}),
        ("sp=3,dp=2", {"microbatches": 2, "recompute": "core_attn"}),
    ],
)
def test_it_combines_with_other_options(mesh, options):
    def scenario(parallel):
        return train(parallel(Decoder(layers=2)), [batch(4, 259)])

    assert_mesh_changes_nothing(scenario, mesh, **options)


@pytest.mark.slow
def test_one_program_serves_all_lengths():
    def scenario(parallel):
        return train(parallel(Decoder()), [batch(2, length) for length in (259, 261, 264, 263, 301, 302)])

    watch = Watch()
    assert_mesh_changes_nothing(scenario, "sp=3", passes=watch.after("split-pipeline"))
    assert [module.sizes is not None for module in watch.seen] == [False, True]


@pytest.mark.parametrize("splits_keys", [False, True])
def test_cross_attention(splits_keys):
    class Cross(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.memory = Attention(2, 2), nn.Parameter(torch.randn(1, 7, 8))

        def forward(self, x, source):
            return self.attention(x, source if splits_keys else self.memory.expand(2, -1, -1)).square().mean()

    def scenario(parallel):
        return train(parallel(Cross().double()), [batch(2, 11, False) + batch(2, 7, False)])

    assert_mesh_changes_nothing(scenario, "sp=3", check=True)


@pytest.mark.parametrize("breaks", [False, True])
def test_a_dense_mask_that_is_larger_than_the_queries_leaves_attention_split(breaks):
    class Masked(Attention):
        def forward(self, x, mask):
            return super().forward(x * (2 if breaks and x.sum().item() > 0 else 1), attn_mask=mask).square().mean()

    def scenario(parallel):
        return train(parallel(Masked(2, 2)), [(torch.randn(1, 64, 8), torch.rand(1, 1, 64, 64) < 0.9)])

    with warnings.catch_warnings(), torch.profiler.profile(record_shapes=True) as profile:
        warnings.simplefilter("ignore" if breaks else "error", apir.CaptureWarning)
        assert_mesh_changes_nothing(scenario, "sp=2", 1e-5)
    kernel = "aten::_scaled_dot_product_flash_attention_for_cpu_backward"
    shapes = [event.input_shapes[1] for event in profile.events() if event.name == kernel]
    assert [math.prod(shape[:3]) for shape in shapes][-2:] == [64, 64]


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_zigzag_on_the_kernels_of_cuda(masked):
    def scenario(parallel):
        model = parallel(Decoder(width=32).float().cuda())
        x, *documents = (each.cuda() for each in batch(2, 1001, masked))
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(x.float(), *documents)
        loss.backward()
        return loss.detach(), gradients(model)

    assert_mesh_changes_nothing(scenario, "sp=3", 2e-2)


@pytest.mark.parametrize(("ranks", "heads"), [(3, 2), (4, 2), (4, 4), (8, 2)])
@pytest.mark.parametrize("masked", [False, True])
def test_the_ranks_share_causal_work_evenly(ranks, heads, masked):
    length, pairs = 501, []
    model = apir.compile(Decoder(heads, 2), apir.Mesh(sp=ranks))
    inputs = (*batch(1, length, False), *[torch.zeros(1, length, dtype=torch.long)] * masked)
    original = host.read

    def counting(spans):
        pairs.append(int((spans[..., 1] - spans[..., 0]).sum()))
        return original(spans)

    with mock.patch.object(host, "read", counting), torch.no_grad():
        model(*inputs)
    assert len(pairs) == ranks
    stripes = ranks // torch.gcd(torch.tensor(ranks), torch.tensor(heads)).item()
    assert pairs == pytest.approx([length**2 / 2 / stripes] * ranks, rel=0.03)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_shifted_sequence_is_not_gathered(ranks):
    class Shift(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            mixed = h * F.pad(h[:, :-1], (0, 0, 1, 0))
            return (torch.cat([x[:, :2].sum(-1, keepdim=True).expand(-1, -1, 64), mixed], 1)[:, 3:] ** 2).mean()

    def scenario(parallel):
        return train(parallel(Shift(8, 64).double()), [batch(2, 601, False)])

    assert_mesh_changes_nothing(scenario, f"sp={ranks}", check=True)
    model, (x,) = apir.compile(Shift(8, 64).double(), apir.Mesh(sp=ranks)), batch(2, 601, False)
    shard = 8 * x.nbytes / ranks
    assert sum(traffic(lambda: model(x).backward()).values()) < shard / 5


def llama(parallel):
    config = transformers.LlamaConfig(
        vocab_size=40,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    ids, mask = torch.randint(40, (1, 301)), (torch.arange(301) > 4).long()[None]
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return train(parallel(transformers.LlamaForCausalLM(config)), [inputs] * 2)


def test_shifted_labels_do_not_travel():
    class Labelled(nn.Embedding):
        def forward(self, ids):
            return F.cross_entropy(super().forward(ids).flatten(0, 1), F.pad(ids, (0, 1))[:, 1:].flatten())

    model = apir.compile(Labelled(5, 5), apir.Mesh(sp=2))
    assert set(traffic(lambda: model(torch.randint(5, (2, 9))).backward())) == {"all_reduce"}


def llama_in_a_process():
    assert_mesh_changes_nothing(llama, "sp=3", 1e-4)


@pytest.mark.slow
def test_a_llama_in_real_processes():
    run_in_processes(llama_in_a_process, 3)
