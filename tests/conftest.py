import gc
import os

import pytest

# Tests, and the processes that they start, leave the user's cache alone.
os.environ["APIR_CACHE_DIR"] = "off"
# Imports and graphs are millions of objects that stay alive. By default Python searches them for garbage all the time.
gc.set_threshold(50_000)

# The slowest tests, left out so that the usual run ends within 15 minutes on two slow cores.
LONG = (
    "test_memory_options.py::test_in_real_processes[2]",
    "test_memory_options.py::test_every_pass_keeps_the_results",
    "runtime/test_training.py::test_in_real_processes[3",
    "runtime/test_training.py::test_in_real_processes[4",
    "test_train_gpt2.py::test_under_torchrun_only_rank_0_prints",
    "test_symbolic_sizes.py::test_a_length_that_is_split_and_exact_dropout",
    "test_expert_parallel.py::test_changing_shapes_stop_compiling[",
    "test_memory_options.py::test_each_level_of_recomputation_keeps_less",
    "test_checking.py::test_checking_a_model_changes_neither_its_loss_nor_its_buffers_nor_the_generator[fast]",
    "test_views.py::test_random_programs_with_views_and_writes[x=3,y=2]",
    "test_views.py::test_random_programs_in_real_processes",
    "test_architectures.py::test_architecture_is_right_and_its_work_is_divided[qwen2_moe-tp]",
    "test_manual.py::test_the_installed_command_stops_quietly_when_its_reader_does",
    "test_random_programs.py::test_in_real_processes[4]",
    "test_distributed.py::test_processes_exit_cleanly",
    "test_accumulation.py::test_in_real_processes",
    "test_real_ranks.py::test_in_real_processes",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if not os.environ.get("APIR_LONG_TESTS") and any(name in item.nodeid for name in LONG):
            item.add_marker(pytest.mark.skip(reason="set APIR_LONG_TESTS=1"))


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()
