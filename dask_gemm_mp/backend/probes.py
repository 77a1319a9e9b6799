"""The random vectors Ω, and the tasks that probe blocks for norms and errors.

For a matrix M and p standard normal vectors Ω, ‖MΩ‖²/p estimates ‖M‖². It is least reliable when M
has rank one, where it is ‖M‖² times a χ² variable with p degrees of freedom, over p.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.tile import AnyTile, Block, Span, Tile, scaling
from dask_gemm_mp.tile.dense import find_gpu_extents, log2_norm
from dask_gemm_mp.tile.devices import Floats, library_of, move
from dask_gemm_mp.tile.formats import FORMATS, STORED, ZERO, Format, holds

#: Some tile rows of a matrix with few columns, and their values.
Rows = tuple[Span, Floats]
#: `probe`, or `probe_with_squares`.
Multiply = Callable[[Block, int, Sequence[Rows] | None], Rows]

#: The number p of vectors.
COUNT = 16
#: This many rows of a tile are rounded to a format, to find out whether all are worth rounding.
_SAMPLED_ROWS = 16

#: Seeds of the vectors that probe and audit a product, that check updates, of signs, of marks
#: and of the samples that compress a tile.
RESULT_SEED, CHECK_SEED, SIGN_SEED, MARK_SEED, RANGE_SEED = range(0x6D70_0001, 0x6D70_0006)
#: The seed of a sketch. Stores hold sketches, so it must never change.
SKETCH_SEED = 0x6D70_0100


def vectors(span: Span, seed: int) -> Floats:
    """The rows of Ω/√p for `span`. They do not depend on how tiles are grouped."""
    parts = [
        (_kept_rows if size <= _KEPT_SIZE else _rows)(seed, tile, size)
        for tile, size in zip(span.tiles, span.sizes, strict=True)
    ]
    return np.concatenate(parts)


def _rows(seed: int, tile: int, size: int) -> Floats:
    return np.random.default_rng([seed, tile]).standard_normal((size, COUNT)) / COUNT**0.5  # type: ignore[no-any-return]


#: Drawing the rows for a small tile takes about as long as using them, so up to 16 MiB are kept.
_KEPT_SIZE, _kept_rows = 1024, functools.lru_cache(maxsize=128)(_rows)


def tile_norms(block: Block) -> Floats:
    """log2 of each tile's norm: -inf for a zero tile, and NaN for one that is not finite."""
    with meter.timed("check", "norms"):
        return _norms(block)


def _norms(block: Block) -> Floats:
    norms = np.full(block.region.numblocks, -np.inf)
    tiles = {at: block.tiles[index] for at, index in block.region if index in block.tiles}
    for at, norm in zip(tiles, interface.current().log2_norms([*tiles.values()]), strict=True):
        norms[at] = norm
    return norms


def storage_errors(block: Block, dtype: np.dtype[Any], log_most: float = np.inf) -> Floats:
    """By tile and format code, log2 of the norms of the rounding error and of the rounded tile.

    They may be inf where a few rows alone have an error above 2**log_most.
    """
    block = Block(block.region, {index: tile.dense() for index, tile in block.tiles.items()})
    find_gpu_extents(block.tiles.values())
    result, norms = np.full((*block.region.numblocks, len(FORMATS), 2), np.inf), _norms(block)
    result[:, :, ZERO.code, 0], result[:, :, ZERO.code, 1] = norms, -np.inf
    trials: list[interface.Trial] = []
    for (at, _), fmt in itertools.product(block.region, STORED):
        if norms[at] == -np.inf or holds(fmt, (tile := block.dense_tile(at)).format):
            result[at][fmt.code] = -np.inf, norms[at]
        elif not np.isnan(norms[at]):
            # A GPU tries all formats at once, which is faster than sampling each.
            doubt = tile.device == "cpu" and norms[at] + np.log2(fmt.roundoff) > log_most
            if doubt and least_error(tile, fmt) > log_most:
                continue
            trials.append((at, tile, fmt))
    for (at, tile, fmt), errors in interface.current().try_formats(trials, dtype):
        result[at][fmt.code] = np.add(errors, tile.top)
        if errors[0] == -np.inf and tile.reaches_below(tile.top - 1000):
            result[at][fmt.code, 0] = tile.top - 1000  # Some entries are too small to see.
    return result


def least_error(tile: Tile, fmt: Format) -> float:
    """log2 of a part of a tile's error in `fmt`: that of a few rows, under the whole's scale."""
    rows = Tile(tile.data[:_SAMPLED_ROWS], tile.format, tile.exponent, [tile.extent])
    return log2_norm(scaling.convert(rows, fmt).values() - rows.values())


def probe(block: Block, scale: int, x: Sequence[Rows] | None) -> Rows:
    """``block @ x / 2**scale``, where `x` is Ω unless its rows are given."""
    cols = block.region.cols
    with meter.timed("check", "probes"):
        right = vectors(cols, RESULT_SEED) if x is None else _select(x, cols)
        return block.region.rows, block.apply(right, scale)


def probe_with_squares(block: Block, scale: int, x: Sequence[Rows] | None) -> Rows:
    """`probe`, with one more column: the sum of squares of each row of ``block / 2**scale``."""
    rows, values = probe(block, scale, x)
    squares = np.zeros(len(values))
    with meter.timed("check", "probes"), np.errstate(all="ignore"):
        for at, index in block.region:
            if index in block.tiles:
                squares[rows.packed(at[0])] += _row_squares(block.tiles[index], scale)
    return rows, np.column_stack([values, squares])


def _row_squares(tile: AnyTile, scale: int) -> Floats:
    if not isinstance(tile, Tile):
        return tile.row_squares(scale)
    values = tile.values(np.float64, scale)
    squares: Floats = move(library_of(values).einsum("ij,ij->i", values, values), "cpu")
    return squares


def probe_with_norms(
    block: Block,
    multiply: Multiply,
    norms: Callable[[Block], Floats] | None,
    scale: int,
    x: Sequence[Rows] | None,
) -> tuple[Rows, Floats | None]:
    """``multiply(block, scale, x)``, and ``norms(block)`` if that is given, in one task."""
    return multiply(block, scale, x), None if norms is None else norms(block)


def add_rows(parts: Sequence[Rows]) -> Rows:
    """The sum of parts that cover the same rows."""
    return parts[0][0], np.sum([values for _, values in parts], axis=0)


def join_rows(parts: Sequence[Rows], length: int) -> Floats:
    """The sum of `parts`, each at its place in a matrix of `length` rows."""
    out = np.zeros((length, parts[0][1].shape[1]))
    for span, values in parts:
        out[span.entries()] += values
    return out


def _select(parts: Sequence[Rows], span: Span) -> Floats:
    by_tile = {t: values[s.packed(n)] for s, values in parts for n, t in enumerate(s.tiles)}
    return np.concatenate([by_tile[tile] for tile in span.tiles])


def audit(parts: Sequence[Rows], exact: Floats, log_alarm: float, asked: str) -> None:
    """Record a result's error, from its products with Ω and the exact ones. Warn past the alarm."""
    error = log2_norm(join_rows(parts, len(exact)) - exact)
    reading = meter.reading()
    reading.error = 0.0 if error == -np.inf else float(np.exp2(error - log2_norm(exact)))
    if log_alarm < np.inf and np.isnan(error):
        reading.warning = f"the product misses {asked}: it overflows float64; scale the operands"
    elif error > log_alarm:
        reading.warning = (
            f"the product may miss {asked}: its error measures {reading.error:.1e}, and "
            "float64 can do no better on this data; raise tol"
        )
