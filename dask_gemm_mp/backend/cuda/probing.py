"""Measuring tiles in a few launches: their norms, rounding errors and products with Ω."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.interface import Trial
from dask_gemm_mp.backend.method import Step
from dask_gemm_mp.backend.sums import Sums
from dask_gemm_mp.tile import AnyTile, Tile, gpu, scaling
from dask_gemm_mp.tile.devices import Array, library, move
from dask_gemm_mp.tile.formats import STORED


def probe_products(step: Step, omega: Array, scales: tuple[int, int]) -> Array:
    """See `Backend.probe_products`. It reads each tile once."""
    (a, b, mask), xp, count = step, library(), omega.shape[1]
    rows, inner, cols = a.region.rows, a.region.cols.sizes, b.region.cols
    with meter.timed("check", "updates"):
        probed = xp.zeros((len(inner), len(cols.tiles), max(inner), count))
        _add(
            scales[1],
            [
                (probed[k, c, : inner[k]], [(b.tile((k, c)), omega[cols.packed(c)])])
                for k, c in np.argwhere(mask.any(0)).tolist()
            ],
        )
        # For each inner tile, this sums B(l,j)·Ω(j) over the columns j that each tile row needs.
        needs = move(np.ascontiguousarray(mask.swapaxes(0, 1), np.float64))
        summed = needs @ probed.reshape(*probed.shape[:2], -1)
        summed = summed.reshape(len(inner), len(mask), -1, count)
        out = xp.zeros((rows.length, count))
        used = [np.flatnonzero(row.any(1)).tolist() for row in mask]
        _add(
            scales[0],
            [
                (out[rows.packed(r)], [(a.tile((r, k)), summed[k, r, : inner[k]]) for k in ks])
                for r, ks in enumerate(used)
            ],
        )
    return out


def _add(scale: int, probes: Sequence[tuple[Array, Sequence[tuple[AnyTile, Array]]]]) -> None:
    """For each ``(out, products)``, add Σ tile @ vectors / 2**scale to `out`."""
    dense = []
    for out, products in probes:
        dense.append((out, [(t.term(scale), x) for t, x in products if isinstance(t, Tile)]))
        for tile, x in products:
            if not isinstance(tile, Tile):
                out += tile.apply(x, scale)
    gpu.add_products(dense)


def probe_sums(sums: Sums, omega: Array, scale: int) -> Array:
    """See `Backend.probe_sums`."""
    region = sums.region
    products: list[list[tuple[gpu.Term, Array]]] = [[] for _ in region.rows.tiles]
    for (r, c), _ in region:
        vectors, mirrored = omega[region.cols.packed(c)], sums.symmetric and r == c
        products[r] += [(t.term(scale, mirrored=mirrored), vectors) for t in sums.terms((r, c))]
    with meter.timed("check", "updates"):
        out = library().zeros((region.shape[0], omega.shape[1]))
        gpu.add_products([(out[region.rows.packed(r)], row) for r, row in enumerate(products)])
    return out


def log2_norms(tiles: Sequence[AnyTile]) -> list[float]:
    """See `Backend.log2_norms`. One launch measures all dense tiles."""
    found = iter(gpu.log2_norms([[t.term(t.exponent)] for t in tiles if isinstance(t, Tile)]))
    return [next(found) + t.exponent if isinstance(t, Tile) else t.log2_norm() for t in tiles]


def try_formats(trials: list[Trial], dtype: np.dtype[Any]) -> Iterator[tuple[Trial, list[float]]]:
    """See `Backend.try_formats`. It takes one format at a time, which bounds the memory."""
    xp, order, found = library("gpu"), [], []
    for fmt in STORED:
        own = [trial for trial in trials if trial[2] is fmt]
        tiles = [tile for _, tile, _ in own]
        stored = scaling.convert_all([(t, fmt, xp.empty_like(t.data, fmt.carrier)) for t in tiles])
        values = [Tile.of(xp.empty_like(tile.data, dtype)) for tile in tiles]
        pairs = zip(values, stored, strict=True)
        gpu.write([gpu.Target(v.data, v.format, [tile.term()]) for v, tile in pairs])
        sums = [[v.term(t.top), t.term(t.top, -1.0)] for v, t in zip(values, tiles, strict=True)]
        found += gpu.squares([part for terms in sums for part in (terms, terms[:1])])
        order += own
    return zip(order, np.reshape(gpu.log2_roots(found), (-1, 2)).tolist(), strict=True)
