import pytest
from threadpoolctl import threadpool_limits

from dask_gemm_mp.gaussian_process import covariance, gradient, prediction


@pytest.fixture(autouse=True, scope="module")
def _one_blas_thread():
    """On matrices this small, more threads only wait for each other."""
    with threadpool_limits(1):
        yield


@pytest.fixture
def tiled(monkeypatch):
    """Few points take the path of many."""
    monkeypatch.setattr(covariance, "MOST_UNTILED", 0)
    monkeypatch.setattr(covariance, "_LEAST_COMPRESSED", 512)
    monkeypatch.setattr(gradient, "_TILE", 100)
    monkeypatch.setattr(prediction, "_MOST_UNTILED_ENTRIES", 10_000)


@pytest.fixture(params=["dense", "tiled"])
def either(request):
    if request.param == "tiled":
        request.getfixturevalue("tiled")
    return request.param
