import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
from processes import run_in_processes


def describe(offset):
    return torch.tensor(dist.get_rank() + offset), torch.get_num_threads()


def fail(how):
    if dist.get_rank() == 1:
        {"raise": lambda: 1 / 0, "exit": lambda: os._exit(3), "hang": signal.pause}[how]()
    signal.pause()


def test_results_come_in_rank_order():
    assert run_in_processes(describe, 2, 10) == [(10, 1), (11, 1)]


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [("raise", 60, r"(?s)rank 1 .*in fail.*ZeroDivisionError"), ("exit", 60, "exit code 3"), ("hang", 1, "not finish")],
)
def test_a_failure_is_raised_and_no_process_stays(how, timeout, message):
    with pytest.raises(AssertionError, match=message):
        run_in_processes(fail, 2, how, timeout=timeout)
    assert not multiprocessing.active_children()
