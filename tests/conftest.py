import os

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the user's cache and tuning file out of the tests, unless a cache is named to save compiling."""
    os.environ.setdefault("WARPMILL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    os.environ.pop("WARPMILL_TUNING_FILE", None)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
