"""Arguments that the model writes to, results that share memory, and results of unusual types."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from captured import Apply, Twins, rows
from torch import nn

import apir


def test_a_write_to_an_input_reaches_the_caller():
    def forward(self, x):
        x[:, 0] = 0
        return self.linear(x.mul_(2))

    twins = Twins(Apply(forward))
    twins.call(rows())
    twins.call(rows(6, 4).t())


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_gradients_flow_through_a_write_to_an_input(needs_gradient):
    def use(model):
        x = data * model.w if needs_gradient else data.clone()
        return model(x), x

    data = rows()
    Twins(Apply(lambda self, x: self.linear(x.add_(self.linear.bias).relu_()))).agree(use)


def test_a_write_to_an_input_that_shares_memory_with_another_is_a_graph_break():
    model, x = Twins(Apply(lambda self, a, b: a.add_(1) * b)).compiled, rows(8, 6)
    model(x[:4], x[4:])
    with pytest.raises(apir.Error, match=r"'inputs\.0' and 'inputs\.1' share memory"):
        model(x[:4], x[2:6])


def test_arguments_and_parameters_are_returned_as_themselves():
    model, x = Twins(Apply(lambda self, x: (x, self.w, self.total, self, *[self.linear(x)] * 2))).compiled, rows()
    returned = model(x)
    assert list(map(id, returned[:5])) == list(map(id, (x, model.w, model.total, model, returned[5])))


def views(self, x):
    h = self.linear(x)
    loss = h.square().mean()
    return h, loss, h[:, 1:].t(), h.chunk(2, 1)[1], loss.detach(), x.view(2, 12), self.total[:3], self.w[1:], h[0, 0]


@pytest.mark.parametrize("mesh", [apir.Mesh(dp=2), apir.Mesh(tp=2), apir.Mesh(pp=2)], ids=str)
def test_results_that_are_views_see_later_writes(mesh):
    def use(model):
        x = data.clone()
        h, loss, *rest = model(x)
        with torch.no_grad():
            for tensor in (h, loss, x, model.total):
                tensor /= 4
        return [each.detach() for each in rest]

    twins, data = Twins(Apply(views), mesh), rows()
    twins.call(data)
    twins.agree(use)


def test_a_result_that_is_a_view_made_under_no_grad():
    def forward(self, x):
        h = self.linear(x)
        with torch.no_grad():
            return h, h[:, -1]

    x = rows()
    Twins(Apply(forward)).agree(lambda model: torch.addcmul((both := model(x))[0].t(), both[1], both[1]))


def test_equal_results_stay_separate():
    def use(model):
        first, second, constant = model(x)
        return first.add_(1), second, constant.add_(1)

    twins, x = Twins(Apply(lambda self, x: (h := self.linear(x), h.clone(), torch.tensor([1.0, 2.0])))), rows()
    twins.agree(use)
    twins.agree(use)


Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True, slots=True)
class Result:
    loss: torch.Tensor
    extra: object = None


def test_containers_and_objects_are_built_anew_for_each_call():
    def forward(self, batch):
        h = self.linear(batch.loss["x"][0])
        extra = OrderedDict(pair=Pair(h, None), top=h.max(1), lists=defaultdict(list, a=[1]), tags={"a"}, size=h.shape)
        return Result(h.mean(), extra)

    twins = Twins(Apply(forward))
    for _ in range(2):
        result = twins.call(Result({"x": [rows()]}))
        extra = result.extra
        assert (type(result), type(extra), type(extra["pair"])) == (Result, OrderedDict, Pair)
        assert extra["pair"].second is None and extra["top"].indices.shape == (4,) and extra["size"] == (4, 6)
        assert extra["lists"] == {"a": [1]} and extra["lists"]["b"] == [] and extra["tags"] == {"a"}
        extra["tags"].add("b")


def test_a_model_may_return_nothing():
    def forward(self, x):
        self.total.add_(x.sum(0))

    assert Twins(Apply(forward)).call(rows()) is None


def test_a_module_may_be_an_argument():
    twins = Twins(Apply(lambda self, x, teacher: self.linear(x) - teacher(x)))
    for _ in range(2):
        twins.call(rows(), nn.Linear(6, 6).double())
    assert twins.compilations == 1


def test_hugging_face_output_with_its_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    twins = Twins(transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)))
    ids = torch.randint(16, (2, 4))
    for _ in range(2):
        output = twins.call(input_ids=ids, labels=ids, attention_mask=(ids > 2).long())
    assert output.loss is output["loss"] is output[0]
    assert type(output.past_key_values) is transformers.DynamicCache and output.past_key_values.get_seq_length() == 4
    assert twins.compilations == 1
    for model in twins:
        model.config.output_hidden_states = True
    assert len(twins.call(input_ids=ids).hidden_states) == 2


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


OVERLAPPING = {
    "of a tensor that is not returned": lambda h: (h[:3], h[1:, 2:]),
    "of an annotated tensor": lambda h: (h, apir.shard(h, None, None)),
    "with its own backward": lambda h: (h, Reversed.apply(h)[1:]),
    "detached": lambda h: (h.t(), h.detach()),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_write_to_one_result_shows_in_its_views(name):
    def use(model):
        first, second = model(x)
        first.detach().mul_(3)
        return second.detach()

    twins, x = Twins(Apply(lambda self, x: OVERLAPPING[name](self.linear(x)))), rows()
    twins.call(x)
    twins.agree(use)


def test_results_that_no_program_can_rebuild_run_fallback():
    def tagged(self, x, tag):
        h = self.linear(x)
        h.tag = tag
        return h

    assert Twins(Apply(tagged)).call(rows(), "hidden").tag == "hidden"
    with pytest.warns(apir.CaptureWarning, match="a list in a result's 'tag'"):
        assert Twins(Apply(tagged)).call(rows(), [1]).tag == [1]
    with pytest.warns(apir.CaptureWarning, match="as_strided"):
        Twins(Apply(lambda self, x: (h := self.linear(x), h.as_strided((2, 2), (1, 1))))).call(rows())


def test_a_buffer_that_is_set_to_a_view_of_an_input():
    def forward(self, x):
        y = self.linear(x) + self.total
        self.total = x[0].detach()
        return y

    def use(model):
        model(x := data.clone())
        x.mul_(2)
        return model(data)

    data = rows()
    Twins(Apply(forward)).agree(use)


def test_an_input_that_the_model_makes_need_a_gradient():
    def use(model):
        x = data.clone()
        model(x).sum().backward()
        return x.grad

    twins, data = Twins(Apply(lambda self, x: self.linear(x.requires_grad_()).sin())), rows()
    twins.agree(use)
    twins.agree(use)
    assert twins.compilations == 2
