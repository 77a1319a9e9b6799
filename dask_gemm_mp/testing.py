"""Test matrices, and a way to check products that are too large for a reference."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.creation import asarray, from_function
from dask_gemm_mp.array.labels import align_for_product
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.dense import log2_norm

__all__ = ["covariance", "points", "relative_error"]

_KERNELS = ("exponential", "squared_exponential")


def points(n: int, *, order: str = "morton", seed: int = 0) -> NDArray[np.float64]:
    """`n` points of a square grid in the unit square, each moved by up to 0.4 of a cell.

    In "morton" `order`, points that are close in the list are close in the square; in "random"
    order they are not. If `n` is not a square, the last row of the grid is left partly empty.

    Examples
    --------
    >>> mp.testing.points(16).shape
    (16, 2)
    """
    _check_points(n, order)
    generator = np.random.default_rng(maps.check_seed(seed))
    side = math.isqrt(n - 1) + 1
    cells = np.stack(np.divmod(np.arange(n), side), axis=1)
    xy: NDArray[np.float64] = (cells + 0.5 + generator.uniform(-0.4, 0.4, (n, 2))) / side
    if order == "random":
        return generator.permutation(xy)
    return xy[np.argsort(_find_morton_keys(xy), kind="stable")]


def _check_points(n: int, order: str) -> None:
    if order not in ("morton", "random"):
        raise ValueError(f"order must be 'morton' or 'random', not {order!r}")
    if not isinstance(n, int | np.integer) or n < 1:
        raise ValueError(f"n must be a positive integer, not {n!r}")


def _find_morton_keys(xy: NDArray[np.float64]) -> NDArray[np.int64]:
    """Interleave the first 16 binary digits of each point's x and y."""
    x, y = (xy * 2**16).astype(np.int64).T
    keys = np.zeros(len(xy), np.int64)
    for bit in range(16):
        keys |= ((x >> bit) & 1) << (2 * bit + 1)
        keys |= ((y >> bit) & 1) << (2 * bit)
    return keys


def covariance(
    n: int,
    kernel: str = "exponential",
    range: float = 0.1,
    *,
    order: str = "morton",
    chunks: Any = None,
    precision: Any = None,
    tol: float | None = None,
    seed: int = 0,
) -> MixedArray:
    """The covariance matrix of ``points(n, order=order, seed=seed)``, made on the workers.

    For points a distance r apart, `kernel` "exponential" is exp(−r/range) and
    "squared_exponential" is exp(−r²/(2·range²)). The other arguments are those of `asarray`.

    Examples
    --------
    >>> K = mp.testing.covariance(1024, "exponential", 0.03, chunks=64, tol=1e-8)
    >>> K.nbytes < 0.5 * 8 * 1024**2
    True
    """
    if kernel not in _KERNELS:
        raise ValueError(f"kernel must be one of {_KERNELS}, not {kernel!r}")
    if not 0 < range < math.inf:
        raise ValueError(f"range must be a positive number, not {range!r}")
    # The workers make the points, but a wrong argument should raise here.
    _check_points(n, order)
    maps.check_seed(seed)
    make_tile = functools.partial(_covariance_tile, int(n), kernel, float(range), order, seed)
    return from_function(make_tile, (n, n), chunks, precision, tol=tol, seed=seed)


_cached_points = functools.lru_cache(maxsize=2)(points)


def _covariance_tile(
    n: int, kernel: str, length: float, order: str, seed: int, rows: slice, cols: slice
) -> Any:
    x, y = _cached_points(n, order=order, seed=seed).T
    squared = np.subtract.outer(x[rows], x[cols]) ** 2 + np.subtract.outer(y[rows], y[cols]) ** 2
    if kernel == "exponential":
        return np.exp(np.sqrt(squared) / -length)
    return np.exp(squared / (-2 * length**2))


def relative_error(
    result: Any,
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    probes: int = 16,
    seed: int = 0,
) -> float:
    """An estimate of ‖result − exact‖ / ‖exact‖ for exact = αAB + βC, from random probes.

    A probe is a random vector that both sides are multiplied by. The workers read each matrix
    once. They work in float64, so an error below about 1e-15 cannot be measured. With 16 probes,
    the estimate is usually within a few percent. For the worst matrices it is within a factor of 2
    in 99% of cases. It is NaN if a matrix holds NaN or inf.

    Examples
    --------
    >>> A = mp.standard_normal((256, 256))
    >>> 1e-8 < mp.testing.relative_error(mp.gemm(A, A, compute="float32"), A, A) < 1e-6
    True
    """
    B = align_for_product(A, B)
    result, A, B = (asarray(x) for x in (result, A, B))
    if A.shape[1] != B.shape[0] or result.shape != (A.shape[0], B.shape[1]):
        raise ValueError(f"shape {result.shape} is not the product of {A.shape} and {B.shape}")
    vectors = np.random.default_rng(seed).standard_normal((result.shape[1], probes))
    with np.errstate(all="ignore"):
        # As in BLAS, a term whose factor is zero is not read, so a NaN in it does no harm.
        exact = alpha * A.matvec(B.matvec(vectors)) if alpha else np.zeros((len(A), probes))
        if C is not None and beta:
            exact += beta * asarray(C).matvec(vectors)
        # The norms are taken as logarithms, so that they neither overflow nor underflow.
        log2_error = log2_norm(result.matvec(vectors) - exact)
        if log2_error == -math.inf:
            return 0.0
        return float(np.exp2(log2_error - log2_norm(exact)))
