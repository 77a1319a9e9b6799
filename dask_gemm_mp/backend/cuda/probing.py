"""Measuring tiles in a few launches: their norms, rounding errors and products with Ω."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.interface import Trial
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import DenseTile, gpu, gpu_kernels, scaling
from dask_gemm_mp.tile.devices import Array, library, move
from dask_gemm_mp.tile.formats import FLOATS, Format


def probe_products(step: Step, omega: Array, scales: tuple[int, int]) -> Array:
    """See `Backend.probe_products`. It reads each tile once."""
    a, b, mask = step
    a_scale, b_scale = scales
    xp = library()
    count = omega.shape[1]
    rows, cols = a.region.rows, b.region.cols
    depths = a.region.cols.sizes
    with meter.timed("check", "updates"):
        # probed[k, c] is B(k,c)·Ω(c), padded with zeros to the deepest inner tile.
        probed = xp.zeros((len(depths), len(cols.tiles), max(depths), count))
        b_probes = [
            (probed[k, c, : depths[k]], [(b.tile((k, c)), omega[cols.packed(c)])])
            for k, c in np.argwhere(mask.any(0)).tolist()
        ]
        gpu_kernels.apply(b_probes, b_scale)

        # summed[k, r] is Σ B(k,c)·Ω(c), over the tile columns c that tile row r needs.
        needs = move(np.ascontiguousarray(mask.swapaxes(0, 1), np.float64))
        summed = needs @ probed.reshape(*probed.shape[:2], -1)
        summed = summed.reshape(len(depths), len(mask), -1, count)

        out: Array = xp.zeros((rows.length, count))
        a_probes = []
        for r, row_mask in enumerate(mask):
            used = np.flatnonzero(row_mask.any(1)).tolist()
            products = [(a.tile((r, k)), summed[k, r, : depths[k]]) for k in used]
            a_probes.append((out[rows.packed(r)], products))
        gpu_kernels.apply(a_probes, a_scale)
    return out


def probe_sums(sums: Sums, omega: Array, scale: int) -> Array:
    """See `Backend.probe_sums`."""
    region = sums.region
    products: list[list[tuple[gpu.Term, Array]]] = [[] for _ in region.rows.tiles]
    for (r, c), _ in region:
        vectors = omega[region.cols.packed(c)]
        mirrored = sums.symmetric and r == c
        products[r] += [(t.term(scale, mirrored=mirrored), vectors) for t in sums.terms((r, c))]
    with meter.timed("check", "updates"):
        out: Array = library().zeros((region.shape[0], omega.shape[1]))
        gpu.add_products([(out[region.rows.packed(r)], row) for r, row in enumerate(products)])
    return out


def try_formats(trials: list[Trial], dtype: np.dtype[Any]) -> Iterator[tuple[Trial, list[float]]]:
    """See `Backend.try_formats`. It takes one format at a time, which bounds the memory."""
    ordered = []
    squares = []
    for fmt in FLOATS:
        trials_of_format = [trial for trial in trials if trial[2] is fmt]
        ordered += trials_of_format
        squares += _sum_trial_squares([tile for _, tile, _ in trials_of_format], fmt, dtype)
    norms = np.reshape(gpu.log2_roots(squares), (-1, 2)).tolist()
    return zip(ordered, norms, strict=True)


def _sum_trial_squares(tiles: list[DenseTile], fmt: Format, dtype: np.dtype[Any]) -> list[Array]:
    """Round `tiles` to `fmt`, and queue the sums of squares of each one's error and values."""
    xp = library("gpu")
    stored = scaling.convert_all([(t, fmt, xp.empty_like(t.data, fmt.carrier)) for t in tiles])
    read_back = [DenseTile.of(xp.empty_like(tile.data, dtype)) for tile in tiles]
    pairs = zip(read_back, stored, strict=True)
    gpu.write([gpu.Target(out.data, out.format, [tile.term()]) for out, tile in pairs])
    sums = []
    for rounded, exact in zip(read_back, tiles, strict=True):
        values = rounded.term(exact.top)
        sums.append([values, exact.term(exact.top, weight=-1.0)])
        sums.append([values])
    return gpu.squares(sums)
