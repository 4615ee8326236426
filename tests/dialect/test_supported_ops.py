"""The table that python -m apir_tools.tables.supported_ops writes."""

import pytest
import torch
from recorded_calls import opinfo_calls, spread

import apir
from apir.dialect.schema import overloads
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
    assert sum(int(checks) > 0 for *_, checks in rows_of(supported_ops.PAGE)) >= 400


@pytest.mark.slow
@pytest.mark.parametrize("name", ["atan2", "cummax", "kthvalue", "log10", "renorm"])
def test_a_row_has_the_counts_that_a_run_gives(name):
    """For ops that only their own OpInfo calls, so that the others need not be run."""
    from torch.testing._internal.common_methods_invocations import op_db

    calls = opinfo_calls(skipped=tuple(info.name for info in op_db if not name.startswith(info.name)))
    failures = []
    samples = spread(calls[op := getattr(aten, name).default], supported_ops.SAMPLES)
    counts = supported_ops.check(op, samples, failures)
    assert not failures
    assert supported_ops.row_of(name, counts, supported_ops.ways_by_name()) in rows_of(supported_ops.PAGE)


@pytest.mark.usefixtures("own_rules")
def test_a_wrong_rule_is_reported_and_not_counted():
    samples, failures = [(torch.randn(4, 6), 1)], []
    assert supported_ops.check(aten.cumsum.default, samples, failures)["samples"] == 1 and not failures
    apir.rule(aten.cumsum.default, "... -> ...")
    assert not supported_ops.check(aten.cumsum.default, samples, failures) and "cumsum" in failures[0]
