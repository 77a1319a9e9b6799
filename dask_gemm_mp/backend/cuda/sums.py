"""The GPU's accumulators, and the few launches that turn them into a block."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.sums import Allocator, Finish, Sums, Term, sum_format
from dask_gemm_mp.tile import DenseTile, gpu, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Array, Mask, library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, FORMATS, Format
from dask_gemm_mp.tile.memory import allocate, is_aligned


def _allocate(use: str, shape: tuple[int, int], dtype: DTypeLike) -> Array:
    return allocate(shape, dtype, zero=True)


def _clear(sums: list[DenseTile]) -> None:
    gpu.write([gpu.Target(tile.data, tile.format, terms=[]) for tile in sums])


def _find_aligned(output_buffers: OutputBuffers) -> Mask:
    """Mark the tiles whose output buffers cuBLAS can write at full speed."""
    aligned = np.zeros(output_buffers.region.numblocks, bool)
    for at, buffer in output_buffers.places.items():
        aligned[at] = output_buffers.packed is not None or is_aligned(buffer)
    return aligned


#: A scratch array is zeroed whole, which takes only one launch.
_ALLOCATOR = Allocator(_allocate, is_zeroed=True, clear=_clear, find_writable=_find_aligned)
new_sums = functools.partial(Sums, allocator=_ALLOCATOR)


def finish(
    spec: Finish, terms: Mapping[Index, Sequence[Term]], wide: Mask, output_buffers: OutputBuffers
) -> dict[Index, DenseTile]:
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
            tiles[at] = DenseTile(buffer, fmt)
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
        tiles[at] = DenseTile(out, total_format, exponent)

    def convert_into_buffers(sources: dict[Index, DenseTile]) -> None:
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
