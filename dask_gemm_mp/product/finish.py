"""Turning an update's sums into a block: a partial sum, or αΣ + βC at the end of its chain."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from dask_gemm_mp.backend import integers, interface
from dask_gemm_mp.backend.sums import Finish, Sums, Term, sum_format
from dask_gemm_mp.lowrank.recompress import ThinSum
from dask_gemm_mp.tile import AnyTile, Block, LowRankTile, Region, Tile, parallel, scaling
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.dense import find_gpu_extents
from dask_gemm_mp.tile.devices import Mask, library
from dask_gemm_mp.tile.formats import FLOAT64, FORMATS

#: For each position, the weights and tiles whose sum is its total.
Terms = Mapping[Index, list[tuple[float, AnyTile]]]

#: Dense sums are compressed only if one of this many, far from the diagonal, seems of low rank.
_SAMPLES = 3


def partial_sum(sums: Sequence[Sums], earlier: Block | None) -> Block:
    """The total of `sums` and of the chain's `earlier` updates, which stays as it is."""
    region = sums[0].region
    terms = _terms(region, 1.0, [earlier] if earlier else [], sums)
    kept = {at: t for at, own in terms.items() if isinstance(t := _alone(own), LowRankTile)}
    dense = {at: _dense(own) for at, own in terms.items() if own and at not in kept}
    codes = np.zeros(region.numblocks, np.uint8)
    for at, own in dense.items():
        codes[at] = sum_format(own).code
    spec = Finish(region, codes, FLOAT64.dtype, 1.0, 0.0)
    return _block(spec, dense, codes == FLOAT64.code, kept, sums)


def finish(
    spec: Finish, partials: Sequence[Block], c_blocks: Sequence[Block], sums: Sequence[Sums] = ()
) -> Block:
    """α(Σ sums + Σ partials) + βC, in the result's formats, and in the homes of `sums` if given."""
    region, wide = spec.region, spec.codes == FLOAT64.code
    terms, c = _terms(region, spec.alpha, partials, sums), Block.gather(region, c_blocks)
    if spec.may_overflow and not sums:  # An update that has `sums` has checked all of the terms.
        summands = [(spec.alpha, [partial]) for partial in partials]
        integers.check_sum(lambda: [*summands, (spec.beta, [c])])
    find_gpu_extents(() if wide.all() else c.tiles.values())
    added = {at for at, index in region if index in c.tiles}
    for at in added:
        terms[at].append((spec.beta, c.tile(at)))
    terms = {
        at: own
        for at, own in terms.items()
        if spec.codes[at] and (own or spec.exact) and not (spec.symmetric and at[0] > at[1])
    }
    kept = _compressed(spec, terms, added) if spec.per_entry else {}
    dense = {at: _dense(own) for at, own in terms.items() if at not in kept}
    for at in added & dense.keys():
        # Far from 1, a float32 tile times β may leave float32's range.
        addend = dense[at][-1][1]
        wide[at] = wide[at] or scaling.band(addend) != addend.exponent
    return _block(spec, dense, wide, {at: tile for at, tile in kept.items() if tile}, sums)


def _terms(region: Region, weight: float, partials: Sequence[Block], sums: Sequence[Sums]) -> Terms:
    held = [*(own.held for own in sums), *(partial.tiles for partial in partials)]
    return {
        at: [(weight, tile) for own in sums for tile in own.terms(at)]
        + [(weight, tiles[index]) for tiles in held if index in tiles]
        for at, index in region
    }


def _alone(terms: Sequence[tuple[float, AnyTile]]) -> AnyTile | None:
    return terms[0][1] if len(terms) == 1 else None


def _dense(terms: Sequence[tuple[float, AnyTile]]) -> list[Term]:
    return [(weight, tile.dense()) for weight, tile in terms]


def _compressed(spec: Finish, terms: Terms, added: set[Index]) -> dict[Index, LowRankTile | None]:
    """The totals that are smaller as factors, or that are zero, within the error for that."""
    region, kept, sums = spec.region, {}, {}
    for at, own in terms.items():
        # Factors would not be exactly symmetric.
        if spec.symmetric and at[0] == at[1]:
            continue
        if isinstance(tile := _alone(own), LowRankTile) and at not in added:
            kept[at] = tile.times(*math.frexp(spec.alpha))  # Its update has checked it.
        else:
            sums[at] = own

    def total(at: Index) -> tuple[ThinSum, float]:
        whole = ThinSum(region.tile_shape(at))
        for term in sums[at]:
            whole.add_tile(*term)
        return whole, spec.per_entry * math.sqrt(math.prod(whole.shape))

    def compress(at: Index) -> LowRankTile | Tile | None:
        whole, allowed = total(at)
        most = FORMATS[spec.codes[at]].itemsize * math.prod(whole.shape)
        return whole.checked_tile(allowed, most, spec.dtype == np.float32)

    dense = [at for at, own in sums.items() if any(isinstance(tile, Tile) for _, tile in own)]
    dense.sort(key=lambda at: -abs(region.rows.starts[at[0]] - region.cols.starts[at[1]]))
    samples = dense[:: max(len(dense) // (2 * _SAMPLES), 1)][:_SAMPLES]
    # A GPU multiplies a dense tile in less time than the range finder's steps wait for the host.
    hopeful = library() is np and any(ThinSum.looks_low_rank(*total(at)) for at in samples)
    wanted = sorted(sums.keys() - (() if hopeful else dense))
    found = zip(wanted, parallel.each(compress, wanted, math.prod(region.shape)), strict=True)
    return kept | {at: tile for at, tile in found if not isinstance(tile, Tile)}


def _block(
    spec: Finish,
    dense: Mapping[Index, list[Term]],
    wide: Mask,
    kept: Mapping[Index, LowRankTile],
    sums: Sequence[Sums],
) -> Block:
    """The block with the totals of `dense`, and with the factors `kept`."""
    region, codes = spec.region, np.zeros_like(spec.codes)
    for at in dense:
        codes[at] = spec.codes[at]
    if spec.symmetric:
        codes = np.maximum(codes, codes.T)
        kept = {**kept, **{at[::-1]: tile.T for at, tile in kept.items()}}
    output_buffers = sums[0].output_buffers if sums else None
    if output_buffers is None or not np.array_equal(codes, output_buffers.codes):
        output_buffers = OutputBuffers(region, codes)
    wanted = {at: dense[at] for at in output_buffers.places if at in dense}
    made = interface.current().finish(replace(spec, codes=codes), wanted, wide, output_buffers)
    block = output_buffers.block(made[at] for at in output_buffers.places)
    return block.including({region.index(at): tile for at, tile in kept.items()})
