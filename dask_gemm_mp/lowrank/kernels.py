"""The kernels that ``dask_gemm_mp/__init__.py`` plugs into the core."""

from dask_gemm_mp.backend.low_rank_kernels import LowRankKernels
from dask_gemm_mp.lowrank.products import multiply
from dask_gemm_mp.lowrank.results import compress_result

KERNELS = LowRankKernels(multiply=multiply, compress_result=compress_result)
