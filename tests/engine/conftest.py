import multiprocessing

import processes
import pytest


@pytest.fixture(autouse=True)
def ranks_forked_from_this_process(monkeypatch):
    """So that they need not import transformers and torchmetrics again."""
    monkeypatch.setattr(processes, "_CONTEXT", multiprocessing.get_context("fork"))
