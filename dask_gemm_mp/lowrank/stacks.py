"""The tiles of one operand that share an inner tile, with their directions decoded side by side.

One BLAS call then finds the cores of all products of that inner tile. B's tiles are transposed, so
the two operands look alike: each tile is outerᵀ·inner, and `inner` runs along the inner dimension.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.lowrank.cutoff import count_above, log_weight
from dask_gemm_mp.tile import Tile, is_factored, kernels
from dask_gemm_mp.tile.devices import Array, Floats, Mask, library, move
from dask_gemm_mp.tile.formats import FLOAT64, Format

#: Up to this exponent, a tile's scale goes into its weights, and products of two stay in range.
_LARGEST_EARLY_EXPONENT = 300
#: In float32, entries this many bits below the norm of the largest tile are flushed to zero.
_FLUSHED_BITS = 45


class Decoded(NamedTuple):
    """The leading directions of some factored tiles, in one format."""

    lines: list[int]  #: Each tile's row of A, or its column of B.
    starts: list[int]  #: Where each tile's rows of `inner` begin, and where the last ones end.
    inner: Array  #: Each direction's inner vector, times its weight.
    outer: list[Array]  #: Each tile's outer vectors.
    #: For each tile, the exponent that its weights lack. It is 0 but for extreme scales.
    exponents: list[int]

    def among(self, wanted: Mask) -> Decoded:
        """View the tiles from the first to the last whose line is `wanted`."""
        used = [n for n, line in enumerate(self.lines) if wanted[line]]
        first, stop = (used[0], used[-1] + 1) if used else (0, 0)
        return Decoded(
            self.lines[first:stop],
            [start - self.starts[first] for start in self.starts[first : stop + 1]],
            self.inner[self.starts[first] : self.starts[stop]],
            self.outer[first:stop],
            self.exponents[first:stop],
        )

    def rows_for(self, leading: Decoded) -> list[int]:
        """List the rows of `inner` that have the directions of `leading`."""
        start_of = dict(zip(self.lines, self.starts, strict=False))
        counts = (stop - start for start, stop in itertools.pairwise(leading.starts))
        runs = zip(leading.lines, counts, strict=True)
        return [start_of[line] + p for line, count in runs for p in range(count)]


class Stack:
    """The tiles of a tile column of A, or the transposed ones of a tile row of B, by their line."""

    def __init__(self, tiles: Mapping[int, Tile], log_norms: Floats) -> None:
        """`log_norms` has log2 of each dense tile's norm. It matters only under a cutoff."""
        self.factored = {line: tile for line, tile in tiles.items() if is_factored(tile)}
        self.dense = {line: tile for line, tile in tiles.items() if tile.rank < 0}
        sizes = [log_weight(tile) for tile in self.factored.values()]
        sizes += [log_norms[line] for line in self.dense]
        #: log2 of about the largest norm of a tile. It is NaN if one is not finite.
        self.log_size = float(np.max(sizes, initial=-np.inf))

    def decode(self, fmt: Format, log_negligible: float, wanted: Mask) -> Decoded:
        """Decode the tiles `wanted`, but for trailing directions of norm 2**log_negligible."""
        counts = {
            line: count_above(tile, log_negligible)
            for line, tile in self.factored.items()
            if wanted[line]
        }
        lines = [line for line, count in counts.items() if count]
        starts = [0, *itertools.accumulate(counts[line] for line in lines)]
        depth = self.factored[lines[0]].shape[1] if lines else 0
        decoded = Decoded(lines, starts, library().empty((starts[-1], depth), fmt.dtype), [], [])
        with meter.timed("convert", "factors"):
            for line, start in zip(lines, starts, strict=False):
                tile = self.factored[line]
                count = counts[line]
                early = tile.exponent if abs(tile.exponent) <= _LARGEST_EARLY_EXPONENT else 0
                weights = np.ldexp(tile.weights[:count, None], early).astype(fmt.dtype)
                outer, inner = tile.directions(fmt.dtype, count)
                np.multiply(inner, move(weights), out=decoded.inner[start : start + count])
                decoded.outer.append(outer)
                decoded.exponents.append(tile.exponent - early)
        return decoded

    def values(self, line: int, fmt: Format) -> Array:
        """Give the entries of a dense tile in float64 or float32."""
        tile = self.dense[line].dense()
        with meter.timed("convert", "factors"):
            if fmt is FLOAT64:
                return tile.values()
            # Subnormal numbers are slow on many CPUs, so entries that cannot matter become zero.
            out: Array = np.empty_like(tile.data, fmt.dtype)
            kernels.of(out).write(tile, out, fmt, 0, flush=2.0 ** (self.log_size - _FLUSHED_BITS))
            return out
