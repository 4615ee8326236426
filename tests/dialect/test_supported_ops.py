"""The table that python -m apir_tools.tables.supported_ops writes."""

import pytest
import torch

import apir
from apir.dialect.op_names import overloads
from apir.dialect.torch_internals import library_decomposition
from apir_tools.tables import supported_ops
from apir_tools.tables.pages import rows_of

aten = torch.ops.aten


def test_the_table_is_not_out_of_date():
    listed = {name: way for name, way, *_ in rows_of(supported_ops.PAGE)}
    borrowed = {name for name, way in listed.items() if way == supported_ops.LIBRARY}
    own = {name: way for name, way in listed.items() if name not in borrowed}
    assert own == supported_ops.ways_by_name(), "run python -m apir_tools.tables.supported_ops"
    assert all(any(map(library_decomposition, overloads(getattr(aten, name)))) for name in borrowed)


def test_the_page_counts_only_the_ops_that_were_checked():
    checked = [row for row in rows_of(supported_ops.PAGE) if int(row[3])]
    assert len(checked) >= 400
    assert f"\n{len(checked)} ops were checked" in supported_ops.PAGE.read_text(encoding="utf-8")


@pytest.mark.usefixtures("own_rules")
def test_a_wrong_rule_is_reported_and_not_counted():
    samples, failures = [(torch.randn(4, 6), 1)], []
    assert supported_ops.check(aten.cumsum.default, samples, failures)["samples"] == 1 and not failures
    apir.rule(aten.cumsum.default, "... -> ...")
    assert not supported_ops.check(aten.cumsum.default, samples, failures) and "cumsum" in failures[0]
