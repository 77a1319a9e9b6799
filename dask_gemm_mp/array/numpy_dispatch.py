"""NumPy's functions on a `MixedArray`: through Dask where it agrees with NumPy, else by NumPy."""

from __future__ import annotations

import contextlib
import inspect
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np
from dask.base import compute

from dask_gemm_mp.array.collection import BlockedArray
from dask_gemm_mp.runtime.callers import warn

#: These write to their first argument.
_IN_PLACE = {np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask}
#: Dask's versions approximate (percentiles), pivot only within a chunk (inv, solve), assume full
#: rank (lstsq), or need some arguments not to be lazy and others to be.
_BY_NUMPY = {
    np.percentile,
    np.nanpercentile,
    np.linalg.inv,
    np.linalg.solve,
    np.linalg.lstsq,
    np.linspace,
    np.piecewise,
    np.searchsorted,
}

#: Our own versions, which `interop.numpy_functions` adds. They leave a call to Dask by returning
#: `NotImplemented`.
OURS: dict[Any, Callable[..., Any]] = {}

QRResult = namedtuple("QRResult", "Q R")
SVDResult = namedtuple("SVDResult", "U S Vh")


def as_dask(value: Any) -> Any:
    """Return `value` with a plain dask array in place of every `MixedArray` in it."""
    if isinstance(value, BlockedArray):
        return value.to_dask().astype(np.result_type(value.dtype, value._tiles.working_dtype))
    if isinstance(value, dict):
        return {key: as_dask(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(as_dask, value))
    return value


def call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return NumPy's answer to ``func(*args, **kwargs)``, lazily if Dask has that function."""
    args, kwargs = _name_options(func, args, kwargs)
    first_is_ndarray = bool(args) and isinstance(args[0], np.ndarray)
    if kwargs.get("out") is not None or (func in _IN_PLACE and not first_is_ndarray):
        raise TypeError(
            f"a MixedArray is lazy, so {func.__name__} cannot work in place or with out=; "
            "compute it first"
        )
    if func in OURS and (result := OURS[func](*args, **kwargs)) is not NotImplemented:
        return result
    args = as_dask(args)
    kwargs = as_dask(kwargs)
    lazy = _find_lazy_version(func)
    if not callable(lazy):
        return func(*args, **kwargs)  # Dask finds its alias, or warns that it computes the input.
    if func not in _BY_NUMPY:
        # Dask refuses what it lacks with any of these. If the call is at fault, NumPy says so.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            if (result := lazy(*args, **kwargs)) is not NotImplemented:
                return result
    warn(
        f"Dask cannot give NumPy's answer to this call of {func.__name__}, so the whole matrix is "
        "computed on the client now; pass A.compute() if that is what you want",
        da.PerformanceWarning,
    )
    args, kwargs = compute(args, kwargs)
    return _wrap_in_dask(func(*args, **kwargs))


def _find_lazy_version(func: Any) -> Any:
    """Return our adapter for NumPy's `func`, or its namesake in dask.array, or None."""
    if func in _ADAPTED:
        return _ADAPTED[func]
    found: Any = da
    submodules = func.__module__.split(".")[1:]
    for name in (*submodules, func.__name__):
        found = getattr(found, name, None)
    return found


def take_entries(x: da.Array, index: Any) -> Any:
    """Return ``x[index]``, also for an array of integers on each axis, which Dask refuses."""
    if not isinstance(index, tuple) or len(index) != 2:
        return x[index]
    arrays = [np.asarray(part) for part in index if isinstance(part, list | np.ndarray)]
    if len(arrays) < 2 or not all(part.ndim and part.dtype.kind in "iu" for part in arrays):
        return x[index]
    rows, cols = arrays
    if rows.shape[1:] == (1,) and cols.shape[:-1] in ((), (1,)):  # As `np.ix_` gives them.
        return x[rows.ravel()][:, cols.ravel()]
    return x.vindex[rows, cols]


def _name_options(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Dask orders optional arguments in its own way, so they must reach it as keywords."""
    try:
        parameters = inspect.signature(func).parameters
    except ValueError:  # Before NumPy 2.4, functions written in C have no signature.
        return args, kwargs
    if len(args) > len(parameters):
        return args, kwargs
    positional = list(args)
    named = {}
    for parameter in reversed(list(parameters.values())[: len(args)]):
        is_required = parameter.default is parameter.empty
        if is_required or parameter.kind != parameter.POSITIONAL_OR_KEYWORD:
            break
        named[parameter.name] = positional.pop()
    return tuple(positional), named | kwargs


def _wrap_in_dask(result: Any) -> Any:
    """Turn the NumPy arrays of a result into dask arrays. A named tuple keeps its type."""
    if isinstance(result, tuple):
        make = getattr(result, "_make", tuple)
        return make(map(_wrap_in_dask, result))
    return da.from_array(result) if isinstance(result, np.ndarray | np.generic) else result


def _is_tall(a: da.Array) -> bool:
    """Whether Dask can factor `a` by its algorithm for tall and skinny matrices."""
    return bool(a.numblocks[1] == 1 and a.shape[0] >= a.shape[1])


def _qr(a: da.Array, mode: str = "reduced") -> Any:
    return QRResult(*da.linalg.qr(a)) if mode == "reduced" and _is_tall(a) else NotImplemented


def _svd(a: da.Array, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if (full_matrices and compute_uv) or not (_is_tall(a) or _is_tall(a.T)):
        return NotImplemented
    result = SVDResult(*da.linalg.svd(a))
    return result if compute_uv else result.S


def _pad(array: da.Array, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    """Dask reflects and wraps only once, and only evenly."""
    repeats = mode in ("reflect", "symmetric", "wrap")
    if repeats and (options or np.max(pad_width) >= min(array.shape)):
        return NotImplemented
    return da.pad(array, pad_width, mode, **options)


def _take(a: da.Array, indices: Any, axis: int | None = None) -> Any:
    """Without an axis, NumPy takes from the flattened array, and Dask from the first axis."""
    if axis is None:
        return da.take(da.ravel(a), indices, 0)
    return da.take(a, indices, axis)


#: Each takes NumPy's arguments, and refuses those that Dask cannot serve.
_ADAPTED: dict[Any, Callable[..., Any]] = {
    np.linalg.qr: _qr,
    np.linalg.svd: _svd,
    np.clip: lambda a, a_min=None, a_max=None: da.clip(a, a_min, a_max),
    np.take: _take,
    np.pad: _pad,
    np.unique: lambda ar: da.unique(ar),  # Dask's indices and counts fail on NaN.
}
