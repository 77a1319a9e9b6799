"""Sparse matrices that AnnData, 10x Genomics and MATLAB 7.3 keep as a group of vectors.

The groups of h5py and of Zarr are alike in all that is used here.
"""

from typing import Any

import numpy as np
from scipy import sparse

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import ArrayInfo, WholeMatrix, to_checked_csr

SPARSE_MEMBERS = ("data", "indices", "indptr")


def describe_sparse(node: Any) -> ArrayInfo | None:
    """The shape and dtype, if `node` is a sparse group."""
    if node is None or hasattr(node, "shape"):
        return None
    if "MATLAB_sparse" in node.attrs:
        shape = node.attrs["MATLAB_sparse"], len(node["jc"]) - 1
    elif not all(key in node for key in SPARSE_MEMBERS):
        return None
    elif "shape" in node:
        shape = node["shape"][:]
    elif (shape := node.attrs.get("shape", node.attrs.get("h5sparse_shape"))) is None:
        return None
    dtype = node["data"].dtype if "data" in node else np.dtype(float)
    is_complex = dtype.names == ("real", "imag")
    return ArrayInfo(tuple(map(int, shape)), np.dtype(complex) if is_complex else dtype)


def read_sparse(group: Any, info: ArrayInfo, name: str | None) -> WholeMatrix:
    shape = info.check(name)
    keys = ("data", "ir", "jc") if "MATLAB_sparse" in group.attrs else SPARSE_MEMBERS
    # MATLAB leaves out the vectors that would be empty.
    data, indices, starts = (group[key][:] if key in group else np.empty(0) for key in keys)
    layout = _find_layout(group, name)
    # SciPy's sparse matrices hold neither float16 nor the other byte order.
    dtype = "float32" if data.dtype.name == "float16" else data.dtype.name
    data = data.astype(dtype, copy=False)
    matrix = layout((data, indices.astype(np.int64), starts.astype(np.int64)), shape=shape)
    return WholeMatrix(to_checked_csr(matrix), name)


def _find_layout(group: Any, name: str | None) -> Any:
    """SciPy's class for the group, which is stored either by rows or by columns."""
    keys = ("encoding-type", "h5sparse_format", "format")
    stated = str([group.attrs.get(key, "") for key in keys])
    if "csr" in stated:
        return sparse.csr_array
    # MATLAB ("jc") and 10x Genomics (a vector "shape") state nothing, and always store columns.
    if "csc" in stated or "jc" in group or "shape" in group:
        return sparse.csc_array
    raise Refusal(f"{name!r} is sparse; set its attribute 'format' to 'csr' or 'csc'")
