from pathlib import Path

import pytest
import torch
from processes import run_in_processes

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def compare_quickly():
    import argparse
    import sys

    sys.path.insert(0, str(BENCHMARKS))
    import graph_breaks

    graph_breaks.compare("fsdp=2", torch.device("cpu"), argparse.Namespace(quick=True, profile=None))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::apir.CaptureWarning")
def test_the_cases_train_alike():
    run_in_processes(compare_quickly, 2)
