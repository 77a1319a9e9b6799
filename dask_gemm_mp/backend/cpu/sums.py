"""The CPU's accumulators, and the last pass that turns them into a block."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.sums import Allocator, Finish, Sums, Term, sum_format
from dask_gemm_mp.tile import DenseTile, memory, parallel, scaling
from dask_gemm_mp.tile.bits import scale_into
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS
from dask_gemm_mp.tile.memory import temporary


def _clear(sums: list[DenseTile]) -> None:
    """See `Allocator.clear`."""

    def clear_batch(batch: list[DenseTile]) -> None:
        with meter.timed("convert", "result"):
            for tile in batch:
                tile.data[...] = 0

    entries = sum(tile.data.size for tile in sums)
    parallel.each(clear_batch, parallel.batches(sums), entries)


def _find_writable(output_buffers: OutputBuffers) -> Mask:
    return np.ones(output_buffers.region.numblocks, bool)


#: Scratch arrays come from the thread's pool, and only the tiles that are used are zeroed.
_ALLOCATOR = Allocator(memory.scratch, is_zeroed=False, clear=_clear, find_writable=_find_writable)
new_sums = functools.partial(Sums, allocator=_ALLOCATOR)


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, DenseTile]:
    """See `Backend.finish`."""

    def finish_batch(positions: list[Index]) -> dict[Index, DenseTile]:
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


def _finish_tile(
    spec: Finish, at: Index, terms: Sequence[Term], wide: bool, buffer: Array
) -> DenseTile:
    """Add up one tile's `terms`, and leave the total in its output buffer, in its format."""
    fmt = FORMATS[spec.codes[at]]
    if not terms:
        return DenseTile(buffer, fmt)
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
        total = DenseTile(single, FLOAT32)
    if total.data is buffer:
        return total
    return scaling.convert(total, fmt, buffer)


def add(terms: Sequence[Term], out: Array) -> DenseTile:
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
    return DenseTile(out, fmt, exponent)


def _weigh(weight: float, tile: DenseTile, exponent: int, out: Array) -> None:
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
