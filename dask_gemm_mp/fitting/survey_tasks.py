"""The pass by which ``tol`` learns what each way of holding a block's tiles would cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.backend.probes import least_error, storage_errors, tile_norms
from dask_gemm_mp.fitting.one_pass import WithRiders
from dask_gemm_mp.fitting.symmetry import hash_tile
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.range_finder import seems_low_rank
from dask_gemm_mp.lowrank.truncation import TruncationOptions, compress, truncate
from dask_gemm_mp.matrix.block_tasks import select_tiles
from dask_gemm_mp.matrix.loading import LazyBlock, is_symmetric
from dask_gemm_mp.matrix.sketch import Sketch, add_sketches, sketch_tile, vectors_for_tile
from dask_gemm_mp.matrix.tile_fingerprints import fingerprint_tiles
from dask_gemm_mp.tile import Block, DenseTile, Region, Tile, parallel
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Floats, Mask, move
from dask_gemm_mp.tile.factored import largest_rank
from dask_gemm_mp.tile.formats import E4M3, E5M2, FLOAT64, FLOATS, FORMATS, INT8, ZERO, Codes
from dask_gemm_mp.tile.placement import Ints
from dask_gemm_mp.tile.scaling import convert
from dask_gemm_mp.tile.table import factor_bytes, log2_total

#: Tiles are compressed to this fraction of an even share of the budget, to leave a choice.
_FINER = 0.35
#: Tiles whose norm has log2 beyond this stay dense, so products of their weights stay in range.
#: In a float32 matrix, their values must also neither overflow nor underflow when they are formed.
_LARGEST_LOG_NORM = {"float64": 300, "float32": 100}
#: To guess whether a tile compresses, its norm is estimated from one in this many rows.
_NORM_STRIDE = 16


class Request(NamedTuple):
    """What a survey is for."""

    log_tol: float  #: log2 of the relative error that the whole matrix may have.
    entries: int  #: The number of entries in the whole matrix.
    dtype: np.dtype[Any]
    #: log2 of the matrix's norm, if known. Else each block guesses it as its own times `spread`.
    log_norm: float | None = None
    spread: float = 1.0
    log_sampled_norm: float = -math.inf  #: No such guess is below this estimate from a sample.
    log_error_limit: float = math.inf  #: log2 of a limit on the absolute error.
    #: Whether tiles that stay dense may change their format. Those of a product's operands may not.
    narrow: bool = True
    transposed: bool = False  #: Whether the blocks are transposed views.
    hashed: bool = False  #: Whether to find out which tiles equal their mirror images.
    sketched: bool = False  #: Whether to take the sketch of the matrix, which is square.
    symmetric: bool = False  #: Whether the tiles below the diagonal are known to be copies.


class BlockScaling(NamedTuple):
    """One block's part of a `DiagonalScaling`."""

    shares: Floats  #: For each tile, log2 of the share that it may have of its usual error.
    row_units: Floats
    col_units: Floats


class Findings(NamedTuple):
    """What a survey found for one block."""

    #: By tile and format code, log2 of the error and of the norm; inf where it was not measured.
    dense: Floats
    fingerprints: Floats
    #: The options of each tile that compresses, by its index in the matrix.
    truncations: dict[Index, TruncationOptions]
    hashes: dict[Index, int]
    kept: Mask  #: The dense tiles that wait beside the factors, so that they are not made again.


class _Settled(NamedTuple):
    """All that is kept of a dense tile which need not be measured in narrower formats."""

    log_norm: float
    code: int
    fingerprint: Floats


class _TileFindings(NamedTuple):
    """What came of trying to compress one tile."""

    sketch: Sketch
    compressed: tuple[Tile, TruncationOptions] | None  #: Its float64 factors and their options.
    hash: int | None
    dense: DenseTile | _Settled  #: The tile itself, if its formats are still to be measured.


def survey(
    block: Block | LazyBlock, request: Request, copies: Mask, scaling: BlockScaling | None
) -> tuple[Block, Findings, Sketch]:
    """Give the float64 factors and the kept dense tiles, the findings, and the block's sketch.

    Each tile is made once. The tiles `copies` are skipped, as they will take the findings of their
    mirror images.
    """
    region = block.region
    # This maps each tile's position in the block to its index in the matrix.
    present = {at: index for at, index in region if _has_tile(block, at, index) and not copies[at]}
    if any(largest_rank(*region.tile_shape(at)) for at in present):
        return _survey_with_compression(block, present, request, scaling)

    # All tiles are too small to hold as factors.
    if isinstance(block, LazyBlock):
        whole = block.whole()
    else:
        whole = Block(region, {index: block.tiles[index] for index in present.values()})
    sketches = []
    for at in present if request.sketched else ():
        vectors = _sketch_vectors(region, at, request, scaling)
        sketches.append(sketch_tile(whole.tile(at), _region_of_tile(region, at), vectors, {}))
    return Block(region, {}), _measure_dense(whole, request), add_sketches(sketches)


def _has_tile(block: Block | LazyBlock, at: Index, index: Index) -> bool:
    if isinstance(block, LazyBlock):
        return bool(block.codes[at] != ZERO.code)
    return index in block.tiles


def _survey_with_compression(
    block: Block | LazyBlock,
    present: dict[Index, Index],
    request: Request,
    scaling: BlockScaling | None,
) -> tuple[Block, Findings, Sketch]:
    region = block.region

    def distance_from_diagonal(at: Index) -> int:
        return abs(region.rows.starts[at[0]] - region.cols.starts[at[1]])

    order = sorted(present, key=distance_from_diagonal)
    made: dict[Index, DenseTile] = {}
    if isinstance(block, LazyBlock):
        # The tile nearest the diagonal is most likely the largest, so it stands for the block.
        made[order[0]] = block.dense_tile(order[0])
        log_block_norm = made[order[0]].log2_norm()
    elif request.log_norm is None:
        log_block_norm = log2_total(tile_norms(block))
    else:
        log_block_norm = 0.0  # It is not used, as the matrix's norm is known.

    def survey_one(at: Index) -> _TileFindings:
        tile = made.pop(at) if at in made else block.dense_tile(at)
        found = _survey_tile(tile, region, at, present[at], request, scaling, log_block_norm)
        if found.dense is tile and isinstance(block, LazyBlock):
            # The source may write its next tile to the same array.
            return found._replace(dense=tile.holding(tile.data.copy("K")))
        return found

    results = dict(zip(order, parallel.each(survey_one, order), strict=True))
    unsettled: dict[Index, Tile] = {
        present[at]: result.dense
        for at, result in results.items()
        if isinstance(result.dense, DenseTile)
    }
    findings = _measure_dense(Block(region, unsettled), request)
    float64_factors: dict[Index, Tile] = {}
    for at, result in results.items():
        index = present[at]
        if result.compressed is not None:
            float64_factors[index], findings.truncations[index] = result.compressed
        if result.hash is not None:
            findings.hashes[index] = result.hash
        if isinstance(result.dense, _Settled):
            findings.fingerprints[at] = result.dense.fingerprint
            findings.dense[at] = _list_keep_or_drop(result.dense.log_norm, result.dense.code)
    sketch = add_sketches(result.sketch for result in results.values())
    kept = {}
    if isinstance(block, LazyBlock):
        # A matrix that does not compress stays lazy, so its tiles must not pile up here.
        compresses = 2 * len(float64_factors) >= len(present)
        for at, index in present.items():
            if index not in float64_factors and (compresses or index[0] == index[1]):
                kept[index] = unsettled[index]
                findings.kept[at] = True
    return Block(region, float64_factors | kept), findings, sketch


def _survey_tile(
    tile: DenseTile,
    region: Region,
    at: Index,
    index: Index,
    request: Request,
    scaling: BlockScaling | None,
    log_block_norm: float,
) -> _TileFindings:
    own = _region_of_tile(region, at)
    vectors = _sketch_vectors(region, at, request, scaling) if request.sketched else {}
    x = WithRiders(tile, vectors)
    compressed = None
    tile_hash = None
    settled = not request.narrow
    with meter.timed("convert", "compression"):
        log_norm = tile.log2_norm()
        threshold = _find_threshold(tile, request, np.fmax(log_block_norm, log_norm))
        if scaling is not None:
            threshold += scaling.shares[at]
        if _should_compress(tile, index, log_norm, threshold, request):
            on_diagonal = index[0] == index[1]
            compressed = compress(x, log_norm, threshold, request.dtype, on_diagonal)
        if compressed is not None:
            if request.hashed:
                tile_hash = hash_tile(tile, index)
            if request.narrow:
                settled = _beats_narrower_formats(compressed[1], tile)
    sketch = sketch_tile(tile, own, vectors, x.products) if request.sketched else Sketch({}, {})
    if not settled:
        return _TileFindings(sketch, compressed, tile_hash, tile)
    fingerprints = _take_fingerprints(Block(own, {index: tile}), request, np.array([[log_norm]]))
    summary = _Settled(log_norm, tile.format.code, fingerprints[0, 0])
    return _TileFindings(sketch, compressed, tile_hash, summary)


def _find_threshold(tile: DenseTile, request: Request, log_seen_norm: float) -> float:
    """Give log2 of the error to compress `tile` to, given the largest norm seen in this task."""
    log_norm = request.log_norm
    if log_norm is None:
        log_norm = max(log_seen_norm + math.log2(request.spread), request.log_sampled_norm)
    log_budget = min(request.log_tol + log_norm, request.log_error_limit)
    share = _FINER * math.sqrt(max(math.prod(tile.shape), 1) / request.entries)
    return log_budget + math.log2(share)


def _should_compress(
    tile: DenseTile, index: Index, log_norm: float, threshold: float, request: Request
) -> bool:
    if not abs(log_norm) < _LARGEST_LOG_NORM[request.dtype.name]:
        return False
    if not request.narrow:
        # An operand's tile that is within the threshold as a whole will be dropped.
        return not log_norm <= threshold
    # A symmetric tile on the diagonal stays dense, as factors would not be exactly symmetric.
    may_be_symmetric = index[0] == index[1] and tile.shape[0] == tile.shape[1]
    return not (may_be_symmetric and is_symmetric(tile.values()))


def _sketch_vectors(
    region: Region, at: Index, request: Request, scaling: BlockScaling | None
) -> dict[bool, Array]:
    """Give `vectors_for_tile`, on the task's device."""
    rows, cols = region.packed(at)
    units = () if scaling is None else (scaling.row_units[rows], scaling.col_units[cols])
    found = vectors_for_tile(_region_of_tile(region, at), request.symmetric, *units)
    return {transposed: move(vectors) for transposed, vectors in found.items()}


def _region_of_tile(region: Region, at: Index) -> Region:
    return Region(region.rows.only(at[0]), region.cols.only(at[1]))


def _beats_narrower_formats(truncations: TruncationOptions, tile: DenseTile) -> bool:
    """Say whether no narrower format is worth measuring, as factors are smaller and no worse."""
    sizes = factor_bytes(truncations.counts, sum(tile.shape))
    for fmt in FLOATS:
        dense_size = fmt.itemsize * math.prod(tile.shape)
        if dense_size > sizes[0]:
            continue
        best_error = truncations.errors[sizes <= dense_size].min(initial=np.inf)
        if not least_error(tile, fmt) > best_error:
            return False
    return True


def _take_fingerprints(block: Block, request: Request, norms: Floats) -> Floats:
    if not request.narrow:  # Nothing reads the fingerprints of a product's operands here.
        return np.zeros((*block.region.numblocks, 2))
    return fingerprint_tiles(block, request.transposed, norms)


def _measure_dense(block: Block, request: Request) -> Findings:
    """Measure each tile in the dense formats that it may take."""
    if request.narrow:
        log_budget = math.inf if request.log_norm is None else request.log_tol + request.log_norm
        dense = storage_errors(block, request.dtype, min(log_budget, request.log_error_limit))
        # A tile in int8 may stay so. No other format of its size can then be better.
        in_int8 = block.dense_codes == INT8.code
        dense[in_int8, INT8.code] = dense[in_int8, FLOAT64.code]
        dense[in_int8, E4M3.code] = np.inf
        dense[in_int8, E5M2.code] = np.inf
    else:
        norms = tile_norms(block)
        codes = block.dense_codes
        dense = np.empty((*codes.shape, len(FORMATS), 2))
        for at, _ in block.region:
            code = FLOAT64.code if codes[at] == ZERO.code else codes[at]
            dense[at] = _list_keep_or_drop(norms[at], code)
    kept = np.zeros(block.region.numblocks, bool)
    fingerprints = _take_fingerprints(block, request, dense[..., ZERO.code, 0])
    return Findings(dense, fingerprints, {}, {}, kept)


def _list_keep_or_drop(log_norm: float, code: int) -> Floats:
    """Give `Findings.dense` for a tile that can only be dropped, or kept in the format `code`."""
    options = np.full((len(FORMATS), 2), np.inf)
    options[ZERO.code] = log_norm, -np.inf
    options[code] = -np.inf, log_norm
    return options


def truncate_and_merge(
    region: Region,
    codes: Codes,
    counts: Ints,
    dense: Sequence[Block],
    surveyed: Sequence[Block],
) -> Block:
    """Truncate each tile's float64 factors to `counts`, or take it as the survey kept it.

    All other tiles are taken from `dense`.
    """
    found = Block.gather(region, surveyed)
    kept = found.dense
    factors: Any = found.factored
    tiles: dict[Index, Tile] = {}
    from_survey = np.zeros(region.numblocks, bool)
    with meter.timed("convert", "compression"):
        for at, index in region:
            if counts[at].any():
                tiles[index] = truncate(factors[index], counts[at])
            elif index in kept and codes[at]:
                tiles[index] = convert(kept[index], FORMATS[codes[at]])
            from_survey[at] = index in tiles
    return select_tiles(region, codes, from_survey, dense, [Block(region, tiles)])


def samples_are_low_rank(
    tol: float, regions: Sequence[Region], blocks: Sequence[Sequence[Block]]
) -> list[bool]:
    """Say for each region whether its one tile, which lies in its `blocks`, seems to compress."""
    answers = []
    for region, covering in zip(regions, blocks, strict=True):
        tile = Block.gather(region, covering).dense_tile((0, 0))
        with meter.timed("check", "norms"):
            some_rows = tile.part(slice(None, None, _NORM_STRIDE), slice(None))
            allowed = tol * math.sqrt(_NORM_STRIDE) * np.exp2(some_rows.log2_norm())
        answers.append(seems_low_rank(Implicit.of(tile), allowed))
    return answers
