"""The GPU's `Kernels`. They describe tiles as the rows of the tables that `gpu` launches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from dask_gemm_mp.tile import gpu, scaling
from dask_gemm_mp.tile.dense import DenseTile, Extent
from dask_gemm_mp.tile.devices import Array, library_of
from dask_gemm_mp.tile.formats import FLOAT64, Format
from dask_gemm_mp.tile.kernels import Conversion, Row
from dask_gemm_mp.tile.protocol import Tile

FACTOR_ORDER = "K"


def convert(jobs: Iterable[Conversion]) -> list[DenseTile]:
    """See `BatchKernels.convert`. One launch measures the tiles, and another writes them."""
    jobs = list(jobs)
    extents([t for t, fmt, _ in jobs if fmt not in (t.format, FLOAT64) and not t.known_extent])
    targets = []
    tiles = []
    for tile, fmt, out in jobs:
        exponent, flush, limit = scaling.choose_rounding(tile, fmt)
        targets.append(gpu.Target(out, fmt, [tile.term(exponent)], flush, limit))
        tiles.append(scaling.wrap_data(tile, fmt, out, exponent))
    gpu.write(targets)
    return tiles


def write(
    tile: DenseTile,
    out: Array,
    fmt: Format,
    exponent: int,
    flush: float = 0.0,
    limit: float = math.inf,
) -> None:
    """See `Kernels.write`."""
    gpu.write([gpu.Target(out, fmt, [tile.term(exponent)], flush, limit)])


def mirror(tile: DenseTile) -> Array:
    """See `Kernels.mirror`."""
    data: Array = library_of(tile.data).empty_like(tile.data)
    gpu.write([gpu.Target(data, tile.format, [tile.term(tile.exponent, mirrored=True)])])
    return data


def extents(tiles: Sequence[DenseTile]) -> None:
    """See `BatchKernels.extents`. It takes one launch and one wait."""
    found = gpu.extents([tile.term(tile.exponent) for tile in tiles])
    for tile, extent in zip(tiles, found, strict=True):
        tile.known_extent[:] = [Extent(*extent)]


def log2_norms(tiles: Sequence[Tile]) -> list[float]:
    """See `BatchKernels.log2_norms`. One launch measures all dense tiles."""
    dense = [[tile.term(tile.exponent)] for tile in tiles if isinstance(tile, DenseTile)]
    dense_norms = iter(gpu.log2_norms(dense))
    return [
        next(dense_norms) + t.exponent if isinstance(t, DenseTile) else t.log2_norm() for t in tiles
    ]


def piece_height(packed: Array, count: int) -> int:
    """See `Kernels.piece_height`. A narrow block would have to be widened all at once."""
    suits_blas = count > gpu.FEW_VECTORS and packed.dtype == np.float64
    return len(packed) if suits_blas else 0


def apply(rows: Sequence[Row], exponent: int, entries: int = 0) -> None:
    """See `BatchKernels.apply`. With few vectors, all dense tiles share their launches."""
    batched = []
    for out, products in rows:
        terms = []
        for tile, vectors in products:
            if isinstance(tile, DenseTile) and out.shape[1] <= gpu.FEW_VECTORS:
                terms.append((tile.term(exponent), vectors))
            else:
                out += tile.apply(vectors, exponent)
        batched.append((out, terms))
    gpu.add_products(batched)


def multiply_vectors(tile: DenseTile, vectors: Array, exponent: int, bulk: bool) -> Array:
    """See `Kernels.multiply_vectors`."""
    if vectors.shape[1] > gpu.FEW_VECTORS:
        return tile.values(np.float64, exponent) @ vectors
    out: Array = library_of(tile.data).zeros((len(tile.data), vectors.shape[1]))
    apply([(out, [(tile, vectors.astype(float, copy=False))])], exponent)
    return out
