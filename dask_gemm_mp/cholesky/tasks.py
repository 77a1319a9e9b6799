"""The tasks of a Cholesky factorization: a tile row of L, and a worker's part of a tile column.

Both form S = K(i,k) − Σₗ L(i,l)·L(k,l)ᵀ, and then solve or factor, all on the task's device.
LLᵀ − K differs from zero in a tile only by what was rounded or dropped in making that tile of L,
so each tile can spend its own share of ``tol``.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from dask_gemm_mp.backend import interface, meter
from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.method_choice import choose, with_required_methods
from dask_gemm_mp.backend.methods import FACTORS, SKIP, in_format
from dask_gemm_mp.backend.probes import RESULT_SEED, tile_norms, vectors
from dask_gemm_mp.display.text import size
from dask_gemm_mp.lowrank.recompress import ThinSum
from dask_gemm_mp.lowrank.thin_terms import Side, thin_terms
from dask_gemm_mp.lowrank.tile import LowRankTile, squared_norms
from dask_gemm_mp.lowrank.truncation import counts_for
from dask_gemm_mp.product.update import Work, update
from dask_gemm_mp.tile import AnyTile, Block, Region, Span, Tile, parallel, scaling
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.dense import log2_norm
from dask_gemm_mp.tile.devices import Array, Floats, library, move
from dask_gemm_mp.tile.formats import FLOAT16, FLOAT32, FLOAT64, Codes, Format
from dask_gemm_mp.tile.memory import transposed

#: The share of a tile's error that is spent on skipped and narrow products.
_METHODS_SHARE = 0.5
#: log2 of a bound, in budgets, that no method but float64 meets. Its square is still in range.
_HUGE = 200
#: A triangle is copied this many rows at a time.
_STRIP = 64


class Accuracy(NamedTuple):
    """How exactly a factorization works."""

    format: Format  #: That of its dense arithmetic.
    #: The error that it may make in LLᵀ, in root mean square over a tile's entries; 0 for none.
    per_entry: float = 0.0
    #: The device's rates, by which that error is spent.
    rates: tuple[tuple[str, float], ...] = ()
    room: float = math.inf  #: The bytes of L that the memory plan lets one task read.
    #: If the diagonal is uneven, the share of `per_entry` for each tile row, and each tile column.
    shares: tuple[float, ...] = ()

    def at(self, i: int, k: int) -> float:
        """`per_entry` for the tile (i, k)."""
        return self.per_entry * (self.shares[i] * self.shares[k] if self.shares else 1)


class Breakdown(NamedTuple):
    """A pivot that is not positive, or NaN. Later tasks hand it on, and do nothing."""

    row: int
    pivot: float


def lower_half(region: Region, covering: Region, blocks: Sequence[Block], copies: int) -> Block:
    """A part of H, where K = H + Hᵀ: K's lower triangle, with half of its diagonal.

    Each tile of `region` lies within one of `covering`, which is in K's own tiles.
    """

    def within(span: Span, position: int, outer: Span) -> tuple[int, slice]:
        found = bisect.bisect_right(outer.starts, span.starts[position]) - 1
        start = span.starts[position] - outer.starts[found]
        return outer.tiles[found], slice(start, start + span.sizes[position])

    source, tiles = Block.gather(covering, blocks).tiles, {}
    for at, (i, j) in region:
        if i < j:
            continue
        r, rows = within(region.rows, at[0], covering.rows)
        c, cols = within(region.cols, at[1], covering.cols)
        if (tile := source.get((r, c))) is not None:
            tiles[i, j] = tile if tile.shape == region.tile_shape(at) else tile.part(rows, cols)
        if i == j:
            values = _lower_triangle(Block(region, tiles).dense_tile(at).values())
            values.reshape(-1)[:: len(values) + 1] /= 2
            tiles[i, j] = Tile(values, FLOAT64)
    # Views of a larger block would keep its upper triangle alive.
    return sent(Block.collect(region, tiles), copies)


def given_row(region: Region, dtype: np.dtype[Any], blocks: Sequence[Block]) -> Block:
    """A tile row of a factor that the user gave, held as `factor_row` holds it, or an error."""
    row, k = Block.gather(region, blocks), region.rows.tiles[0]
    values, first = row.dense_tile((0, k)).values(dtype), region.rows.starts[0]
    norms, lower = tile_norms(row)[0], _lower_triangle(values)
    if np.isnan(norms[: k + 1]).any():
        raise ValueError(f"L holds NaN or inf in rows {first}:{first + len(values)}")
    if (norms[k + 1 :] != -np.inf).any() or bool((lower != values).any()):
        raise ValueError(
            f"L must be lower triangular, but rows {first}:{first + len(values)} have entries "
            "above the diagonal; pass the transpose of an upper factor, or else np.tril(L)"
        )
    if (zeros := np.flatnonzero(move(lower.diagonal(), "cpu") == 0)).size:
        raise np.linalg.LinAlgError(f"L is singular: its diagonal is 0 in row {first + zeros[0]}")
    tiles = {(k, j): row.tiles[k, j] for j in range(k) if norms[j] > -np.inf}
    # Views of a larger block would keep its upper triangle alive.
    return Block(region, {**Block.collect(region, tiles).tiles, (k, k): Tile.of(lower)})


def _lower_triangle(values: Array) -> Array:
    """A contiguous copy with zeros above the diagonal, whatever was there."""
    if type(values) is not np.ndarray:
        return library().ascontiguousarray(library().tril(values))
    # NumPy's tril would read every entry, and a mask as large.
    out = np.zeros(values.shape, values.dtype)
    for start in range(0, len(out), _STRIP):
        own = slice(start, start + _STRIP)
        out[own, :start], out[own, own] = values[own, :start], np.tril(values[own, own])
    return out


def whole_norms(half: Block) -> tuple[Floats, dict[int, Floats]]:
    """For each tile of H, log2 of the norm of that part of K and of its mirror image together.

    It also gives K's diagonal, by tile row.
    """
    norms, diagonals = tile_norms(half) + 0.5, {}
    for at, (i, j) in half.region:
        if i == j:
            own = np.array(move(half.dense_tile(at).values().diagonal(), "cpu"))
            # ‖H + Hᵀ‖² = 2‖H‖² + 2‖diag H‖², as H is triangular.
            norms[at] = np.logaddexp2(2 * norms[at], 2 * log2_norm(own[None]) + 1) / 2
            diagonals[i] = 2 * own
    return norms, diagonals


def scaled_probes(span: Span, units: Floats) -> Floats:
    return vectors(span, RESULT_SEED) / units[:, None]


def audit(found: Floats, exact: Floats, log_scale: float, accepted: float) -> tuple[float, Floats]:
    """A factor's relative error, and its residual. Profiles get an error that is `accepted`."""
    error = float(np.exp2(log2_norm(residual := found - exact) - log_scale))
    meter.reading().error = error if error <= accepted else None
    return error, residual


def sent(block: Block, copies: int) -> Block:
    """`block`, counted as traffic to `copies` other workers."""
    for tile in block.tiles.values() if copies else ():
        meter.count("bytes", tile.format.name, copies * tile.nbytes)
    return block


def factor_column(
    accuracy: Accuracy, rows: Span, half: Block, columns: Sequence[Any], row: Any, *_: object
) -> Block | Breakdown:
    """The tiles `rows` of L below the diagonal tile of `row`, given their earlier `columns`.

    Further arguments are not read. They make Dask wait for their tasks.
    """
    if broken := _first_breakdown(row, *columns):
        return broken
    span, read = row.region.rows, sum(block.nbytes for block in (row, *columns))
    if read > accuracy.room:
        raise MemoryError(
            f"the Cholesky factor has outgrown its plan: at column {span.starts[0]:,} a task reads "
            f"{size(read)} of it, and has room for {size(int(accuracy.room))}; raise tol, put the "
            "points in spatial order, or use more workers or more memory"
        )
    region, diagonal = Region(rows, span), row.tiles[span.tiles[0], span.tiles[0]].data
    source = Block.gather(region, [half])
    if not accuracy.per_entry:
        return _dense_column(accuracy.format, source, columns, row)
    products = _Products(accuracy, region, columns, row)
    # An error in a tile of L reaches LLᵀ times the diagonal tile, so by this much on average.
    gain = 2.0 ** log2_norm(diagonal) / math.sqrt(len(diagonal))

    def solved(r: int) -> AnyTile | Breakdown | None:
        values = products.taken_from(source, r)
        per_entry = accuracy.at(rows.tiles[r], span.tiles[0])
        return _compressed_solution(values, rows.starts[r], diagonal, gain, per_entry)

    found: list[Any] = parallel.each(solved, range(len(rows.tiles)), math.prod(region.shape))
    tiles = {index: tile for (_, index), tile in zip(region, found, strict=True) if tile}
    return _first_breakdown(*found) or Block(region, tiles)


def _dense_column(fmt: Format, source: Block, columns: Sequence[Block], row: Block) -> Block:
    """`factor_column` with no error to spend. BLAS sums and solves in the result's own memory."""
    region, k = source.region, source.region.cols.tiles[0]
    lefts: Any = [Block.gather(Region(region.rows, c.region.cols), [c]).packed for c in columns]
    *rights, diagonal = (row.tiles[k, j].values(fmt.dtype) for j in range(k + 1))
    output_buffers = OutputBuffers(region, np.full(region.numblocks, fmt.code, np.uint8))
    values: Array = output_buffers.packed

    def solve(numbers: list[int]) -> None:
        own = region.rows.packed(numbers[0], numbers[-1] + 1)
        with meter.timed("kernel", fmt.name):
            for left, right in zip(lefts, rights, strict=True):
                interface.current().gemm(left[own], right.T, values[own], fmt)
        with meter.timed("convert", "result"):
            for r in numbers:
                place = values[region.rows.packed(r)]
                np.subtract(source.tile((r, 0)).values(fmt.dtype), place, out=place)
        _solve(diagonal, values[own])

    parallel.each(solve, parallel.batches(list(range(region.numblocks[0]))), values.size)
    meter.count("flops", fmt.name, 2 * values.size * region.cols.starts[0])
    return output_buffers.block(map(Tile.of, output_buffers.places.values()))


def factor_row(
    accuracy: Accuracy, region: Region, halves: Any, columns: Sequence[Any], above: Any, copies: int
) -> Block | Breakdown:
    """A whole tile row k of L, given its tiles in `columns` and the tile row `above`.

    It makes the two tiles that the next column waits for, (k, k − 1) and (k, k), ahead of the rest
    of their own columns, from the two blocks `halves`. So no other worker waits for the diagonal.
    """
    span, k = region.rows, region.rows.tiles[0]
    if above is not None:
        columns = [*columns, factor_column(accuracy, span, halves[0], columns, above)]
    if broken := _first_breakdown(*columns):
        return broken
    tiles = {(k, j): block.tiles[k, j] for j, block in enumerate(columns) if (k, j) in block.tiles}
    square, half = Region(span, span), halves[-1].tiles[k, k].values()
    values = transposed(half).astype(np.float64, order="C")  # Only its upper triangle counts.
    values.reshape(-1)[:: len(values) + 1] *= 2
    values = values.astype(accuracy.format.dtype, copy=False)
    products = _Products(accuracy, square, columns, Block(region, tiles))
    products.taken_from(Block(square, {}), 0).add_to(values)
    if broken := _factor(values, span.starts[0], accuracy.format):
        return broken
    tiles[k, k] = Tile(_lower_triangle(values.T), accuracy.format)
    return sent(Block(region, tiles), copies)


def diagonal_of(row: Block | Breakdown) -> Floats | Breakdown:
    """The diagonal entries in a tile row of L."""
    if isinstance(row, Breakdown):
        return row
    k = row.region.rows.tiles[0]
    return np.array(move(row.tiles[k, k].values().diagonal(), "cpu"))


def _first_breakdown(*inputs: object) -> Breakdown | None:
    return min((x for x in inputs if isinstance(x, Breakdown)), default=None)


class _Products:
    """The products L(i,l)·L(k,l)ᵀ for the tiles (i, k) of `region`, where L(k,·) is `row`.

    Ranks and norms are only known here, so this is where each product gets its method.
    """

    def __init__(
        self, accuracy: Accuracy, region: Region, columns: Sequence[Block], row: Block
    ) -> None:
        self._region, self._columns, k = region, columns, region.cols.tiles[0]
        self._right = {j: row.tiles[k, j] for j in range(len(columns)) if (k, j) in row.tiles}
        self._norm = cache(_log2_size)
        # The errors of a tile's k + 1 terms add in squares, so each may have 1/√(k + 1) of it.
        each = math.sqrt(min(region.rows.sizes) * region.shape[1] / (k + 1))
        self._per_entry = np.array([accuracy.at(i, k) for i in region.rows.tiles])
        self._cutoffs = [math.log2(x) if x else -math.inf for x in each * self._per_entry]
        self._methods = self._choose(accuracy, row.region.cols)
        self._side = cache(lambda j: Side(self._right[j], self._norm(self._right[j])))
        self._dense = self._dense_products(row)

    def _choose(self, accuracy: Accuracy, inner: Span) -> Codes:
        """The method of each product (i, l, k)."""
        rows, cols, count = self._region.rows, self._region.cols, len(self._columns)
        if not (accuracy.per_entry and count):
            return np.full((len(rows.tiles), count, 1), in_format(accuracy.format).code, np.uint8)
        tiles = [[c.tiles.get((i, j)) for j, c in enumerate(self._columns)] for i in rows.tiles]
        tiles.append([self._right.get(j) for j in range(count)])

        def table(fact: Callable[[AnyTile], Any], of_zero: float) -> tuple[Any, Any]:
            found = np.array([[fact(t) if t else of_zero for t in line] for line in tiles])
            return found[:-1], found[-1:].T

        codes, (left, right) = table(lambda t: t.format.code, 0), table(self._norm, -math.inf)
        ranks = table(lambda t: t.rank if isinstance(t, LowRankTile) else -1, -1)
        budget = _METHODS_SHARE * self._per_entry * math.sqrt(math.prod(self._region.shape))
        left = left - np.log2(budget)[:, None]
        present = (codes[0] > 0)[:, :, None] & (codes[1] > 0)
        bounds = present * np.exp2(np.fmin(left[:, :, None] + right, _HUGE))
        sizes = np.array(rows.sizes), np.array(inner.sizes[:count]), np.array(cols.sizes)
        # Products of L are far from random, so each is expected to be as large as its bound.
        facts = Facts(sizes, codes, ranks, bounds, typical=bounds)
        return with_required_methods(facts, choose(facts, dict(accuracy.rates), 1.0) * present)

    def _dense_products(self, row: Block) -> Block:
        region = self._region
        methods = np.where(self._methods == FACTORS.code, np.uint8(SKIP.code), self._methods)
        used = np.flatnonzero(methods.any((0, 2))).tolist()
        if not used:
            return Block(region, {})
        steps, k = [row.region.cols.only(j) for j in used], region.cols.tiles[0]
        left, right = [], []
        for j, step in zip(used, steps, strict=True):
            left.append(partial(Block.gather, Region(region.rows, step), [self._columns[j]]))
            right.append(partial(Block, Region(step, region.cols), {(j, k): self._right[j].T}))
        threaded = len(region.rows.tiles) > 1 and parallel.current.get().number > 1
        work = Work(region, steps, methods[:, used], region.rows == region.cols, threaded=threaded)
        return update(work, left, right, None)

    def taken_from(self, source: Block, r: int) -> ThinSum:
        """A tile of `source` less its products. On the diagonal, only its upper triangle counts."""
        index, pairs = self._region.index((r, 0)), []
        for j in np.flatnonzero(self._methods[r, :, 0] == FACTORS.code).tolist():
            left = self._columns[j].tiles[index[0], j]
            pairs.append((Side(left, self._norm(left)), self._side(j)))
        terms = [(x, -y) for x, y in thin_terms(pairs, self._cutoffs[r])] if pairs else []
        total = ThinSum(self._region.tile_shape((r, 0)), terms)
        for weight, block in (1.0, source), (-1.0, self._dense):
            if index in block.tiles:
                total.add_tile(weight, block.tiles[index])
        return total


def _log2_size(tile: AnyTile) -> float:
    """log2 of a tile's norm. That of a factored tile of L follows from its weights."""
    if isinstance(tile, LowRankTile):
        return math.log2(tile.weights @ tile.weights) / 2 + tile.exponent
    return tile.log2_norm()


def _solve(diagonal: Array, values: Array) -> None:
    """``values ← values · diagonal⁻ᵀ``."""
    fmt = FLOAT64 if values.dtype == np.float64 else FLOAT32
    with meter.timed("kernel", fmt.name):
        interface.current().trsm(diagonal, values, fmt)
    meter.count("flops", fmt.name, values.size * len(diagonal))


def _factor(values: Any, first_row: int, fmt: Format) -> Breakdown | None:
    """Replace the upper triangle of a tile by the transpose of its Cholesky factor."""
    with meter.timed("kernel", fmt.name):
        failed = interface.current().potrf(values)
    meter.count("flops", fmt.name, len(values) ** 3 // 3)
    pivots = move(values.diagonal(), "cpu")[: failed or None]
    # Not every LAPACK stops at NaN, and none does at inf.
    if (broken := np.flatnonzero(~np.isfinite(pivots))).size:
        return Breakdown(first_row + int(broken[0]), math.nan)
    return Breakdown(first_row + failed - 1, float(pivots[-1])) if failed else None


def _compressed_solution(
    total: ThinSum, first_row: int, diagonal: Array, gain: float, per_entry: float
) -> AnyTile | Breakdown | None:
    """S·L(k,k)⁻ᵀ in few bytes, where S is `total` and may be off by `per_entry`.

    S is compressed before the solve, which then only touches its thin right factor.
    """
    allowed, height = per_entry * math.sqrt(math.prod(total.shape)), total.shape[0]
    if (found := total.directions(allowed)) is None:
        values = total.values()
        _solve(diagonal, values)
        tile = Tile(values, FLOAT64)
        if not (norm := gain * 2.0 ** tile.log2_norm()) < math.inf:
            # Products are dropped by their norms, so NaN would not reach the pivot of its own row.
            return Breakdown(first_row + int(library().isfinite(values).all(1).argmin()), math.nan)
        fits = (f for f in (FLOAT16, FLOAT32) if norm * f.roundoff <= allowed)
        return scaling.convert(tile, next(fits, FLOAT64))
    rows, before = found
    if not (rank := len(before)):
        return None
    right = rows[:, height:]
    _solve(diagonal, right)
    with meter.timed("convert", "compression"):
        growth = np.sqrt(squared_norms(right))
        right /= move(growth)[:, None]
        order = np.argsort(-before * growth, kind="stable")
        # Rounding u costs the weight before the solve, and v the one after it times the gain.
        matter = np.maximum.accumulate((before * np.maximum(growth * gain, 1))[order][::-1])[::-1]
        counts = counts_for(matter, allowed / 4, rank)
        held = LowRankTile.of(rows[move(order)], (before * growth)[order], height, counts.tolist())
        return held.times(1.0)
