"""The product of two tiles, one or both held as factors, as thin terms.

The product of U·Vᵀ and X·Yᵀ is U·(VᵀX)·Yᵀ. Its small core is folded into the side with more
directions, which leaves two thin matrices: in float64, and in float32 for the directions that need
no more. A `ThinSum` joins those of all inner tiles.
"""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.tile import AnyTile, Tile, scaling
from dask_gemm_mp.tile.bits import scale_into
from dask_gemm_mp.tile.devices import Array, library, move
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format

#: Multiplying in float32 is off by about this fraction of the terms, operands' rounding included.
FLOAT32_ERROR = 4 * FLOAT32.roundoff
#: Directions run in float32 only if log2 of the cutoff is within this, so that they stay in range.
_FLOAT32_RANGE = 40
#: Up to this exponent, a tile's scale goes into its weights, which spares each product a step.
_EARLY_EXPONENT = 16
#: Fewer directions than this do not repay a copy of a dense tile in float32.
_WORTH_CONVERTING = 64

#: The two thin matrices x and y of a product xᵀ·y.
Thin = tuple[Array, Array]


class _Arrays(NamedTuple):
    """A tile as ``2**exponent · outerᵀ·inner``, where `inner` has the weights or is all of it."""

    outer: Array | None
    inner: Array
    exponent: int


class Side:
    """A tile of A, or the transpose of one of B. Directions are decoded when first asked for."""

    def __init__(self, tile: AnyTile, log_norm: float) -> None:
        """`log_norm` is log2 of the tile's norm, and is only read for a dense tile."""
        self._tile = tile
        self._decoded: dict[Format, _Arrays] = {}
        self.is_dense = isinstance(tile, Tile)
        #: For a dense tile, the terms that `fold_together` has made with each factored partner.
        self.folded: dict[Side, list[Thin]] = {}
        #: This is log2 of about its spectral norm.
        self.size: float
        #: For each direction, log2 of the norm of those from it on. A dense tile has one entry.
        self._log_tails: list[float]
        if isinstance(tile, Tile):
            self._rank = tile.shape[0]
            self.size = log_norm
            self._log_tails = [log_norm]
        else:
            self._rank = tile.rank
            tail_squares = np.cumsum(tile.weights[::-1] ** 2)[::-1]
            with np.errstate(divide="ignore"):
                self.size = float(np.log2(abs(tile.weights[0]))) + tile.exponent
                self._log_tails = (np.log2(tail_squares) / 2 + tile.exponent).tolist()

    def count_above(self, log_limit: float) -> int:
        """Count the leading directions to keep, so that the rest have a norm within 2**log_limit.

        A dense tile keeps all of its rows or none.
        """
        if not log_limit > -math.inf:  # Nothing may be dropped, or the other tile is not finite.
            return self._rank
        count = bisect.bisect_left(self._log_tails, -log_limit, key=operator.neg)
        return self._rank if self.is_dense and count else count

    def arrays(self, fmt: Format, count: int) -> _Arrays:
        """Give at least its `count` leading directions, in float64 or float32."""
        known = self._decoded.get(fmt)
        if known is not None and len(known.inner) >= count:
            return known
        # A side that is asked twice, or for its trailing directions, will soon need them all.
        if known is not None or fmt is FLOAT32:
            count = self._rank
        with meter.timed("convert", "factors"):
            arrays = self._decode(fmt, count)
        self._decoded[fmt] = arrays
        return arrays

    def _decode(self, fmt: Format, count: int) -> _Arrays:
        tile = self._tile
        if not isinstance(tile, Tile):
            outer, inner = tile.directions(fmt.dtype, count)
            early = tile.exponent if abs(tile.exponent) <= _EARLY_EXPONENT else 0
            weights = move(np.ldexp(tile.weights[:count], early).astype(fmt.dtype), tile.device)
            return _Arrays(outer, inner * weights[:, None], tile.exponent - early)
        if fmt is FLOAT64:
            return _Arrays(None, tile.values(), 0)
        values = np.empty_like(tile.data, np.float32)
        scaling.write_operand(tile, fmt, values)
        return _Arrays(None, values, scaling.operand_exponent(tile, fmt))


#: Directions `start` to `stop` of the thinner side times `count` leading ones of the other side, as
#: (thin, start, stop, other, count, whether the thinner side is B). It is a plain tuple for speed.
_Job = tuple[Side, int, int, Side, int, bool]


def thin_terms(pairs: Sequence[tuple[Side, Side]], log_cutoff: float) -> list[Thin]:
    """Make terms whose sum is Σ a·bᵀ. Directions are dropped, or narrowed, as the cutoff allows."""
    terms: list[Thin] = []
    jobs: dict[Format, list[_Job]] = {FLOAT64: [], FLOAT32: []}
    log_float32_limit = _log_float32_limit(log_cutoff)
    for a, b in pairs:
        if b in a.folded:
            terms += [(y, x) for x, y in a.folded.pop(b)]
        elif a in b.folded:
            terms += b.folded.pop(a)
        else:
            _plan_product(a, b, log_cutoff, log_float32_limit, jobs)
    for fmt, own in jobs.items():
        terms += _run_jobs(own, fmt, log_cutoff)
    meter.count("ranks", "products", len(pairs))
    meter.count("ranks", "directions", sum(len(x) for x, _ in terms))
    return terms


def _plan_product(
    a: Side, b: Side, log_cutoff: float, log_float32_limit: float, jobs: dict[Format, list[_Job]]
) -> None:
    """Add the work for a·bᵀ to `jobs`: leading directions in float64, and the rest in float32."""
    rank_a = a.count_above(log_cutoff - b.size)
    rank_b = b.count_above(log_cutoff - a.size)
    if not (rank_a and rank_b):
        return
    b_is_thinner = a.is_dense or (not b.is_dense and rank_b < rank_a)
    thin, other = (b, a) if b_is_thinner else (a, b)
    rank, other_rank = (rank_b, rank_a) if b_is_thinner else (rank_a, rank_b)
    split = rank
    if not thin.is_dense:
        split = min(thin.count_above(log_float32_limit - other.size), rank)
    if split:
        jobs[FLOAT64].append((thin, 0, split, other, other_rank, b_is_thinner))
    if split < rank:
        jobs[FLOAT32].append((thin, split, rank, other, other_rank, b_is_thinner))


def _run_jobs(jobs: Sequence[_Job], fmt: Format, log_cutoff: float) -> list[Thin]:
    """Make the thin term of each job, in `fmt`."""
    terms = []
    flops = 0
    negligible = 4.0**log_cutoff if fmt is FLOAT32 and jobs else None
    with meter.timed("kernel", fmt.name):
        for thin, start, stop, other, count, b_is_thinner in jobs:
            left = thin.arrays(fmt, stop)
            right = other.arrays(fmt, count)
            x, y, multiplications = _fold_core(left, start, stop, right, count, negligible)
            terms.append((y, x) if b_is_thinner else (x, y))
            flops += 2 * multiplications
    if flops:
        meter.count("flops", fmt.name, flops)
    return terms


def _log_float32_limit(log_cutoff: float) -> float:
    """Give log2 of the norm below which a term may run in float32."""
    if interface.current().FLOAT32_IS_FASTER and abs(log_cutoff) <= _FLOAT32_RANGE:
        return log_cutoff - math.log2(FLOAT32_ERROR)
    return -math.inf


def _fold_core(
    thin: _Arrays, start: int, stop: int, other: _Arrays, count: int, negligible: float | None
) -> tuple[Array, Array, int]:
    """Make x and y for some directions of `thin` and `count` of `other`, and count the work.

    Trailing directions are dropped while the sum of their squared norms stays `negligible`.
    """
    if thin.outer is None:
        # The table promised factors, but both tiles are dense, so they are their own thin terms.
        return thin.inner.T, other.inner.T, 0
    core = thin.inner[start:stop] @ other.inner[:count].T
    multiplications = core.size * thin.inner.shape[1]
    exponent = thin.exponent + other.exponent
    if exponent:
        scale_into(core, core, exponent)
    if negligible is not None:
        core = _drop_negligible_rows(core, negligible)
    x = thin.outer[start : start + len(core)]
    if other.outer is None:
        return x, core, multiplications
    return x, core @ other.outer[:count], multiplications + core.size * other.outer.shape[1]


def _drop_negligible_rows(core: Array, negligible: float) -> Array:
    """Drop trailing rows of `core` while the sum of their squares stays below `negligible`.

    A weight only bounds what its direction adds to a product. The core's row tells it exactly.
    """
    squares = np.vecdot(core, core).tolist()
    dropped = 0.0
    while squares and dropped + squares[-1] < negligible:
        dropped += squares.pop()
    return core[: len(squares)]


def fold_together(dense: Side, partners: Sequence[Side], log_cutoff: float) -> None:
    """Make the terms of a dense tile with all its factored partners, which reads it only once."""
    height = dense.count_above(log_cutoff - max(thin.size for thin in partners))
    if not height:
        return
    ranks = [thin.count_above(log_cutoff - dense.size) for thin in partners]
    log_float32_limit = -math.inf
    if sum(ranks) >= _WORTH_CONVERTING:
        log_float32_limit = _log_float32_limit(log_cutoff)

    directions: dict[Format, list[tuple[Side, int, int]]] = {FLOAT64: [], FLOAT32: []}
    for thin, rank in zip(partners, ranks, strict=True):
        split = min(thin.count_above(log_float32_limit - dense.size), rank)
        if split:
            directions[FLOAT64].append((thin, 0, split))
        if split < rank:
            directions[FLOAT32].append((thin, split, rank))
    dense.folded = {thin: [] for thin in partners}
    for fmt, own in directions.items():
        if own:
            _fold_directions(dense, height, own, fmt, log_cutoff)


def _fold_directions(
    dense: Side,
    height: int,
    directions: Sequence[tuple[Side, int, int]],
    fmt: Format,
    log_cutoff: float,
) -> None:
    """Multiply `dense` by the directions (partner, start, stop) in one call, and keep the terms."""
    jobs = [(thin, thin.arrays(fmt, stop), start, stop) for thin, start, stop in directions]
    whole = dense.arrays(fmt, height)
    with meter.timed("kernel", fmt.name):
        rows = library().concatenate([arrays.inner[start:stop] for _, arrays, start, stop in jobs])
        cores = rows @ whole.inner.T
        offset = 0
        for thin, arrays, start, stop in jobs:
            core = cores[offset : offset + stop - start]
            offset += stop - start
            scale_into(core, core, arrays.exponent + whole.exponent)
            if fmt is FLOAT32:
                core = _drop_negligible_rows(core, 4.0**log_cutoff)
            assert arrays.outer is not None
            dense.folded[thin].append((arrays.outer[start : start + len(core)], core))
    meter.count("flops", fmt.name, 2 * len(rows) * whole.inner.size)
