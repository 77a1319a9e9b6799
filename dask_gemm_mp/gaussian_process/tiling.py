"""How tiles are made of a scikit-learn kernel, and the checks that they add up to its matrix.

A kernel has two forms. ``kernel(X)`` is the covariance of the training points, noise included, and
``kernel(A, B)`` is that between new points and those. Nothing ties a user's two forms together, or
to ``kernel.diag``. So tiles of ``kernel(X)`` come from the first form alone, except for
scikit-learn's own kernels, whose forms are known to differ only on the diagonal.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT
from sklearn.gaussian_process import kernels
from sklearn.gaussian_process.kernels import Kernel

from dask_gemm_mp.array.kernel_functions import snapshot
from dask_gemm_mp.tile.devices import Floats

_PLAIN = (
    kernels.DotProduct,
    kernels.ExpSineSquared,
    kernels.Matern,
    kernels.RationalQuadratic,
    kernels.RBF,
)
#: The side of the tiles that are checked, and of the blocks that give the diagonal.
_SIDE = 64
#: A user's kernel may tell the training set from a part of it, so it is called on all points if
#: there are at most this many. Otherwise it is called on half this many.
_MOST_WHOLE = 4096
#: Two values agree within this share of their scale, or this many roundings of a narrower dtype.
_SLACK, _ROUNDINGS = 1e-11, 16


class Untileable(Exception):
    """Tiles would not add up to the kernel's matrix. The message says why."""


@dataclass
class Portable:
    """``kernel(a, b)``, with a pickle that keeps the parameters even if the kernel's does not."""

    kernel: Kernel

    def __call__(self, a: Any, b: Any) -> Any:
        return self.kernel(a, b)

    def __reduce__(self) -> tuple[Any, ...]:
        parameters = {} if is_standard(self.kernel) else self.kernel.get_params()
        values = {name: x for name, x in parameters.items() if not isinstance(x, Kernel)}
        return _restore, (type(self), self.kernel, values)


class Signal(Portable):
    """The tiles of ``kernel(X)``, without the noise that each point has to itself."""

    def __call__(self, a: Any, b: Any) -> Any:
        return evaluate_between(self.kernel, a, b)


def _restore(kind: type[Portable], kernel: Kernel, values: dict[str, Any]) -> Portable:
    kernel.set_params(**values)
    return kind(kernel)


def is_standard(kernel: Kernel) -> bool:
    """Whether `kernel` is made of scikit-learn's own, and treats all points alike."""
    kind = type(kernel)  # A subclass may mean something else.
    if kind in (kernels.Sum, kernels.Product):
        return is_standard(kernel.k1) and is_standard(kernel.k2)
    if kind is kernels.Exponentiation:
        return is_standard(kernel.kernel)
    if kind is kernels.WhiteKernel:
        return np.size(kernel.noise_level) == 1
    if kind is kernels.ConstantKernel:
        return np.size(kernel.constant_value) == 1
    return kind in _PLAIN


def widen(kernel: Kernel, points: Any) -> Any:
    """Float32 points in float64, as `DotProduct` would round to theirs. Others stay as given."""
    if points.dtype.kind == "f" and is_standard(kernel):
        return points.astype(np.float64, copy=False)
    return points


def evaluate_between(kernel: Kernel, a: Any, b: Any) -> Any:
    """The block of ``kernel(X)`` whose rows are the points `a` and whose columns are `b`."""
    if is_standard(kernel):
        return kernel(a, b)
    if type(kernel) is kernels.Sum:
        return evaluate_between(kernel.k1, a, b) + evaluate_between(kernel.k2, a, b)
    if type(kernel) is kernels.Product:
        return evaluate_between(kernel.k1, a, b) * evaluate_between(kernel.k2, a, b)
    return kernel(np.concatenate([a, b]))[: len(a), len(a) :]


def split_levels(kernel: Kernel, count: int) -> tuple[Kernel, Any]:
    """`kernel` less its white terms with a fixed level for each of `count` points; their sum."""
    if type(kernel) is kernels.Sum:
        first, first_levels = split_levels(kernel.k1, count)
        second, second_levels = split_levels(kernel.k2, count)
        return first + second, first_levels + second_levels
    is_white = type(kernel) is kernels.WhiteKernel
    if is_white and np.shape(kernel.noise_level) == (count,) and not kernel.n_dims:
        return kernels.WhiteKernel(0.0, "fixed"), np.asarray(kernel.noise_level, np.float64)
    return kernel, 0.0


def split_noise(kernel: Kernel, points: Any) -> tuple[Signal, Floats, Floats]:
    """A copy of the kernel's signal, its variance at each point, and the noise of each point.

    Raises
    ------
    Untileable
        If the signal, as a worker gets it, and the noise do not add up to ``kernel(points)``.
    numpy.linalg.LinAlgError
        If the diagonal of that matrix is not finite.
    """
    with _trying():
        signal = copy.deepcopy(Signal(kernel))
        sent = snapshot(signal)[0]
        blocks = np.array_split(points.copy(), math.ceil(len(points) / _SIDE))
        totals = np.concatenate([kernel(block).diagonal() for block in blocks])
        variances = np.concatenate([sent(block, block).diagonal() for block in blocks])
    if not np.isfinite(totals).all():
        raise np.linalg.LinAlgError("the matrix holds NaN or inf")
    noise = np.maximum(totals.astype(np.float64) - variances, 0)
    _compare(variances + noise, totals, abs(totals))
    with _trying():
        _check_sample(kernel, sent, points, noise)
    return signal, variances, noise


def _check_sample(kernel: Kernel, sent: Any, points: Any, noise: Floats) -> None:
    """Compare a shuffled tile on the diagonal, and one beside it, with ``kernel(points)``."""
    rng, count = np.random.default_rng(0), len(points)
    if is_standard(kernel):
        size = min(count, 2 * _SIDE)
    else:
        size = count if count <= _MOST_WHOLE else _MOST_WHOLE // 2
    sample = np.sort(rng.choice(count, size, replace=False))
    points, noise = points[sample], noise[sample]
    whole = kernel(points.copy())
    units = np.sqrt(abs(whole.diagonal()))
    columns = rng.permutation(size)[: 2 * _SIDE]
    rows = columns[:_SIDE]
    tiles = sent(points[rows], points[columns]) + np.eye(len(rows), len(columns)) * noise[columns]
    _compare(tiles, whole[np.ix_(rows, columns)], np.outer(units[rows], units[columns]))
    _compare(tiles, whole.T[np.ix_(rows, columns)], np.outer(units[rows], units[columns]))
    if size < count:
        return
    # Noise may be at a few points only, so every entry of the diagonal is compared.
    blocks = np.array_split(points, math.ceil(size / _SIDE))
    variances = np.concatenate([sent(block, block).diagonal() for block in blocks])
    _compare(variances + noise, whole.diagonal(), units**2)


def check_cross(kernel: Kernel, new: Any, points: Any) -> None:
    """Raise `Untileable` unless tiles, as a worker makes them, match ``kernel(new, points)``."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(new))[:_SIDE]
    columns = rng.permutation(len(points))[:_SIDE]
    with _trying():
        sent = snapshot(Portable(kernel))[0]
        # Each of these two strips shows the kernel one of the whole sets.
        wide = kernel(new[rows], points.copy())[:, columns]
        tall = kernel(new.copy(), points[columns])[rows]
        tile = sent(new[rows], points[columns])
        mirrored = sent(points[columns], new[rows]).T
        for found in (tall, tile, mirrored):
            _compare(found, wide, abs(wide).max())


def check_dense_fits(reason: Untileable, shape: tuple[int, int], derivatives: int = 0) -> None:
    """Refuse a dense matrix that, with its derivatives and their copies, would fill the memory."""
    needed = 8 * math.prod(shape) * (3 + 2 * derivatives)
    if needed > MEMORY_LIMIT:
        raise MemoryError(
            f"tiles cannot express the kernel, as {reason}. Dense arrays of shape {shape} would "
            f"take {format_bytes(needed)}, and this process may use {format_bytes(MEMORY_LIMIT)}. "
            "Make each value depend on its two points alone, and give each point's noise as alpha"
        ) from reason


def _compare(found: Any, expected: Any, scale: Any) -> None:
    rounding = np.finfo(np.result_type(expected.dtype, np.float32)).eps
    slack = max(_SLACK, _ROUNDINGS * rounding) * scale
    with np.errstate(invalid="ignore"):
        agree = (abs(np.subtract(found, expected, dtype=np.float64)) <= slack) | (found == expected)
    if not (agree | (np.isnan(found) & np.isnan(expected))).all():
        raise Untileable(
            "its values for some points change with their order, with the other points, or in a "
            "pickled copy"
        )


@contextmanager
def _trying() -> Iterator[None]:
    """A kernel may need all of its points at once, or hold something that cannot be copied."""
    try:
        yield
    except (Untileable, MemoryError):
        raise
    except Exception as error:
        raise Untileable(f"a copy of it fails on some of the points: {error!r}") from error
