"""NetCDF's classic and 64-bit offset formats, which SciPy reads whole."""

from functools import partial
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.fs import Location
from dask_gemm_mp.storage.readers.contents import ArrayInfo, TiledMatrix, WholeMatrix, pick_matrix
from dask_gemm_mp.storage.readers.netcdf import CF_ATTRIBUTES, DEFAULT_FILLS, apply_packing


def open_netcdf3(location: Location, name: str | None) -> WholeMatrix:
    with location.open() as file, _read_dataset(file) as dataset:
        variables = dataset.variables
        entries = {key: ArrayInfo(x.data.shape, x.data.dtype) for key, x in variables.items()}
        name = pick_matrix(entries, name)
        shape = entries[name].check(name)
        variable = variables[name]
        stored = variable.data.astype(variable.data.dtype.newbyteorder("="))
        attributes = {
            key: getattr(variable, key) for key in CF_ATTRIBUTES if hasattr(variable, key)
        }
    if not stored.size:
        return WholeMatrix(stored, name)
    default = DEFAULT_FILLS.get(stored.dtype.name)
    if default and default in stored:
        attributes.setdefault("_FillValue", default)
    matrix = apply_packing(TiledMatrix(shape, stored.dtype, partial(_cut, stored)), attributes)
    values = matrix.read(slice(0, shape[0]), slice(0, shape[1]))
    return WholeMatrix(np.asarray(values, matrix.dtype), name)


def _read_dataset(file: BinaryIO) -> Any:
    from scipy.io import netcdf_file

    try:
        return netcdf_file(file, mmap=False)
    except ValueError as error:
        # SciPy also fails on some sound files, whose only record variable has narrow integers.
        raise Refusal(
            f"this NetCDF-3 file is damaged or incomplete, or beyond SciPy ({error}); "
            "copy it again, or convert it with: nccopy -k nc4 OLD NEW"
        ) from None


def _cut(values: NDArray[Any], rows: slice, cols: slice) -> NDArray[Any]:
    return values[rows, cols]
