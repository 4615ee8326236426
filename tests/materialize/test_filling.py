import copy
from functools import partial

import pytest
import torch
from meta_models import TwoTowers, assert_equal, compiled, on_meta, saved
from models import Transformer, sentences
from safetensors.torch import save_file
from torch import nn
from training import assert_same, train

import apir

X = torch.linspace(-1, 1, 4 * 33, dtype=torch.float64).view(4, 33)


@pytest.mark.parametrize("mesh", ["dp=2,fsdp=3", "tp=4,pp=2"])
def test_a_loaded_model_trains_with_an_earlier_optimizer_and_loads_again(mesh, tmp_path):
    expected, model, batches = Transformer(), compiled(mesh), sentences((4, 5), (4, 5))
    optimizers = [torch.optim.AdamW(each.parameters(), fused=True) for each in (model, expected)]
    assert apir.load_weights(model, saved(expected, tmp_path / "first")) == ([], [])
    assert_same(train(model, batches, optimizer=optimizers[0]), train(expected, batches, optimizer=optimizers[1]), 1e-7)

    second = Transformer().bfloat16()
    apir.load_weights(model, saved(second, tmp_path / "second"))
    assert_equal(model, second.double())


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2"])
def test_loading_counts_as_a_write(mesh, tmp_path):
    model = apir.initialize(compiled(mesh, TwoTowers))
    loss = model(X, 0)
    apir.load_weights(model, saved(TwoTowers(), tmp_path / "x"))
    with pytest.raises(apir.Error, match="changed in place"):
        loss.backward()


def test_a_real_model_is_loaded_at_once(tmp_path):
    expected, model = Transformer(), apir.compile(Transformer(), apir.Mesh(tp=2))
    apir.load_weights(model, str(saved(expected, tmp_path / "x")))
    assert_equal(model, expected)


def test_requests_for_the_model_and_its_parts_apply_in_order(tmp_path):
    path, part = tmp_path / "some", saved(nn.Linear(33, 47), tmp_path / "part")
    save_file({"towers.0.0.weight": torch.ones(47, 33), "towers.0.2.bias": torch.ones(33), "x": torch.ones(1)}, path)
    model, expected = on_meta(TwoTowers), TwoTowers()
    for each in (model, expected):
        apir.initialize(each, seed=1)
        missing, unexpected = apir.load_weights(each, path, strict=False)
        apir.load_weights(each.towers[1][0], part)
        apir.initialize(each.towers[0][2], seed=2)
    assert len(missing) == 6 and unexpected == ["x"]
    apir.compile(model, apir.Mesh(tp=2))(X, 0)
    assert_equal(model, expected)
    assert (expected.towers[0][0].weight == 1).all() and (expected.towers[0][2].bias != 1).all()


def test_a_checkpoint_may_supply_what_nothing_initializes(tmp_path):
    def build():
        model = TwoTowers()
        model.token = nn.Parameter(torch.empty(2))
        return model

    save_file({"token": torch.ones(2)}, tmp_path / "x")
    model = compiled("tp=2", build)
    apir.load_weights(apir.initialize(model), tmp_path / "x", strict=False)
    model(X, 0)
    assert model.token.tolist() == [1, 1]


def test_what_will_be_loaded_is_not_drawn_and_cannot_be_read(tmp_path):
    visited = []

    def init(module):
        visited.append(module)
        if isinstance(module, nn.Linear):
            module.reset_parameters()
        else:
            module[1].weight.copy_(module[0].weight)

    model = compiled("dp=2", lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    apir.initialize(model, init=init)
    apir.load_weights(model[0], saved(nn.Linear(3, 3), tmp_path / "x"))
    with pytest.raises(apir.Error, match=r"nothing initializes 1\.weight,"):
        model(torch.ones(2, 3))
    assert visited == [model[1], model]


@pytest.mark.parametrize(("mesh", "check"), [("dp=2", False), ("tp=2", True), ("tp=2,pp=2", False), ("fsdp=2", False)])
def test_unused_parameters_rest_in_pieces_until_a_call_places_them(mesh, check, tmp_path):
    expected, model = TwoTowers(), compiled(mesh, TwoTowers, check=check)
    usual = apir.compile(copy.deepcopy(expected), apir.Mesh.parse(mesh))
    apir.load_weights(model, saved(expected, tmp_path / "x"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with torch.no_grad():
        model(X, 0)
    assert_same(dict(model.state_dict()), dict(expected.state_dict()), 0)
    weight = model.towers[1][2].weight
    assert (apir.local(weight).numel() < weight.numel()) == (mesh != "dp=2")

    batches = [(X, 0), (X, 1), (X, 0), (X, 1)]
    assert_same(train(model, batches, optimizer=optimizer), train(expected, batches))
    train(usual, batches[:2])
    layouts = [[getattr(p, "dist_type", None) for p in each.parameters()] for each in (model, usual)]
    assert layouts[0] == layouts[1]


def test_values_must_be_asked_for(tmp_path):
    model = compiled("tp=2", TwoTowers)
    with pytest.raises(apir.Error, match=r"no values for towers.0.0.weight, .* and 3 more.*apir.initialize"):
        model(X, 0)
    apir.load_weights(model.towers[0], saved(TwoTowers().towers[0], tmp_path / "x"))
    with pytest.raises(apir.Error, match=r"no values for towers.1.0.weight"):
        model(X, 0)
    apir.initialize(model.towers[1])
    assert model(X, 0).isfinite()


def test_a_dtype_may_be_chosen_after_the_request(tmp_path):
    expected = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).eval()
    expected[1].running_mean.normal_()
    model = copy.deepcopy(expected).to("meta")
    apir.load_weights(model, saved(expected, tmp_path / "x"))
    apir.compile(model.double(), apir.Mesh(dp=2))(X[:, :3])
    assert_equal(model, expected.double())


@pytest.mark.parametrize(
    "change", [lambda m: nn.init.zeros_(m.towers[0][0].weight), lambda m: m.to_empty(device="cpu")]
)
def test_a_change_that_placement_would_undo_is_refused(change):
    change(model := apir.initialize(compiled("tp=2", TwoTowers)))
    for _ in range(2):
        with pytest.raises(apir.Error, match=r"towers.0.0.weight.* changed after"):
            model(X, 0)
    apir.initialize(model)(X, 0)
    assert_equal(model, apir.initialize(TwoTowers()))


def test_other_meta_tensors_are_named():
    class Shifted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.shift

    model = apir.initialize(compiled("dp=2", lambda: Shifted(3, 3)))
    model.shift = torch.ones(3, device="meta")
    with pytest.raises(apir.Error, match="shift is on the meta device"):
        model(torch.ones(2, 3))
    model.shift = torch.ones(3)
    with pytest.raises(apir.Error, match="x is on the meta device"):
        model(torch.ones(2, 3, device="meta"))


def test_optimizer_state_from_the_meta_device_is_refused():
    model = apir.initialize(compiled("tp=2", TwoTowers))
    optimizer = torch.optim.Adagrad(model.parameters())
    model(X, 0).backward()
    with pytest.raises(apir.Error, match="Adagrad's state 'sum'"):
        optimizer.step()


def test_recurrent_layers_see_their_new_weights():
    build, x = partial(nn.GRU, 3, 4, batch_first=True), torch.randn(2, 5, 3)
    assert_same(apir.initialize(compiled("dp=2", build))(x)[0], apir.initialize(build())(x)[0], 1e-5)


@pytest.mark.parametrize("stage", [1, 2])
def test_weights_that_fsdp_keeps_gathered_follow_new_values(stage, tmp_path):
    expected, model = TwoTowers(), apir.initialize(compiled("fsdp=2", TwoTowers, zero_stage=stage))
    model(X, 0)
    apir.load_weights(model, saved(expected, tmp_path / "x"))
    assert_same(model(X, 0), expected(X, 0))
    assert_same(apir.initialize(model, 1)(X, 0), apir.initialize(expected, 1)(X, 0))
