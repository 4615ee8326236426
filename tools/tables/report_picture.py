"""Plans a Llama for eight GPUs, and takes the picture of its report that the README shows.

python -m apir_tools.tables.report_picture    # rewrites docs/report.png; needs chromium on PATH or in CHROMIUM
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from playwright.sync_api import sync_playwright

import apir

PICTURE = Path(__file__).resolve().parents[2] / "docs" / "report.png"
WIDTH, MARGIN = 1200, 14
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def plan_llama() -> apir.Plan:
    config = transformers.LlamaConfig(num_hidden_layers=16, use_cache=False)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).train()
        ids = torch.zeros(16, 2048, dtype=torch.long)
    cluster = apir.Cluster.preset("rtx4090", devices=8, devices_per_node=2)
    return apir.plan(model, cluster, {"input_ids": ids, "labels": ids})


def photograph(report: Path, browser_path: str) -> None:
    """The page down to its chart of memory."""
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=browser_path, args=QUIET) as browser,
    ):
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, color_scheme="light")
        page.goto(report.as_uri())
        height = page.locator("#memory").evaluate("section => section.getBoundingClientRect().bottom") + MARGIN
        page.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": height})


def main() -> None:
    if (browser := os.environ.get("CHROMIUM") or shutil.which("chromium")) is None:
        sys.exit("error: put chromium on PATH, or its path in CHROMIUM")
    print(plan := plan_llama())
    with tempfile.TemporaryDirectory() as folder:
        plan.save(report := Path(folder) / "plan.html")
        photograph(report, browser)


if __name__ == "__main__":
    main()
