"""The cores of all tile products of one inner tile, cut down to what matters.

The product of U·Vᵀ and X·Yᵀ is U·(VᵀX)·Yᵀ, and VᵀX is its *core*. A core shows what each direction
really adds to the product, which is often far less than its weight allows. So its trailing rows and
columns are dropped by their own norms, and only its leading corner stays in float64.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import meter
from dask_gemm_mp.lowrank.cutoff import find_log_limits
from dask_gemm_mp.lowrank.stacks import Decoded, Stack
from dask_gemm_mp.tile.bits import scale_into
from dask_gemm_mp.tile.block import Index
from dask_gemm_mp.tile.devices import Array, Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, Format
from dask_gemm_mp.tile.placement import Ints

#: One product's share of a thin term, as (kept, core, other, whether `kept` is B's). The rows of
#: `kept` are outer vectors. Each pairs with its row of ``core @ other``, or of `core` if `other` is
#: None. It is a plain tuple for speed.
Piece = tuple[Array, Array, Array | None, bool]
#: A piece with the position of its tile, and the format of its arrays.
Placed = tuple[Index, Format, Piece]
#: An operand's directions in float64, and then, if float32 is used, more of them in that.
_ByFormat = Mapping[Format, Decoded]


class InnerTile(NamedTuple):
    """The operands' tiles for one inner tile."""

    a: Stack
    b: Stack
    mask: Mask  #: The products (i, j) to run.


class Cores:
    """The products of one inner tile. B's tiles are decoded once, for all runs of tile rows."""

    def __init__(self, inner: InnerTile, log_cutoff: float) -> None:
        """Each product may drop, and may round away, terms of about 2**log_cutoff."""
        self._a, self._b, self._mask = inner
        self._log_limits = find_log_limits(log_cutoff, inner.a.log_size, inner.b.log_size)
        self._right = self._decode(inner.b, inner.a, np.logical_or.reduce(inner.mask, 0))
        self._right_values = functools.cache(inner.b.values)
        meter.count("ranks", "products", int(inner.mask.sum()))

    def _decode(self, stack: Stack, other: Stack, wanted: Mask) -> _ByFormat:
        limits = self._log_limits.items()
        return {fmt: stack.decode(fmt, limit - other.log_size, wanted) for fmt, limit in limits}

    def bytes_by_row(self) -> Floats:
        """Estimate, for each tile row, the memory that `cut` takes for it."""
        entry_size = 4 if FLOAT32 in self._log_limits else 8
        across = max(decoded.starts[-1] for decoded in self._right.values())
        across_dense = sum(tile.shape[0] for tile in self._b.dense.values())
        entries = np.zeros(len(self._mask))
        for i, factored in self._a.factored.items():
            entries[i] = factored.rank * (across + across_dense + sum(factored.shape))
        for i, dense in self._a.dense.items():
            entries[i] = dense.shape[0] * across
        return entry_size * entries

    def cut(self, rows: range) -> list[Placed]:
        """List the pieces of the products for some tile rows."""
        mask = np.zeros_like(self._mask)
        mask[rows] = self._mask[rows]
        left = self._decode(self._a, self._b, np.logical_or.reduce(mask, 1))
        placed = list(
            self._cut_factored(left, _among(self._right, np.logical_or.reduce(mask, 0)), mask)
        )
        for i in self._a.dense:
            values = functools.partial(self._a.values, i)
            for j, fmt, kept, core in self._cut_dense(values, self._right, mask[i]):
                placed.append(((i, j), fmt, (kept, core, None, True)))
        for j in self._b.dense:
            values = functools.partial(self._right_values, j)
            for i, fmt, kept, core in self._cut_dense(values, left, mask[:, j]):
                placed.append(((i, j), fmt, (kept, core, None, False)))
        # Two dense tiles are their own thin term. That pays if the inner dimension is tiny.
        for i, j in itertools.product(self._a.dense, self._b.dense):
            if mask[i, j]:
                piece = self._a.values(i, FLOAT64).T, self._right_values(j, FLOAT64).T, None, False
                placed.append(((i, j), FLOAT64, piece))
        return placed

    def _cut_factored(self, left: _ByFormat, right: _ByFormat, mask: Mask) -> Iterator[Placed]:
        """Yield the pieces of the products of two factored tiles."""
        # This is what the float64 pieces leave of their cores, in float32.
        rest = None
        for fmt, log_limit in self._log_limits.items():
            a, b = left[fmt], right[fmt]
            if not (a.lines and b.lines):
                continue
            cores = _multiply(a.inner, b.inner, fmt)
            _apply_exponents(cores, a.starts, a.exponents, b.starts, b.exponents)
            if rest is not None:
                cores[np.ix_(a.rows_for(left[FLOAT64]), b.rows_for(right[FLOAT64]))] = rest
            heights, widths = _trim(cores, a.starts, b.starts, log_limit)
            if fmt is FLOAT64 and FLOAT32 in self._log_limits:
                rest = cores.astype(np.float32)
            runs = mask[np.ix_(a.lines, b.lines)] & (heights > 0) & (widths > 0)
            for r, c, height, width in np.c_[
                np.argwhere(runs), heights[runs], widths[runs]
            ].tolist():
                place = (
                    slice(a.starts[r], a.starts[r] + height),
                    slice(b.starts[c], b.starts[c] + width),
                )
                u = a.outer[r][:height]
                y = b.outer[c][:width]
                # The core is folded into the side with more directions.
                if height <= width:
                    yield (a.lines[r], b.lines[c]), fmt, (u, cores[place], y, False)
                else:
                    yield (a.lines[r], b.lines[c]), fmt, (y, cores[place].T, u, True)
                if fmt is FLOAT64 and rest is not None:
                    rest[place] = 0

    def _cut_dense(
        self, values: Callable[[Format], Array], partners: _ByFormat, wanted: Mask
    ) -> Iterator[tuple[int, Format, Array, Array]]:
        """Multiply a dense tile by its factored partners. Yield (line, format, kept, core)."""
        partners = _among(partners, wanted)
        # For each partner, this counts the directions that float64 has taken.
        taken: dict[int, int] = {}
        leading = None
        for fmt, log_limit in self._log_limits.items():
            thin = partners[fmt]
            if not thin.lines:
                continue
            cores = _multiply(thin.inner, values(fmt), fmt)
            _apply_exponents(cores, thin.starts, thin.exponents, [0, cores.shape[1]], [0])
            if leading is not None:
                cores[thin.rows_for(partners[FLOAT64])] = leading
            leading = cores
            heights = np.diff(thin.starts)
            if _is_measured(cores, log_limit):
                heights = _count_needed(np.vecdot(cores, cores), thin.starts, log_limit)
            for line, start, outer, height in zip(
                thin.lines, thin.starts, thin.outer, heights.tolist(), strict=False
            ):
                first = taken.get(line, 0)
                if wanted[line] and height > first:
                    yield line, fmt, outer[first:height], cores[start + first : start + height]
                    taken[line] = height


def _among(by_format: _ByFormat, wanted: Mask) -> _ByFormat:
    return {fmt: decoded.among(wanted) for fmt, decoded in by_format.items()}


def _multiply(left: Array, right: Array, fmt: Format) -> Array:
    """Compute ``left @ right.T``."""
    meter.count("flops", fmt.name, 2 * left.size * len(right))
    with meter.timed("kernel", fmt.name):
        return left @ right.T


def _apply_exponents(
    cores: Array, rows: list[int], of_rows: list[int], cols: list[int], of_cols: list[int]
) -> None:
    """Scale each core by the exponents of its two tiles. `rows` and `cols` are the cores' edges."""
    if not (any(of_rows) or any(of_cols)):
        return
    for r, c in itertools.product(range(len(of_rows)), range(len(of_cols))):
        core = cores[rows[r] : rows[r + 1], cols[c] : cols[c + 1]]
        scale_into(core, core, of_rows[r] + of_cols[c])


def _is_measured(cores: Array, log_limit: float) -> bool:
    """A GPU keeps whole cores, as waiting for their norms would cost more than it saves."""
    return type(cores) is np.ndarray and log_limit > -math.inf


def _trim(cores: Array, rows: list[int], cols: list[int], log_limit: float) -> tuple[Ints, Ints]:
    """Count the leading rows, and the leading columns, that each core needs."""
    if not _is_measured(cores, log_limit):
        heights, widths = np.broadcast_arrays(np.diff(rows)[:, None], np.diff(cols))
        return heights, widths
    squares = cores * cores
    by_row = np.add.reduceat(squares, cols[:-1], axis=1)
    by_column = np.array([squares[a:b].sum(0) for a, b in itertools.pairwise(rows)])
    # Rows and columns may each lose half of the squared limit.
    log_limit -= 0.5
    return _count_needed(by_row, rows, log_limit), _count_needed(by_column.T, cols, log_limit).T


def _count_needed(squares: Floats, edges: list[int], log_limit: float) -> Ints:
    """Between each two `edges`, count the leading rows to keep, to lose at most 2**log_limit.

    `squares` has a row of squared norms for each direction. NaN is always kept.
    """
    # Capping the shares leaves the answer as it is, and lets one running sum serve all tiles.
    with np.errstate(all="ignore"):
        shares = np.fmin(squares / np.exp2(2 * log_limit), 2)
    sums = np.cumsum(shares, axis=0)
    ends = np.repeat(np.subtract(edges[1:], 1), np.diff(edges))
    tails = sums[ends] - sums + shares
    counts: Ints = np.add.reduceat(tails > 1, edges[:-1], axis=0, dtype=np.intp)
    return counts
