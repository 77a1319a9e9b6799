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
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.tile import AnyTile, scaling
from dask_gemm_mp.tile.dense import scale_into
from dask_gemm_mp.tile.devices import Array, library, move
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format

#: Multiplying in float32 is off by about this fraction of the terms, operands' rounding included.
FLOAT32_ERROR = 4 * FLOAT32.roundoff
#: Directions run in float32 only if log2 of the cutoff is within this, so that they stay in range.
_NARROW_RANGE = 40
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
        """`log_norm` is only read for a dense tile."""
        self._tile, self.is_dense = tile, not isinstance(tile, LowRankTile)
        self._arrays: dict[Format, _Arrays] = {}
        #: log2 of the norm of the directions from each one on; for a dense tile, of the whole.
        self._tails, self._rank = [log_norm], tile.shape[0]
        #: log2 of about its spectral norm.
        self.size = log_norm
        #: For a dense tile, the terms that `fold_together` has made with each factored partner.
        self.folded: dict[Side, list[Thin]] = {}
        if isinstance(tile, LowRankTile):
            with np.errstate(divide="ignore"):
                tails = np.log2(np.cumsum(tile.weights[::-1] ** 2)[::-1]) / 2 + tile.exponent
                self.size = float(np.log2(abs(tile.weights[0]))) + tile.exponent
            self._tails, self._rank = tails.tolist(), tile.rank

    def above(self, log_limit: float) -> int:
        """The leading directions to keep, so that the others have a norm within 2**log_limit."""
        if not log_limit > -math.inf:  # Nothing may be dropped, or the other tile is not finite.
            return self._rank
        count = bisect.bisect_left(self._tails, -log_limit, key=operator.neg)
        return self._rank * count if self.is_dense else count

    def arrays(self, fmt: Format, count: int) -> _Arrays:
        """At least its `count` leading directions, in float64 or float32."""
        known = self._arrays.get(fmt)
        if known is None or len(known.inner) < count:
            # A side that is asked twice, or for its trailing directions, will soon need them all.
            count = self._rank if known or fmt is FLOAT32 else count
            with meter.timed("convert", "factors"):
                known = self._arrays[fmt] = self._decoded(fmt, count)
        return known

    def _decoded(self, fmt: Format, count: int) -> _Arrays:
        tile = self._tile
        if isinstance(tile, LowRankTile):
            outer, inner = tile.directions(fmt.dtype, count)
            early = tile.exponent if abs(tile.exponent) <= _EARLY_EXPONENT else 0
            weights = move(np.ldexp(tile.weights[:count], early).astype(fmt.dtype), tile.device)
            return _Arrays(outer, inner * weights[:, None], tile.exponent - early)
        if fmt is FLOAT64:
            return _Arrays(None, tile.values(), 0)
        values = np.empty_like(tile.data, np.float32)
        scaling.write_operand(tile, fmt, values)
        return _Arrays(None, values, scaling.operand_exponent(tile, fmt))


def thin_terms(pairs: Sequence[tuple[Side, Side]], log_cutoff: float) -> list[Thin]:
    """Terms whose sum is Σ a·bᵀ. Directions are dropped, or narrowed, as the cutoff allows."""
    terms, jobs = [], {FLOAT64: list[Any](), FLOAT32: []}
    log_narrow = _log_narrow(log_cutoff)
    for a, b in pairs:
        if b in a.folded or a in b.folded:
            terms += [(y, x) for x, y in a.folded.pop(b, ())] + b.folded.pop(a, [])
            continue
        kept = a.above(log_cutoff - b.size), b.above(log_cutoff - a.size)
        if not (kept[0] and kept[1]):
            continue
        swap = a.is_dense or (not b.is_dense and kept[1] < kept[0])
        (thin, other), (rank, other_rank) = ((b, a), kept[::-1]) if swap else ((a, b), kept)
        split = rank if thin.is_dense else min(thin.above(log_narrow - other.size), rank)
        if split:
            jobs[FLOAT64].append((thin, 0, split, other, other_rank, swap))
        if split < rank:
            jobs[FLOAT32].append((thin, split, rank, other, other_rank, swap))
    for fmt, own in jobs.items():
        flops, negligible = 0, 4.0**log_cutoff if fmt is FLOAT32 and own else None
        with meter.timed("kernel", fmt.name):
            for thin, start, stop, other, count, swap in own:
                left, right = thin.arrays(fmt, stop), other.arrays(fmt, count)
                x, y, volume = _folded(left, start, stop, right, count, negligible)
                terms.append((y, x) if swap else (x, y))
                flops += 2 * volume
        if flops:
            meter.count("flops", fmt.name, flops)
    meter.count("ranks", "products", len(pairs))
    meter.count("ranks", "directions", sum(len(x) for x, _ in terms))
    return terms


def _log_narrow(log_cutoff: float) -> float:
    """log2 of the norm below which a term may run in float32."""
    narrows = interface.current().FLOAT32_IS_FASTER and abs(log_cutoff) <= _NARROW_RANGE
    return log_cutoff - math.log2(FLOAT32_ERROR) if narrows else -math.inf


def _folded(
    thin: _Arrays, start: int, stop: int, other: _Arrays, count: int, negligible: float | None
) -> tuple[Array, Array, int]:
    """x and y for some directions of `thin` and `count` of `other`, and their multiplications.

    Trailing directions are dropped while the sum of their squared norms stays `negligible`.
    """
    if thin.outer is None:
        # The table promised factors, but both tiles are dense, so they are their own thin terms.
        return thin.inner.T, other.inner.T, 0
    core = thin.inner[start:stop] @ other.inner[:count].T
    volume = core.size * thin.inner.shape[1]
    if exponent := thin.exponent + other.exponent:
        scale_into(core, core, exponent)
    if negligible is not None:
        core = _leading(core, negligible)
    x = thin.outer[start : start + len(core)]
    if other.outer is None:
        return x, core, volume
    return x, core @ other.outer[:count], volume + core.size * other.outer.shape[1]


def _leading(core: Array, negligible: float) -> Array:
    """Weights only bound what a direction adds. Its row of the core tells it."""
    squares, tail = np.vecdot(core, core).tolist(), 0.0
    while squares and (tail := tail + squares[-1]) < negligible:
        squares.pop()
    return core[: len(squares)]


def fold_together(dense: Side, partners: Sequence[Side], log_cutoff: float) -> None:
    """Make the terms of a dense tile with all its factored partners, which reads it only once."""
    if not (height := dense.above(log_cutoff - max(thin.size for thin in partners))):
        return
    many = sum(thin.above(log_cutoff - dense.size) for thin in partners) >= _WORTH_CONVERTING
    log_narrow = _log_narrow(log_cutoff) if many else -math.inf
    limits = math.inf, log_narrow - dense.size, log_cutoff - dense.size
    dense.folded = {thin: [] for thin in partners}
    for fmt, first, last in (FLOAT64, *limits[:2]), (FLOAT32, *limits[1:]):
        ranges = ((t, t.above(first), t.above(max(last, limits[2]))) for t in partners)
        jobs = [(t, t.arrays(fmt, stop), start, stop) for t, start, stop in ranges if start < stop]
        if not jobs:
            continue
        whole = dense.arrays(fmt, height)
        with meter.timed("kernel", fmt.name):
            rows = library().concatenate([x.inner[start:stop] for _, x, start, stop in jobs])
            cores, done = rows @ whole.inner.T, 0
            for thin, arrays, start, stop in jobs:
                core, done = cores[done : done + stop - start], done + stop - start
                scale_into(core, core, arrays.exponent + whole.exponent)
                core = _leading(core, 4.0**log_cutoff) if fmt is FLOAT32 else core
                assert arrays.outer is not None
                dense.folded[thin].append((arrays.outer[start : start + len(core)], core))
        meter.count("flops", fmt.name, 2 * len(rows) * whole.inner.size)
