"""The gradient of a log-likelihood, in one pass over the kernel's tiles, none of which is kept.

With K = LLᵀ, w = K⁻¹y, and D the derivative of K by one parameter, it is (wᵀDw − tr(K⁻¹D)) / 2.
The trace is that of L⁻¹DL⁻ᵀ, whose large entries join points that are close. So the points are
dealt out in turn to some colours, and each colour has a probe u with random signs on its own points
and zeros elsewhere. The sum of zᵀDz over z = L⁻ᵀu is then the trace, but for terms of random sign
between points of one colour, which lie apart. A second set of signs measures that error.
"""

from __future__ import annotations

import itertools
import math
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

from dask_gemm_mp.backend.threads import share_cores
from dask_gemm_mp.gaussian_process.covariance import Covariance
from dask_gemm_mp.gaussian_process.derivatives import derived
from dask_gemm_mp.gaussian_process.tiling import Signal
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile.devices import Floats

#: The colours that a fit starts with.
COLOURS = 32
#: The kernel is derived on tiles of this side, whose temporary arrays stay in the cache.
_TILE = 256
#: Points form up to this many groups, or more on many cores. Each pair of groups is a task.
_GROUPS = 12
#: The information of more targets than this is estimated from as many random sums of them.
_MOST_TARGETS = 4


class Slope(NamedTuple):
    """The shape of a log-likelihood around one theta."""

    gradient: Floats
    #: The covariance of the error that the probes leave in the gradient.
    scatter: Floats
    #: The average information (Dᵢw)ᵀK⁻¹(Dⱼw) / 2, which is near minus the Hessian at an optimum.
    information: Floats
    #: How alike neighbours in L⁻¹y are, in standard deviations of what the model expects.
    structure: float


def slope(covariance: Covariance, white: Floats, colours: int) -> Slope:
    """The slope for the targets L·`white`. The probes are the same at every call."""
    factor, (n, targets), rng = covariance.factor, white.shape, np.random.default_rng(0)
    signs, known = rng.choice([-1.0, 1.0], (n, 2)), white
    if targets > _MOST_TARGETS:
        mix = rng.choice([-1.0, 1.0], (targets, _MOST_TARGETS)) / math.sqrt(_MOST_TARGETS)
        known = np.hstack([white @ mix, white])
    kept, colours = min(targets, _MOST_TARGETS), min(colours, n)
    rows, width = factor.L.chunks[0], known.shape[1] + 2 * colours
    seeds = da.from_array(np.column_stack([np.arange(n) % colours, signs, known]), (rows, -1))
    probes = seeds.map_blocks(_with_probes, colours, chunks=(rows, (width,)), meta=white[:0, :0])
    forms, products = _forms(covariance, factor.solve_triangular(probes, trans=True), kept)
    fit, first, second = np.split(forms[:, known.shape[1] - targets :], [targets, -colours], axis=1)
    errors = targets * (first - second) / 4
    if not np.isfinite(forms).all():
        raise ValueError(f"the derivatives of {covariance.signal.kernel} hold NaN or inf")
    products = factor.solve_triangular(products.reshape(n, -1)).reshape(n * kept, -1)
    gradient = fit.sum(1) / 2 - targets * (first + second).sum(1) / 4
    alike = np.vdot(white[1:], white[:-1]) * math.sqrt(white.size) / (np.vdot(white, white) or 1)
    return Slope(gradient, errors @ errors.T, products.T @ products / 2, float(alike))


def _with_probes(seeds: Floats, colours: int) -> Floats:
    """From rows of a colour, two signs and some values: those values, and both sets of probes."""
    own = seeds[:, :1] == np.arange(colours)
    return np.hstack([seeds[:, 3:], own * seeds[:, 1:2], own * seeds[:, 2:3]])


def _forms(covariance: Covariance, vectors: da.Array, kept: int) -> tuple[Floats, Floats]:
    """vᵀDv by parameter and column v, and Dv by row, the first `kept` columns and parameter."""
    workers, rows = find_workers(), vectors.chunks[0]
    count = max(_GROUPS, 2 * math.isqrt(workers.machine.workers * workers.machine.threads))
    step = max(math.ceil(len(rows) / count), math.ceil(2 * _TILE / rows[0]))
    sizes = tuple(sum(rows[k : k + step]) for k in range(0, len(rows), step))
    spans = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    parts = vectors.rechunk((sizes, -1)).to_delayed(optimize_graph=False).ravel()
    groups = [(_held(covariance.points[s]), part) for s, part in zip(spans, parts, strict=True)]
    signal, size = _held(covariance.signal), covariance.signal.kernel.n_dims
    pairs = list(itertools.combinations_with_replacement(range(len(spans)), 2))
    task = partial(dask.delayed(_pair), signal, size, kept, workers.concurrent)
    tasks = [task(*groups[i], *groups[j]) if i < j else task(*groups[i]) for i, j in pairs]
    forms, products = np.zeros((size, vectors.shape[1])), np.zeros((len(vectors), kept, size))
    for (i, j), (own, left, right) in zip(pairs, dask.compute(*tasks), strict=True):
        forms += own
        products[spans[i]] += left
        products[spans[j]] += right
    return forms, products


def _held(value: Any) -> Any:
    """`value` under a key of its own, so that the graph holds it once."""
    return dask.delayed(value, traverse=False)


def _pair(
    signal: Signal, size: int, kept: int, sharers: int, a: Any, u: Floats, *other: Any
) -> tuple[Floats, Floats, Floats]:
    """The part of `_forms` from the points `a` with those of `other`, or with themselves."""
    kernel = signal.kernel
    b, v = other or (a, u)
    forms = np.zeros((size, u.shape[1]))
    left, right = np.zeros((len(a), kept, size)), np.zeros((len(b), kept, size))
    with share_cores(sharers), np.errstate(all="ignore"):
        for i in range(0, len(a), _TILE):
            for j in range(0 if other else i, len(b), _TILE):
                rows, cols = slice(i, i + _TILE), slice(j, j + _TILE)
                mirrored = bool(other) or i < j
                for k, d in enumerate(derived(kernel, a[rows], b[cols] if mirrored else None)[1]):
                    if np.ndim(d) == 0 and d == 0:
                        continue
                    d = np.ascontiguousarray(np.broadcast_to(d, (len(a[rows]), len(b[cols]))))
                    product = d @ v[cols]
                    forms[k] += (1 + mirrored) * np.einsum("ij,ij->j", u[rows], product)
                    left[rows, :, k] += product[:, :kept]
                    if mirrored:
                        right[cols, :, k] += d.T @ u[rows, :kept]
    return forms, left, right
