"""The GPU's accumulators, and the few launches that turn them into a block."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.cpu.sums import HostSums
from dask_gemm_mp.backend.sums import Finish, Term, sum_format
from dask_gemm_mp.tile import Tile, gpu, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask, library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, Format
from dask_gemm_mp.tile.memory import allocate, is_aligned


class DeviceSums(HostSums):
    """Sums laid out as on the CPU. A scratch array is zeroed whole, which takes only one launch."""

    def can_sum_in_place(self, fmt: Format, exponent: int) -> Mask:
        return super().can_sum_in_place(fmt, exponent) & self._aligned

    @cached_property
    def _aligned(self) -> Mask:
        """The tiles whose output buffers cuBLAS can write at full speed."""
        aligned = np.zeros(self.region.numblocks, bool)
        for at, buffer in self.output_buffers.places.items():
            aligned[at] = self.output_buffers.packed is not None or is_aligned(buffer)
        return aligned

    def scratch(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        if (fmt, exponent) not in self._scratch_arrays:
            array = allocate(self.region.shape, fmt.dtype, zero=True)
            self._scratch_arrays[fmt, exponent] = array, np.zeros(self.region.numblocks, bool)
        array, used = self._scratch_arrays[fmt, exponent]
        used |= tiles
        return array

    def matrix(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """Return an array with all tile positions, in which to add such sums to `tiles`."""
        packed = self.output_buffers.packed
        if packed is None or (tiles & ~self.can_sum_in_place(fmt, exponent)).any():
            return self.scratch(fmt, exponent, tiles)
        self.claim_buffers(tiles)
        return packed

    def forget_dense(self, rows: Mask) -> None:
        stale = [tile for at, _ in self.region if rows[at[0]] for tile in self.terms(at)]
        gpu.write([gpu.Target(tile.data, tile.format, terms=[]) for tile in stale])
        self._release(rows)


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, Tile]:
    """See `Backend.finish`.

    One launch adds the terms, two narrow the totals that are not yet in their output buffers, and
    one transposes the tiles of a symmetric block.
    """
    buffers = output_buffers.places
    tiles = {}
    targets = []
    for at, summands in terms.items():
        buffer = buffers[at]
        fmt = FORMATS[spec.codes[at]]
        if not summands:
            tiles[at] = Tile(buffer, fmt)
            continue
        mirrored = spec.symmetric and at[0] == at[1]
        first_weight, first = summands[0]
        alone = len(summands) == 1 and first_weight == 1
        total_format, exponent = _choose_total_format(
            summands, alone=alone, wide=bool(wide[at]), single=spec.dtype == np.float32
        )
        if alone and not mirrored and total_format is first.format and exponent == first.exponent:
            tiles[at] = first
            continue
        # In place, a mirrored sum would read entries that other threads are writing.
        in_place = total_format is fmt and not mirrored
        out = buffer if in_place else library().empty(buffer.shape, total_format.carrier)
        weighted = [tile.term(exponent, weight, mirrored) for weight, tile in summands]
        targets.append(gpu.Target(out, total_format, weighted))
        tiles[at] = Tile(out, total_format, exponent)

    def convert_into_buffers(sources: dict[Index, Tile]) -> None:
        jobs = [(tile, FORMATS[spec.codes[at]], buffers[at]) for at, tile in sources.items()]
        tiles.update(zip(sources, scaling.convert_all(jobs), strict=True))

    with meter.timed("convert", "result"):
        gpu.write(targets)
        convert_into_buffers({at: t for at, t in tiles.items() if t.data is not buffers[at]})
        if spec.symmetric:
            convert_into_buffers({(c, r): tile.T for (r, c), tile in tiles.items() if r < c})
    return tiles


def _choose_total_format(
    terms: Sequence[Term], *, alone: bool, wide: bool, single: bool
) -> tuple[Format, int]:
    """Return the format and exponent to which a sum is rounded, before it takes its tile's format.

    `alone` says that there is one term, of weight 1. `wide` says that the terms must add in
    float64, and `single` that the result's dtype is float32.
    """
    _, first = terms[0]
    if single:
        return FLOAT32, 0
    if alone or (not wide and sum_format(terms) is FLOAT32):
        return first.format, first.exponent
    return FLOAT64, 0
