"""Outputs on demand: computed only if they are read, and then with the values of their own call."""

import gc
import io
import itertools
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import assert_mesh_changes_nothing, assert_same, gradients, snapshot

import apir
from apir.driver.compiled import compiled_forward
from apir.driver.memory_limit import MemoryLimit
from apir.passes.memory.defer_outputs import DeferOutputs
from apir.runtime.deferred import Thunk
from apir.tensor.torch_internals import storage_of

PASSES = apir.default_passes().with_options("defer-outputs", min_mb=0)
VOCAB = 51
MESHES = [
    ("dp=1", {}),
    ("dp=2", {"microbatches": 2}),
    ("fsdp=2", {}),
    ("fsdp=2", {"zero_stage": 1}),
    ("tp=2", {"sequence_parallel": True}),
    ("sp=2", {}),
    ("pp=2", {"microbatches": 2}),
    ("pp=2,fsdp=2,tp=2", {"microbatches": 2}),
]


class Net(nn.Module):
    def __init__(self, dropout=0.0, dtype=torch.float64):
        super().__init__()
        self.embed, self.body, self.head = nn.Embedding(VOCAB, 4), nn.Linear(4, 4), nn.Linear(4, VOCAB)
        self.dropout = dropout
        self.to(dtype)

    def forward(self, ids):
        hidden = F.dropout(self.body(self.embed(ids)).tanh(), self.dropout)
        logits = 3 * (self.head(hidden) / 3).tanh()
        loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten()) + 0.1 * logits.logsumexp(-1).mean()
        return {"loss": loss, "logits": logits, "hidden": hidden}


def batch(samples=5, length=6):
    return torch.randint(VOCAB, (samples, length), generator=torch.Generator().manual_seed(samples + length))


def compiled(mesh="dp=2", model=None, **options):
    torch.manual_seed(0)
    return apir.compile(model or Net(), apir.Mesh.parse(mesh), passes=PASSES, **options)


def defers(model):
    """Whether the last call left an output to be computed."""
    functions = compiled_forward(model).last.program.stage_functions
    return any(op.name == "control.deferred" for function in functions for op in function.ops)


def check(scenario, mesh, tolerance=1e-9, **options):
    assert_mesh_changes_nothing(scenario, mesh, tolerance, passes=PASSES, **options)


def head_matmuls(function):
    """The forward ones, which alone add a bias."""
    with torch.profiler.profile(record_shapes=True) as profile:
        function()
    return sum(each.name == "aten::addmm" and each.input_shapes[0] == [VOCAB] for each in profile.events())


@pytest.mark.parametrize(("mesh", "options"), MESHES)
def test_read_late_they_are_those_of_their_call(mesh, options):
    def scenario(parallel):
        model = parallel(Net())
        optimizer, outputs = torch.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3, fused=True), []
        zeros = {name: torch.zeros(each.shape) for name, each in model.state_dict().items()}
        for write in (optimizer.step, lambda: model.head.weight.data.add_(1), lambda: model.load_state_dict(zeros)):
            outputs.append(model(batch()))
            outputs[-1]["loss"].backward()
            outputs[-1]["hidden"].detach().zero_()
            write()
        assert compiled_forward(model) is None or defers(model)
        return snapshot([each["logits"] for each in outputs]), gradients(model)

    check(scenario, mesh, **options)


@pytest.mark.parametrize(("mesh", "options"), [MESHES[0], MESHES[2], MESHES[-1]])
@pytest.mark.parametrize("with_loss", [0, 1])
def test_they_can_be_differentiated(mesh, options, with_loss):
    def scenario(parallel):
        model, seen = parallel(Net()), []
        for _ in range(2):
            output = model(batch())
            term = output["logits"][:, -1].square().mean()
            (output["loss"] + term if with_loss else term).backward()
            seen.append(gradients(model))
        assert compiled_forward(model) is None or not defers(model)
        return seen

    check(scenario, mesh, **options)


class Masked(Net):
    """It writes to its logits, and joins those of two heads."""

    def forward(self, ids):
        hidden = self.embed(ids)
        logits = torch.cat([self.head(hidden), self.body(hidden)], -1)
        logits[..., -2:] = -9.0
        return {"loss": F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), "logits": logits}


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(1, 3, 1).double()

    def forward(self, ids):
        logits = F.interpolate(self.head(ids[:, None, None].double() / VOCAB), scale_factor=4, mode="bilinear")
        return {"loss": logits.logsumexp(1).mean(), "logits": logits}


@pytest.mark.parametrize("kind", [Masked, Segmenter])
def test_other_ways_to_a_large_output(kind):
    def scenario(parallel):
        model = parallel(kind())
        output = model(batch())
        output["loss"].backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        assert compiled_forward(model) is None or defers(model)
        return snapshot(output), gradients(model)

    check(scenario, "fsdp=2")


class LastToken(Net):
    """Its head costs little unless the logits are computed, which would favour another cut of a pipeline."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(16))).double()

    def forward(self, ids):
        logits = self.head(self.layers(self.embed(ids)))
        return {"loss": F.cross_entropy(logits[:, -1:].mT, ids[:, -1:]), "logits": logits}


@pytest.mark.parametrize("options", [{}, {"stages": ["layers.9"]}])
def test_the_second_program_takes_the_parameters_where_they_are(options):
    def scenario(parallel):
        model = parallel(LastToken())
        output = model(batch(4, 16))
        (output["loss"] + output["logits"].square().mean()).backward()
        if forward := compiled_forward(model):
            placed = dict(forward.placing.placed)
            model(batch(4, 16))
            assert not defers(model) and forward.placing.placed == placed
        return gradients(model)

    check(scenario, "pp=2", microbatches=2, **options)


def test_a_dropped_output_leaves_no_gathered_weight_for_backward():
    output = compiled("fsdp=2", microbatches=2, schedule="gpipe")(batch())
    slots = output["loss"].grad_fn.call._memories[0].slots
    assert not {(VOCAB, 4), (4, VOCAB)} & {getattr(each, "shape", None) for each in slots.values()}


def test_every_pass_is_checked_in_both_programs():
    def scenario(parallel):
        model = parallel(Net())
        model(batch())["logits"].square().mean().backward()
        return gradients(model)

    check(scenario, "fsdp=2", check=True, microbatches=2)


def test_their_gradient_goes_through_the_calls_own_dropout():
    results = []
    for passes in (PASSES, PASSES.without("defer-outputs")):
        torch.manual_seed(0)
        model = apir.compile(Net(dropout=0.5), apir.Mesh(dp=2, tp=2), passes=passes, microbatches=2)
        output = model(batch())
        torch.rand(1)
        (output["loss"] + output["logits"].square().mean()).backward()
        results.append((snapshot(output), gradients(model), torch.rand(1)))
    assert_same(*results)


def test_the_dropout_is_the_same_where_a_memory_limit_divides_the_second_program_further(monkeypatch):
    def savings(self, captured, pipeline, plain, functions):
        self.watch(plain, functions)
        return {"microbatches": 2} if "computed_outputs" in captured.options else {}

    def step(model):
        output = model(batch())
        (output["loss"] + output["logits"].square().mean()).backward()
        return gradients(model)

    monkeypatch.setattr(MemoryLimit, "savings", savings)
    torch.manual_seed(0)
    expected = step(apir.compile(Net(dropout=0.5), apir.Mesh(dp=1)))
    torch.manual_seed(0)
    model = apir.compile(Net(dropout=0.5), apir.Mesh(dp=1), passes=PASSES, memory="1GiB")
    assert_same(step(model), expected)
    model(batch())
    assert compiled_forward(model).last.program.module.microbatches == 2


def test_both_programs_come_from_the_disk_cache(monkeypatch, tmp_path):
    def step():
        output = (model := compiled("fsdp=2"))(batch())
        assert defers(model)
        output["logits"].square().mean().backward()
        return snapshot(output), gradients(model)

    monkeypatch.setenv("APIR_CACHE_DIR", str(tmp_path))
    expected = step()
    monkeypatch.setattr(DeferOutputs, "run", None)
    assert_same(step(), expected)


def test_with_backward_code_whose_state_changes():
    class Scaled(torch.autograd.Function):
        factor = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return (gradient * Scaled.factor).clamp(-0.01, 0.01)

    def scenario(parallel):
        model, Scaled.factor = Net(), 1.0
        model.body.register_forward_hook(lambda module, args, output: Scaled.apply(output))
        output, Scaled.factor = parallel(model)(batch()), 3.0
        (output["loss"] + output["logits"].square().mean()).backward()
        return gradients(model)

    check(scenario, "dp=2")


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_hooks_checkpoints_and_second_passes():
    def scenario(parallel):
        model, seen = parallel(Net()), []
        output = checkpoint(model, batch(), use_reentrant=False)
        output["logits"].sum().backward()
        model = parallel(Net())
        output = model(batch())
        output["loss"].backward(retain_graph=True)
        output["logits"].register_hook(lambda gradient: 2 * gradient)
        output["logits"].retain_grad()
        output["logits"].square().sum().backward(retain_graph=True)
        seen += output["logits"].grad, torch.autograd.grad(output["logits"].sum(), model.body.bias, create_graph=True)
        return snapshot(seen), gradients(model)

    check(scenario, "dp=2")


def test_a_hook_that_would_miss_the_losss_gradient_is_refused():
    output = compiled()(batch())
    output["logits"].retain_grad()
    with pytest.raises(apir.Error, match="hook or retain_grad"):
        output["loss"].backward()


@pytest.mark.slow
def test_dynamic_shapes():
    def scenario(parallel):
        model = parallel(Net())
        outputs = [model(batch(samples, length)) for samples, length in ((4, 5), (5, 6), (8, 7), (9, 9), (7, 12))]
        assert compiled_forward(model) is None or (defers(model) and compiled_forward(model).last.sizes)
        (outputs[-1]["loss"] + outputs[-2]["logits"].square().mean()).backward()
        return snapshot((outputs, model(batch(6, 11)))), gradients(model)

    check(scenario, "fsdp=2", microbatches=2)


@pytest.mark.parametrize("mesh", ["dp=1", "fsdp=2"])
def test_what_needs_no_values_computes_none(mesh):
    model = compiled(mesh, Net(dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch())["logits"]
    kept = []

    def look():
        kept.append(logits.detach().float())
        assert (logits.shape, logits.dtype, logits.device.type) == ((5, 6, VOCAB), torch.bfloat16, "cpu")
        assert kept[0].dtype == torch.float32 and logits.requires_grad

    assert head_matmuls(look) == 0
    before = snapshot(logits)
    logits.detach().zero_()
    assert before.any() and torch.equal(apir.full(kept[0]), before.float())


def test_a_read_that_fails_can_be_repeated_and_other_threads_wait_for_it(monkeypatch):
    model = compiled("dp=1")
    logits, expected, run, seen = model(batch())["logits"], Net.forward(model, batch())["logits"], Thunk.__call__, []
    other = threading.Thread(target=lambda: seen.append(logits.clone()))

    def out_of_memory(thunk):
        monkeypatch.setattr(Thunk, "__call__", run)
        other.start()
        other.join(0.05)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Thunk, "__call__", out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        logits.sum()
    other.join()
    assert_same([logits, *seen], [expected] * 2)


def test_the_program_follows_what_the_loop_reads():
    model, counts = compiled("dp=1"), []

    def step(reads):
        output = model(batch())
        if reads:
            output["logits"].argmax(-1)

    for reads in (True, True, True, False, False, True, False, True, True, True):
        counts.append((head_matmuls(lambda reads=reads: step(reads)), defers(model)))
    lean, repeated, computed = (1, True), (2, True), (1, False)
    assert counts == [repeated, computed, computed, computed, lean, repeated, lean, repeated, repeated, computed]


def test_reads_count_however_the_calls_are_grouped():
    model = compiled("dp=1")
    for is_first in (True, False, False):
        outputs = [(model(batch())["logits"], defers(model)) for _ in range(3)]
        assert [was_deferred for logits, was_deferred in outputs if logits.any()] == [is_first] * 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode):
    def scenario(parallel):
        model = parallel(Net())
        with mode():
            first = model(batch())
            model.head.bias.data.add_(1)
            second = model(batch())["logits"]
            second[:, 0] = 0
            return snapshot((first, second, model(batch())))

    check(scenario, "dp=1")
    check(scenario, "tp=2")


def test_a_call_without_a_loss_defers_nothing():
    model = compiled("dp=1", nn.Linear(4, VOCAB))
    assert type(model(torch.randn(30, 4))) is torch.Tensor and not defers(model)


def test_a_weight_is_copied_only_for_an_output_that_outlives_a_write():
    model = compiled("dp=1")
    weight, address = model.head.weight, model.head.weight.data_ptr()
    for is_held in (False, True):
        output = model(batch())
        output["loss"].backward()
        model(batch())["loss"].backward()
        output = output if is_held else None
        assert weight.const_data_ptr() == address
        weight.data.add_(1)
        assert (weight.const_data_ptr() != address) == is_held


@pytest.mark.parametrize("share", [torch.Tensor.numpy, np.from_dlpack])
@pytest.mark.parametrize("mesh", ["dp=1", "tp=2"])
def test_a_weight_that_another_library_shares_keeps_its_memory(share, mesh):
    model = compiled(mesh)
    expected, weights = snapshot(model(batch())), [model.head.weight, model.embed.weight]
    model(batch())
    arrays, output = [share(apir.local(each).detach()) for each in weights], model(batch())
    for weight, array in zip(weights, arrays):
        array += 1
        weight.data.add_(1)
        assert torch.equal(apir.local(weight), torch.from_numpy(array))
    assert defers(model)
    assert_same(output, expected)


def test_dropping_an_output_frees_what_it_keeps_at_once():
    model = compiled("fsdp=2")
    model(batch())
    gc.disable()
    try:
        logits = model(batch())["logits"]
        cast, shards = logits.float(), weakref.ref(logits._shards)
        del logits, cast
        assert shards() is None
    finally:
        gc.enable()


def test_a_replicated_one_acts_as_an_ordinary_tensor():
    def scenario(parallel):
        model = parallel(Net())
        logits, file = model(batch())["logits"], io.BytesIO()
        torch.save(logits, file)
        assert type(logits[:, -1]) is type(logits + 1) is type(apir.local(logits)) is torch.Tensor
        assert storage_of(logits) == storage_of(logits[0]) and repr(logits).startswith("tensor(")
        logits.detach().numpy()[0] = 7
        other = parallel(nn.Linear(VOCAB, 2).double())
        other(logits).sum().backward()
        return snapshot((torch.load(io.BytesIO(file.getvalue())), logits))

    check(scenario, "dp=1")


def test_native_code_gets_no_null_pointer_for_a_replicated_one():
    logits = compiled("dp=1")(batch())["logits"].detach()
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(logits)
    assert torch.equal(torch.from_dlpack(torch.utils.dlpack.to_dlpack(apir.full(logits))), torch.from_dlpack(logits))


def test_writes_through_views_are_differentiated():
    def scenario(parallel):
        model = parallel(Plain())
        logits = model(batch())["logits"]
        logits[:, 0] *= 2
        logits.transpose_(0, 1).square().sum().backward()
        return snapshot((logits, model(batch())["logits"].detach().unsqueeze_(0))), gradients(model)

    class Plain(Net):
        def forward(self, ids):
            logits = self.head(self.embed(ids))
            return {"loss": F.cross_entropy(logits.mT, ids), "logits": logits}

    check(scenario, "dp=1")
    check(scenario, "dp=2")


def test_an_input_may_be_changed_before_their_gradient_arrives():
    class Shifted(Net):
        def forward(self, ids):
            return super().forward(ids.roll(1, 1))

    def scenario(parallel):
        model, ids = parallel(Shifted()), batch()
        logits = model(ids)["logits"]
        ids[:, 0] = 0
        logits.gather(-1, ids[..., None]).sum().backward()
        return gradients(model)

    check(scenario, "dp=2")


class Centered(Net):
    """Eager's backward reads neither the buffer, nor the embedding, nor a bias."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(VOCAB, dtype=torch.float64))

    def forward(self, ids, offset):
        logits = self.head(self.body(self.embed(ids))) - self.center + offset
        return {"loss": logits.logsumexp(-1).mean(1).softmax(0)[0], "logits": logits}


@pytest.mark.parametrize(("mesh", "options"), [MESHES[0], MESHES[2], MESHES[3]])
@pytest.mark.parametrize(("first_write", "first_gradient"), [(0, 0), (0, 2), (2, 2)])
@pytest.mark.parametrize(
    ("alias", "holds_state"), [(torch.detach, False), (lambda x: x.data, False), (lambda x: x.data, True)]
)
def test_the_model_may_change_before_their_gradient_arrives(
    mesh, options, first_write, first_gradient, alias, holds_state
):
    def scenario(parallel):
        model, states = parallel(Centered()), []
        for step in range(3):
            output = model(batch(), torch.ones(VOCAB))
            for tensor in (model.center, model.embed.weight, model.body.bias) if step >= first_write else ():
                alias(tensor).add_(torch.rand(tensor.shape))
            (output["logits"].square().mean() if step >= first_gradient else output["loss"]).backward()
            states += [model.state_dict()] * holds_state
        return gradients(model)

    check(scenario, mesh, **options)


@pytest.mark.parametrize("mesh", ["dp=1", "fsdp=2"])
def test_weights_are_not_copied_in_a_loop_that_changes_them_only_after_backward(mesh):
    model = compiled(mesh)
    model(batch())["loss"].backward()
    address = apir.local(model.embed.weight).data_ptr()
    loss = model(batch())["loss"]
    assert torch._C._is_cow_tensor(apir.local(model.embed.weight))
    loss.backward()
    model.embed.weight.data.add_(1)
    assert apir.local(model.embed.weight).const_data_ptr() == address


@pytest.mark.parametrize("mesh", ["dp=1", "tp=2"])
def test_what_only_recomputation_reads_may_change_before_backward(mesh):
    def scenario(parallel):
        model, offset = parallel(Centered()), torch.ones(VOCAB)
        loss = model(batch(), offset)["loss"]
        model.center.normal_(), offset.normal_(), model.head.bias.data.normal_()
        loss.backward()
        assert compiled_forward(model) is None or len(compiled_forward(model).last.program.read_anew) == 3
        return gradients(model)

    assert_mesh_changes_nothing(scenario, mesh, tile_mb=0.002)


def test_a_replicated_one_mixes_with_other_meshes():
    teacher, student, reader = compiled("dp=1"), compiled("dp=2"), compiled("tp=2", nn.Linear(VOCAB, 2).double())
    theirs, ours = teacher(batch())["logits"], student(batch())["logits"]
    assert (ours - theirs).abs().max() < 1e-9 and (theirs - ours).abs().max() < 1e-9
    assert_same(reader(theirs), apir.full(reader(apir.full(ours))))
    assert_same(torch.compile(torch.sin, backend="aot_eager")(teacher(batch())["logits"]), theirs.sin())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_optimizer_leaves_them_as_they_were(device):
    model, ids = compiled("dp=1", Net(dtype=torch.float32).to(device)), batch().to(device)
    kinds = [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad][: 3 if device == "cpu" else 2]
    outputs, expected = [], []
    for kind, way in itertools.product(kinds, ({"fused": True}, {"foreach": True}, {"foreach": False})):
        outputs.append(model(ids))
        expected.append(Net.forward(model, ids)["logits"].detach())
        outputs[-1]["loss"].backward()
        kind(model.parameters(), lr=0.1, **way).step()
    assert defers(model)
    assert_same([each["logits"] for each in outputs], expected, 1e-5)


def _read_unevenly():
    torch.manual_seed(0)
    plain, model = Net(), compiled("fsdp=2")
    rank, outputs, expected = apir.Mesh().rank, [], []
    for _ in range(4):
        for each, kept in ((model, outputs), (plain, expected)):
            kept.append(each(batch(4)))
            kept[-1]["loss"].backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
        if len(outputs) > 2 and rank == 0:
            assert_same(apir.local(outputs[-1]["logits"]), expected[-1]["logits"][:2])
    for number in (0, 1) if rank else (1, 0):
        assert_same(apir.local(outputs[number]["logits"]), expected[number]["logits"].chunk(2)[rank])
    assert_same(outputs, expected)
    assert_same(model(batch(4)), plain(batch(4)))
    return defers(model)


def test_ranks_may_read_alone_and_in_any_order():
    assert run_in_processes(_read_unevenly, 2) == [False, False]
