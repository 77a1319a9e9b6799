"""How tiles are made of a scikit-learn kernel, and the checks that they add up to its matrix.

A kernel has two forms. ``kernel(X)`` is the covariance of the training points, noise included.
``kernel(A, B)`` is the covariance between new points and training points. The two forms of a
user's kernel need not agree with each other, or with ``kernel.diag``. So tiles of ``kernel(X)``
come from the first form alone. The exception is scikit-learn's own kernels, whose forms are known
to differ only on the diagonal.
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
from dask_gemm_mp.gaussian_process.matern import Matern
from dask_gemm_mp.tile.bits import strips
from dask_gemm_mp.tile.devices import Floats

_STANDARD_KERNELS = (
    kernels.DotProduct,
    kernels.ExpSineSquared,
    kernels.Matern,
    kernels.RationalQuadratic,
    kernels.RBF,
)
#: The side of the tiles that are checked, and of the blocks that give the diagonal.
_CHECK_SIDE = 64
#: A user's kernel may tell the training set from a part of it, so it is called on all points if
#: there are at most this many. Otherwise it is called on half this many.
_MOST_WHOLE = 4096
#: Two values agree if they differ by at most this share of their scale.
_RELATIVE_SLACK = 1e-11
#: In a dtype narrower than float64, they may differ by this many roundings.
_ROUNDINGS = 16


class Untileable(Exception):
    """Tiles would not add up to the kernel's matrix. The message says why."""


@dataclass
class PortableKernel:
    """``kernel(a, b)``, with a pickle that keeps the parameters even if the kernel's does not."""

    kernel: Kernel

    def __call__(self, a: Any, b: Any) -> Any:
        return self.kernel(a, b)

    def __reduce__(self) -> tuple[Any, ...]:
        parameters = {} if is_standard(self.kernel) else self.kernel.get_params()
        values = {name: x for name, x in parameters.items() if not isinstance(x, Kernel)}
        return _restore, (type(self), self.kernel, values)


class Signal(PortableKernel):
    """The tiles of ``kernel(X)``, without the noise that each point has to itself."""

    def __call__(self, a: Any, b: Any) -> Any:
        return evaluate_between(self.kernel, a, b)


def _restore(kind: type[PortableKernel], kernel: Kernel, values: dict[str, Any]) -> PortableKernel:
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
    return kind in _STANDARD_KERNELS


def widen(kernel: Kernel, points: Any) -> Any:
    """Convert float points to float64 for scikit-learn's kernels. Other points stay as given.

    Otherwise `DotProduct` would round its values to the dtype of the points.
    """
    if points.dtype.kind == "f" and is_standard(kernel):
        return points.astype(np.float64, copy=False)
    return points


def evaluate_between(kernel: Kernel, a: Any, b: Any) -> Any:
    """The block of ``kernel(X)`` whose rows are the points `a` and whose columns are `b`."""
    if is_standard(kernel):
        out = np.empty((len(a), len(b)))
        for rows in strips(out):
            out[rows] = _evaluate_standard(kernel, a[rows], b)
        return out
    if type(kernel) is kernels.Sum:
        return evaluate_between(kernel.k1, a, b) + evaluate_between(kernel.k2, a, b)
    if type(kernel) is kernels.Product:
        return evaluate_between(kernel.k1, a, b) * evaluate_between(kernel.k2, a, b)
    return kernel(np.concatenate([a, b]))[: len(a), len(a) :]


def _evaluate_standard(kernel: Kernel, a: Any, b: Any) -> Any:
    """``kernel(a, b)``, where a number stands for a constant block. scikit-learn would fill one."""
    kind = type(kernel)
    if kind is kernels.Sum:
        return _evaluate_standard(kernel.k1, a, b) + _evaluate_standard(kernel.k2, a, b)
    if kind is kernels.Product:
        return _evaluate_standard(kernel.k1, a, b) * _evaluate_standard(kernel.k2, a, b)
    if kind is kernels.ConstantKernel:
        return kernel.constant_value
    if kind is kernels.WhiteKernel:
        return 0.0
    matern = Matern.of(kernel, a)
    return kernel(a, b) if matern is None else matern.values(a, b)


def split_levels(kernel: Kernel, count: int) -> tuple[Kernel, Any]:
    """Take out the white terms that have a fixed noise level for each of `count` points.

    Return the rest of the kernel, and the sum of those levels.
    """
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
    with _catch_kernel_errors():
        signal = copy.deepcopy(Signal(kernel))
        worker_copy = snapshot(signal)[0]
        blocks = _split_blocks(points.copy())
        totals = np.concatenate([kernel(block).diagonal() for block in blocks])
        variances = np.concatenate([worker_copy(block, block).diagonal() for block in blocks])
    if not np.isfinite(totals).all():
        raise np.linalg.LinAlgError("the matrix holds NaN or inf")
    noise = np.maximum(totals.astype(np.float64) - variances, 0)
    _compare(variances + noise, totals, abs(totals))
    with _catch_kernel_errors():
        _check_sample(kernel, worker_copy, points, noise)
    return signal, variances, noise


def _split_blocks(points: Any) -> list[Any]:
    return np.array_split(points, math.ceil(len(points) / _CHECK_SIDE))


def _check_sample(kernel: Kernel, worker_copy: Any, points: Any, noise: Floats) -> None:
    """Compare a shuffled tile on the diagonal, and one beside it, with ``kernel(points)``."""
    rng = np.random.default_rng(0)
    count = len(points)
    if is_standard(kernel):
        size = min(count, 2 * _CHECK_SIDE)
    elif count <= _MOST_WHOLE:
        size = count
    else:
        size = _MOST_WHOLE // 2
    sample = np.sort(rng.choice(count, size, replace=False))
    points = points[sample]
    noise = noise[sample]
    whole = kernel(points.copy())
    deviations = np.sqrt(abs(whole.diagonal()))
    columns = rng.permutation(size)[: 2 * _CHECK_SIDE]
    rows = columns[:_CHECK_SIDE]
    diagonal_noise = np.eye(len(rows), len(columns)) * noise[columns]
    tiles = worker_copy(points[rows], points[columns]) + diagonal_noise
    scale = np.outer(deviations[rows], deviations[columns])
    # Only one triangle is ever computed, so the tiles must match both.
    _compare(tiles, whole[np.ix_(rows, columns)], scale)
    _compare(tiles, whole.T[np.ix_(rows, columns)], scale)
    if size < count:
        return
    # Noise may be at a few points only, so every entry of the diagonal is compared.
    blocks = _split_blocks(points)
    variances = np.concatenate([worker_copy(block, block).diagonal() for block in blocks])
    _compare(variances + noise, whole.diagonal(), deviations**2)


def check_cross(kernel: Kernel, new: Any, points: Any) -> None:
    """Raise `Untileable` unless tiles, as a worker makes them, match ``kernel(new, points)``."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(len(new))[:_CHECK_SIDE]
    columns = rng.permutation(len(points))[:_CHECK_SIDE]
    with _catch_kernel_errors():
        worker_copy = snapshot(PortableKernel(kernel))[0]
        # Each of these two strips shows the kernel one of the whole sets.
        wide = kernel(new[rows], points.copy())[:, columns]
        tall = kernel(new.copy(), points[columns])[rows]
        tile = worker_copy(new[rows], points[columns])
        mirrored = worker_copy(points[columns], new[rows]).T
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
    slack = max(_RELATIVE_SLACK, _ROUNDINGS * rounding) * scale
    with np.errstate(invalid="ignore"):
        is_close = abs(np.subtract(found, expected, dtype=np.float64)) <= slack
    # Infinities and NaN have no difference to measure.
    is_same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    if not (is_close | is_same).all():
        raise Untileable(
            "its values for some points change with their order, with the other points, or in a "
            "pickled copy"
        )


@contextmanager
def _catch_kernel_errors() -> Iterator[None]:
    """Raise a kernel's own errors as `Untileable`.

    A kernel may need all of its points at once, or hold something that cannot be copied.
    """
    try:
        yield
    except (Untileable, MemoryError):
        raise
    except Exception as error:
        raise Untileable(f"a copy of it fails on some of the points: {error!r}") from error
