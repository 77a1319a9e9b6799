"""Open the matrix files that users already have, whatever their extension says."""

from dask_gemm_mp.array.on_disk import OPENERS
from dask_gemm_mp.storage.readers import live_arrays
from dask_gemm_mp.storage.readers.contents import Labels
from dask_gemm_mp.storage.readers.detect import open_matrix
from dask_gemm_mp.storage.readers.matrix_file import MatrixFile

__all__ = ["Labels", "MatrixFile", "open_matrix"]

OPENERS["numpy"] = live_arrays.open_memmap
OPENERS["h5py"] = live_arrays.open_h5py_dataset
OPENERS["zarr"] = live_arrays.open_zarr_array
