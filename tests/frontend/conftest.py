import threading

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["as it is", "beside a thread"])
def other_threads(request):
    """With another thread alive, a trace must tell its own writes from that thread's."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    if request.param == "beside a thread":
        thread.start()
    yield
    done.set()
    if thread.ident is not None:
        thread.join()
