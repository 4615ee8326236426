import os
import platform
import resource
import statistics

import pytest
import torch
from processes import run_in_processes

from apir.kernels.memory import keep_freed_memory


def page_faults_of_later_steps(settings):
    """The median: the heap grows for some steps, until small blocks no longer split its gaps."""
    os.environ.update(settings)
    is_kept, faults = keep_freed_memory(), []
    for _ in range(12):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        tensors = [torch.ones(2**20) for _ in range(16)]
        del tensors
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return is_kept, statistics.median(faults[3:])


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_kept_unless_the_user_has_tuned_the_allocator():
    [(is_kept, faults)] = run_in_processes(page_faults_of_later_steps, 1, {}, init=False, fresh=True)
    assert is_kept and faults < 4096
    tuned = {"MALLOC_TRIM_THRESHOLD_": "0"}
    [(is_kept, _)] = run_in_processes(page_faults_of_later_steps, 1, tuned, init=False, fresh=True)
    assert not is_kept
