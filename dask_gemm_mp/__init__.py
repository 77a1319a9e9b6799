"""Matrix multiplication on Dask in which every tile has its own precision.

Importing this package also gives `dask.array.Array` the method ``mp_matmul``. The names below,
those of `dask_gemm_mp.testing`, and `dask_gemm_mp.dashboard.install` are the public API. The
modules that define them are not.
"""

from importlib.metadata import version as _version

from dask_gemm_mp import dashboard as _dashboard  # noqa: F401  It adds our page to clusters.
from dask_gemm_mp import linalg, testing
from dask_gemm_mp.array.creation import asarray, eye, from_function, standard_normal
from dask_gemm_mp.array.kernel_matrices import from_kernel, spatial_order
from dask_gemm_mp.array.matmul import gemm, plan
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.backend import low_rank_kernels as _low_rank_kernels
from dask_gemm_mp.dashboard.profiling import Profile, profile
from dask_gemm_mp.interop import scipy_sparse as _scipy_sparse  # noqa: F401
from dask_gemm_mp.interop import xarray as _xarray  # noqa: F401
from dask_gemm_mp.interop.einsum import einsum, tensordot
from dask_gemm_mp.launch import cluster
from dask_gemm_mp.lowrank.kernels import KERNELS as _LOW_RANK_KERNELS
from dask_gemm_mp.pairs.driver import pairs
from dask_gemm_mp.product.plan import Plan
from dask_gemm_mp.runtime.events import AccuracyWarning
from dask_gemm_mp.statistics.driver import corrcoef, cov
from dask_gemm_mp.storage.load import load
from dask_gemm_mp.storage.save import save
from dask_gemm_mp.tile.maps import PrecisionMap

# The core imports no feature, so low rank is plugged in here.
_low_rank_kernels.register(_LOW_RANK_KERNELS)

__version__ = _version("dask-gemm-mp")
__all__ = [
    "AccuracyWarning",
    "MixedArray",
    "Plan",
    "PrecisionMap",
    "Profile",
    "asarray",
    "cluster",
    "corrcoef",
    "cov",
    "einsum",
    "eye",
    "from_function",
    "from_kernel",
    "gemm",
    "linalg",
    "load",
    "pairs",
    "plan",
    "profile",
    "save",
    "spatial_order",
    "standard_normal",
    "tensordot",
    "testing",
]
