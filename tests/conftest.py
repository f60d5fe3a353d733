import gc
import inspect
import multiprocessing
import threading

import pytest
import torch
from support import workers
from torch.utils.data import _utils


@pytest.fixture(autouse=True)
def nothing_is_left_behind(monkeypatch):
    monkeypatch.delenv("SAFELOADER_LOG", raising=False)
    yield
    if leftovers():
        gc.collect()
    assert not leftovers()


def leftovers():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("safeloader")]
    return multiprocessing.active_children() + threads


@pytest.fixture(params=[0, 1], ids=["no workers", "a worker"])
def mode(request):
    """Loader options for both places that a batch can be fetched in."""
    return workers(request.param)


@pytest.fixture
def pinning(monkeypatch):
    """Makes torch start its real pinning thread on a machine without a GPU. Batches must pin themselves."""
    if torch.cuda.is_available():
        return
    if not hasattr(torch, "accelerator") or "accelerator.set_device_index" not in inspect.getsource(_utils.pin_memory):
        pytest.skip("this torch asks CUDA itself")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: None)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
