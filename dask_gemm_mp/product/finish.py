"""Turning an update's sums into a block: a partial sum, or αΣ + βC at the end of its chain."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend import integers, interface, low_rank_kernels
from dask_gemm_mp.backend.sums import Finish, Sums, Term, Totals, sum_format
from dask_gemm_mp.tile import Block, FactoredTile, Region, Tile, is_factored, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.dense import find_gpu_extents
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import FLOAT64


def partial_sum(sums: Sequence[Sums], earlier: Block | None) -> Block:
    """Add up `sums` and the chain's `earlier` updates, whose block stays as it is."""
    region = sums[0].region
    totals = _collect_terms(region, 1.0, [earlier] if earlier else [], sums)
    codes = np.zeros(region.numblocks, np.uint8)
    factored = {}
    dense = {}
    for at, terms in totals.items():
        if not terms:
            continue
        first_tile = terms[0][1]
        if len(terms) == 1 and is_factored(first_tile):
            factored[at] = first_tile
        else:
            dense[at] = _make_dense(terms)
            codes[at] = sum_format(dense[at]).code
    spec = Finish(region, codes, FLOAT64.dtype, alpha=1.0, beta=0.0)
    return _build_block(spec, dense, codes == FLOAT64.code, factored, sums)


def finish(
    spec: Finish, partials: Sequence[Block], c_blocks: Sequence[Block], sums: Sequence[Sums] = ()
) -> Block:
    """Form α(Σ sums + Σ partials) + βC in the result's formats, in the buffers of `sums` if any."""
    region = spec.region
    totals = _collect_terms(region, spec.alpha, partials, sums)
    c = Block.gather(region, c_blocks)
    if spec.may_overflow and not sums:  # An update that has `sums` has checked all of the terms.
        summands = [(spec.alpha, [partial]) for partial in partials]
        integers.OverflowCheck().is_settled_with([*summands, (spec.beta, [c])])

    wide = spec.codes == FLOAT64.code
    if not wide.all():
        find_gpu_extents(c.tiles.values())
    with_addend = {at for at, index in region if index in c.tiles}
    for at in with_addend:
        totals[at].append((spec.beta, c.tile(at)))
    totals = {at: terms for at, terms in totals.items() if _is_summed(spec, at, bool(terms))}

    smaller: Mapping[Index, Tile | None] = {}
    if spec.per_entry:
        smaller = low_rank_kernels.get().compress_result(spec, totals, with_addend)
    dense = {at: _make_dense(terms) for at, terms in totals.items() if at not in smaller}
    for at in with_addend & dense.keys():
        # Far from 1, a float32 tile times β may leave float32's range.
        _, addend = dense[at][-1]
        if not wide[at]:
            wide[at] = scaling.band(addend) != addend.exponent
    factored = {}
    codes = spec.codes.copy()
    for at, tile in smaller.items():
        if tile is not None and is_factored(tile):
            factored[at] = tile
        elif tile is not None:
            dense[at] = [(1.0, tile.dense())]
            codes[at] = tile.format.code
    return _build_block(replace(spec, codes=codes), dense, wide, factored, sums)


def _is_summed(spec: Finish, at: Index, has_terms: bool) -> bool:
    """Say whether a tile of the result is made from terms, and is neither zero nor mirrored."""
    if not spec.codes[at]:
        return False
    if spec.symmetric and at[0] > at[1]:
        return False
    return has_terms or spec.exact


def _collect_terms(
    region: Region, weight: float, partials: Sequence[Block], sums: Sequence[Sums]
) -> Totals:
    """List the tiles of `sums` and `partials` at each position, each with `weight`."""
    whole_tiles = [*(own.held for own in sums), *(partial.tiles for partial in partials)]
    totals: dict[Index, list[tuple[float, Tile]]] = {}
    for at, index in region:
        totals[at] = [(weight, tile) for own in sums for tile in own.terms(at)]
        totals[at] += [(weight, tiles[index]) for tiles in whole_tiles if index in tiles]
    return totals


def _make_dense(terms: Sequence[tuple[float, Tile]]) -> list[Term]:
    return [(weight, tile.dense()) for weight, tile in terms]


def _build_block(
    spec: Finish,
    dense: Mapping[Index, list[Term]],
    wide: Mask,
    factored: Mapping[Index, FactoredTile],
    sums: Sequence[Sums],
) -> Block:
    """Make a block of the totals of `dense` and the tiles `factored`. `wide` adds in float64."""
    region = spec.region
    codes = np.zeros_like(spec.codes)
    for at in dense:
        codes[at] = spec.codes[at]
    if spec.symmetric:
        codes = np.maximum(codes, codes.T)
        mirrored = {(col, row): tile.T for (row, col), tile in factored.items()}
        factored = {**factored, **mirrored}
    if sums and np.array_equal(codes, sums[0].output_buffers.codes):
        buffers = sums[0].output_buffers
    else:
        buffers = OutputBuffers(region, codes)
    in_memory_order = {at: dense[at] for at in buffers.places if at in dense}
    tiles = interface.current().finish(replace(spec, codes=codes), in_memory_order, wide, buffers)
    block = buffers.block(tiles[at] for at in buffers.places)
    return block.including({region.index(at): tile for at, tile in factored.items()})
