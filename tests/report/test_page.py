import itertools
import json
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from models import Residual, rows
from torch import nn

import apir
from apir.report import charts

CLUSTER = apir.Cluster(devices=8, devices_per_node=4, memory=1e6, flops=1e8, bandwidth=1e7, network_bandwidth=1e6)
HOSTILE = "</script><img src=x onerror=\"alert('&amp;')\">"
BROWSER = os.environ.get("CHROMIUM") or shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Residual(6, 12) for _ in range(4))
        self.add_module(HOSTILE, nn.Linear(6, 6))

    def forward(self, x, target):
        for layer in self.layers:
            x = layer(x)
        return F.mse_loss(getattr(self, HOSTILE)(x), target)  # <b>bold</b>


@pytest.fixture(scope="module")
def explanation():
    model = apir.compile(Named().double(), apir.Mesh(pp=2, dp=2, tp=2), microbatches=4)
    model(*rows(16)[0]).backward()
    return apir.explain(model)


@pytest.mark.skipif(BROWSER is None, reason="it needs chromium on PATH, or its path in CHROMIUM")
def test_the_page_in_a_browser(explanation, tmp_path):
    from playwright.sync_api import sync_playwright

    explanation.save(path := tmp_path / "plan.html", CLUSTER)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=BROWSER, args=QUIET) as browser:
        page, requests, complaints = browser.new_page(), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda each: complaints.append(each))
        page.goto(path.as_uri())

        assert page.locator("h2").all_inner_texts() == [
            "Timeline", "Memory over the step", "Collectives by time", "Layouts by module",
        ]  # fmt: skip
        assert HOSTILE in page.inner_text("#layouts")
        assert "# <b>bold</b>" in page.text_content("#collectives")
        assert "test_page.py:" in page.text_content("#collectives")
        assert page.locator("img, .source b").count() == 0

        first, second = (page.locator(f"#track .stage >> nth={stage}").locator("[title^='F0']") for stage in (0, 1))
        before, after = first.bounding_box(), second.bounding_box()
        assert 0 < before["width"] <= after["x"] - before["x"] and before["y"] < after["y"]
        page.fill("#zoom", "2")
        assert first.bounding_box()["width"] == pytest.approx(4 * before["width"], rel=0.05)

        for stage in (0, 1):
            page.select_option("#stage", index=stage)
            assert [each.is_visible() for each in page.locator(".memory").all()] == [stage == 0, stage == 1]

        widths = page.eval_on_selector_all("#collectives .bar i", "bars => bars.map(b => parseFloat(b.style.width))")
        assert widths[0] == 100 and widths == sorted(widths, reverse=True)

        page.fill("#layouts input", "UP")
        assert [row.split()[:2] for row in page.locator("#layouts tbody tr:visible").all_inner_texts()] == [
            ["layers.{0-3}.up", "weight"], ["layers.{0-3}.up", "bias"],
        ]  # fmt: skip
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert (requests, complaints) == ([path.as_uri()], [])


def test_a_crowded_timeline_keeps_its_steps_and_merges_its_transfers(explanation, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "MOST_BOXES", 0)
    explanation.save(tmp_path / "plan.html", CLUSTER)
    text = (tmp_path / "plan.html").read_text()
    assert text.count('title="B3: ') == 2 and 'class="box blocking"' not in text and 'class="blocking"></path>' in text
    assert "<img" not in text


def test_the_trace_agrees_with_the_estimate(explanation, tmp_path):
    explanation.save_trace(tmp_path / "trace.json", CLUSTER)
    events, found = json.loads((tmp_path / "trace.json").read_text())["traceEvents"], explanation.estimate(CLUSTER)
    spans = sorted((each for each in events if each["ph"] == "X"), key=lambda e: (e["pid"], e["tid"], e["ts"]))
    assert max(each["ts"] + each["dur"] for each in spans) == pytest.approx(found.step_time * 1e6, rel=1e-3)
    assert max(sum(each["args"].values()) for each in events if each["ph"] == "C") == pytest.approx(
        found.peak_memory, rel=0.02
    )
    steps = [each["name"] for each in spans if each["pid"] == 1 and each["cat"] in ("forward", "backward")]
    assert " ".join(steps) == "F0 B0 F1 B1 F2 B2 F3 B3"
    for one, other in itertools.pairwise(spans):
        assert (one["pid"], one["tid"]) != (other["pid"], other["tid"]) or one["ts"] + one["dur"] <= other["ts"] + 1e-6
    assert any("models.py:" in each.get("args", {}).get("source", "") for each in spans)


def test_a_call_with_nothing_to_show_has_a_page_for_the_machine_at_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("apir.cost.measure.ROUNDS", 1)
    model = apir.compile(nn.Identity(), apir.Mesh(dp=1))
    model(torch.zeros(0, 3))
    apir.explain(model).save(tmp_path / "plan.html")
    text = (tmp_path / "plan.html").read_text()
    assert "There are no collectives" in text and "Predicted for 1 device of" in text


def test_a_bad_path_is_refused_and_leaves_nothing(explanation, tmp_path):
    (tmp_path / "folder.html").mkdir()
    for path, cause in (
        ("a.txt", r"must end in \.html"),
        ("no/a.html", "cannot write"),
        ("folder.html", "cannot write"),
    ):
        with pytest.raises(apir.Error, match=cause):
            explanation.save(tmp_path / path, CLUSTER)
    assert [each.name for each in tmp_path.iterdir()] == ["folder.html"]
