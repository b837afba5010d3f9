import fcntl
import gc
import os

import pytest
import torch
from programs import ROOT

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the user's cache and tuning file out of the tests, unless a cache is named to save compiling."""
    os.environ.setdefault("WARPMILL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    os.environ.pop("WARPMILL_TUNING_FILE", None)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def card_as_itself():
    if "WARPMILL_STAND_IN" in os.environ:
        pytest.skip("needs the card's own code, which a stand-in cannot run")


@pytest.fixture
def hopper(card_as_itself, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    monkeypatch.chdir(ROOT)


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests that take tens of gigabytes run one at a time, however many processes pytest has."""
    with (tmp_path_factory.getbasetemp().parent / "much_memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized():
            gc.collect()
            torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
