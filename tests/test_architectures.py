"""A few of the architectures that python -m apir_tools.tables.architectures trains, and the table that it writes."""

import json
import shutil

import pytest
import torch

from apir_tools.tables import architectures, coverage
from apir_tools.tables.pages import rows_of
from apir_tools.tables.tiny_models import ARCHITECTURES

pytestmark = pytest.mark.any_device


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis"),
    [("mixtral", "ep"), ("qwen2_moe", "tp"), ("whisper", "fsdp"), ("t5", "tp"), ("resnet", "pp")],
)
def test_architecture_is_right_and_its_work_is_divided_as_the_table_says(name, axis):
    outcome = architectures.compare(name, [axis])[axis]
    assert not outcome.wrong and not outcome.refusal
    assert 0.5 <= outcome.share <= (0.7 if axis == "pp" else 0.56)
    assert not any("no sharding rule" in message for message in outcome.warned)
    (listed,) = [row for row in rows_of(architectures.PAGE) if row[0] == name]
    found = architectures.row_of(name, {axis: outcome})
    assert found == [*listed[:4], listed[4 + architectures.AXES.index(axis)]], f"run the script for {name}"


def test_the_comparison_tells_rounding_from_a_fault():
    expected = {"loss": torch.tensor(2.0), "small": torch.tensor([1e-3, 0])}
    assert not architectures.first_difference({name: x * 1.00001 for name, x in expected.items()}, expected)
    for wrong in (torch.tensor([2e-3, 0]), torch.tensor([1e-3, torch.nan]), torch.tensor([[1e-3, 0]])):
        assert "small" in architectures.first_difference(expected | {"small": wrong}, expected)
    assert "small" in architectures.first_difference({"loss": expected["loss"]}, expected)


def test_a_wrong_result_fails_the_script_and_shows_in_its_row(tmp_path, monkeypatch):
    def compile_wrongly(model, *args, **kwargs):
        model.classifier.register_forward_hook(lambda module, inputs, logits: 2 * logits)
        return model

    before = rows_of(architectures.PAGE)
    monkeypatch.setattr(architectures, "PAGE", shutil.copy(architectures.PAGE, tmp_path / "models.md"))
    monkeypatch.setattr("apir.compile", compile_wrongly)
    assert architectures.main(["vit"]) == 1
    after = rows_of(architectures.PAGE)
    assert [row[0] for row in after] == list(ARCHITECTURES), "run python -m apir_tools.tables.architectures"
    [changed] = [row for row in after if row not in before]
    assert (changed[0], changed[2], changed[4:8]) == ("vit", "no", ["wrong"] * 4)
    assert f"Of {len(after)} architectures, {len(after) - 1} are right" in architectures.PAGE.read_text("utf-8")


@pytest.mark.slow
def test_a_shrunk_model_with_pictures_has_the_outcome_that_the_page_counts(monkeypatch):
    outcomes = json.loads(coverage.OUTCOMES.read_text("utf-8"))
    assert coverage.summary(outcomes).partition("\n")[2] in architectures.PAGE.read_text("utf-8")
    monkeypatch.setattr(coverage, "MESH", "fsdp=2")
    assert coverage.try_model("image-text", "llava").verdict == outcomes["image-text"]["llava"] == coverage.WHOLE


def test_the_survey_tells_a_wrong_result_and_an_error(monkeypatch):
    def compile_wrongly(model, *args, **kwargs):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: 1.01 * logits)
        return model

    monkeypatch.setattr("apir.compile", compile_wrongly)
    assert coverage.try_model("causal", "llama").verdict == coverage.WRONG
    monkeypatch.setattr("apir.compile", None)
    assert coverage.try_model("causal", "llama").verdict == coverage.RAISES
