"""Copying a user's kernel at the call, and trying on a few points whether it suits tiles."""

from __future__ import annotations

import io
import pickle
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from dask.tokenize import tokenize

from dask_gemm_mp.devices import Floats, move
from dask_gemm_mp.kernels.loading import MOST_ROUNDING, real_values
from dask_gemm_mp.runtime.callers import caller_level

Kernel = Callable[..., Any]

#: A trial takes this many points more than half their dimension, so two sets have a covariance.
_FEW = 2
#: In however many dimensions, it takes at most this many.
_MOST = 128
#: The runs of that many points on which a kernel is tried for its eigenvalues.
_RUNS = 5


class _Copier(pickle.Unpickler):
    """Makes new classes for those of a script. cloudpickle would overwrite the user's own."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name != "_make_skeleton_class":
            return found
        return lambda *args: found(*args[:4], None, *args[5:])  # The fifth names the original.


def snapshot(kernel: Kernel) -> tuple[Kernel, str]:
    """A copy of `kernel` and of the variables that it reads, as a worker gets, and its token."""
    try:
        pickled = cloudpickle.dumps(kernel)
        return _Copier(io.BytesIO(pickled)).load(), tokenize(pickled)
    except Exception as error:
        warnings.warn(
            f"the kernel cannot be copied ({error}), so do not change it while the matrix is in "
            "use: tiles are made later, by the kernel as it is then",
            stacklevel=caller_level(),
        )
        return kernel, uuid.uuid4().hex


def _tried(kernel: Kernel, device: str, *points: Any) -> Floats | None:
    """The kernel's values, or None if it fails. It may work on the workers, or fail in a tile."""
    try:
        with np.errstate(all="ignore"):
            values = real_values(kernel(*(move(x.copy(), device) for x in points)))
    except Exception:
        return None
    fits = values.shape == (points[0].shape[0], points[-1].shape[0]) and values.size
    return values if fits else None


def device_for(kernel: Kernel, x: Any, y: Any) -> str:
    """Where to give the kernel points that came from a GPU: there, unless it only takes NumPy's."""
    few = x[:_FEW], y[:_FEW]
    on_host = _tried(kernel, "gpu", *few) is None and _tried(kernel, "cpu", *few) is not None
    return "cpu" if on_host else "gpu"


def warn_of_other_points(kernel: Kernel, device: str, x: Any, y: Any) -> None:
    """Warn if the values for the first few points change when later ones join them."""
    count = min(_FEW + np.prod(x.shape[1:], dtype=int) // 2, _MOST)
    firsts = [np.arange(min(count, (p.shape[0] + 1) // 2)) for p in (x, y)]
    # The sets grow by different numbers, as some kernels add noise to whatever is square.
    rows, cols = (
        np.union1d(first, np.linspace(p.shape[0] - 1, 0, count + extra).astype(int))
        for first, p, extra in zip(firsts, (x, y), (2, 1), strict=True)
    )
    alone = _tried(kernel, device, x[firsts[0]], y[firsts[1]])
    joined = _tried(kernel, device, x[rows], y[cols])
    if alone is None or joined is None or not (sizes := abs(joined[np.isfinite(joined)])).size:
        return
    both = np.stack([alone, joined[: len(alone), : alone.shape[1]]])
    # The largest values alone would hide a change in the others, which are often far smaller.
    slack = MOST_ROUNDING * (np.median(sizes) + MOST_ROUNDING * sizes.max())
    if (differ := ~np.isclose(both[0], both[1], MOST_ROUNDING, slack, equal_nan=True)).any():
        i, j = np.argwhere(differ)[0]
        warnings.warn(
            f"the kernel's values depend on the other points that it is given: entry ({i}, {j}) "
            f"is {both[0, i, j]:.3g} or {both[1, i, j]:.3g}, so the matrix depends on its chunks. "
            "Fix its scales beforehand, as with V= for seuclidean or VI= for mahalanobis",
            stacklevel=caller_level(),
        )


def roughness(kernel: Kernel, device: str, x: Any, nugget: Floats) -> float:
    """The typical small eigenvalue of a few runs of points, over their nugget; 1 if unknown."""
    count, found = min(x.shape[0], _MOST), []
    for start in np.linspace(0, x.shape[0] - count, _RUNS).astype(int):
        own = slice(start, start + count)
        values = _tried(lambda p: kernel(p, p), device, x[own])
        noise = np.broadcast_to(nugget, x.shape[0])[own]
        if values is None or not (np.isfinite(values).all() and noise.all()):
            return 1.0
        relative = np.linalg.eigvalsh(values / np.outer(np.sqrt(noise), np.sqrt(noise))).clip(0)
        found.append(np.mean((1 + relative) ** -2.0))
    return float(max(found) ** -0.5)


def warn_of_lost_noise(kernel: Kernel, device: str, x: Any, nugget: Floats) -> None:
    """Warn if ``kernel(x)`` has noise on its diagonal that ``kernel(x, x)`` and `nugget` lack."""
    few = x[:_FEW]
    if (noisy := _tried(kernel, device, few)) is None:
        return
    # One array goes in twice, as scikit-learn rounds distances in another way for a copy.
    if (plain := _tried(lambda p: kernel(p, p), device, few)) is None:
        return
    with np.errstate(invalid="ignore"):
        noises = (noisy - plain).diagonal()
    noise, given = noises.max(), nugget.reshape(-1)[:_FEW]
    if (noises > given * (1 + MOST_ROUNDING) + 2 * np.spacing(np.abs(noisy).max())).any():
        warnings.warn(
            f"kernel(x) has noise of {noise:.6g} on its diagonal, as from a WhiteKernel, but tiles "
            f"come from kernel(x, x), which has none. Give nugget={noise:.6g} to add it",
            stacklevel=caller_level(),
        )
