"""Embedding bags, sparse gradients, and a vocabulary that changes its size."""

import itertools

import pytest
import torch
from processes import run_in_processes
from torch import nn
from traffic import peak_bytes, traffic
from training import assert_mesh_changes_nothing, snapshot, train

import apir

ROWS, WIDTH = 23, 6


class Bags(nn.Module):
    def __init__(self, rows=ROWS, **options):
        super().__init__()
        self.table = nn.EmbeddingBag(rows, WIDTH, **options)
        self.scale, self.up, self.down = nn.Parameter(torch.tensor(0.7)), nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)
        self.double()

    def forward(self, x, ids, offsets=None, weights=None):
        pooled = self.table(ids, offsets, None if weights is None else weights * self.scale)
        return self.down(self.up(pooled + x).tanh()).square().mean()


def bags(offsets=(0, 1, 1, 8, 11), count=13, weighted=False, samples=5):
    """Some are empty, and one has only the index 3."""
    ids = torch.randint(ROWS, (samples, 3) if offsets is None else (count,))
    ids[0] = 3
    weights = torch.randn(ids.shape, dtype=torch.float64) if weighted else None
    return torch.randn(samples, WIDTH, dtype=torch.float64), ids, offsets and torch.tensor(offsets), weights


@pytest.mark.parametrize(
    ("mesh", "table", "batch"),
    [
        ("tp=2", {"mode": "mean", "padding_idx": 3}, {}),
        ("dp=2,tp=2", {"mode": "sum", "padding_idx": 3 - ROWS}, {"weighted": True}),
        ("tp=3", {"mode": "max", "padding_idx": 3}, {}),
        ("fsdp=2,tp=2", {"mode": "max", "padding_idx": 3}, {"offsets": None}),
        ("pp=2,tp=2", {"mode": "mean", "include_last_offset": True}, {"offsets": (0, 1, 1, 8, 13, 13)}),
        ("pp=2,tp=2", {"mode": "sum"}, {"offsets": None, "weighted": True}),
    ],
)
def test_tp_splits_the_table_of_a_bag(mesh, table, batch):
    def scenario(parallel):
        models.append(parallel(Bags(**table)))
        return train(models[-1], [bags(**batch), bags(**batch)])

    models = []
    assert_mesh_changes_nothing(scenario, mesh, check=True)
    assert "tp" in [axis.name for axis in models[-1].table.weight.dist_type.dims[0].axes]


def test_the_ranks_add_up_bags_and_not_rows():
    model = apir.compile(Bags(mode="mean", padding_idx=3), apir.Mesh(tp=2))
    batch = bags(count=1000)
    with torch.no_grad():
        model(*batch)
        assert sum(traffic(lambda: model(*batch)).values()) < 1000 * WIDTH


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize("offsets", [(1, 1, 1, 8, 11), (0, 1, 1, 8, 14)])
def test_wrong_offsets_raise(offsets):
    with pytest.raises(RuntimeError, match="offsets"):
        apir.compile(Bags(), apir.Mesh(tp=2))(*bags(offsets))


class Tokens(nn.Module):
    """It looks up twice. Only the first token of a sample has a gradient other than zero."""

    def __init__(self, rows=ROWS, reads=False, is_tied=False):
        super().__init__()
        self.table, self.up = nn.Embedding(rows, WIDTH, padding_idx=3, sparse=True), nn.Linear(WIDTH, WIDTH)
        self.reads, self.is_tied = reads, is_tied
        self.double()

    def forward(self, x, ids, *_):
        table = self.table.weight
        rows = nn.functional.embedding(ids, table, sparse=True)
        hidden = self.up(self.table(ids.flip(1))[:, 0] + rows[:, 0] + x)
        hidden = hidden * 2 if self.reads and hidden.sum().item() > 1e9 else hidden
        return (hidden @ table.t() if self.is_tied else hidden).square().mean()


OPTIMIZERS = {
    "adam": lambda table: torch.optim.SparseAdam(table, lr=0.1),
    "sgd": lambda table: torch.optim.SGD(table, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "adagrad": lambda table: torch.optim.Adagrad(table, lr=0.1),
}


def sparse_steps(model, kind, batches):
    """Each step adds up the gradients of two batches."""
    optimizer, seen = OPTIMIZERS[kind](model.table.parameters()), []
    for first, second in itertools.pairwise(batches):
        (model(*first) + model(*second)).backward()
        gradient = model.table.weight.grad
        seen.append(snapshot([gradient.coalesce() if gradient.is_sparse else gradient, model.up.weight.grad]))
        optimizer.step()
        model.zero_grad()
    return seen, snapshot(dict(model.state_dict())), snapshot(optimizer.state_dict()["state"])


def tokens(*samples):
    return [bags(None, samples=count) for count in samples]


def looks_up(mesh, kind, model=None, samples=(5, 5, 5), **options):
    def scenario(parallel):
        return sparse_steps(parallel(Tokens(**model or {})), kind, tokens(*samples))

    assert_mesh_changes_nothing(scenario, mesh, **options)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
class TestSparseGradients:
    @pytest.mark.parametrize(
        ("mesh", "kind", "options"),
        [
            ("dp=1", "adam", {}),
            ("fsdp=2,tp=2", "adam", {"check": True}),
            ("dp=2,pp=2", "adagrad", {}),
            ("tp=2", "sgd", {"shard": {"table.weight": (None, "tp")}}),
            ("fsdp=2", "sgd", {"model": {"is_tied": True}}),
            ("dp=2,tp=2", "adam", {"samples": (4, 6, 8)}),
        ],
    )
    def test_of_an_embedding(self, mesh, kind, options):
        looks_up(mesh, kind, **options)

    @pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
    def test_after_a_graph_break(self):
        looks_up("fsdp=2,tp=2", "adam", {"reads": True})

    @pytest.mark.parametrize(("mesh", "mode"), [("dp=2,tp=2", "mean"), ("fsdp=2", "sum")])
    def test_of_a_bag(self, mesh, mode):
        def scenario(parallel):
            model = parallel(Bags(mode=mode, sparse=True, padding_idx=3))
            return sparse_steps(model, "adam", [bags(weighted=mode == "sum") for _ in range(3)])

        assert_mesh_changes_nothing(scenario, mesh)

    def test_a_step_neither_sends_nor_makes_a_table(self):
        model, (batch,) = apir.compile(Tokens(rows=40000), apir.Mesh(dp=2, tp=2)), tokens(5)
        optimizer = OPTIMIZERS["adam"](model.table.parameters())

        def step():
            model.zero_grad()
            model(*batch).backward()
            optimizer.step()

        step()
        assert sum(traffic(step).values()) < 20000 and peak_bytes(step) < model.table.weight.nbytes / 2

    def test_a_graph_of_the_gradients_is_refused(self):
        model = apir.compile(Tokens(), apir.Mesh(tp=2))
        with pytest.raises(apir.Error, match="sparse=False"):
            torch.autograd.grad(model(*tokens(5)[0]), model.table.weight, create_graph=True)


def resizes(mesh, is_tied):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def scenario(parallel):
        config = hf.LlamaConfig(vocab_size=ROWS, tie_word_embeddings=is_tied, use_cache=False, **sizes)
        model, results = parallel(hf.LlamaForCausalLM(config)), []
        size = model.config.vocab_size
        for change, by_mean in ((0, False), (3, is_tied), (-5, False)):
            model.resize_token_embeddings(size + change, mean_resizing=by_mean)
            ids = torch.randint(size + change, (2, 4))
            results.append(train(model, [{"input_ids": ids, "labels": ids}]))
            axes.append([getattr(each.weight, "dist_type", None) for each in (model.model.embed_tokens, model.lm_head)])
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
        return results

    axes = []
    assert_mesh_changes_nothing(scenario, mesh, 1e-5)
    assert len({tuple((each.split_axes, each.stages) for each in both) for both in axes[3:]}) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("mesh", "is_tied"), [("fsdp=2,tp=2", False), ("pp=2,tp=2", True)])
def test_the_vocabulary_grows_and_shrinks_and_stays_split(mesh, is_tied):
    resizes(mesh, is_tied)


def on_real_ranks():
    looks_up("fsdp=2", "adam")
    looks_up("pp=2", "adagrad")
    looks_up("tp=2", "sgd")


@pytest.mark.slow
def test_on_real_ranks():
    run_in_processes(on_real_ranks, 2)
