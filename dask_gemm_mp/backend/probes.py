"""The random vectors Ω, and the tasks that probe blocks for norms and errors.

For a matrix M and p standard normal vectors Ω, ‖MΩ‖²/p estimates ‖M‖². It is least reliable when M
has rank one, where it is ‖M‖² times a χ² variable with p degrees of freedom, over p.

Probes, sketches and fingerprints all take their vectors from `draw_vectors`, and multiply by them
with the `apply` of a tile or a block. Each does so inside a task that has the tiles anyway, so that
a lazy tile is not made a second time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.tile import Block, DenseTile, Span, scaling
from dask_gemm_mp.tile.dense import find_gpu_extents, log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, library_of, move
from dask_gemm_mp.tile.formats import FLOATS, FORMATS, ZERO, Format, holds

#: Some tile rows of a matrix with few columns, and their values.
Rows = tuple[Span, Floats]
#: `probe`, or `probe_with_squares`.
Multiply = Callable[[Block, int, Sequence[Rows] | None], Rows]

#: The number p of vectors that probe a product.
COUNT = 16
#: This many rows of a tile are rounded to a format, to find out whether all are worth rounding.
_SAMPLED_ROWS = 16

#: Drawing the rows of Ω for a tile up to this size takes about as long as using them, so they are
#: cached. That takes at most 24 MiB.
_CACHED_SIZE = 1024

# Each use of random numbers has its own seed, so that they are independent.
RESULT_SEED = 0x6D70_0001  #: It probes and audits a product.
CHECK_SEED = 0x6D70_0002  #: It checks updates.
SIGN_SEED = 0x6D70_0003  #: It draws random signs.
FINGERPRINT_SEED = 0x6D70_0004  #: It takes the fingerprints of tiles.
RANGE_SEED = 0x6D70_0005  #: It draws the samples that compress a tile.
#: The seed of a sketch. Stores hold sketches, so it must never change.
SKETCH_SEED = 0x6D70_0100


def draw_vectors(seed: int, count: int, piece: int, length: int) -> Floats:
    """Draw `length` rows of `count` standard normal vectors, divided by √count.

    Each `piece` has its own stream, so a task draws only the rows that it needs. A longer draw
    starts with the rows of a shorter one. The result may be cached, so do not write to it.
    """
    draw = _draw_cached if length <= _CACHED_SIZE else _draw
    return draw(seed, count, piece, length)


def _draw(seed: int, count: int, piece: int, length: int) -> Floats:
    # NumPy promises that RandomState's numbers never change, which stored sketches rely on. Its
    # default generator makes no such promise, but is faster.
    make_generator = np.random.RandomState if seed == SKETCH_SEED else np.random.default_rng
    rows: Floats = make_generator([seed, piece]).standard_normal((length, count)) / count**0.5
    return rows


_draw_cached = functools.lru_cache(maxsize=192)(_draw)


def vectors(span: Span, seed: int) -> Floats:
    """Draw the rows of Ω/√p for `span`. They do not depend on how tiles are grouped."""
    tiles = zip(span.tiles, span.sizes, strict=True)
    return np.concatenate([draw_vectors(seed, COUNT, tile, size) for tile, size in tiles])


def copy_to_host(arrays: Sequence[Array]) -> list[Floats]:
    """Bring small arrays from one device to the host in a single copy."""
    if not arrays:
        return []
    flat = [array.reshape(-1) for array in arrays]
    joined = move(library_of(flat[0]).concatenate(flat), "cpu")
    ends = np.cumsum([array.size for array in arrays])
    pieces = np.split(joined, ends[:-1])
    return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def estimate_log_skew(omega: Floats, product: Floats) -> float:
    """Estimate log2 ‖M − Mᵀ‖ from `product`, which is M @ omega, as that of Ωᵀ(M − Mᵀ)Ω."""
    two_sided = omega.T @ product
    return log2_norm(two_sided - two_sided.T)


def tile_norms(block: Block) -> Floats:
    """Compute log2 of each tile's norm: -inf for a zero tile, NaN if it is not finite."""
    with meter.timed("check", "norms"):
        return _norms(block)


def _norms(block: Block) -> Floats:
    norms = np.full(block.region.numblocks, -np.inf)
    tiles = {at: block.tiles[index] for at, index in block.region if index in block.tiles}
    for at, norm in zip(tiles, interface.current().log2_norms([*tiles.values()]), strict=True):
        norms[at] = norm
    return norms


def storage_errors(block: Block, dtype: np.dtype[Any], log_most: float = np.inf) -> Floats:
    """Measure, by tile and format code, log2 of the norms of the error and of the rounded tile.

    Both may be inf where a few rows alone have an error above 2**log_most.
    """
    block = Block(block.region, {index: tile.dense() for index, tile in block.tiles.items()})
    find_gpu_extents(block.tiles.values())
    norms = _norms(block)
    result = np.full((*block.region.numblocks, len(FORMATS), 2), np.inf)
    # Dropping a tile loses all of it, and leaves nothing.
    result[:, :, ZERO.code, 0] = norms
    result[:, :, ZERO.code, 1] = -np.inf

    trials: list[interface.Trial] = []
    for (at, _), fmt in itertools.product(block.region, FLOATS):
        if norms[at] == -np.inf or holds(fmt, (tile := block.dense_tile(at)).format):
            result[at][fmt.code] = -np.inf, norms[at]
        elif not np.isnan(norms[at]) and not _fails_on_sample(tile, fmt, norms[at], log_most):
            trials.append((at, tile, fmt))

    for (at, tile, fmt), log_norms in interface.current().try_formats(trials, dtype):
        result[at][fmt.code] = np.add(log_norms, tile.top)
        seems_exact = log_norms[0] == -np.inf
        if seems_exact and tile.reaches_below(tile.top - 1000):
            result[at][fmt.code, 0] = tile.top - 1000  # Some entries are too small to see.
    return result


def _fails_on_sample(tile: DenseTile, fmt: Format, log_norm: float, log_most: float) -> bool:
    """Say whether a few rows prove that `tile` has an error above 2**log_most in `fmt`."""
    if tile.device != "cpu":
        return False  # A GPU tries all formats at once, which is faster than sampling each.
    may_fail = log_norm + np.log2(fmt.roundoff) > log_most
    return bool(may_fail and least_error(tile, fmt) > log_most)


def least_error(tile: DenseTile, fmt: Format) -> float:
    """Give log2 of a lower bound on a tile's error in `fmt`, by rounding only a few rows."""
    # The rows get the extent of the whole tile, so that they are scaled as it would be.
    rows = DenseTile(tile.data[:_SAMPLED_ROWS], tile.format, tile.exponent, [tile.extent])
    return log2_norm(scaling.convert(rows, fmt).values() - rows.values())


def probe(block: Block, scale: int, x: Sequence[Rows] | None) -> Rows:
    """Compute ``block @ x / 2**scale``, where `x` is Ω unless its rows are given."""
    cols = block.region.cols
    with meter.timed("check", "probes"):
        right = vectors(cols, RESULT_SEED) if x is None else _select(x, cols)
        return block.region.rows, block.apply(right, scale)


def probe_with_squares(block: Block, scale: int, x: Sequence[Rows] | None) -> Rows:
    """Run `probe`, and add a column with the sum of squares of each row of ``block / 2**scale``."""
    rows, values = probe(block, scale, x)
    squares = np.zeros(len(values))
    with meter.timed("check", "probes"), np.errstate(all="ignore"):
        for at, index in block.region:
            if index in block.tiles:
                squares[rows.packed(at[0])] += block.tiles[index].row_squares(scale)
    return rows, np.column_stack([values, squares])


def probe_with_norms(
    block: Block,
    multiply: Multiply,
    norms: Callable[[Block], Floats] | None,
    scale: int,
    x: Sequence[Rows] | None,
) -> tuple[Rows, Floats | None]:
    """Run ``multiply(block, scale, x)``, and ``norms(block)`` if that is given, in one task."""
    return multiply(block, scale, x), None if norms is None else norms(block)


def add_rows(parts: Sequence[Rows]) -> Rows:
    """Add up parts that cover the same rows."""
    return parts[0][0], np.sum([values for _, values in parts], axis=0)


def join_rows(parts: Sequence[Rows], length: int) -> Floats:
    """Add up `parts`, each at its place in a matrix of `length` rows."""
    out = np.zeros((length, parts[0][1].shape[1]))
    for span, values in parts:
        out[span.entries()] += values
    return out


def _select(parts: Sequence[Rows], span: Span) -> Floats:
    """Gather the rows for `span` from `parts`."""
    by_tile = {}
    for rows, values in parts:
        for position, tile in enumerate(rows.tiles):
            by_tile[tile] = values[rows.packed(position)]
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
