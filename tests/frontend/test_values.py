"""Python that reads the values of tensors: guards for what the inputs decide, and flags for what the weights do."""

import itertools
import random
from unittest import mock

import numpy
import pytest
import torch
from captured import MESH, Apply, Twins, rows
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import apir
from apir.frontend.tracing import ahead_call


def ids(*values):
    return torch.tensor(values)


def counted(function, calls, mesh=MESH, **members):
    twins = Twins(Apply(function, **members), mesh)
    for call in calls:
        twins.call(*call)
    return twins.compilations


def test_a_branch_on_the_inputs_chooses_the_program():
    def function(self, x):
        return self.linear(x) if x.sum() > 0 else x * self.w

    assert counted(function, [(sign * rows().abs(),) for sign in (1, -1, 1, -1, -1, 1)]) == 2


def test_a_branch_on_a_buffer_sees_each_write_in_its_place():
    def function(self, x):
        before = self.steps + 0
        self.steps[1:] += 1
        if self.steps[1] % 2:
            x = x.sin()
        return self.linear(x) if before.sum() < 2 else x * self.w

    model = Apply(function)
    model.register_buffer("steps", ids(0, 0))
    twins = Twins(model)
    for _ in range(6):
        twins.call(rows())
    assert twins.compilations == 4


def test_a_write_of_weights_makes_a_branch_a_flag():
    def function(self, x):
        y = x.clone()
        y[0] += self.w.detach() * 0 + 100
        return self.linear(x) if y.sum() > 300 else x * self.w

    assert any("branch" in attrs for attrs in apir.capture(Apply(function), MESH, rows()).entry.result_attrs)
    counted(function, [(rows(),)])


def test_what_depends_on_nothing_needs_no_guard():
    def function(self, x):
        rates = torch.linspace(0, 1, 3).tolist()
        return self.linear(x) * rates[1] * self.w.new_ones(3).long().sum().item()

    assert counted(function, [(rows(),), (rows(),)]) == 1


def masks(*counts):
    return [(rows(8, 6), torch.randperm(8) < count) for count in counts]


def overwritten(self, x, mask):
    y = self.linear(x)
    y[mask] = (x * self.w)[mask].cumsum(0)
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x, mask: self.linear(x)[mask].sin(),
        lambda self, x, mask: self.linear(x).masked_select(mask[:, None]).sum(),
        lambda self, x, mask: self.linear(x[mask.nonzero()[:, 0]]),
        lambda self, x, mask: self.linear(x)[: mask.sum()].cos(),
        lambda self, x, mask: self.linear(x)[: int(mask.sum())].cos(),
        lambda self, x, mask: self.linear(x).repeat_interleave(mask + 1, dim=0).cos(),
        overwritten,
    ],
)
def test_a_count_that_changes_becomes_a_symbol(function):
    assert counted(function, masks(4, 4, 6, 5, 4)) == 2


def test_no_element_or_one_has_a_program_of_its_own():
    assert counted(lambda self, x, mask: self.linear(x)[mask].sum(0), masks(4, 0, 1, 6, 5, 0), apir.Mesh()) == 4


def documents(self, x, cu_seqlens):
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    keys, values = self.linear(x).split(lengths.tolist()), x.split(cu_seqlens.diff().tolist())
    return torch.cat([(key @ key.T).softmax(-1) @ value for key, value in zip(keys, values)])


def test_the_lengths_of_packed_documents_become_symbols():
    bounds = [(0, 3, 8, 16), (0, 5, 12, 16), (0, 2, 13, 16), (0, 7, 10, 16)]
    assert counted(documents, [(rows(16, 6), ids(*each)) for each in bounds]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(6, 3, 2, bidirectional=True, proj_size=2, dropout=0.5),
        lambda: nn.GRU(6, 3, bias=False),
        lambda: nn.RNN(6, 3, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_packed_sequences_of_recurrent_layers(make):
    def function(self, x, lengths):
        packed, last = self.rnn(pack_padded_sequence(self.linear(x), lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True, padding_value=2.0, total_length=4), last

    twins = Twins(Apply(function, rnn=make()))
    for lengths in [(2, 3, 1), (3, 1, 2)]:
        twins.call(rows(3, 4, 6), ids(*lengths))
    assert twins.compilations == 1
    with pytest.raises(RuntimeError, match="greater than 0"):
        twins.compiled(rows(3, 4, 6), ids(2, 0, 1))


def test_a_symbol_that_fails_for_one_value_serves_the_others():
    assert counted(lambda self, x, mask: self.linear(x)[: mask.sum()].cos(), masks(3, 8, 4, 5, 6)) == 3


def positions_of(kinds):
    return torch.cat([torch.arange(len(list(run))) * kind for kind, run in itertools.groupby(kinds.tolist())])


def test_a_function_of_the_inputs_alone_runs_ahead():
    def function(self, x, kinds):
        positions = positions_of(kinds)
        positions += 1
        return self.linear(x) * positions[:, None]

    calls = [(rows(length, 6), torch.randint(3, (length,))) for length in (8, 8, 8, 8, 12, 10, 14)]
    assert counted(function, calls) == 3


def test_a_function_that_runs_ahead_takes_the_calls_own_containers():
    def positions(self, batch):
        return positions_of(batch["kinds"]) * self.step

    def function(self, batch):
        return self.linear(batch["x"]) * positions(self, batch)[:, None]

    calls = [({"x": rows(8, 6), "kinds": torch.randint(3, (8,))},) for _ in range(4)]
    assert counted(function, calls, step=2) == 2


class Settings:
    step = 2

    def __getattribute__(self, name):
        return object.__getattribute__(self, "__dict__").get(name) or object.__getattribute__(self, name)


@pytest.mark.parametrize(
    ("step", "most"), [(lambda self: self.settings.step, 30), (lambda self: self.__dict__["step"], 300)]
)
def test_a_function_that_runs_ahead_has_little_state_to_keep(step, most):
    """It is copied at every call."""

    def positions(self, kinds):
        return positions_of(kinds) * self.step_of(self)

    def function(self, x, kinds):
        return self.linear(x) * positions(self, kinds)[:, None]

    twins = Twins(Apply(function, step_of=step, settings=Settings(), step=2))
    for _ in range(3):
        twins.call(rows(8, 6), torch.randint(3, (8,)))
    with mock.patch.object(ahead_call, "state_refs_in", wraps=ahead_call.state_refs_in) as kept:
        twins.call(rows(8, 6), torch.randint(3, (8,)))
    assert 0 < kept.call_count < most


def counts_itself(self):
    self.rare += 1


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize(
    "rarely",
    [
        lambda self, usual: self.w * usual,
        lambda self, usual: self.total,
        lambda self, usual: usual + self.total.add_(1),
        lambda self, usual: torch.rand_like(usual),
        lambda self, usual: counts_itself(self) or usual[:5].sum(),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_function_that_runs_ahead_does_more_on_a_new_path(rarely, threads, monkeypatch):
    monkeypatch.setattr("sys._current_frames", lambda: [None] * threads)

    def scales(self, kinds):
        usual = torch.arange(6, dtype=self.w.dtype) * len(set(kinds.tolist()))
        return self.rarely(self, usual) if 9 in kinds.tolist() else usual

    def function(self, x, kinds):
        self.total.mul_(2)
        return F.dropout(self.linear(x)) * self.scales(self, kinds)

    twins = Twins(Apply(function, rarely=rarely, scales=scales, rare=0), apir.Mesh())
    for kinds in [(2, 3), (4, 4), (5, 6), (7, 7)]:
        twins.call(rows(), ids(*kinds))
    assert twins.compilations == 2
    twins.call(rows(), ids(9, 1))
    assert twins.compiled.rare == twins.eager.rare


def imports_and_draws(self):
    from numpy.random import rand

    return rand()


@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
@pytest.mark.parametrize(
    "draw",
    [
        lambda self: random.random(),
        lambda self: random.randint(1, 100),
        lambda self: numpy.random.rand(),
        lambda self: self.generator.random(),
        imports_and_draws,
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_function_that_runs_ahead_draws_once_on_a_new_path(draw, threads, monkeypatch):
    monkeypatch.setattr("sys._current_frames", lambda: [None] * threads)

    def scales(self, kinds):
        if 9 in kinds.tolist():
            return torch.full([5], self.draw(self))  # No program has this shape.
        return torch.arange(6.0) * len(set(kinds.tolist()))

    def function(self, x, kinds):
        return self.linear(x) * self.scales(self, kinds).sum()

    def use(model):
        random.seed(0)
        numpy.random.seed(0)
        return model(x, ids(9, 1)), torch.tensor([random.random(), numpy.random.rand(), model.generator.random()])

    twins, x = Twins(Apply(function, draw=draw, scales=scales, generator=random.Random(0)), apir.Mesh()), rows()
    for kinds in [(2, 3), (4, 4), (5, 6), (7, 7)]:
        twins.call(x, ids(*kinds))
    assert twins.compilations == 2
    twins.agree(use)


def test_a_branch_in_backward_sees_the_buffer_as_it_is_then():
    def function(self, x):
        self.total.neg_()
        (y := self.linear(x)).register_hook(lambda gradient: gradient * (2 if self.total[0] > 0 else 5))
        return y

    with pytest.warns(apir.CaptureWarning, match="reads a tensor's value"):
        counted(function, [(rows(),), (rows(),)])


def test_a_custom_backward_and_a_second_derivative_find_the_indices():
    def function(self, x, mask):
        (h := self.linear(x)).register_hook(lambda gradient: gradient * self.factor)
        return h[mask].sin().sum()

    def use(model):
        loss, model.factor = model(x, mask), model.factor + 1
        loss.backward()
        return torch.autograd.grad(model(x, mask), model.linear.weight, create_graph=True)

    ((x, mask),), twins = masks(4), Twins(Apply(function, factor=2))
    with pytest.warns(apir.CaptureWarning, match="create_graph"):
        twins.agree(use)


@pytest.mark.slow
def test_the_ir_runs_and_passes_its_checks_with_symbols_for_values():
    def function(self, x, mask):
        return self.linear(x[: mask.sum() + 1]).sum() + (x * self.w)[mask].sum()

    model, calls = Apply(function), masks(4, 5, 6)
    expected = [model(*call) for call in calls]
    assert str(apir.parse(text := str(apir.capture(model, MESH, *calls[0])))) == text
    apir.compile(model, apir.Mesh(tp=2), check=True)
    torch.testing.assert_close([model(*call) for call in calls], expected)


def test_no_op_that_a_device_asserts_on_runs_past_a_prediction(monkeypatch):
    def function(self, x):
        chances = self.linear(x).sigmoid()
        return x if chances.isnan().any() else F.binary_cross_entropy(chances, x.sigmoid())

    apir.capture(Apply(function), MESH, rows())
    monkeypatch.setattr(apir.accelerators, "HOST_TYPES", {"meta"})
    with pytest.raises(apir.Error, match="protect the op"):
        apir.capture(Apply(function), MESH, rows())


def test_a_function_that_changes_its_argument_does_not_run_ahead():
    def consuming(kinds, found):
        found.append(len(positions_of(kinds)))
        return kinds[: kinds.argmax().item() + 1].sum()

    def function(self, x, kinds):
        found = []
        return self.linear(x) * consuming(kinds, found) * found[0]

    counted(function, [(rows(), ids(*each)) for each in [(1, 2, 0), (2, 1, 0), (0, 0, 5)]])


def test_values_that_keep_changing_end_in_a_graph_break():
    def function(self, x, count):
        return x * self.w * len(str(int(count)))

    twins = Twins(Apply(function), apir.Mesh())
    for count in range(8):
        twins.call(rows(), torch.tensor(count))
    with pytest.warns(apir.CaptureWarning, match="keep changing"):
        twins.call(rows(), torch.tensor(100))
    twins.call(rows(), torch.tensor(1000))
    assert twins.compilations == 8


def test_text_arrays_and_lists_of_tensors():
    def function(self, x, lengths):
        text, array = f"{lengths.sum():03d}", lengths.numpy()
        return (
            self.linear(x) * int(text) * int(array.max()) * torch.tensor([[lengths[0], 2], [True, lengths.min()]]).sum()
        )

    counted(function, [(rows(), ids(1, 2)), (rows(), ids(4, 3))])


def test_an_error_on_the_inputs_is_the_models_own():
    def function(self, x, index):
        if index.max() > 3:
            raise ValueError(f"{index.max()} is too large")
        return self.linear(x)[index]

    model = apir.compile(Apply(function), MESH)
    model(rows(), ids(0, 3))
    with pytest.raises(ValueError, match="7 is too large"):
        model(rows(), ids(0, 7))


def skips_nan(self, x):
    self.total += 1
    loss = F.dropout(self.linear(x), 0.25).square().mean()
    return self.w.sum() * 0 if loss.isnan() else loss


@pytest.mark.parametrize("mesh", ["dp=2", "tp=2", "pp=2"])
def test_a_run_that_took_the_wrong_branch_has_no_effect(mesh):
    calls = [(rows() * scale,) for scale in (1, 1, torch.nan, 1, 1, torch.nan, torch.nan, 1)]
    twins = Twins(Apply(skips_nan), apir.Mesh.parse(mesh))
    for (x,) in calls:
        twins.agree(lambda model, x=x: model(x))
    assert twins.compilations == 2


def test_the_first_guess_is_that_nothing_is_wrong():
    def function(self, x):
        y = self.linear(x)
        assert y.isfinite().all() and not y.isinf().any() and torch.allclose(y, y + 0) and torch.equal(y, y * 1)
        if y.abs().max() > 0.999e-9 and y.min() < 1e4:
            return y
        raise ValueError

    assert counted(function, [(rows(),), (rows(),)]) == 1


def test_a_guess_that_leads_to_an_error_is_turned():
    def function(self, x):
        if (y := x * self.w / 1000).max() > 0.5:
            raise ValueError("too large")
        return y

    twins = Twins(Apply(function))
    twins.call(rows())
    with pytest.warns(apir.CaptureWarning), pytest.raises(ValueError, match="too large"):
        twins.compiled(rows() * 1e6)
    twins.call(rows())
    assert twins.compilations == 1


def test_a_rare_branch_with_a_graph_break_leaves_the_usual_one_captured(capsys):
    def function(self, x):
        if (y := self.linear(x)).isnan().any():
            print("NaN")
        return y

    model = apir.compile(Apply(function), MESH)
    model(rows())
    with pytest.warns(apir.CaptureWarning, match="print"):
        model(rows() * torch.nan)
    model(rows())
    assert capsys.readouterr().out == "NaN\n" and model.forward.last is not None


def test_a_branch_that_cannot_be_predicted_ends_in_a_graph_break():
    def function(self, x):
        return x * self.w if (x + 0 * self.w).sum() > 0 else x + self.w

    twins = Twins(Apply(function))
    with pytest.warns(apir.CaptureWarning, match="too often"):
        for step in range(16):
            twins.call(rows().abs() * (-1) ** step)
    assert twins.compilations == 2


def test_a_second_run_of_a_call_draws_the_same_numbers():
    def function(self, x):
        kept = F.dropout(x + 0 * self.w, 0.5).sum()
        return (kept, 1) if kept > 24 else (kept, 0)

    def draws(function):
        torch.manual_seed(0)
        model = apir.compile(Apply(function), MESH)
        return [model(torch.ones(4, 6).double())[0].item() for _ in range(6)]

    with_branch = draws(function)
    assert min(with_branch) <= 24 < max(with_branch)
    assert with_branch == draws(lambda self, x: (F.dropout(x + 0 * self.w, 0.5).sum(),))


def test_layer_drop_is_captured_only_where_it_is_off():
    def function(self, x):
        return x if torch.rand([]) < self.chance else self.linear(x)

    assert counted(function, [(rows(),), (rows(),)], chance=0.0) == 1
    with pytest.raises(apir.Error, match="drawn at random"):
        apir.capture(Apply(function, chance=0.1), MESH, rows())


def test_meta_inputs_have_flags_and_no_numbers():
    def function(self, x, lengths):
        message = f"{lengths.sum()} is wrong"
        assert lengths.min() > 0, message
        return self.linear(x)

    lengths = torch.empty(4, dtype=torch.int64, device="meta")
    assert "branch" in str(apir.capture(Apply(function), MESH, rows().to("meta"), lengths))
    with pytest.raises(apir.Error, match="real inputs"):
        apir.capture(Apply(lambda self, x, lengths: x[: lengths.max()]), MESH, rows(), lengths)


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("mesh", ["dp=3", "pp=2"])
def test_ctc_takes_any_lengths_in_one_program(mesh, is_joined):
    def function(self, x, targets, frames, lengths):
        return F.ctc_loss(self.linear(x).log_softmax(-1).transpose(0, 1), targets, frames, lengths, zero_infinity=True)

    targets = torch.randint(1, 6, (8,) if is_joined else (2, 7))
    calls = [(rows(2, 5, 6), targets, ids(5, frames), ids(*each)) for frames, each in [(5, (4, 4)), (3, (7, 1))]]
    assert counted(function, calls, apir.Mesh.parse(mesh)) == 1


def test_a_cache_is_captured_beside_features_that_are_passed_twice():
    def function(self, cache, features, again):
        cache["keys"] = self.linear(features[0] + again[0])
        return cache["keys"].sum()

    twins, features = Twins(Apply(function)), (rows(),)
    with torch.no_grad():
        twins.call({"keys": rows()}, features, features)
