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
    values = _points(points, "points")
    if scipy.sparse.issparse(values):
        raise TypeError("sparse points have no spatial order; in few dimensions, use toarray()")
    if values.dtype.kind not in "biufmM":
        raise TypeError(f"points must be real numbers, not {values.dtype}")
    if not np.isfinite(values).all():
        raise ValueError("points must be finite, but they hold NaN or inf")
    # Halving keeps the extents of any float64 points finite.
    axes, count = np.atleast_2d(values.T).astype(np.float64, order="C") / 2, len(values)
    tilings = chunks_to_factor(count), resolve_chunks(None, (count, count), True)
    coarse, fine = ([0, *itertools.accumulate(chunks[0])] for chunks in tilings)
    order, groups = np.arange(count), [(0, count)] if axes.size else []
    while groups:
        start, stop = groups.pop()
        own = axes[:, order[start:stop]]
        longest = own[np.ptp(own, axis=1).argmax()]
        order[start:stop] = order[start:stop][np.argsort(longest, kind="stable")]
        if stop - start > _LEAF:
            inner = _between(coarse, start, stop) or _between(fine, start, stop)
            split = inner[len(inner) // 2] if inner else (start + stop) // 2
            groups += (start, split), (split, stop)
    return order


def _between(edges: list[int], start: int, stop: int) -> list[int]:
    return edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]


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
    left, right = _both_points(x, y)
    noise = _variances(nugget, left.shape[0])
    if noise.any() and y is not None:
        raise ValueError("nugget goes on the diagonal of a symmetric matrix; leave out y or nugget")
    if noise.ndim:
        match_labels(labels_of(x)[0], labels_of(nugget)[0], "the points and their nuggets")
    original = kernel
    kernel, token = kernel_functions.snapshot(original)
    from_gpu = "gpu" in map(devices.device_of, (x, y))
    device = kernel_functions.device_for(kernel, left, right) if from_gpu else "cpu"
    tiles = resolve_chunks(chunks, (left.shape[0], right.shape[0]), tol is not None)
    one_tile = len(tiles[0]) * len(tiles[1]) == 1
    own = kernel_functions.OwnNoise("copies")
    if left.shape[0] and right.shape[0]:
        kernel_functions.check_copy(original, kernel, device, left, right)
        if y is None:
            own = kernel_functions.own_noise(original, kernel, device, left, one_tile)
    added = np.asarray(noise + own.missing)
    noise = np.asarray(np.maximum(added + own.included, 0))
    if chunks is None and tol is not None and noise.any():
        tiles = resolve_chunks(chunks_to_factor(left.shape[0]), (left.shape[0],) * 2, True)
    if y is None and tiles[0] != tiles[1]:
        raise ValueError("without y the matrix is symmetric, so chunks must cut both axes alike")
    if left.shape[0] and right.shape[0] and len(tiles[0]) * len(tiles[1]) > 1:
        kernel_functions.check_other_points(kernel, device, left, right)
    rows = _by_tile(left, tiles[0])
    if y is None:
        nuggets = _by_tile(added, tiles[0]) if added.ndim else dict.fromkeys(rows, float(added))
        checks_all = kernel_functions.may_be_indices(left)
        function = KernelTiles(kernel, rows, rows, nuggets, fmt, device, own.call, checks_all)
    else:
        function = KernelTiles(kernel, rows, _by_tile(right, tiles[1]), None, fmt, device)
    token = tokenize(token, left, added if y is None else right, y is None, fmt.name, device)
    source = Source("from_kernel", token, fmt, function, device)
    if y is not None:
        return MixedArray(from_source(source, tiles, precision, tol))

    def only(codes: Codes) -> LazyMatrix:
        return from_source(source, tiles, maps.from_codes(np.triu(codes)))

    codes = _symmetric_map(fmt.name if precision is None else precision, len(tiles[0]))
    exact = mirrored(only(codes), TileTable(tiles, codes, structure="symmetric"))
    if tol is None:
        return MixedArray(exact)
    roughness = partial(kernel_functions.roughness, kernel, device, left, noise)
    return MixedArray(
        fit_to_tol(exact, tol, only, Nugget(noise, roughness) if noise.any() else None)
    )


def _variances(nugget: Any, count: int) -> Floats:
    """A copy of `nugget` in float64, with no axis or with an entry for each of `count` points."""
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
    if (bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))).size:
        where = f" at point {bad[0]}" if values.ndim else ""
        raise ValueError(f"nugget must be finite and at least 0, not {values.flat[bad[0]]}{where}")
    return values.astype(np.float64)


def _both_points(x: Any, y: Any) -> tuple[Any, Any]:
    """The points of the rows and of the columns."""
    left = _points(x, "x")
    right = left if y is None else _points(y, "y")
    if left.shape[1:] != right.shape[1:]:
        raise ValueError(
            f"x and y must be points of one dimension, but have shapes {left.shape} and "
            f"{right.shape}"
        )
    if left.ndim == 2 and y is not None:
        match_labels(labels_of(x)[1], labels_of(y)[1], "the columns of x and y")
    return left, right


def _points(points: Any, name: str) -> Any:
    """A copy, as tiles are made later and must not see what the caller writes meanwhile."""
    check_unmasked(points)
    if scipy.sparse.issparse(points) and points.ndim == 2:
        return points.tocsr(copy=True)
    if "sparse" in type(points).__module__:
        raise TypeError(f"{name} is sparse, so it must be a SciPy matrix of shape (n, d)")
    values = np.array(devices.move(points, "cpu"), order="C")
    is_pandas = any(base.__module__.startswith("pandas") for base in type(points).__mro__)
    if is_pandas and values.dtype == object:
        values = np.array(_from_pandas(points), order="C")
    if values.ndim not in (1, 2):
        raise ValueError(
            f"{name} must have a point in each row, so the shape (n, d) or (n,), not {values.shape}"
        )
    return values


def _from_pandas(points: Any) -> Any:
    """pandas gives objects for nullable numbers and for times with a zone. Those become UTC."""
    columns = [column for _, column in points.items()] if points.ndim == 2 else [points]
    kinds = {column.dtype.kind for column in columns}
    if kinds == {"M"}:
        units = [
            c.dtype.numpy_dtype if hasattr(c.dtype, "numpy_dtype") else c.dtype.base
            for c in columns
        ]
        return points.to_numpy(np.result_type(*units))
    if not kinds <= set("biuf"):
        return points
    for column in columns:
        check_integers(np.asarray(column.dropna()))
    return points.to_numpy(np.float64, na_value=np.nan)


def _by_tile(points: Any, sizes: tuple[int, ...]) -> dict[tuple[int, int], Any]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return {(start, stop): points[start:stop] for start, stop in edges}


def _symmetric_map(precision: Any, count: int) -> Codes:
    codes = maps.resolve(precision, (count, count))
    if not isinstance(precision, str) and (codes != codes.T).any():
        raise ValueError("without y the matrix is symmetric, so its precision map must be too")
    return np.triu(codes) + np.triu(codes, 1).T
