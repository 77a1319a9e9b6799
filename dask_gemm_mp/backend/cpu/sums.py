"""The CPU's accumulators, and the last pass that turns them into a block."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.sums import Finish, Sums, Term, sum_format
from dask_gemm_mp.tile import Tile, parallel, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.dense import scale_into
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, Format
from dask_gemm_mp.tile.memory import scratch, temporary


class HostSums(Sums):
    """Sums in their tiles' homes where they can be, and else in spare arrays."""

    def __init__(self, output_buffers: OutputBuffers, name: str, symmetric: bool) -> None:
        super().__init__(output_buffers, name, symmetric)
        self._at_home = np.zeros(self.region.numblocks, bool)
        #: For each format and exponent, a spare array and which of its tiles are in use.
        self._spares: dict[tuple[Format, int], tuple[Array, Mask]] = {}

    def can_be_home(self, fmt: Format, exponent: int) -> Mask:
        """The tiles whose homes can take sums of this kind."""
        own: Mask = (self.output_buffers.codes == fmt.code) & (
            self.output_buffers.free | self._at_home
        )
        return own & (not exponent)

    def take_homes(self, tiles: Mask) -> None:
        self._at_home |= tiles
        self.output_buffers.free &= ~tiles

    def spare(self, fmt: Format, exponent: int, tiles: Mask) -> Array:
        """The spare array of this kind. Of its tiles, only new ones among `tiles` are zeroed."""
        if (fmt, exponent) not in self._spares:
            array = scratch(f"{self.name} {len(self._spares)}", self.region.shape, fmt.dtype)
            self._spares[fmt, exponent] = array, np.zeros(self.region.numblocks, bool)
        array, used = self._spares[fmt, exponent]

        def clear(positions: list[list[int]]) -> None:
            with meter.timed("convert", "result"):
                for r, c in positions:
                    array[self.region.packed((r, c))] = 0

        parallel.each(clear, parallel.batches(np.argwhere(tiles & ~used).tolist()), array.size)
        used |= tiles
        return array

    def places(self, tiles: Mask, fmt: Format = FLOAT64, exponent: int = 0) -> dict[Index, Array]:
        self.take_homes(home := tiles & self.can_be_home(fmt, exponent))
        spare: Array = self.spare(fmt, exponent, away) if (away := tiles & ~home).any() else None
        return {
            (r, c): self.output_buffers.places[r, c]
            if home[r, c]
            else spare[self.region.packed((r, c))]
            for r, c in np.argwhere(tiles).tolist()
        }

    def terms(self, at: Index) -> list[Tile]:
        found = [Tile.of(self.output_buffers.places[at])] if self._at_home[at] else []
        return found + [
            Tile(array[self.region.packed(at)], *kind)
            for kind, (array, used) in self._spares.items()
            if used[at]
        ]

    def forget_dense(self, rows: Mask) -> None:
        for r, c in np.argwhere(left := self._at_home & rows[:, None]).tolist():
            self.output_buffers.places[r, c][...] = 0
        self._at_home &= ~left
        self.output_buffers.free |= left
        for _, used in self._spares.values():
            used[rows] = False


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, Tile]:
    """See `Backend.finish`."""

    def made(at: Index) -> Tile:
        own, home, fmt = terms[at], output_buffers.places[at], FORMATS[spec.codes[at]]
        if not own:
            return Tile(home, fmt)
        total = own[0][1]
        if own[1:] or own[0][0] != 1:
            dtype = (FLOAT64 if wide[at] else sum_format(own)).dtype
            # A sum that lies in the home goes first, so that the others are added to it there.
            own = sorted(own, key=lambda term: term[1].data is not home)
            in_place = dtype == home.dtype
            total = add(own, home if in_place else total.temporary("total", dtype))
        if spec.symmetric and at[0] == at[1]:
            total = total.mirrored()
        if spec.dtype == np.float32 and (total.format, total.exponent) != (FLOAT32, 0):
            total.write(single := total.temporary("single", np.float32))
            total = Tile(single, FLOAT32)
        return total if total.data is home else scaling.convert(total, fmt, home)

    def make_all(positions: list[Index]) -> dict[Index, Tile]:
        tiles = {}
        with meter.timed("convert", "result"):
            for at in positions:
                tiles[at] = tile = made(at)
                if spec.symmetric and at[0] < at[1]:
                    tiles[at[::-1]] = scaling.convert(
                        tile.T, tile.format, output_buffers.places[at[::-1]]
                    )
        return tiles

    parts = parallel.each(make_all, parallel.batches(list(terms)), math.prod(spec.region.shape))
    return {at: tile for part in parts for at, tile in part.items()}


def add(terms: Sequence[Term], out: Array) -> Tile:
    """Σ weight · tile, written to a float64 array, or to a float32 one if `sum_format` allows."""
    (weight, first), *rest = terms
    fmt, exponent = (FLOAT64, 0) if out.dtype == np.float64 else (FLOAT32, first.exponent)
    _weigh(weight, first, exponent, out)
    for weight, tile in rest:
        if (weight, tile.format, tile.exponent) == (1, fmt, exponent):
            part = tile.values(out.dtype, exponent)
        else:
            part = temporary("term", out, out.dtype)
            _weigh(weight, tile, exponent, part)
        out += part
    return Tile(out, fmt, exponent)


def _weigh(weight: float, tile: Tile, exponent: int, out: Array) -> None:
    """weight · tile / 2**exponent, also where the tile's values alone lie beyond `out`'s range."""
    if weight == 1:
        tile.write(out, exponent)
        return
    shift = tile.exponent - exponent
    fraction, power = math.frexp(weight) if shift else (weight, 0)
    tile.write(out, tile.exponent)
    out *= out.dtype.type(fraction)
    scale_into(out, out, shift + power)
