"""What NetCDF adds to an array: shared dimensions, packing, and markers for missing entries.

The last two are the CF (Climate and Forecast) conventions, whose attributes xarray also writes to
Zarr. A packed entry x stands for ``x * scale_factor + add_offset``.

They are decoded here and not by xarray, whose decoder is less exact. It ignores valid ranges and
NetCDF's default fill values, misses a float64 marker in float32 data, and rounds integers past
2**53 without an error. Making up for that would take most of this file.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.storage.errors import Refusal
from dask_gemm_mp.storage.readers.contents import TiledMatrix, TileReader

CF_ATTRIBUTES = (
    "scale_factor",
    "add_offset",
    "_Unsigned",
    "_FillValue",
    "missing_value",
    "valid_range",
    "valid_min",
    "valid_max",
)
#: NetCDF leaves these in the unwritten entries of a variable that has no _FillValue.
DEFAULT_FILLS = {
    "float32": 15 * 2.0**119,
    "float64": 15 * 2.0**119,
    "int16": 1 - 2**15,
    "int32": 1 - 2**31,
    "int64": 2 - 2**63,
    "uint16": 2**16 - 1,
    "uint32": 2**32 - 1,
    "uint64": 2**64 - 2,
}


def apply_netcdf(stored: TiledMatrix, dataset: Any) -> TiledMatrix:
    """The matrix that NetCDF makes of an h5py dataset. A plain dataset stays as it is."""
    attributes = {key: dataset.attrs[key] for key in CF_ATTRIBUTES if key in dataset.attrs}
    is_variable = "DIMENSION_LIST" in dataset.attrs or "_Netcdf4Coordinates" in dataset.attrs
    if not is_variable:
        return apply_packing(stored, attributes)
    shape = _measure_dimension(dataset, 0), _measure_dimension(dataset, 1)
    is_short = shape != stored.shape
    default = DEFAULT_FILLS.get(dataset.dtype.name)
    if default and (dataset.fillvalue.item() == default or is_short):
        attributes.setdefault("_FillValue", default)
    if is_short:
        fill = np.ravel(attributes.get("_FillValue", dataset.fillvalue))[0]
        stored = replace(stored, shape=shape, read=partial(_read_padded, stored, fill))
    return apply_packing(stored, attributes)


def _measure_dimension(dataset: Any, axis: int) -> int:
    """The length of an axis. An unlimited dimension is as long as the longest variable along it."""
    lengths = [dataset.shape[axis]]
    is_unlimited = dataset.maxshape[axis] is None
    dimension = _find_dimension(dataset, axis) if is_unlimited else None
    if dimension is not None and "_Netcdf4Dimid" in dimension.attrs:
        lengths.append(len(dimension))
        for variable, its_axis in dimension.attrs.get("REFERENCE_LIST", ()):
            lengths.append(dataset.file[variable].shape[its_axis])
    return int(max(lengths))


def _find_dimension(dataset: Any, axis: int) -> Any:
    """The dataset that stands for the dimension of an axis, which HDF5 calls a scale, or None."""
    if not dataset.is_scale:
        return next(iter(dataset.dims[axis].values()), None)
    # A variable such as y(y, x) is itself a dimension, and refers to the others by number.
    number = dataset.attrs["_Netcdf4Coordinates"][axis]
    group = dataset
    while group.name != "/":
        group = group.parent
        for node in group.values():
            if getattr(node, "is_scale", False) and node.attrs.get("_Netcdf4Dimid") == number:
                return node
    return None


def _read_padded(stored: TiledMatrix, fill: Any, rows: slice, cols: slice) -> NDArray[Any]:
    """Read a tile that may reach past the stored entries, and put `fill` there."""
    tile = np.full((rows.stop - rows.start, cols.stop - cols.start), fill, stored.dtype)
    row_stop = min(rows.stop, stored.shape[0])
    col_stop = min(cols.stop, stored.shape[1])
    if rows.start < row_stop and cols.start < col_stop:
        part = stored.read(slice(rows.start, row_stop), slice(cols.start, col_stop))
        tile[: part.shape[0], : part.shape[1]] = part
    return tile


class _Packing(NamedTuple):
    """What the stored entries of a variable mean."""

    #: The stored dtype, with the sign that `_Unsigned` gives it.
    dtype: np.dtype[Any]
    #: The stored values that stand for a missing entry.
    markers: NDArray[Any]
    #: The least and the greatest stored value that is not missing.
    valid_range: tuple[float, float] | None
    scale: float
    offset: float


def apply_packing(matrix: TiledMatrix, attributes: Mapping[str, Any]) -> TiledMatrix:
    """Apply `scale_factor` and `add_offset`, and read missing and invalid entries as NaN."""
    stored = matrix.dtype
    declared = _apply_unsigned(stored, attributes)
    markers = _read_markers(attributes, stored, declared)
    scales = _read_numbers(attributes, "scale_factor")
    offsets = _read_numbers(attributes, "add_offset")
    if scales.size > 1 or offsets.size > 1:
        raise Refusal("scale_factor or add_offset has several values; save the unpacked matrix")
    scale = float(scales[0]) if scales.size else 1.0
    offset = float(offsets[0]) if offsets.size else 0.0
    valid_range = _read_valid_range(attributes, stored, declared, scale, offset)

    if not (markers.size or scales.size or offsets.size or valid_range):
        return matrix if declared.kind == stored.kind else replace(matrix, dtype=declared)
    # The result must hold NaN, and be as wide as the scale and the offset.
    given_dtypes = [numbers.dtype for numbers in (scales, offsets) if numbers.size]
    dtype = np.result_type(declared, np.float32, *given_dtypes)
    packing = _Packing(declared, markers, valid_range, scale, offset)
    return replace(matrix, dtype=dtype, read=partial(_read_unpacked, matrix.read, packing, dtype))


def _read_unpacked(
    read: TileReader, packing: _Packing, dtype: np.dtype[Any], rows: slice, cols: slice
) -> NDArray[Any]:
    packed = read(rows, cols).astype(packing.dtype, copy=False)
    missing = np.isin(packed, packing.markers)
    if packing.valid_range:
        low, high = packing.valid_range
        missing |= (packed < low) | (packed > high)
    # A marker may be huge, and must neither fail the next check nor overflow when it is scaled.
    packed[missing] = 0
    if packed.dtype.kind in "iu" and max(int(packed.max()), -int(packed.min())) > 2**53:
        raise Refusal("it holds integers past 2**53, which float64 would round; save floats")
    values = packed.astype(dtype, copy=False)
    if packing.scale != 1 or packing.offset != 0:
        values = (values * np.float64(packing.scale) + packing.offset).astype(dtype, copy=False)
    values[missing] = np.nan
    return values


def _apply_unsigned(stored: np.dtype[Any], attributes: Mapping[str, Any]) -> np.dtype[Any]:
    """The dtype that `_Unsigned` declares. NetCDF-3 needs it, as it has only signed integers."""
    stated = str(attributes.get("_Unsigned")).lower()
    if "true" in stated:
        kind = "u"
    elif "false" in stated:
        kind = "i"
    else:
        return stored
    if stored.kind not in "iu" or stored.kind == kind:
        return stored
    return np.dtype(f"{kind}{stored.itemsize}")


def _read_markers(
    attributes: Mapping[str, Any], stored: np.dtype[Any], declared: np.dtype[Any]
) -> NDArray[Any]:
    """The values of `_FillValue` and `missing_value`, in the declared dtype."""
    found = _read_numbers(attributes, "_FillValue").tolist()
    found += _read_numbers(attributes, "missing_value").tolist()
    if stored.kind == "f":
        markers = _round_like_data(found, stored)
        return np.asarray(markers[~np.isnan(markers)])
    if stored.kind == "b":
        return np.empty(0, stored)
    # A marker may be given as signed or as unsigned, and stands for its bits.
    low = min(np.iinfo(stored).min, np.iinfo(declared).min)
    high = max(np.iinfo(stored).max, np.iinfo(declared).max)
    bits = [int(x) % 2**64 for x in found if low <= x <= high and x == int(x)]
    return np.array(bits, np.uint64).astype(declared)


def _round_like_data(numbers: list[float], stored: np.dtype[Any]) -> NDArray[Any]:
    """Markers and limits are often given in float64, while float32 data hold them rounded."""
    with np.errstate(over="ignore"):
        return np.array(numbers, np.float64).astype(stored)


def _read_valid_range(
    attributes: Mapping[str, Any],
    stored: np.dtype[Any],
    declared: np.dtype[Any],
    scale: float,
    offset: float,
) -> tuple[float, float] | None:
    """The least and the greatest stored entry that is not missing, if the variable states any."""
    both = _read_numbers(attributes, "valid_range")
    if both.size == 2:
        least, greatest = both[:1], both[1:]
    else:
        least = _read_numbers(attributes, "valid_min")
        greatest = _read_numbers(attributes, "valid_max")
    stated = [limit for limit in (least, greatest) if limit.size == 1]
    if not stated or stored.kind == "b":
        return None
    low = least.item() if least.size == 1 else -np.inf
    high = greatest.item() if greatest.size == 1 else np.inf

    is_packed = scale != 0 and (scale != 1 or offset != 0)
    if stored.kind == "f":
        low, high = _round_like_data([low, high], stored).tolist()
    elif is_packed and any(limit.dtype.kind == "f" for limit in stated):
        # Limits that have the type of the unpacked entries are in their units, as in NCEP's files.
        low, high = sorted(float(np.round((limit - offset) / scale)) for limit in (low, high))
    elif stored.kind == "i" and declared.kind == "u":
        # A negative limit stands for the unsigned number with the same bits.
        span = 2 ** (8 * stored.itemsize)
        low, high = (limit + span if -np.inf < limit < 0 else limit for limit in (low, high))
    # An empty range is ignored.
    return (low, high) if low <= high else None


def _read_numbers(attributes: Mapping[str, Any], key: str) -> NDArray[Any]:
    """An attribute as a vector, which is empty if the attribute is absent."""
    value = attributes.get(key)
    numbers = np.ravel([] if value is None else value)
    try:
        return numbers if numbers.dtype.kind in "iuf" else numbers.astype(np.float64)
    except (TypeError, ValueError):
        raise Refusal(f"the attribute {key} is {value!r}; make it a number") from None
