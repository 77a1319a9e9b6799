"""The gradient of a log-likelihood, in one pass over the kernel's tiles, none of which is kept.

Let K = LLᵀ, w = K⁻¹y, and D be the derivative of K by one parameter. The gradient's entry for that
parameter is (wᵀDw − tr(K⁻¹D)) / 2.

The trace equals that of L⁻¹DL⁻ᵀ, whose large entries join points that are close. It is estimated
by probing. Point i gets the colour i mod c, so points of one colour lie apart. Each colour has a
probe u, with random signs on its own points and zeros elsewhere. The sum of zᵀDz over all z = L⁻ᵀu
is then the trace, plus small terms of random sign between points of one colour. A second set of
probes, with other signs, measures that error.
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
from dask_gemm_mp.gaussian_process.derivatives import differentiate
from dask_gemm_mp.gaussian_process.tiling import Signal
from dask_gemm_mp.runtime.workers import find_workers
from dask_gemm_mp.tile.devices import Floats

#: A fit starts with this many colours.
COLOURS = 32
#: The kernel is differentiated on tiles of this side, whose temporary arrays stay in the cache.
_TILE = 256
#: The points form up to this many groups, or more on many cores. Each pair of groups is a task.
_GROUPS = 12
#: With more targets than this, the information is estimated from this many random sums of them.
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


def estimate_slope(covariance: Covariance, white: Floats, colours: int) -> Slope:
    """The slope for the targets y, given `white` = L⁻¹y. The probes are the same at every call."""
    factor = covariance.factor
    n, n_targets = white.shape
    colours = min(colours, n)
    rng = np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], (n, 2))

    # The first `n_leading` columns give the information. They are the targets, or sums of them.
    n_leading = min(n_targets, _MOST_TARGETS)
    columns = white
    if n_targets > _MOST_TARGETS:
        mix = rng.choice([-1.0, 1.0], (n_targets, _MOST_TARGETS)) / math.sqrt(_MOST_TARGETS)
        columns = np.hstack([white @ mix, white])

    # One solve turns each target into its w, and each probe u into its z.
    right_sides = _append_probes(columns, signs, colours, row_chunks=factor.L.chunks[0])
    vectors = factor.solve_triangular(right_sides, trans=True)
    forms, products = _compute_forms(covariance, vectors, n_leading)
    if not np.isfinite(forms).all():
        raise ValueError(f"the derivatives of {covariance.signal.kernel} hold NaN or inf")

    probes_start = columns.shape[1]
    of_targets = forms[:, probes_start - n_targets : probes_start]
    of_first_probes = forms[:, probes_start : probes_start + colours]
    of_second_probes = forms[:, probes_start + colours :]
    # The trace is the mean of its two estimates, and counts once for each target.
    gradient = of_targets.sum(1) / 2 - n_targets * (of_first_probes + of_second_probes).sum(1) / 4
    errors = n_targets * (of_first_probes - of_second_probes) / 4
    whitened = factor.solve_triangular(products.reshape(n, -1)).reshape(n * n_leading, -1)
    return Slope(
        gradient=gradient,
        scatter=errors @ errors.T,
        information=whitened.T @ whitened / 2,
        structure=_correlate_neighbours(white),
    )


def _correlate_neighbours(white: Floats) -> float:
    """The correlation of successive rows, in units of 1/√size, which is its spread for noise."""
    squares = np.vdot(white, white)
    if squares == 0:
        return 0.0
    return float(np.vdot(white[1:], white[:-1]) * math.sqrt(white.size) / squares)


def _append_probes(
    columns: Floats, signs: Floats, colours: int, row_chunks: tuple[int, ...]
) -> da.Array:
    """`columns` and then both sets of probes. Tasks make the probes, so the graph stays small."""
    colour_of_point = np.arange(len(columns)) % colours
    compact = da.from_array(np.column_stack([colour_of_point, signs, columns]), (row_chunks, -1))
    chunks = row_chunks, (columns.shape[1] + 2 * colours,)
    expanded: da.Array = compact.map_blocks(_expand, colours, chunks=chunks, meta=columns[:0, :0])
    return expanded


def _expand(compact: Floats, colours: int) -> Floats:
    """Turn rows of (colour, sign, sign, values...) into (values..., probes..., probes...)."""
    is_own_colour = compact[:, :1] == np.arange(colours)
    first_probes = is_own_colour * compact[:, 1:2]
    second_probes = is_own_colour * compact[:, 2:3]
    return np.hstack([compact[:, 3:], first_probes, second_probes])


def _compute_forms(
    covariance: Covariance, vectors: da.Array, n_leading: int
) -> tuple[Floats, Floats]:
    """vᵀDv for every column v of `vectors`, and Dv for the first `n_leading` columns.

    The first result has the axes (parameter, column), and the second (row, column, parameter).
    """
    workers = find_workers()
    sizes = _size_groups(vectors.chunks[0], workers.machine.workers * workers.machine.threads)
    edges = [0, *itertools.accumulate(sizes)]
    spans = [slice(start, stop) for start, stop in itertools.pairwise(edges)]
    points = [_hold_once(covariance.points[span]) for span in spans]
    parts = vectors.rechunk((sizes, -1)).to_delayed(optimize_graph=False).ravel()

    signal = _hold_once(covariance.signal)
    make_task = partial(dask.delayed(_multiply_pair), signal, n_leading, workers.concurrent)
    pairs = list(itertools.combinations_with_replacement(range(len(spans)), 2))
    tasks = []
    for i, j in pairs:
        if i == j:
            tasks.append(make_task(points[i], parts[i]))
        else:
            tasks.append(make_task(points[i], parts[i], points[j], parts[j]))

    n_parameters = covariance.signal.kernel.n_dims
    forms = np.zeros((n_parameters, vectors.shape[1]))
    products = np.zeros((len(vectors), n_leading, n_parameters))
    for (i, j), (pair_forms, left, right) in zip(pairs, dask.compute(*tasks), strict=True):
        forms += pair_forms
        products[spans[i]] += left
        products[spans[j]] += right
    return forms, products


def _size_groups(row_chunks: tuple[int, ...], threads: int) -> tuple[int, ...]:
    """The number of points in each group. A group is whole chunks, and at least two tiles."""
    most_groups = max(_GROUPS, 2 * math.isqrt(threads))
    step = max(math.ceil(len(row_chunks) / most_groups), math.ceil(2 * _TILE / row_chunks[0]))
    return tuple(sum(row_chunks[k : k + step]) for k in range(0, len(row_chunks), step))


def _hold_once(value: Any) -> Any:
    """`value` under a key of its own, so that the graph holds it once."""
    return dask.delayed(value, traverse=False)


def _multiply_pair(
    signal: Signal,
    n_leading: int,
    concurrent_tasks: int,
    a: Any,
    u: Floats,
    b: Any = None,
    v: Any = None,
) -> tuple[Floats, Floats, Floats]:
    """What the block of D between the points `a` and `b`, and its mirror, add to `_compute_forms`.

    `u` and `v` are the rows of the vectors at those points. Without `b` and `v`, the block is the
    diagonal one of `a`. The results are the forms, and the products at `a` and at `b`.
    """
    kernel = signal.kernel
    is_diagonal = b is None
    if is_diagonal:
        b = a
        v = u
    n_parameters = kernel.n_dims
    forms = np.zeros((n_parameters, u.shape[1]))
    left = np.zeros((len(a), n_leading, n_parameters))
    right = np.zeros((len(b), n_leading, n_parameters))
    with share_cores(concurrent_tasks), np.errstate(all="ignore"):
        for i in range(0, len(a), _TILE):
            rows = slice(i, i + _TILE)
            for j in range(i if is_diagonal else 0, len(b), _TILE):
                cols = slice(j, j + _TILE)
                # D is symmetric, so a tile off the diagonal also stands for its mirror.
                has_mirror = not is_diagonal or i < j
                copies = 2 if has_mirror else 1
                shape = len(a[rows]), len(b[cols])
                _, derivatives = differentiate(kernel, a[rows], b[cols] if has_mirror else None)
                for k, d in enumerate(derivatives):
                    if np.ndim(d) == 0 and d == 0:
                        continue
                    d = np.ascontiguousarray(np.broadcast_to(d, shape))
                    product = d @ v[cols]
                    forms[k] += copies * np.einsum("ij,ij->j", u[rows], product)
                    left[rows, :, k] += product[:, :n_leading]
                    if has_mirror:
                        right[cols, :, k] += d.T @ u[rows, :n_leading]
    return forms, left, right
