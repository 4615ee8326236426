"""A few of the architectures that python -m apir_tools.tables.architectures trains, and the table that it writes."""

import pytest
import torch

from apir_tools.tables import architectures
from apir_tools.tables.pages import rows_of
from apir_tools.tables.tiny_models import ARCHITECTURES


@pytest.mark.parametrize(
    ("name", "axis"),
    [("mixtral", "ep"), ("qwen2_moe", "tp"), ("whisper", "fsdp"), ("t5", "tp"), ("resnet", "pp")],
)
def test_architecture_is_right_and_its_work_is_divided(name, axis):
    outcome = architectures.compare(name, [axis])[axis]
    assert not outcome.wrong and not outcome.refusal
    assert 0.5 <= outcome.share <= (0.7 if axis == "pp" else 0.56)
    assert not any("no sharding rule" in message for message in outcome.warned)


def test_the_comparison_tells_rounding_from_a_fault():
    expected = {"loss": torch.tensor(2.0), "small": torch.tensor([1e-3, 0])}
    assert not architectures.first_difference({name: x * 1.00001 for name, x in expected.items()}, expected)
    for wrong in (torch.tensor([2e-3, 0]), torch.tensor([1e-3, torch.nan]), torch.tensor([[1e-3, 0]])):
        assert "small" in architectures.first_difference(expected | {"small": wrong}, expected)
    assert "small" in architectures.first_difference({"loss": expected["loss"]}, expected)


def test_the_table_has_every_architecture_and_no_wrong_one():
    rows = rows_of(architectures.PAGE)
    assert [row[0] for row in rows] == list(ARCHITECTURES), "run python -m apir_tools.tables.architectures"
    assert all(row[2] != "no" for row in rows)
