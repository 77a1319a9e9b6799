"""Measuring tiles on the CPU: their norms, their rounding errors and their products with Ω."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.interface import Trial
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import DenseTile, parallel, scaling
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array
from dask_gemm_mp.tile.host_kernels import add_products, is_bulk
from dask_gemm_mp.tile.memory import temporary


def probe_products(step: Step, omega: Array, scales: tuple[int, int]) -> Array:
    """See `Backend.probe_products`. It reads each tile once."""
    a, b, mask = step
    a_scale, b_scale = scales
    rows, cols = a.region.rows, b.region.cols
    count = omega.shape[1]
    out = np.zeros((rows.length, count))
    bulk = is_bulk(max(math.prod(a.region.shape), math.prod(b.region.shape)), count)
    # summed[k][r] is Σ B(k,c)·Ω(c), over the tile columns c that tile row r needs.
    summed: dict[int, list[Array]] = {}
    # Low-rank tiles read and write vectors fastest by columns.
    omega_parts = [np.asfortranarray(omega[cols.packed(c)]) for c in range(mask.shape[2])]

    def probe_b(k: int) -> None:
        with meter.timed("check", "updates"):
            used = np.flatnonzero(mask[:, k].any(0))
            shape = count, b.region.rows.sizes[k]
            probed = temporary("probed", out, float, (len(used), *shape))
            probed[...] = 0
            for place, c in zip(probed, used.tolist(), strict=True):
                add_products(place.T, [(b.tile((k, c)), omega_parts[c])], b_scale, bulk)
            # Tile rows that need the same tile columns share one sum.
            needs = mask[:, k][:, used]
            patterns = {row.tobytes(): row for row in needs}
            sums = np.array([*patterns.values()], float) @ probed.reshape(len(used), -1)
            by_pattern = {key: x.reshape(shape).T for key, x in zip(patterns, sums, strict=True)}
            summed[k] = [by_pattern[row.tobytes()] for row in needs]

    def probe_a(r: int) -> None:
        with meter.timed("check", "updates"):
            used = np.flatnonzero(mask[r].any(1)).tolist()
            products = [(a.tile((r, k)), summed[k][r]) for k in used]
            add_products(out[rows.packed(r)], products, a_scale, bulk)

    nbytes = a.nbytes + b.nbytes
    used_inner = np.flatnonzero(mask.any((0, 2))).tolist()
    parallel.each(probe_b, used_inner, entries=nbytes)
    parallel.each(probe_a, range(len(mask)), entries=nbytes)
    return out


def probe_sums(sums: Sums, omega: Array, scale: int) -> Array:
    """See `Backend.probe_sums`."""
    region = sums.region
    bulk = is_bulk(math.prod(region.shape), omega.shape[1])
    out = np.zeros((region.shape[0], omega.shape[1]))

    def add_row(r: int) -> None:
        with meter.timed("check", "updates"):
            for c in range(region.numblocks[1]):
                rows, cols = region.packed((r, c))
                for tile in sums.terms((r, c)):
                    if sums.symmetric and r == c:  # syrk has left out its lower triangle.
                        tile = tile.mirrored()
                    out[rows] += tile.apply(omega[cols], scale, bulk=bulk)

    parallel.each(add_row, range(region.numblocks[0]), math.prod(region.shape))
    return out


def try_formats(trials: list[Trial], dtype: np.dtype[Any]) -> Iterator[tuple[Trial, list[float]]]:
    """See `Backend.try_formats`."""
    for tile, trials_of_tile in itertools.groupby(trials, operator.itemgetter(1)):
        exact = tile.values(np.float64, tile.top)
        for trial in trials_of_tile:
            _, _, fmt = trial
            stored = DenseTile.of(scaling.convert(tile, fmt).values(dtype))
            values = stored.values(np.float64, tile.top)
            yield trial, [log2_norm(values - exact), log2_norm(values)]
