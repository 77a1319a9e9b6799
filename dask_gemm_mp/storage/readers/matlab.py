"""MATLAB files before version 7.3, which SciPy reads whole."""

import numpy as np

from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import (
    ArrayInfo,
    WholeMatrix,
    pick_matrix,
    to_checked_csr,
)

#: The dtype of each MATLAB class. Any other class holds objects.
_DTYPES = {
    "double": "f8",
    "single": "f4",
    "sparse": "f8",
    "logical": "?",
    "char": "U",
    **{f"int{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def open_matlab(location: Location, name: str | None) -> WholeMatrix:
    from scipy import io, sparse

    with location.open() as file:
        entries = {
            key: ArrayInfo(tuple(map(int, shape)), np.dtype(_DTYPES.get(kind, "O")))
            for key, shape, kind in io.whosmat(file)
            if not key.startswith("__")
        }
        name = pick_matrix(entries, name)
        entries[name].check(name)
        values = io.loadmat(file, variable_names=[name])[name]
    # The listing does not show which variables are complex.
    ArrayInfo(values.shape, values.dtype).check(name)
    # MATLAB stores whole numbers in the narrowest type that holds them, whatever their class.
    values = values.astype(entries[name].dtype, copy=False)
    return WholeMatrix(to_checked_csr(values) if sparse.issparse(values) else values, name)
