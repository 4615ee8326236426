"""PyTorch cannot train `flex_attention` on the CPU, so the uncompiled models here spell it out on whole scores."""

import abc
import functools
import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, flex_attention
from traffic import peak_bytes
from training import assert_same, train
from watching import Watch

import apir

HEADS, WIDTH, BLOCK = 4, 8, 8


def spelt_out(query, key, value, score_mod=None, sees=None):
    key, value = (each.repeat_interleave(HEADS // each.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / math.sqrt(WIDTH)
    at = torch.meshgrid(*(torch.arange(size, device=query.device) for size in scores.shape), indexing="ij")
    scores = score_mod(scores, *at) if score_mod else scores
    seen = sees(*at) if sees else torch.ones_like(scores, dtype=torch.bool)
    is_blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~is_blind, -math.inf)
    return (scores.softmax(-1) * ~is_blind) @ value, scores.logsumexp(-1).masked_fill(is_blind[..., 0], -math.inf)


def causal(b, h, i, j):
    return i >= j


MASKS = {
    None: lambda ids: None,
    "causal": lambda ids: causal,
    "documents": lambda ids: and_masks(causal, lambda b, h, i, j: ids[b, i] == ids[b, j]),
    "blind queries": lambda ids: lambda b, h, i, j: (ids[b, i] > 0) & ((i - j).abs() <= 3 * h + 1),
    "queries alone": lambda ids: lambda b, h, i, j: ids[b, i] > 0,
}
SCORES = {
    None: lambda model, x: None,
    "alibi": lambda model, x: lambda s, b, h, i, j: s - model.slopes[h] * (i - j).abs(),
    "capped": lambda model, x: lambda s, b, h, i, j: model.cap * torch.tanh(s / model.cap),
    "relative": lambda model, x: lambda s, b, h, i, j: s + model.table[h, (j - i).clamp(-4, 4)],
    "gated": lambda model, x: lambda s, b, h, i, j: torch.where(i > j, s * x[b, j, h], s + x[b, i, 0].exp()),
}


class Model(nn.Module):
    def __init__(self, mask="documents", score=None, uses_lse=False, layers=1):
        super().__init__()
        self.attend, self.mask, self.score, self.uses_lse = flex_attention, mask, score, uses_lse
        self.layers = nn.ModuleList(
            nn.ModuleList([*(nn.Linear(8, heads * WIDTH) for heads in (HEADS, 2, 2)), nn.Linear(HEADS * WIDTH, 8)])
            for _ in range(layers)
        )
        self.cap, self.table = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(HEADS, 9))
        self.register_buffer("slopes", 0.5 ** torch.arange(HEADS))
        self.double()

    def forward(self, x, ids, given=None):
        sees, length = MASKS[self.mask](ids), x.shape[1]
        if self.attend and sees and given is None:
            given = create_block_mask(sees, len(x), HEADS, length, length, x.device)
        for *projections, last in self.layers:
            heads = [each(x).unflatten(-1, (-1, WIDTH)).transpose(1, 2) for each in projections]
            score_mod = SCORES[self.score](self, x)
            if self.attend:
                out, (lse, _) = self.attend(*heads, score_mod, given, enable_gqa=True, return_aux=AuxRequest(lse=True))
            else:
                out, lse = spelt_out(*heads, score_mod, given or sees)
            if self.uses_lse:
                out = out * lse.sigmoid().unsqueeze(-1) + lse.exp().unsqueeze(-1) / 50
            x = x + last(out.transpose(1, 2).reshape(len(x), length, -1))
        return x.square().mean()


def batch(samples=2, length=29):
    return torch.randn(samples, length, 8, dtype=torch.float64), torch.randint(3, (samples, length)).sort().values


def compare(mesh, batches, references=None, attend=flex_attention, model=Model, tolerance=1e-9, **options):
    runs = []
    for function in (None, attend):
        torch.manual_seed(0)
        (made := model()).attend = function
        if function:
            apir.compile(made, apir.Mesh.parse(mesh), **options)
        runs.append(train(made, batches if function else references or batches))
    assert_same(runs[1], runs[0], tolerance)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("mesh", "mask", "score", "uses_lse"),
    [
        ("dp=2", "documents", None, False),
        ("tp=2", "blind queries", None, True),
        ("sp=2", "queries alone", None, True),
        ("sp=3", None, None, True),
        ("sp=3", "causal", "alibi", False),
        ("dp=2", None, "capped", False),
        ("tp=2", "documents", "relative", False),
        ("sp=8", "blind queries", "relative", True),
        ("sp=3", "causal", "capped", True),
        ("sp=4", "documents", "gated", False),
        ("sp=3,tp=2", "documents", "gated", True),
    ],
)
def test_it_trains(mesh, mask, score, uses_lse):
    compare(mesh, [batch(), batch()], model=functools.partial(Model, mask, score, uses_lse))


@pytest.mark.slow
def test_a_checked_pipeline():
    model = functools.partial(Model, "documents", "gated", layers=2)
    compare("pp=2,sp=2", [batch()], model=model, check=True, microbatches=2)


@pytest.mark.slow
def test_dynamic_shapes():
    model = functools.partial(Model, "documents", "relative")
    watch = Watch()
    batches = [batch(2, length) for length in (129, 133, 140, 131, 300)]
    compare("sp=2", batches, model=model, passes=watch.after("split-pipeline"))
    assert [module.sizes is not None for module in watch.seen] == [False, True]


def test_the_form_under_torch_compile():
    compare("tp=2", [batch(), batch()], attend=torch.compile(flex_attention))


def test_eager_fallback():
    class Breaking(Model):
        def forward(self, x, ids):
            # As the modules do that `torch.compile` imports when it is first called.
            type.__new__(abc.ABCMeta, "Made", (), {})
            return super().forward(x * (2 if x.sum().item() > 0 else 1), ids)

    with pytest.warns(apir.CaptureWarning):
        compare("dp=2", [batch()], model=functools.partial(Breaking, "documents", "capped"))


def test_one_program_serves_the_block_masks_that_are_passed_in():
    batches = [batch() for _ in range(3)]
    given = [(x, ids, create_block_mask(MASKS["documents"](ids), 2, None, 29, 29, "cpu", BLOCK)) for x, ids in batches]
    watch = Watch()
    compare("sp=3", given, batches, passes=watch.after("split-pipeline"))
    assert len(watch.seen) == 1


@pytest.mark.parametrize("has_full_blocks", [False, True])
def test_blocks_that_are_listed_by_hand_count(has_full_blocks):
    def listed(blocks):
        return blocks.sum(-1).int(), blocks.int().argsort(descending=True).int()

    partial = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0, 0, 0, 0]]).bool()
    full = torch.tensor([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]]).bool() & has_full_blocks
    tables = [each[None, None] for blocks in [partial, full][: 1 + has_full_blocks] for each in listed(blocks)]
    given = BlockMask.from_kv_blocks(*tables, BLOCK_SIZE=BLOCK, mask_mod=causal, seq_lengths=(29, 29))

    def sees(b, h, i, j):
        return full[i // BLOCK, j // BLOCK] | partial[i // BLOCK, j // BLOCK] & (i >= j)

    inputs = batch()
    compare("dp=2", [(*inputs, given)], [(*inputs, sees)])


@pytest.mark.parametrize("has_full", [False, True])
def test_a_block_mask_that_the_model_reads_is_pytorchs(has_full):
    class Reading(nn.Linear):
        def forward(self, ids):
            sees = MASKS["documents"](ids)
            made = create_block_mask(sees, 2, None, 29, 27, "cpu", (4, 2), separate_full_blocks=has_full)
            tensors = [each for each in made.as_tuple() if torch.is_tensor(each)]
            return tensors, flex.create_mask(sees, 2, None, 29, 27, "cpu")

    ids = batch()[1]
    assert_same(apir.compile(Reading(1, 1), apir.Mesh(dp=2))(ids), Reading(1, 1)(ids))


def test_a_block_mask_that_the_model_keeps():
    class Keeping(Model):
        kept = None

        def forward(self, x, ids):
            if self.attend and self.kept is None:
                self.kept = create_block_mask(causal, None, None, 29, 29, "cpu", BLOCK)
            return super().forward(x, ids, self.kept)

    compare("sp=3", [batch() for _ in range(3)], model=functools.partial(Keeping, "causal"))


def test_autocast():
    class Mixed(Model):
        def forward(self, x, ids):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x.float(), ids)

    for score in ("alibi", "relative"):
        compare("sp=3", [batch()], model=lambda score=score: Mixed("documents", score).float(), tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_reference_is_pytorchs():
    model, inputs = Model("blind queries", "gated", uses_lse=True).requires_grad_(False), batch()
    expected, model.attend = model(*inputs), None
    assert_same(model(*inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("score", [None, "alibi", "relative"])
def test_on_cuda(score):
    batches = [(x.float().cuda(), ids.cuda()) for x, ids in (batch(2, 300), batch(2, 300))]
    compare("sp=3", batches, model=lambda: Model("blind queries", score, True).float().cuda(), tolerance=2e-3)


def test_layers_share_a_mask_until_what_it_reads_changes():
    class Changing(nn.Module):
        attend = None

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))

        def forward(self, x):
            window = torch.ones((), dtype=torch.long)
            for layer in range(3):
                if layer == 2:
                    window += 1
                sees = lambda b, h, i, j: (i - j).abs() <= window  # noqa: E731, B023
                heads = [x * self.weight] * 3
                if self.attend:
                    x = self.attend(*heads, block_mask=create_block_mask(sees, None, None, 9, 9, "cpu"))
                else:
                    x = spelt_out(*heads, sees=sees)[0]
            return x.square().mean()

    inputs = (torch.randn(2, HEADS, 9, WIDTH, dtype=torch.float64),)
    compare("dp=2", [inputs], model=Changing)
    (model := Changing()).attend = flex_attention
    assert sum(op.name == "apir.mask_spans" for op in apir.capture(model, apir.Mesh(dp=2), *inputs).walk()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("score", [None, "relative"])
def test_no_value_is_queries_by_keys(score):
    length = 4096
    model, inputs = apir.compile(Model("documents", score).float(), apir.Mesh(dp=1)), batch(1, length)
    assert peak_bytes(lambda: model(inputs[0].float(), inputs[1]).backward()) < length**2 * 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:_compile flag", "ignore:flex_attention called without")
@pytest.mark.parametrize("family", ["Llama", "Gemma2"])
def test_transformers(family):
    def run(implementation, parallel):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        gemma = {"attn_logit_softcapping": 0.01, "sliding_window": 5} if family == "Gemma2" else {}
        config = getattr(transformers, f"{family}Config")(vocab_size=40, **sizes, **heads, **gemma)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
        ids, mask = torch.randint(3, 40, (2, 19)), (torch.arange(19) < torch.tensor([[19], [15]])).long()
        inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        return train(parallel(model), [inputs] * 3)

    compiled = run("flex_attention", lambda model: apir.compile(model, apir.Mesh(sp=3)))
    assert_same(compiled, run("eager", lambda model: model), 1e-4)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda s, b, h, i, j: s if i > j else -s, "branches on a position"),
        (lambda s, b, h, i, j: torch.stack([s, -s]).amax(), "aten.stack.default, which is not elementwise"),
    ],
)
def test_what_a_mod_cannot_do_is_named_with_its_line(score_mod, message):
    class Wrong(nn.Linear):
        def forward(self, x):
            return flex_attention(*[super().forward(x)] * 3, score_mod)

    with pytest.raises(apir.Error, match=rf"test_flex_attention.py:\d+.*{message}"):
        apir.compile(Wrong(8, 8), apir.Mesh(dp=2))(torch.randn(2, 2, 5, 8))
    assert flex.flex_attention_hop.name() == "flex_attention"
