"""The backend for CPUs: SciPy's BLAS and LAPACK, on the threads of a worker."""

from dask_gemm_mp.backend.cpu import int8
from dask_gemm_mp.backend.cpu.blas import gemm, runs_as, syrk
from dask_gemm_mp.backend.cpu.calls import multiply
from dask_gemm_mp.backend.cpu.packing import Packed as pack
from dask_gemm_mp.backend.cpu.probing import probe_products, probe_sums, try_formats
from dask_gemm_mp.backend.cpu.solver import potrf, trsm
from dask_gemm_mp.backend.cpu.sums import finish, new_sums
from dask_gemm_mp.tile.host_kernels import apply, convert, extents, log2_norms

FLOAT32_IS_FASTER = True
