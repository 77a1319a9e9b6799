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

from dask_gemm_mp.devices import Array, move
from dask_gemm_mp.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.kernels import backend, meter
from dask_gemm_mp.tile import AnyTile, LowRankTile, scaling
from dask_gemm_mp.tile.dense import scale_into

#: Multiplying in float32 is off by about this fraction of the terms, operands' rounding included.
FLOAT32_ERROR = 4 * FLOAT32.roundoff
#: Directions run in float32 only if log2 of the cutoff is within this, so that they stay in range.
_NARROW_RANGE = 40

#: The two thin matrices x and y of a product xᵀ·y.
Thin = tuple[Array, Array]


class _Arrays(NamedTuple):
    """A tile as ``2**exponent · outerᵀ·diag(weights)·inner``. A dense tile has only `inner`."""

    outer: Array | None
    weights: Array | None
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
        """Its `count` leading directions in float64 or float32."""
        known = self._arrays.get(fmt)
        if known is None or len(known.inner) < count:
            # A side that is asked a second time is likely to be asked again, so it decodes all.
            known = self._arrays[fmt] = self._decoded(fmt, self._rank if known else count)
        outer, weights, inner, exponent = known
        if outer is None or weights is None:
            return known
        return _Arrays(outer[:count], weights[:count], inner[:count], exponent)

    def _decoded(self, fmt: Format, count: int) -> _Arrays:
        tile = self._tile
        if isinstance(tile, LowRankTile):
            outer, inner = tile.directions(fmt.dtype, count)
            weights = move(tile.weights[:count].astype(fmt.dtype), tile.device)
            return _Arrays(outer, weights, inner, tile.exponent)
        if fmt is FLOAT64:
            return _Arrays(None, None, tile.values(), 0)
        values = np.empty_like(tile.data, np.float32)
        scaling.write_operand(tile, fmt, values)
        return _Arrays(None, None, values, scaling.operand_exponent(tile, fmt))


def thin_terms(pairs: Sequence[tuple[Side, Side]], log_cutoff: float) -> list[Thin]:
    """Terms whose sum is Σ a·bᵀ. Directions are dropped, or narrowed, as the cutoff allows."""
    narrows = backend.current().FLOAT32_IS_FASTER and abs(log_cutoff) <= _NARROW_RANGE
    log_narrow = log_cutoff - math.log2(FLOAT32_ERROR) if narrows else -math.inf
    jobs: dict[Format, list[tuple[_Arrays, int, _Arrays, bool]]] = {FLOAT64: [], FLOAT32: []}
    with meter.timed("convert", "factors"):
        for a, b in pairs:
            kept = a.above(log_cutoff - b.size), b.above(log_cutoff - a.size)
            if not (kept[0] and kept[1]):
                continue
            swap = a.is_dense or (not b.is_dense and kept[1] < kept[0])
            (thin, other), (rank, other_rank) = ((b, a), kept[::-1]) if swap else ((a, b), kept)
            split = rank if thin.is_dense else min(thin.above(log_narrow - other.size), rank)
            for fmt, start, stop in (FLOAT64, 0, split), (FLOAT32, split, rank):
                if start < stop:
                    job = thin.arrays(fmt, stop), start, other.arrays(fmt, other_rank), swap
                    jobs[fmt].append(job)
    terms = []
    for fmt, own in jobs.items():
        flops, negligible = 0, 4.0**log_cutoff if narrows and fmt is FLOAT32 else None
        with meter.timed("kernel", fmt.name):
            for thin_arrays, start, other_arrays, swap in own:
                x, y, volume = _folded(thin_arrays, start, other_arrays, negligible)
                terms.append((y, x) if swap else (x, y))
                flops += 2 * volume
        if flops:
            meter.count("flops", fmt.name, flops)
    meter.count("ranks", "products", len(pairs))
    meter.count("ranks", "directions", sum(len(x) for x, _ in terms))
    return terms


def _folded(
    thin: _Arrays, start: int, other: _Arrays, negligible: float | None
) -> tuple[Array, Array, int]:
    """x and y for the directions of `thin` from `start` on, and the multiplications they took.

    Trailing directions are dropped while the sum of their squared norms stays `negligible`.
    """
    if thin.outer is None or thin.weights is None:
        # The table promised factors, but both tiles are dense, so they are their own thin terms.
        return thin.inner.T, other.inner.T, 0
    core = thin.inner[start:] @ other.inner.T
    volume = core.size * thin.inner.shape[1]
    core *= thin.weights[start:, None]
    if other.weights is not None:
        core *= other.weights
    scale_into(core, core, thin.exponent + other.exponent)
    if negligible is not None:
        # Weights only bound what a direction adds, and the core tells it.
        tails = np.vecdot(core, core)[::-1].cumsum()
        core = core[: len(core) - tails.searchsorted(negligible)]
    x = thin.outer[start : start + len(core)]
    if other.outer is None:
        return x, core, volume
    return x, core @ other.outer, volume + core.size * other.outer.shape[1]
