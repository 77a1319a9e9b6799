"""The backend for GPUs, through CuPy. It serves ROCm too."""

from dask_gemm_mp.backend.cuda import int8
from dask_gemm_mp.backend.cuda.calls import multiply
from dask_gemm_mp.backend.cuda.packing import DeviceOperand as pack
from dask_gemm_mp.backend.cuda.probing import probe_products, probe_sums, try_formats
from dask_gemm_mp.backend.cuda.solver import potrf, trsm
from dask_gemm_mp.backend.cuda.sums import finish, new_sums
from dask_gemm_mp.tile import gpu_blas as blas
from dask_gemm_mp.tile.gpu_blas import formats, gemm, runs_as
from dask_gemm_mp.tile.gpu_kernels import apply, convert, extents, log2_norms

#: The GPUs that we plan for run float64 as fast as float32.
FLOAT32_IS_FASTER = False
