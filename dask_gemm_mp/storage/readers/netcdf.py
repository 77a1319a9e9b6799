"""What NetCDF adds to an array: shared dimensions, and CF's packing and marks for missing entries.

xarray writes the CF attributes to Zarr too.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import TiledMatrix, TileReader

ATTRIBUTES = (
    *("scale_factor", "add_offset", "_Unsigned"),
    *("_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"),
)
# What NetCDF leaves in unwritten entries of a variable that has no _FillValue.
FILLS = {
    "float32": 15 * 2.0**119,
    "float64": 15 * 2.0**119,
    "int16": 1 - 2**15,
    "int32": 1 - 2**31,
    "int64": 2 - 2**63,
    "uint16": 2**16 - 1,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
}


def as_variable(stored: TiledMatrix, dataset: Any) -> TiledMatrix:
    """The matrix that NetCDF makes of an h5py dataset. A plain dataset stays as it is."""
    attributes = {key: dataset.attrs[key] for key in ATTRIBUTES if key in dataset.attrs}
    if not {"DIMENSION_LIST", "_Netcdf4Coordinates"}.intersection(dataset.attrs):
        return unpacked(stored, attributes)
    shape = _length(dataset, 0), _length(dataset, 1)
    default = FILLS.get(dataset.dtype.name)
    if default and (dataset.fillvalue.item() == default or shape != stored.shape):
        attributes.setdefault("_FillValue", default)
    if shape != stored.shape:
        fill = np.ravel(attributes.get("_FillValue", dataset.fillvalue))[0]
        stored = replace(stored, shape=shape, read=partial(_read_padded, stored, fill))
    return unpacked(stored, attributes)


def _length(dataset: Any, axis: int) -> int:
    """An unlimited dimension is as long as the longest variable along it."""
    lengths = [dataset.shape[axis]]
    scale = _dimension(dataset, axis) if dataset.maxshape[axis] is None else None
    if scale is not None and "_Netcdf4Dimid" in scale.attrs:
        users = scale.attrs.get("REFERENCE_LIST", ())
        lengths += [len(scale), *(dataset.file[user].shape[along] for user, along in users)]
    return int(max(lengths))


def _dimension(dataset: Any, axis: int) -> Any:
    if not dataset.is_scale:
        return next(iter(dataset.dims[axis].values()), None)
    # A variable such as y(y, x) is itself a dimension, and refers to the others by number.
    number, group = dataset.attrs["_Netcdf4Coordinates"][axis], dataset
    while group.name != "/":
        group = group.parent
        for node in group.values():
            if getattr(node, "is_scale", False) and node.attrs.get("_Netcdf4Dimid") == number:
                return node
    return None


def _read_padded(stored: TiledMatrix, fill: Any, rows: slice, cols: slice) -> NDArray[Any]:
    tile = np.full((rows.stop - rows.start, cols.stop - cols.start), fill, stored.dtype)
    height, width = min(rows.stop, stored.shape[0]), min(cols.stop, stored.shape[1])
    if rows.start < height and cols.start < width:
        held = stored.read(slice(rows.start, height), slice(cols.start, width))
        tile[: held.shape[0], : held.shape[1]] = held
    return tile


def unpacked(matrix: TiledMatrix, attributes: Mapping[str, Any]) -> TiledMatrix:
    """Apply `scale_factor` and `add_offset`, and read missing and invalid entries as NaN."""
    meant = _meant_dtype(matrix.dtype, attributes)
    markers = _markers(attributes, matrix.dtype, meant)
    scale, offset = (_numbers(attributes, key) for key in ("scale_factor", "add_offset"))
    if max(scale.size, offset.size) > 1:
        raise Refusal("scale_factor or add_offset has several values; save the unpacked matrix")
    factors = (float(scale[0]) if scale.size else 1.0, float(offset[0]) if offset.size else 0.0)
    valid = _valid_range(attributes, matrix.dtype, meant, factors)
    if not (markers.size or scale.size or offset.size or valid):
        return matrix if meant.kind == matrix.dtype.kind else replace(matrix, dtype=meant)
    dtype = np.result_type(meant, np.float32, *(x.dtype for x in (scale, offset) if x.size))
    read = partial(_read_unpacked, matrix.read, _Packing(meant, markers, valid, factors), dtype)
    return replace(matrix, dtype=dtype, read=read)


class _Packing(NamedTuple):
    """What the stored entries of a variable mean."""

    dtype: np.dtype[Any]
    markers: NDArray[Any]
    valid: tuple[float, float] | None
    factors: tuple[float, float]  #: The scale and the offset.


def _read_unpacked(
    read: TileReader, packing: _Packing, dtype: Any, rows: slice, cols: slice
) -> NDArray[Any]:
    packed, factors = read(rows, cols).astype(packing.dtype, copy=False), packing.factors
    missing = np.isin(packed, packing.markers)
    if packing.valid:
        low, high = packing.valid
        missing |= (packed < low) | (packed > high)
    packed[missing] = 0
    if packed.dtype.kind in "iu" and max(int(packed.max()), -int(packed.min())) > 2**53:
        raise Refusal("it holds integers past 2**53, which float64 would round; save floats")
    values = packed.astype(dtype, copy=False)
    if factors != (1, 0):
        values = (values * np.float64(factors[0]) + factors[1]).astype(dtype, copy=False)
    values[missing] = np.nan
    return values


def _meant_dtype(packed: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    stated = str(attributes.get("_Unsigned")).lower()
    kind = "u" if "true" in stated else "i" if "false" in stated else packed.kind
    changes = packed.kind in "iu" and kind != packed.kind
    return np.dtype(f"{kind}{packed.itemsize}") if changes else packed


def _markers(
    attributes: Mapping[str, Any], packed: np.dtype[Any], meant: np.dtype[Any]
) -> NDArray[Any]:
    found = [
        x for key in ("_FillValue", "missing_value") for x in _numbers(attributes, key).tolist()
    ]
    if packed.kind == "f":
        # A marker is often given in float64 beside float32 data, where it was rounded.
        with np.errstate(over="ignore"):
            markers = np.array(found, np.float64).astype(packed)
        return np.asarray(markers[~np.isnan(markers)])
    if packed.kind == "b":
        return np.empty(0, packed)
    # A marker may be given with either sign, and stands for its bits.
    low = min(np.iinfo(packed).min, np.iinfo(meant).min)
    high = max(np.iinfo(packed).max, np.iinfo(meant).max)
    whole = [int(x) % 2**64 for x in found if low <= x <= high and x == int(x)]
    return np.array(whole, np.uint64).astype(meant)


def _valid_range(
    attributes: Mapping[str, Any],
    packed: np.dtype[Any],
    meant: np.dtype[Any],
    factors: tuple[float, float],
) -> tuple[float, float] | None:
    """The least and the greatest stored entry that is not missing, if the variable states any."""
    both = _numbers(attributes, "valid_range")
    if both.size == 2:
        ends = [both[:1], both[1:]]
    else:
        ends = [_numbers(attributes, key) for key in ("valid_min", "valid_max")]
    stated = [end for end in ends if end.size == 1]
    if not stated or packed.kind == "b":
        return None
    low = ends[0].item() if ends[0].size == 1 else -np.inf
    high = ends[1].item() if ends[1].size == 1 else np.inf
    scale, offset = factors
    if packed.kind == "f":
        # Like a marker, a limit is often given in float64 beside float32 data.
        with np.errstate(over="ignore"):
            low, high = np.array([low, high], np.float64).astype(packed).tolist()
    elif factors != (1, 0) and scale and any(end.dtype.kind == "f" for end in stated):
        # Limits that have the type of the unpacked entries are in their units, as in NCEP's files.
        low, high = sorted(float(np.round((end - offset) / scale)) for end in (low, high))
    elif packed.kind == "i" and meant.kind == "u":
        span = 2 ** (8 * packed.itemsize)
        low, high = (end + span if -np.inf < end < 0 else end for end in (low, high))
    # A range that is empty says nothing.
    return (low, high) if low <= high else None


def _numbers(attributes: Mapping[str, Any], key: str) -> NDArray[Any]:
    value = attributes.get(key)
    numbers = np.ravel([] if value is None else value)
    try:
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(np.float64)
    except (TypeError, ValueError):
        raise Refusal(f"the attribute {key} is {value!r}; make it a number") from None
