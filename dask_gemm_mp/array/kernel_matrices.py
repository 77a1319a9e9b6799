"""Matrices of a kernel on points, and the order of points that gives their tiles low rank."""

from __future__ import annotations

import bisect
import itertools
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from dask.tokenize import tokenize
from numpy.typing import ArrayLike, NDArray

from dask_gemm_mp.array import kernel_functions
from dask_gemm_mp.array.labels import labels_of, match_labels
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.fitting.driver import fit_to_tol
from dask_gemm_mp.fitting.formats import from_source
from dask_gemm_mp.fitting.nugget import Nugget
from dask_gemm_mp.matrix.chunks import chunks_to_factor, resolve_chunks
from dask_gemm_mp.matrix.convert import mirrored
from dask_gemm_mp.matrix.lazy import LazyMatrix
from dask_gemm_mp.matrix.loading import KernelTiles, check_integers, check_unmasked
from dask_gemm_mp.matrix.recipes import Source
from dask_gemm_mp.product.options import check_tol
from dask_gemm_mp.tile import devices, maps
from dask_gemm_mp.tile.devices import Floats
from dask_gemm_mp.tile.formats import Codes, exact_format
from dask_gemm_mp.tile.table import TileTable

#: Groups of at most this many points are sorted along one axis, and not split further.
_LEAF = 16


def spatial_order(points: ArrayLike) -> NDArray[np.intp]:
    """A permutation that puts points that are close in space close in the list.

    `points` has the shape (n, d), or (n,). They are split again and again across their longest
    extent, as in a k-d tree. The splits fall between the default tiles under ``tol``, so each of
    those gets a compact group. If your kernel scales the axes differently, scale them so here.
    The permutation is a NumPy array, also for CuPy points.

    Examples
    --------
    >>> mp.spatial_order([[0.9, 0.0], [0.1, 0.1], [0.5, 0.0]])
    array([1, 2, 0])
    """
    values = _copy_points(points, "points")
    if scipy.sparse.issparse(values):
        raise TypeError("sparse points have no spatial order; in few dimensions, use toarray()")
    if values.dtype.kind not in "biufmM":
        raise TypeError(f"points must be real numbers, not {values.dtype}")
    if not np.isfinite(values).all():
        raise ValueError("points must be finite, but they hold NaN or inf")
    # Halving keeps the extents of any float64 points finite.
    return _sort_like_kd_tree(np.atleast_2d(values.T).astype(np.float64, order="C") / 2)


def _sort_like_kd_tree(coordinates: Floats) -> NDArray[np.intp]:
    """Order the points that are the columns of `coordinates`."""
    count = coordinates.shape[1]
    coarse_edges = _list_edges(chunks_to_factor(count)[0])
    fine_edges = _list_edges(resolve_chunks(None, (count, count), True)[0])
    order = np.arange(count)
    groups = [(0, count)] if coordinates.size else []
    while groups:
        start, stop = groups.pop()
        group = coordinates.take(order[start:stop], axis=1)
        longest_axis = np.ptp(group, axis=1).argmax()
        order[start:stop] = order[start:stop][np.argsort(group[longest_axis], kind="stable")]
        if stop - start > _LEAF:
            split = _choose_split(start, stop, [coarse_edges, fine_edges])
            groups += [(start, split), (split, stop)]
    return order


def _choose_split(start: int, stop: int, tilings: list[list[int]]) -> int:
    """Choose the middle edge of the first tiling that cuts the group, or else its midpoint."""
    for edges in tilings:
        inner = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
        if inner:
            return inner[len(inner) // 2]
    return (start + stop) // 2


def _list_edges(sizes: tuple[int, ...]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def from_kernel(
    kernel: Callable[[Any, Any], Any],
    x: ArrayLike,
    y: ArrayLike | None = None,
    chunks: Any = None,
    precision: Any = None,
    *,
    nugget: ArrayLike = 0.0,
    tol: float | None = None,
    dtype: Any = np.float64,
) -> MixedArray:
    """The matrix ``kernel(x, y)``, whose tiles are made on the workers.

    Parameters
    ----------
    kernel
        ``kernel(x[rows], y[cols])`` gives that part of the matrix, as scikit-learn's kernels do.
        It must give the same values each time, whatever other points it gets. It is copied at the
        call, with the variables that it reads, and tried on a few points.
    x, y
        Points, one in each row, which keep their order; see `spatial_order`. Without `y`, the
        matrix is ``kernel(x)``, with the noise of a WhiteKernel, or ``kernel(x, x)`` if the kernel
        needs two arguments. It must be symmetric, and one triangle is mirrored; give ``y=x`` for
        any other. The kernel gets CuPy points and sparse rows as such.
    chunks, precision, tol
        As in `asarray`. Without `y`, a mix is placed on the upper triangle and mirrored.
    nugget
        Without `y`, this is added to the diagonal: a number, or one variance for each point.
        `tol` is then tightened until a log-likelihood is good to 0.01, as far as float64 allows.
        So the matrix of a positive semidefinite kernel also stays positive definite.
    dtype
        A dtype that holds the kernel's values, as in `from_function`.

    Examples
    --------
    >>> from scipy.spatial.distance import cdist
    >>> x = np.random.default_rng(0).random((1024, 2))
    >>> x = x[mp.spatial_order(x)]
    >>> K = mp.from_kernel(lambda a, b: np.exp(-10 * cdist(a, b)), x, nugget=0.01, tol=1e-6)
    >>> K.nbytes < 0.3 * 8 * K.size
    True
    """
    if not callable(kernel):
        raise TypeError(
            f"kernel must be a function of two arrays of points, not {type(kernel).__name__}"
        )
    tol = check_tol(tol, precision=precision)
    fmt = exact_format(np.dtype(dtype), narrow=precision is not None)
    left, right = _copy_both_points(x, y)
    shape = left.shape[0], right.shape[0]
    given_noise = _copy_variances(nugget, shape[0])
    if given_noise.any() and y is not None:
        raise ValueError("nugget goes on the diagonal of a symmetric matrix; leave out y or nugget")
    if given_noise.ndim:
        match_labels(labels_of(x)[0], labels_of(nugget)[0], "the points and their nuggets")

    # Copy the kernel, and try the copy on a few points.
    original = kernel
    kernel, token = kernel_functions.snapshot(original)
    from_gpu = "gpu" in map(devices.device_of, (x, y))
    device = kernel_functions.device_for(kernel, left, right) if from_gpu else "cpu"
    tiles = resolve_chunks(chunks, shape, tol is not None)
    own_noise = kernel_functions.OwnNoise("copies")
    if all(shape):
        kernel_functions.check_copy(original, kernel, device, left, right)
        if y is None:
            one_tile = len(tiles[0]) * len(tiles[1]) == 1
            own_noise = kernel_functions.own_noise(original, kernel, device, left, one_tile)
    # Tasks add `added_noise` to the diagonal. `total_noise` also has what the kernel puts there.
    added_noise = np.asarray(given_noise + own_noise.missing)
    total_noise = np.asarray(np.maximum(added_noise + own_noise.included, 0))

    if chunks is None and tol is not None and total_noise.any():
        # A matrix with a nugget is most likely made to be factored.
        tiles = resolve_chunks(chunks_to_factor(shape[0]), shape, True)
    if y is None and tiles[0] != tiles[1]:
        raise ValueError("without y the matrix is symmetric, so chunks must cut both axes alike")
    if all(shape) and len(tiles[0]) * len(tiles[1]) > 1:
        kernel_functions.check_other_points(kernel, device, left, right)

    rows = _split_by_tile(left, tiles[0])
    if y is None:
        if added_noise.ndim:
            nuggets = _split_by_tile(added_noise, tiles[0])
        else:
            nuggets = dict.fromkeys(rows, float(added_noise))
        checks_all = kernel_functions.may_be_indices(left)
        function = KernelTiles(kernel, rows, rows, nuggets, fmt, device, own_noise.call, checks_all)
    else:
        function = KernelTiles(kernel, rows, _split_by_tile(right, tiles[1]), None, fmt, device)
    token = tokenize(token, left, added_noise if y is None else right, y is None, fmt.name, device)
    source = Source("from_kernel", token, fmt, function, device)
    if y is not None:
        return MixedArray(from_source(source, tiles, precision, tol))

    likelihood_nugget = None
    if total_noise.any():
        roughness = partial(kernel_functions.roughness, kernel, device, left, total_noise)
        likelihood_nugget = Nugget(total_noise, roughness)
    codes = _resolve_symmetric_map(fmt.name if precision is None else precision, len(tiles[0]))

    def make_upper_tiles(wanted: Codes) -> LazyMatrix:
        return from_source(source, tiles, maps.from_codes(np.triu(wanted)))

    exact = mirrored(make_upper_tiles(codes), TileTable(tiles, codes, structure="symmetric"))
    if tol is None:
        return MixedArray(exact)
    log_norm = kernel_functions.estimate_log_norm(kernel, device, left)
    return MixedArray(fit_to_tol(exact, tol, make_upper_tiles, likelihood_nugget, log_norm))


def _copy_variances(nugget: Any, count: int) -> Floats:
    """Copy `nugget` to float64, with no axis or with an entry for each of `count` points."""
    check_unmasked(nugget)
    number = devices.scalar(nugget)
    given = float(number) if isinstance(number, numbers.Real) else devices.move(nugget, "cpu")
    values = np.asarray(given)
    if values.dtype.kind not in "biuf":
        raise ValueError(f"nugget must be a real number, or one for each point, not {nugget!r:.60}")
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"nugget must be a number, or one variance for each of the {count} points, but it has "
            f"shape {values.shape}"
        )
    bad = np.flatnonzero(~(np.isfinite(values) & (values >= 0)))
    if bad.size:
        where = f" at point {bad[0]}" if values.ndim else ""
        raise ValueError(f"nugget must be finite and at least 0, not {values.flat[bad[0]]}{where}")
    return values.astype(np.float64)


def _copy_both_points(x: Any, y: Any) -> tuple[Any, Any]:
    """Copy the points of the rows and those of the columns."""
    left = _copy_points(x, "x")
    right = left if y is None else _copy_points(y, "y")
    if left.shape[1:] != right.shape[1:]:
        raise ValueError(
            f"x and y must be points of one dimension, but have shapes {left.shape} and "
            f"{right.shape}"
        )
    if left.ndim == 2 and y is not None:
        match_labels(labels_of(x)[1], labels_of(y)[1], "the columns of x and y")
    return left, right


def _copy_points(points: Any, name: str) -> Any:
    """Copy `points`, as tiles are made later and must not see what the caller writes meanwhile."""
    check_unmasked(points)
    if scipy.sparse.issparse(points) and points.ndim == 2:
        return points.tocsr(copy=True)
    if "sparse" in type(points).__module__:
        raise TypeError(f"{name} is sparse, so it must be a SciPy matrix of shape (n, d)")
    values = np.array(devices.move(points, "cpu"), order="C")
    is_pandas = any(base.__module__.startswith("pandas") for base in type(points).__mro__)
    if is_pandas and values.dtype == object:
        values = np.array(_convert_pandas(points), order="C")
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have a point in each row, so the shape (n, d) or (n,), not {values.shape}"
        )
    return values


def _convert_pandas(points: Any) -> Any:
    """Convert nullable numbers to float64, and times with a zone to UTC. pandas gives objects."""
    columns = [column for _, column in points.items()] if points.ndim == 2 else [points]
    kinds = {column.dtype.kind for column in columns}
    if kinds == {"M"}:
        units = [_find_time_dtype(column.dtype) for column in columns]
        return points.to_numpy(np.result_type(*units))
    if not kinds <= set("biuf"):
        return points
    for column in columns:
        check_integers(np.asarray(column.dropna()))
    return points.to_numpy(np.float64, na_value=np.nan)


def _find_time_dtype(dtype: Any) -> Any:
    """Find the datetime64 behind a pandas dtype. Arrow's dtypes and pandas' own name it apart."""
    return dtype.numpy_dtype if hasattr(dtype, "numpy_dtype") else dtype.base


def _split_by_tile(points: Any, sizes: tuple[int, ...]) -> dict[tuple[int, int], Any]:
    edges = itertools.pairwise(_list_edges(sizes))
    return {(start, stop): points[start:stop] for start, stop in edges}


def _resolve_symmetric_map(precision: Any, count: int) -> Codes:
    codes = maps.resolve(precision, (count, count))
    if not isinstance(precision, str) and (codes != codes.T).any():
        raise ValueError("without y the matrix is symmetric, so its precision map must be too")
    return np.triu(codes) + np.triu(codes, 1).T
