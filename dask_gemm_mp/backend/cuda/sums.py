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
    """The CPU's layout, but with spare arrays that are zeroed whole, which takes one launch."""

    def can_be_home(self, fmt: Format, exponent: int) -> Mask:
        return super().can_be_home(fmt, exponent) & self._aligned

    @cached_property
    def _aligned(self) -> Mask:
        flags = np.zeros(self.region.numblocks, bool)
        for at, home in self.output_buffers.places.items():
            flags[at] = self.output_buffers.packed is not None or is_aligned(home)
        return flags

    def spare(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        if (fmt, exponent) not in self._spares:
            array = allocate(self.region.shape, fmt.dtype, zero=True)
            self._spares[fmt, exponent] = array, np.zeros(self.region.numblocks, bool)
        array, used = self._spares[fmt, exponent]
        used |= tiles
        return array

    def matrix(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """An array with all tile positions, in which to add sums of this kind to `tiles`."""
        if self.output_buffers.packed is None or (tiles & ~self.can_be_home(fmt, exponent)).any():
            return self.spare(fmt, exponent, tiles)
        self.take_homes(tiles)
        return self.output_buffers.packed

    def forget_dense(self, rows: Mask) -> None:
        stale = [t for at, _ in self.region if rows[at[0]] for t in self.terms(at)]
        gpu.write([gpu.Target(tile.data, tile.format, []) for tile in stale])
        self.output_buffers.free |= self._at_home & rows[:, None]
        for used in (self._at_home, *(used for _, used in self._spares.values())):
            used[rows] = False


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, Tile]:
    """See `Backend.finish`. One launch adds, two narrow what is not at home, and one transposes."""
    tiles, targets = {}, []
    for at, own in terms.items():
        home, fmt = output_buffers.places[at], FORMATS[spec.codes[at]]
        mirrored = spec.symmetric and at[0] == at[1]
        if not own:
            tiles[at] = Tile(home, fmt)
            continue
        first, alone = own[0][1], not own[1:] and own[0][0] == 1
        kind, exponent = _kind_of_total(own, alone, bool(wide[at]), spec.dtype == np.float32)
        if alone and not mirrored and (kind, exponent) == (first.format, first.exponent):
            tiles[at] = first
            continue
        # A mirrored sum reads entries that other threads would be writing in its home.
        out = home if kind is fmt and not mirrored else library().empty(home.shape, kind.carrier)
        targets.append(gpu.Target(out, kind, [t.term(exponent, w, mirrored) for w, t in own]))
        tiles[at] = Tile(out, kind, exponent)

    def bring_home(sources: dict[Index, Tile]) -> None:
        jobs = [
            (tile, FORMATS[spec.codes[at]], output_buffers.places[at])
            for at, tile in sources.items()
        ]
        tiles.update(zip(sources, scaling.convert_all(jobs), strict=True))

    with meter.timed("convert", "result"):
        gpu.write(targets)
        bring_home(
            {at: tile for at, tile in tiles.items() if tile.data is not output_buffers.places[at]}
        )
        bring_home({(c, r): tile.T for (r, c), tile in tiles.items() if spec.symmetric and r < c})
    return tiles


def _kind_of_total(
    terms: Sequence[Term], alone: bool, wide: bool, single: bool
) -> tuple[Format, int]:
    """The format and exponent to which a sum is rounded, before it takes its tile's format."""
    first = terms[0][1]
    if single:
        return FLOAT32, 0
    if alone or (not wide and sum_format(terms) is FLOAT32):
        return first.format, first.exponent
    return FLOAT64, 0
