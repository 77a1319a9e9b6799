"""scikit-learn's Gaussian process regressor, on compressed tiles. It needs the extra `sklearn`."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        "the regressor needs scikit-learn, which the extra `sklearn` brings: "
        "pip install 'dask-gemm-mp[sklearn]'"
    ) from error

from dask_gemm_mp.gaussian_process.regressor import GaussianProcessRegressor

__all__ = ["GaussianProcessRegressor"]
