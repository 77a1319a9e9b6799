"""``mp.linalg``: the public names of the factorizations."""

from dask_gemm_mp.cholesky.driver import cholesky
from dask_gemm_mp.cholesky.factor import CholeskyFactor

__all__ = ["CholeskyFactor", "cholesky"]
