import math
from pathlib import Path

import pytest
import torch


def test_the_benchmark_model_trains(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from llama import VOCABULARY, make_batches, make_model
    from trainers import ordinary_loop

    cpu = torch.device("cpu")
    step, [(ids, labels)] = ordinary_loop(make_model(cpu)), make_batches(1, cpu)
    first, second = (step(ids[:1], labels[:1])[0].item() for _ in range(2))
    assert first == pytest.approx(math.log(VOCABULARY), abs=0.5)
    assert second < first - 0.1
