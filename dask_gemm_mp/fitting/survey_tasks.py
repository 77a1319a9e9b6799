"""The pass by which ``tol`` learns what each way of holding a block's tiles would cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import least_error, storage_errors, tile_norms
from dask_gemm_mp.lowrank.range_finder import looks_low_rank
from dask_gemm_mp.lowrank.truncation import TruncationOptions, compress, narrowed
from dask_gemm_mp.matrix import sketch
from dask_gemm_mp.matrix.block_tasks import either
from dask_gemm_mp.matrix.loading import LazyBlock, is_symmetric
from dask_gemm_mp.matrix.sketch import Sketch
from dask_gemm_mp.matrix.tile_fingerprints import fingerprint_tiles
from dask_gemm_mp.tile import AnyTile, Block, Region, Tile, parallel
from dask_gemm_mp.tile.bits import strips
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Floats, Mask, is_column_major, library_of, move
from dask_gemm_mp.tile.factored import most_rank
from dask_gemm_mp.tile.formats import FLOAT64, FORMATS, STORED, ZERO, Codes
from dask_gemm_mp.tile.memory import temporary
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.table import factor_bytes, log2_total

#: Tiles are compressed to this fraction of an even share of the budget, to leave a choice.
_FINER = 0.25
#: Tiles whose norm has log2 beyond this stay dense, so products of their weights stay in range.
#: In a float32 matrix, their values must also neither overflow nor underflow when they are formed.
_LARGEST_LOG_NORM = {"float64": 300, "float32": 100}


class Request(NamedTuple):
    """What a survey is for."""

    log_tol: float  #: log2 of the relative error that the whole matrix may have.
    entries: int  #: Those of the whole matrix.
    dtype: np.dtype[Any]
    #: log2 of the matrix's norm, if known. Else each block guesses it as its own times `spread`.
    log_norm: float | None = None
    spread: float = 1.0
    log_most: float = math.inf  #: log2 of a limit on the absolute error.
    narrow: bool = True  #: Whether tiles that stay dense may change their format.
    transposed: bool = False  #: Whether the blocks are transposed views.
    hashed: bool = False  #: Whether to find out which tiles equal their mirror images.
    sketched: bool = False  #: Whether to take the sketch of the matrix, which is square.
    symmetric: bool = False  #: Whether the tiles below the diagonal are known to be copies.


class InUnits(NamedTuple):
    """How a block is surveyed if the diagonal is known to be uneven."""

    shares: Floats  #: For each tile, log2 of the share that it may have of its usual error.
    rows: Floats  #: The unit of each of its rows, and of each of its columns.
    cols: Floats


class Findings(NamedTuple):
    """What a survey found for one block."""

    #: By tile and format code, log2 of the error and of the norm; inf where it was not measured.
    dense: Floats
    fingerprints: Floats
    menus: dict[
        Index, TruncationOptions
    ]  #: For each tile that compresses, by its index in the matrix.
    hashes: dict[Index, int]


def survey(
    block: Block | LazyBlock, request: Request, copies: Mask, units: InUnits | None
) -> tuple[Block, Findings, Sketch]:
    """The float64 factors of the tiles that compress, and all else. Each tile is made once.

    The tiles `copies` are passed over, as they will take the findings of their mirror images.
    """
    region = block.region
    present = [
        (at, index)
        for at, index in region
        if (block.codes[at] if isinstance(block, LazyBlock) else index in block.tiles)
        and not copies[at]
    ]

    def sketch_of(at: Index, tile: AnyTile) -> Sketch:
        if not request.sketched:
            return Sketch({}, {})
        (rows, cols), alone = region.packed(at), _only(region, at)
        own = (units.rows[rows], units.cols[cols]) if units else (1.0, 1.0)
        return sketch.of_tile(tile, alone, request.symmetric, own)

    if not any(most_rank(*region.tile_shape(at)) for at, _ in present):
        if isinstance(block, LazyBlock):
            whole = block.whole()
        else:
            whole = Block(region, {index: block.tiles[index] for _, index in present})
        taken = sketch.added(sketch_of(at, whole.tile(at)) for at, _ in present)
        return Block(region, {}), Findings(*_dense_findings(whole, request), {}, {}), taken
    present.sort(
        key=lambda pair: abs(region.rows.starts[pair[0][0]] - region.cols.starts[pair[0][1]])
    )
    if isinstance(block, LazyBlock):
        # The tile nearest the diagonal is most likely the largest.
        made = {present[0][0]: block.dense_tile(present[0][0])}
        own_norm = made[present[0][0]].log2_norm()
    else:
        made = {}
        own_norm = log2_total(tile_norms(block)) if request.log_norm is None else 0.0

    sketches: dict[Index, Sketch] = {}

    def compress_one(pair: tuple[Index, Index]) -> Any:
        (at, index), found = pair, None
        tile = made.pop(at, None) or block.dense_tile(at)
        sketches[at] = sketch_of(at, tile)
        with meter.timed("convert", "compression"):
            norm = tile.log2_norm()
            guess = np.fmax(own_norm, norm) + math.log2(request.spread)
            log_norm = guess if request.log_norm is None else request.log_norm
            share = _FINER * math.sqrt(max(math.prod(tile.shape), 1) / request.entries)
            threshold = min(request.log_tol + log_norm, request.log_most) + math.log2(share)
            threshold += units.shares[at] if units else 0
            # An operand's tile that is within the threshold as a whole will be dropped.
            needless = _is_own_mirror(tile, index) if request.narrow else norm <= threshold
            if abs(norm) < _LARGEST_LOG_NORM[request.dtype.name] and not needless:
                on_diagonal = index[0] == index[1]
                found = compress(tile.values(), norm, threshold, request.dtype, on_diagonal)
            digest = _digest(tile, index) if found and request.hashed else None
            settled = found and request.narrow and _beats_narrower_formats(found[1], tile)
        if settled or not request.narrow:
            alone = Block(_only(region, at), {index: tile})
            return found, digest, (norm, tile.format.code, _marks(alone, request)[0, 0])
        return found, digest, tile

    results = parallel.each(compress_one, present)
    rest = {
        index: r[2]
        for (_, index), r in zip(present, results, strict=True)
        if isinstance(r[2], Tile)
    }
    findings = Findings(*_dense_findings(Block(region, rest), request), {}, {})
    float64_factors: dict[Index, AnyTile] = {}
    for (at, index), (found, digest, other) in zip(present, results, strict=True):
        if found:
            float64_factors[index], findings.menus[index] = found
        if digest is not None:
            findings.hashes[index] = digest
        if not isinstance(other, Tile):
            norm, code, findings.fingerprints[at] = other
            findings.dense[at] = _only_exact(norm, code)
    return Block(region, float64_factors), findings, sketch.added(sketches[at] for at, _ in present)


def _only(region: Region, at: Index) -> Region:
    return Region(region.rows.only(at[0]), region.cols.only(at[1]))


def _beats_narrower_formats(menu: TruncationOptions, tile: Tile) -> bool:
    """Whether no narrower format is worth measuring, as some factors are smaller and no worse."""
    sizes = factor_bytes(menu.counts, sum(tile.shape))
    for fmt in STORED:
        if (size := fmt.itemsize * math.prod(tile.shape)) > sizes[0]:
            continue
        if not least_error(tile, fmt) > menu.errors[sizes <= size].min(initial=np.inf):
            return False
    return True


def _is_own_mirror(tile: Tile, index: Index) -> bool:
    """Whether it is a symmetric tile on the diagonal. As factors it would not be exactly so."""
    return index[0] == index[1] and tile.shape[0] == tile.shape[1] and is_symmetric(tile.values())


def _marks(block: Block, request: Request) -> Floats:
    if not request.narrow:
        return np.zeros((*block.region.numblocks, 2))
    return fingerprint_tiles(block, request.transposed)


def _dense_findings(block: Block, request: Request) -> tuple[Floats, Floats]:
    if request.narrow:
        log_budget = math.inf if request.log_norm is None else request.log_tol + request.log_norm
        log_most = min(log_budget, request.log_most)
        return storage_errors(block, request.dtype, log_most), _marks(block, request)
    norms, codes = tile_norms(block), block.dense_codes
    found = np.empty((*codes.shape, len(FORMATS), 2))
    for at, _ in block.region:
        found[at] = _only_exact(norms[at], codes[at] or FLOAT64.code)
    return found, _marks(block, request)


def _only_exact(norm: float, code: int) -> Floats:
    """The findings for a tile that can only be dropped, or kept in the format that it has."""
    found = np.full((len(FORMATS), 2), np.inf)
    found[ZERO.code], found[code] = (norm, -np.inf), (-np.inf, norm)
    return found


def digests(block: Block) -> dict[Index, int]:
    """The `_digest` of each dense tile off the diagonal."""
    tiles = [(t, k) for k, t in block.tiles.items() if isinstance(t, Tile) and k[0] != k[1]]
    with meter.timed("check", "symmetry"):
        found = parallel.each(lambda pair: _digest(*pair), tiles)
    return {index: digest for (_, index), digest in zip(tiles, found, strict=True)}


def _digest(tile: Tile, index: Index) -> int:
    """A hash of a tile's bits, which its mirror image shares if it is its transpose."""
    bits = tile.values().view(np.uint64)
    weights = (
        np.random.default_rng(0).integers(2**63, size=(max(bits.shape), 2), dtype=np.uint64) * 2 + 1
    )
    xp, weights = library_of(bits), move(weights.T.copy(), tile.device)
    first, second = weights if index[0] <= index[1] else weights[::-1]
    if is_column_major(bits):
        bits, first, second = bits.T, second, first
    by_row, second = xp.empty(len(bits), np.uint64), second[: bits.shape[1]]
    for rows in strips(bits):
        mixed = xp.right_shift(bits[rows], 29, out=temporary("strip", bits[rows], np.uint64))
        mixed ^= bits[rows]
        by_row[rows] = xp.einsum("ij,j", mixed, second)
    return int((by_row * first[: len(bits)]).sum())


def with_factors(
    region: Region,
    codes: Codes,
    counts: Ints,
    dense: Sequence[Block],
    float64_factors: Sequence[Block],
) -> Block:
    """The option `counts` of each master for which that has any direction, among `dense` tiles."""
    found: Any = Block.gather(region, float64_factors).tiles
    factored = counts.sum(-1) > 0
    with meter.timed("convert", "compression"):
        tiles = {index: narrowed(found[index], counts[at]) for at, index in region if factored[at]}
    return either(region, codes, factored, dense, [Block(region, tiles)])


def samples_are_low_rank(
    tol: float, regions: Sequence[Region], blocks: Sequence[Sequence[Block]]
) -> list[bool]:
    """For each region, whether its one tile, which lies in its `blocks`, seems to compress."""
    with meter.timed("check", "ranks"):
        tiles = (
            Block.gather(*pair).dense_tile((0, 0)) for pair in zip(regions, blocks, strict=True)
        )
        return [looks_low_rank(tile.values(), tol) for tile in tiles]
