"""The CPU's accumulators, and the last pass that turns them into a block."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.sums import Finish, Sums, Term, sum_format
from dask_gemm_mp.tile import Tile, memory, parallel, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.dense import scale_into
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, Format
from dask_gemm_mp.tile.memory import temporary


class HostSums(Sums):
    """Sums that lie in their tiles' output buffers where they can, and else in scratch arrays."""

    def __init__(self, output_buffers: OutputBuffers, name: str, symmetric: bool) -> None:
        super().__init__(output_buffers, name, symmetric)
        #: The tiles whose output buffers hold one of these sums.
        self._in_place = np.zeros(self.region.numblocks, bool)
        #: For each format and exponent, a scratch array and which of its tiles are in use.
        self._scratch_arrays: dict[tuple[Format, int], tuple[Array, Mask]] = {}

    def can_sum_in_place(self, fmt: Format, exponent: int) -> Mask:
        """Mark the tiles whose output buffers can take sums of this format and exponent."""
        if exponent:
            return np.zeros(self.region.numblocks, bool)
        available = self.output_buffers.free | self._in_place
        has_format: Mask = self.output_buffers.codes == fmt.code
        return has_format & available

    def claim_buffers(self, tiles: Mask) -> None:
        """Take the output buffers of `tiles`, so that no other `Sums` adds to them."""
        self._in_place |= tiles
        self.output_buffers.free &= ~tiles

    def scratch(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """Return the scratch array for a format and exponent. Zero any of `tiles` new to it."""
        if (fmt, exponent) not in self._scratch_arrays:
            use = f"{self.name} {len(self._scratch_arrays)}"
            array = memory.scratch(use, self.region.shape, fmt.dtype)
            self._scratch_arrays[fmt, exponent] = array, np.zeros(self.region.numblocks, bool)
        array, used = self._scratch_arrays[fmt, exponent]

        def clear(positions: list[list[int]]) -> None:
            with meter.timed("convert", "result"):
                for r, c in positions:
                    array[self.region.packed((r, c))] = 0

        new = np.argwhere(tiles & ~used).tolist()
        parallel.each(clear, parallel.batches(new), entries=array.size)
        used |= tiles
        return array

    def places(self, tiles: Mask, fmt: Format = FLOAT64, exponent: int = 0) -> dict[Index, Array]:
        in_place = tiles & self.can_sum_in_place(fmt, exponent)
        self.claim_buffers(in_place)
        in_scratch = tiles & ~in_place
        scratch = self.scratch(fmt, exponent, in_scratch) if in_scratch.any() else None
        places = {}
        for r, c in np.argwhere(tiles).tolist():
            if scratch is None or in_place[r, c]:
                places[r, c] = self.output_buffers.places[r, c]
            else:
                places[r, c] = scratch[self.region.packed((r, c))]
        return places

    def terms(self, at: Index) -> list[Tile]:
        tiles = []
        if self._in_place[at]:
            tiles.append(Tile.of(self.output_buffers.places[at]))
        for (fmt, exponent), (array, used) in self._scratch_arrays.items():
            if used[at]:
                tiles.append(Tile(array[self.region.packed(at)], fmt, exponent))
        return tiles

    def forget_dense(self, rows: Mask) -> None:
        for r, c in np.argwhere(self._in_place & rows[:, None]).tolist():
            self.output_buffers.places[r, c][...] = 0
        self._release(rows)

    def _release(self, rows: Mask) -> None:
        """Give back the output buffers and the scratch tiles of these tile rows."""
        self.output_buffers.free |= self._in_place & rows[:, None]
        self._in_place[rows] = False
        for _, used in self._scratch_arrays.values():
            used[rows] = False


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, Tile]:
    """See `Backend.finish`."""

    def finish_batch(positions: list[Index]) -> dict[Index, Tile]:
        tiles = {}
        with meter.timed("convert", "result"):
            for r, c in positions:
                buffer = output_buffers.places[r, c]
                tile = _finish_tile(spec, (r, c), terms[r, c], wide[r, c], buffer)
                tiles[r, c] = tile
                if spec.symmetric and r < c:
                    tiles[c, r] = scaling.convert(tile.T, tile.format, output_buffers.places[c, r])
        return tiles

    batches = parallel.batches(list(terms))
    parts = parallel.each(finish_batch, batches, entries=math.prod(spec.region.shape))
    return {at: tile for part in parts for at, tile in part.items()}


def _finish_tile(spec: Finish, at: Index, terms: Sequence[Term], wide: bool, buffer: Array) -> Tile:
    """Add up one tile's `terms`, and leave the total in its output buffer, in its format."""
    fmt = FORMATS[spec.codes[at]]
    if not terms:
        return Tile(buffer, fmt)
    weight, total = terms[0]
    if len(terms) > 1 or weight != 1:
        dtype = (FLOAT64 if wide else sum_format(terms)).dtype
        # A sum that lies in the buffer goes first, so that the others are added to it there.
        terms = sorted(terms, key=lambda term: term[1].data is not buffer)
        out = buffer if dtype == buffer.dtype else total.temporary("total", dtype)
        total = add(terms, out)
    if spec.symmetric and at[0] == at[1]:
        total = total.mirrored()
    if spec.dtype == np.float32 and (total.format is not FLOAT32 or total.exponent):
        single = total.temporary("single", np.float32)
        total.write(single)
        total = Tile(single, FLOAT32)
    if total.data is buffer:
        return total
    return scaling.convert(total, fmt, buffer)


def add(terms: Sequence[Term], out: Array) -> Tile:
    """Write Σ weight · tile to a float64 array, or to a float32 one if `sum_format` allows."""
    weight, first = terms[0]
    fmt = FLOAT64 if out.dtype == np.float64 else FLOAT32
    exponent = 0 if fmt is FLOAT64 else first.exponent
    _weigh(weight, first, exponent, out)
    for weight, tile in terms[1:]:
        if weight == 1 and tile.format is fmt and tile.exponent == exponent:
            part = tile.values(out.dtype, exponent)
        else:
            part = temporary("term", out, out.dtype)
            _weigh(weight, tile, exponent, part)
        out += part
    return Tile(out, fmt, exponent)


def _weigh(weight: float, tile: Tile, exponent: int, out: Array) -> None:
    """Write weight · tile / 2**exponent, even if the tile alone lies beyond the range of `out`."""
    if weight == 1:
        tile.write(out, exponent)
        return
    shift = tile.exponent - exponent
    # The weight's power of two joins the shift, so that the two can cancel before they overflow.
    fraction, power = math.frexp(weight) if shift else (weight, 0)
    tile.write(out, tile.exponent)
    out *= out.dtype.type(fraction)
    scale_into(out, out, shift + power)
