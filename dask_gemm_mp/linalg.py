"""The drivers, each of which reads from top to bottom. Only the names below are public here."""

from dask_gemm_mp.linalg import numpy_functions as _  # noqa: F401
from dask_gemm_mp.linalg.cholesky import cholesky
from dask_gemm_mp.linalg.factor import CholeskyFactor

__all__ = ["CholeskyFactor", "cholesky"]
