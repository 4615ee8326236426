"""The hook and the variants through which the Engine calls a compiled model."""

import copy

import pytest
from captured import Apply
from captured import rows as matrix
from training import assert_same

import apir
from apir.driver.compiled import Variant
from apir.frontend.graph_break import GraphBreak


def test_a_variant_has_programs_of_its_own_and_a_copy_has_no_hook():
    model, x = Apply(lambda self, x: self.linear(x)), matrix()
    expected = model(x).detach()
    forward = apir.compile(model, apir.Mesh(dp=2)).forward
    assert_same(model(x), expected)
    own, doubled = forward.last.program, Variant(lambda x: 2 * forward.__wrapped__(x))
    with forward.intercepted(lambda args, kwargs: forward.run(args, kwargs, doubled)):
        assert_same(model(x), 2 * expected)
        assert forward.last is doubled.last and doubled.last.program is not own
        assert_same(copy.deepcopy(model)(x), expected)
    assert_same(model(x), expected)
    assert forward.last.program is own


def test_fullgraph_raises_the_graph_break_and_runs_nothing():
    model = apir.compile(Apply(lambda self, x: self.log.append(self.linear(x).sum().item()), log=[]), apir.Mesh(dp=2))
    with pytest.raises(GraphBreak, match=r"test_compiled\.py"):
        model.forward.run((matrix(),), {}, fullgraph=True)
    assert model.log == []
