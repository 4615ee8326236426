"""The warning, the layouts, and what stays an error."""

import copy
import os
import random
import warnings

import pytest
import torch
from captured import Apply, Twins, line_of
from captured import rows as matrix
from models import Residual, Stack, Transformer, rows, sentences
from processes import run_in_processes
from torch import nn
from training import assert_same, loss_of, train

import apir
from apir.driver import compiled
from apir.tensor import type_of

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")


def logs(self, x, step=0):
    self.log.append(self.linear(x).sum().item())  # here
    return self.linear(x)


@pytest.fixture
def attempts(monkeypatch):
    made, capture = [], compiled.capture
    monkeypatch.setattr(compiled, "capture", lambda *args: made.append(type(args[0].model)) or capture(*args))
    return made


def test_one_warning_and_one_attempt_whatever_the_shapes_and_state(attempts):
    model = apir.compile(Apply(logs, log=[]), apir.Mesh(dp=2, tp=2))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for count in (4, 5, 6):
            model(matrix(count, 6)).sum().backward()
        assert attempts.count(Apply) == 1 and len(model.log) == 3
        model.eval()(matrix())
    assert [(each.category, each.filename) for each in seen] == [(apir.CaptureWarning, __file__)]
    assert f"test_fallback.py:{line_of(logs)}" in str(seen[0].message)
    assert f"test_fallback.py:{line_of(logs)}" in str(apir.explain(model))


def test_a_mask_gives_no_further_warning_in_backward():
    model = apir.compile(Apply(lambda self, x: (h := self.linear(x))[h[:, 0] >= h[:, 0].median()]), apir.Mesh(dp=2))
    with pytest.warns(apir.CaptureWarning) as seen:
        model(matrix()).sum().backward()
    assert len(seen) == 1


def test_a_number_that_changes_at_every_call_ends_the_attempts(attempts):
    model = apir.compile(Apply(logs, log=[]), apir.Mesh(dp=2))
    for step in range(8):
        model(matrix(), step)
    assert attempts.count(Apply) == 4


@pytest.mark.parametrize(("plain", "logging"), [(False, True), (0, 1)])
def test_calls_that_can_be_captured_still_are(plain, logging):
    twins = Twins(Apply(lambda self, x, log: x * x.sum().item() if log else self.linear(x)))
    for _ in range(2):
        twins.call(matrix(), logging)
        assert "eager fallback" in str(apir.explain(twins.compiled))
        twins.call(matrix(), plain)
        assert "eager fallback" not in str(apir.explain(twins.compiled))
    assert twins.compilations == 1


def test_a_filter_brings_the_error_back_at_every_call():
    model = apir.compile(Apply(logs, log=[]), apir.Mesh(fsdp=2))
    with warnings.catch_warnings():
        warnings.simplefilter("error", apir.CaptureWarning)
        for _ in range(2):
            with pytest.raises(apir.Error, match=f"test_fallback.py:{line_of(logs)}"):
                model(matrix())
    assert model.log == [] and type(model.w) is nn.Parameter


def test_made_up_values_reach_nothing(tmp_path, capsys, caplog):
    def forward(self, x):
        h = self.linear(x)
        print(f"{h.sum():.3f}")
        if h.isnan().any():
            (tmp_path / "trouble").mkdir()
        return h

    model, x = Apply(forward), matrix()
    model(x)
    expected = capsys.readouterr().out
    apir.compile(model, apir.Mesh(tp=2))(x)
    assert capsys.readouterr().out == expected and os.listdir(tmp_path) == []


class Checked(Transformer):
    def forward(self, ids, labels):
        assert (ids >= 0).all()
        loss, logits = super().forward(ids, labels)
        if loss.item() != loss.item():
            raise ValueError("the loss is NaN")
        return loss, logits


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2", "dp=2,pp=2"])
def test_layouts_are_those_of_a_captured_call(mesh):
    layouts = []
    for kind in (Transformer, Checked):
        model = apir.compile(kind(), apir.Mesh.parse(mesh))
        loss, logits = model(*sentences((4, 3))[0])
        loss.backward()
        assert type(loss) is torch.Tensor
        layouts.append([(type(p), type_of(p), type(p.grad), type_of(p.grad)) for p in model.parameters()])
        assert [axis.name for axis in type_of(logits).dims[0].axes] == [
            axis.name for axis in logits.world.mesh.data_axes
        ]
    assert layouts[0] == layouts[1]


class Skips(Stack):
    def forward(self, x, target):
        for layer in self.layers:
            x = layer(x) if self.keeps(x) else x
        return (x - target).square().mean()


@pytest.mark.parametrize(
    "keeps", [lambda x: random.random() < 0.3, lambda x: x.norm().item() < 0.5, lambda x: random.randrange(3)]
)
def test_layers_that_the_first_call_skips_get_their_plan(keeps):
    model = Skips()
    model.keeps = keeps
    apir.compile(model, apir.Mesh(tp=2))(*rows(4)[0])
    assert [str(type_of(layer.up.weight)) for layer in model.layers] == ["f64[11@tp, 6]"] * 3


@pytest.mark.slow
def test_under_fsdp_the_batch_stays_split_though_the_weights_are_larger():
    model = Apply(lambda self, x: self.wide(x * x.sum().item()), wide=Residual(6, 40))
    assert str(type_of(apir.compile(model, apir.Mesh(fsdp=2))(matrix(2, 6)))) == "f64[2@fsdp, 6]"
    assert str(type_of(model.wide.up.weight)) == "f64[40@fsdp, 6]"


def test_without_a_sketch_large_parameters_are_split_all_the_same():
    model = Apply(lambda self, x: torch.manual_seed(0) and self.big(x), big=nn.Linear(6, 400))
    twins = Twins(model, apir.Mesh(fsdp=2))
    twins.call(matrix())
    assert str(type_of(model.big.weight)) == "f64[400@fsdp, 6]"


@pytest.mark.slow
def test_a_model_from_the_meta_device():
    def built(mesh):
        with torch.device("meta"):
            model = Checked(depth=1)
        return apir.initialize(apir.compile(model, mesh))

    batches, model = sentences((4, 3)), built(apir.Mesh(tp=2))
    assert_same(train(model, batches), train(built(apir.Mesh(dp=1)), batches))
    assert str(type_of(model.layers[0].down.weight)) == "f64[24, 72@tp]"


def test_mistakes_stay_errors():
    def compiled_after_a_branch(function, **options):
        return apir.compile(Apply(lambda self, x: x.sum().item() and function(self, x)), apir.Mesh(dp=2), **options)

    with pytest.raises(apir.Error, match="no axis 'tq'"):
        compiled_after_a_branch(lambda self, x: apir.shard(x, "tq", None))(matrix())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        compiled_after_a_branch(lambda self, x: self.linear(x))(matrix(4, 5))
    with pytest.raises(apir.Error, match="matches no input"):
        compiled_after_a_branch(lambda self, x: x, inputs={"y": ("dp", None)})(matrix())
    with pytest.raises(apir.Error, match="changes the shape"):
        compiled_after_a_branch(lambda self, x: x.unsqueeze_(0))(matrix())
    model, x = apir.compile(Apply(lambda self, x, y: x.mul_(y.sum().item())), apir.Mesh(dp=2)), matrix()
    with pytest.raises(apir.Error, match="share memory"):
        model(x, x[:, :2])


def on_real_ranks():
    rank, mesh = apir.Mesh().rank, apir.Mesh(dp=2)
    torch.manual_seed(0)
    batches, model = rows(5, 5), Skips(Residual(), nn.Dropout(), Residual(), Residual())
    model.keeps = lambda x: random.random() < 0.7
    random.seed(0)
    torch.manual_seed(0)
    expected = train(copy.deepcopy(model), batches)
    for each in (mesh, apir.Mesh(fsdp=2), apir.Mesh(pp=2)):
        random.seed(rank)
        torch.manual_seed(rank)
        own = random.getstate()
        assert_same(train(apir.compile(copy.deepcopy(model), each), batches), expected)
        assert (random.getstate() == own) == (rank == 1)

    torch.manual_seed(0)
    two_ways = Apply(lambda self, x: x.sum().item() and self.ways[rank](x), ways=nn.Sequential(Residual(), Residual()))
    with pytest.raises(apir.Error, match="ran other ops than rank 0"):
        apir.compile(two_ways, mesh)(batches[0][0])
    with pytest.raises(apir.Error, match="from_local"):
        two_ways(batches[0][0] + rank)
    hooked, seen = apir.compile(Stack(), mesh), []
    if rank == 0:
        hooked.layers[0].register_forward_hook(lambda module, args, output: seen.append(output))
    with pytest.raises(apir.Error, match=r"not in the same call.*eager fallback"):
        loss_of(hooked, batches[0])


@pytest.mark.slow
def test_rank_0s_random_numbers_count_and_ranks_that_disagree_get_an_error():
    run_in_processes(on_real_ranks, 2)
