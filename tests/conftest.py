import gc
import os

import pytest
import torch

# Tests, and the processes that they start, leave the user's cache alone.
os.environ["APIR_CACHE_DIR"] = "off"
# trl reports each trainer to the hub, and importing bitsandbytes asks it for a kernel.
os.environ["HF_HUB_OFFLINE"] = "1"
# Imports and graphs are millions of objects that stay alive. By default Python searches them for garbage all the time.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests marked any_device on CUDA")


def pytest_configure(config):
    if config.getoption("--cuda") and not torch.cuda.is_available():
        raise pytest.UsageError(f"--cuda needs a GPU, and torch {torch.__version__} finds none")


@pytest.fixture(autouse=True)
def seeded():
    """So that a test draws the same numbers whichever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_device(request):
    if not (request.config.getoption("--cuda") and request.node.get_closest_marker("any_device")):
        yield
        return
    # TF32 rounds by the shapes of the shards, far beyond the tests' tolerances.
    with torch.device("cuda"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()
