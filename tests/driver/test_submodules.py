"""Submodules that are compiled on their own: around a graph break, and when a script calls them."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from captured import Apply, Twins, line_of
from captured import rows as matrix
from models import Residual, Stack, Transformer, rows, sentences, stirred
from processes import run_in_processes
from torch import nn
from torch.utils.checkpoint import checkpoint
from traffic import peak_bytes, traffic
from training import assert_mesh_changes_nothing, assert_same, gradients, loss_of, train
from watching import Watch

import apir
from apir.comm.rank import Rank
from apir.tensor import type_of

pytestmark = pytest.mark.filterwarnings("ignore::apir.CaptureWarning")


class Talkative(Transformer):
    def forward(self, ids, labels):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        self.largest = x.abs().max().item()  # here
        return F.cross_entropy(self.head(x / self.largest).flatten(0, 1), labels.flatten())


class Loud(Stack):
    def forward(self, x, target):
        self.first = x[0, 0].item()
        for layer in self.layers:
            x = self.call(layer, x)
        return F.mse_loss(x, target)

    def call(self, layer, x):
        return layer(x)


def counted(model, mesh, **options):
    """The model, and a list that gets an item for each compile."""
    watch = Watch(id)
    passes = watch.before("lower-to-ranks")
    return apir.compile(model, apir.Mesh.parse(mesh), passes=passes, **options), watch.seen


def compiled_names(model):
    table = str(apir.explain(model)).partition("\ncompiled ")[2].partition("\n\n")[0]
    return [line.split()[0] for line in table.splitlines()[2:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("fsdp=2,tp=2", {"recompute": "full", "sequence_parallel": True}),
        ("dp=2,pp=2", {"check": True}),
        ("fsdp=2,sp=2", {"zero_stage": 2}),
    ],
)
def test_tied_weights_and_dropout_around_a_break(mesh, options):
    def scenario(parallel):
        model = parallel(Talkative(dropout=0.2))
        steps = train(model, sentences((5, 4), (5, 4)))
        if "forward" in vars(model):
            assert {name.partition(".")[0] for name in compiled_names(model)} == {"embed", "layers", "head"}
        return steps, torch.rand(2)

    assert_mesh_changes_nothing(scenario, mesh, **options)


def test_like_layers_share_a_program_and_later_steps_compile_nothing():
    model, compiles = counted(Loud(*(Residual() for _ in range(5))), "fsdp=2")
    train(model, rows(4, 4, 4))
    assert compiled_names(model) == ["layers.0", "layers.{1-4}"] and len(compiles) == 2


@pytest.mark.parametrize("part", [lambda layer: layer, lambda layer: layer.linear.weight])
def test_layers_that_are_told_apart_by_id_share_no_program(part):
    def scenario(parallel):
        layers = [Apply(lambda self, x: self.linear(x) * scales[id(part(self))]) for _ in range(3)]
        scales = {id(part(layer)): number + 1 for number, layer in enumerate(layers)}
        return train(parallel(Loud(*layers)), rows(4))

    assert_mesh_changes_nothing(scenario, "dp=2")


def test_a_gradient_between_two_outputs_of_a_program_is_refused():
    def forward(self, x, root, call):
        self.first = x.sum().item()
        outputs = call(self.pair)(x)
        return torch.autograd.grad(outputs[0].square().sum() + outputs[root].sum(), outputs[0])

    twins = Twins(Apply(forward, pair=Apply(lambda self, x: (hidden := self.linear(x), hidden.tanh()))))
    x = matrix()
    twins.agree(lambda model: model(x, 0, lambda module: module))
    twins.agree(lambda model: model(x, 1, lambda module: module.forward))
    with pytest.raises(apir.Error, match="would miss"):
        twins.compiled(x, 1, lambda module: module)


def test_a_hook_that_breaks_runs_once_and_leaves_its_layer_compiled():
    def scenario(parallel):
        model, seen = Stack(), []

        def note(module, args, output):
            seen.append(output.sum().item())  # here
            return output * 2

        model.layers[1].register_forward_hook(note)
        model.layers[1].register_full_backward_hook(lambda module, _, given: seen.append(given[0].sum().item()))
        model.layers[2].up.register_forward_pre_hook(lambda module, args: args[0] + 1)
        steps = train(parallel(model), rows(4, 4))
        if "forward" in vars(model):
            assert compiled_names(model) == ["layers.0", "layers.1", "layers.2"]
            assert str(apir.explain(model)).count(f"test_submodules.py:{line_of(note)}") == 2
        return steps, torch.tensor(seen, dtype=torch.float64)

    assert_mesh_changes_nothing(scenario, "dp=2,tp=2")


def test_it_goes_down_to_the_submodule_that_breaks_and_lists_each_line():
    def inner(self, x):
        self.seen = self.linear(x).sum().item()  # here
        return self.linear(x) * self.w * self.seen

    twins = Twins(Loud(Residual(), Apply(inner)), apir.Mesh(fsdp=2))
    twins.call(*rows(4)[0])
    text = str(apir.explain(twins.compiled))
    assert compiled_names(twins.compiled) == ["layers.0", "layers.1.linear"]
    assert all(f"test_submodules.py:{line}" in text for line in (line_of(inner), line_of(Loud.forward) + 1))


def test_a_submodule_that_would_keep_compiling_runs_as_python():
    def forward(self, x):
        self.block.words.append("x" * (len(self.block.words) + (x.sum().item() > 99)))
        return self.block(x)

    block = Apply(lambda self, x: self.linear(x) * len(self.words[-1]), words=[])
    twins = Twins(Apply(forward, block=block))
    with torch.no_grad():
        for _ in range(12):
            twins.call(matrix())
    assert compiled_names(twins.compiled) == ["block.linear"] and twins.compilations <= 10


def test_recomputation_and_a_limit_save_memory_in_each_layer():
    def peak(**options):
        model = apir.compile(Loud(*(Residual(6, 200) for _ in range(8))), apir.Mesh(dp=2), **options)
        batch = rows(256)[0]
        model(*batch).backward()
        return peak_bytes(lambda: model(*batch).backward())

    most = peak()
    assert peak(recompute="full") < most / 2 and peak(memory=most // 4) < most / 2


def test_weights_are_gathered_ahead_in_the_order_of_the_last_call(monkeypatch):
    def scenario(parallel):
        model, batch, found = parallel(Loud()), rows(4)[0], []
        start = Rank.all_gather_start

        def spy(rank, *bucket, keep=(), **attrs):
            found.extend([bool(rank.kept.get(keep[0]))] if keep and rank.number == 0 else [])
            return start(rank, *bucket, keep=keep, **attrs)

        def step():
            found.clear()
            model(*batch).backward()

        with monkeypatch.context() as patch:
            patch.setattr(Rank, "all_gather_start", spy)
            sent = [traffic(step) for _ in range(3)]
            assert "forward" not in vars(model) or (found == [False, True, True] * 2 and sent[0] == sent[2])
        # What has been gathered ahead must not hide a write, or stand in for another layer's weights.
        model.layers[1].register_forward_pre_hook(lambda module, _: module.up.weight.data.mul_(2) is None or None)
        step()
        model.layers[1], model.layers[2] = model.layers[2], model.layers[1]
        return model(*batch), gradients(model)

    assert_mesh_changes_nothing(scenario, "fsdp=2")


def test_accumulated_gradients_travel_once():
    def scenario(parallel):
        model, batches = parallel(Loud()), rows(4, 4, 4)

        def step():
            with apir.no_sync(model):
                for batch in batches[:-1]:
                    model(*batch).backward()
            model(*batches[-1]).backward()

        sent = sum(traffic(step).values())
        assert sent <= 1.1 * sum(each.nbytes for each in model.parameters())
        assert {type(each.grad) for each in model.parameters()} == {torch.Tensor}
        return gradients(model)

    assert_mesh_changes_nothing(scenario, "dp=2")


@pytest.mark.parametrize("is_tied", [False, True])
def test_gradients_of_shared_weights_travel_once(is_tied):
    def scenario(parallel):
        layers = [Residual()] * 3 if not is_tied else [nn.Linear(6, 6, bias=False) for _ in range(3)]
        for layer in layers if is_tied else ():
            layer.weight = layers[0].weight
        model, batch = parallel(Loud(*layers)), rows(4)[0]
        sent = [sum(traffic(lambda: model(*batch).backward()).values()) for _ in range(2)]
        assert sent[1] <= 1.5 * sum(each.nbytes for each in model.parameters())
        assert {type(each.grad) for each in model.parameters()} == {torch.Tensor}
        return gradients(model), torch.autograd.grad(model(*batch), list(model.parameters()))

    assert_mesh_changes_nothing(scenario, "dp=2")


def test_results_have_the_strides_that_python_would_give_them():
    def forward(self, x):
        self.first = x.sum().item()
        return F.dropout(turned := self.turn(x)), turned.t().view(-1)

    Twins(Apply(forward, turn=Apply(lambda self, x: self.linear(x).t()))).call(matrix())


@pytest.mark.parametrize("reentrant", [False, True])
def test_layers_under_a_checkpoint(reentrant):
    class Checkpointed(Loud):
        def call(self, layer, x):
            return checkpoint(layer, x, use_reentrant=reentrant)

    def scenario(parallel):
        noisy = Apply(lambda self, x: F.dropout(self.linear(x)) / x.max().item())
        model = parallel(Checkpointed(Residual(), nn.Sequential(Residual(), nn.Dropout()), noisy))
        return train(model, [(x.requires_grad_(), y) for x, y in rows(4, 4)])

    assert_mesh_changes_nothing(scenario, "fsdp=2")


class Cache:
    def __init__(self):
        self.entries = [{} for _ in range(2)]


def remembers(self, x, cache):
    cache.entries[self.number]["key"] = key = self.linear(x)
    return key.tanh()


def with_a_cache(self, x):
    self.cache = cache = Cache()
    self.first = x.sum().item()
    for layer in self.layers:
        x = layer(x, cache)
    return x, cache.entries[0]["key"]


def test_a_cache_goes_through_compiled_layers_with_gradients():
    twins = Twins(Apply(with_a_cache, layers=nn.ModuleList(Apply(remembers, number=each) for each in range(2))))
    x = matrix()
    twins.call(x)
    assert compiled_names(twins.compiled) == ["layers.0", "layers.1"]
    twins.agree(lambda model: torch.autograd.grad(model(x)[0].sum(), model.layers[0].linear.bias, create_graph=True))

    key = weakref.ref(twins.compiled(x)[1])
    del twins.compiled.cache
    gc.collect()
    assert key() is None


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2,tp=2", "pp=2"])
def test_a_script_calls_a_submodule(mesh):
    def scenario(parallel):
        model = parallel(Stack())
        steps = train(model, rows(5, 5), lambda model, batch: F.mse_loss(model.layers(batch[0]), batch[1]))
        if "forward" in vars(model):
            assert ".up.weight" in str(apir.explain(model.layers)) == str(apir.explain(model))
            assert ("pp" in mesh) or type_of(model.layers(torch.ones(5, 6, dtype=torch.float64))).dims[0].axes
            assert ("fsdp" not in mesh) or len(type_of(model.layers[0].up.weight).axes) == 2
        return steps, train(model, rows(5))

    assert_mesh_changes_nothing(scenario, mesh)


def test_a_small_submodule_leaves_the_layouts_to_the_first_call_of_the_model():
    model, (x, target) = apir.compile(Stack(), apir.Mesh(tp=2)), rows(4)[0]
    with torch.no_grad():
        before = apir.full(model.layers[0].down(torch.ones(4, 11, dtype=x.dtype)))
        model(x, target)
        assert str(type_of(model.layers[0].down.weight)) == "f64[6, 11@tp]"
        assert_same(model.layers[0].down(torch.ones(4, 11, dtype=x.dtype)), before)


def test_copies_use_their_own_weights_and_uncompile_leaves_nothing():
    model, x = Stack(Residual(), nn.LSTM(6, 6)), matrix()
    keys = [set(vars(each)) for each in model.modules()]
    expected = model.layers[0](x)
    apir.compile(model, apir.Mesh(dp=2))
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    alone = [copy.deepcopy(model.layers[0]), pickle.loads(pickle.dumps(model.layers))[0]]
    with torch.no_grad():
        model.layers[0].down.bias += 1
    for each in copies:
        assert type(each.layers[0](x)) is apir.ShardedTensor
        assert_same(each.layers[0](x), expected)
    assert all(type(each(x)) is torch.Tensor for each in alone)
    assert [set(vars(each)) for each in apir.uncompile(model).modules()] == keys


def test_submodules_that_are_replaced_or_taken_out():
    model, batch = apir.compile(Loud(), apir.Mesh(dp=2)), rows(4)[0]
    model(*batch)
    old, model.layers[1] = model.layers[1], stirred(nn.Linear(6, 6))
    model(*batch)
    assert "layers.1" in compiled_names(model) and type(old(batch[0])) is torch.Tensor


def test_what_cannot_be_a_call_of_all_ranks_runs_as_python():
    model, x, results = apir.compile(Stack(), apir.Mesh(dp=2)), matrix(), []
    (thread := threading.Thread(target=lambda: results.append(model.layers(x)))).start()
    thread.join()
    results += [torch.vmap(model.layers)(x), torch.jit.trace(model.layers[0].up, x, check_trace=False)(x)]
    assert [type(each) for each in results] == [torch.Tensor] * 3
    assert_same(model.layers(x), results[0])


def on_real_ranks():
    rank = apir.Mesh().rank
    torch.manual_seed(0)
    batches, model = sentences((5, 4), (5, 4)), Talkative(dropout=0.1)
    torch.manual_seed(1)
    expected = train(copy.deepcopy(model), batches)
    for mesh in ("fsdp=2", "tp=2", "pp=2"):
        torch.manual_seed(1 + rank)
        assert_same(train(apir.compile(copy.deepcopy(model), apir.Mesh.parse(mesh)), batches), expected)

    torch.manual_seed(0)
    model, (x, target) = Loud(), rows(4)[0]
    expected = model.layers(x)
    apir.compile(model, apir.Mesh(fsdp=2))
    assert_same(model.layers(x), expected)
    with pytest.raises(apir.Error, match="from_local"):
        model.layers(x + rank)
    model.call = lambda layer, x: model.layers[rank](x)
    with pytest.raises(apir.Error, match="ran other ops than rank 0"):
        loss_of(model, (x, target))


@pytest.mark.slow
def test_on_real_ranks():
    run_in_processes(on_real_ranks, 2)


def test_no_activation_waits_for_the_garbage_collector():
    model, batch, inputs = apir.compile(Loud(), apir.Mesh(fsdp=2)), rows(4)[0], []
    model.layers[2].register_forward_pre_hook(lambda module, args: inputs.append(weakref.ref(args[0])))
    gc.disable()
    try:
        for _ in range(2):
            model(*batch).backward()
        assert inputs[1]() is None
    finally:
        gc.enable()
