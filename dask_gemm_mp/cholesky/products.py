"""The sums K(i,k) − Σₗ L(i,l)·L(k,l)ᵀ, from which the tiles of L are made.

The ranks and norms of L are known only on the workers, so each product gets its method here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import numpy as np

from dask_gemm_mp.backend.method import Facts
from dask_gemm_mp.backend.method_choice import choose, with_required_methods
from dask_gemm_mp.backend.methods import FACTORS, SKIP, in_format
from dask_gemm_mp.cholesky.accuracy import Accuracy
from dask_gemm_mp.lowrank.cores import InnerTile
from dask_gemm_mp.lowrank.cutoff import log_weight
from dask_gemm_mp.lowrank.implicit import Implicit
from dask_gemm_mp.lowrank.stacks import Stack
from dask_gemm_mp.lowrank.thin_terms import ThinTerms
from dask_gemm_mp.product.update import BlockSum, StepTiles, Work, resources
from dask_gemm_mp.tile import Block, Region, Span, Tile, is_factored, parallel
from dask_gemm_mp.tile.devices import Array, Mask
from dask_gemm_mp.tile.formats import Codes

T = TypeVar("T")

#: The share of a tile's error that is spent on skipped and narrow products.
_METHODS_SHARE = 0.5
#: The share that is spent on the directions that products of factors drop.
_CUTOFF_SHARE = 0.45
#: log2 of a bound, in budgets, that no method but float64 meets. Its square is still in range.
_LOG_LARGEST_BOUND = 200


class Products:
    """The products L(i,l)·L(k,l)ᵀ for the tiles (i, k) of `region`.

    ``columns[l]`` holds the left operands L(i,l), and `row` holds the right ones L(k,l). Dense
    products are summed at once for the whole region. Those of low rank wait for `for_each_tile`.
    """

    def __init__(
        self, accuracy: Accuracy, region: Region, columns: Sequence[Block], row: Block
    ) -> None:
        k = region.cols.tiles[0]
        self._region = region
        self._columns = columns
        self._right = {j: row.tiles[k, j] for j in range(len(columns)) if (k, j) in row.tiles}
        self._log_norm: Callable[[Tile], float] = cache(_measure_log_norm)

        self._per_entry = np.array([accuracy.per_entry_at(i, k) for i in region.rows.tiles])
        # The errors of a tile's k + 1 terms add in squares, so each may have 1/√(k + 1) of it.
        per_term = math.sqrt(min(region.rows.sizes) * region.shape[1] / (k + 1))
        cutoff = _CUTOFF_SHARE * per_term * self._per_entry.min()
        self._log_cutoff = math.log2(cutoff) if cutoff else -math.inf

        self._methods = self._choose_methods(accuracy, row.region.cols)
        self._dense_sums = self._sum_dense_products(row)

    def for_each_tile(self, source: Block, use: Callable[[int, Implicit], T]) -> list[T]:
        """Call ``use(position, total)`` for each tile down `source`, less its products.

        If it is a diagonal tile, only the upper triangle of the total counts.
        """
        region = self._region
        by_factors = self._methods == FACTORS.code
        used = np.flatnonzero(by_factors.any((0, 2))).tolist()
        terms = ThinTerms([self._stack(j, by_factors[:, j]) for j in used], self._log_cutoff)

        def use_total(position: int) -> T:
            at = position, 0
            index = region.index(at)
            total = terms.take(at, region.tile_shape(at), negated=True)
            if index in source.tiles:
                total.add_tile(1.0, source.tiles[index], self._log_cutoff)
            if index in self._dense_sums.tiles:
                total.add_tile(-1.0, self._dense_sums.tiles[index])
            return use(position, total)

        results = []
        for positions in terms.batches(len(region.rows.tiles)):
            results += parallel.each(use_total, positions, math.prod(region.shape))
        return results

    def _stack(self, j: int, mask: Mask) -> InnerTile:
        """The operands in tile column `j` of L, for the products that `mask` marks."""
        rows = self._region.rows.tiles
        left = {r: self._columns[j].tiles[rows[r], j] for r in np.flatnonzero(mask).tolist()}
        right = self._right[j]
        norms = np.array([self._log_norm(left[r]) if r in left else 0 for r in range(len(rows))])
        right_norms = np.array([self._log_norm(right)])
        return InnerTile(Stack(left, norms), Stack({0: right}, right_norms), mask)

    def _choose_methods(self, accuracy: Accuracy, inner: Span) -> Codes:
        """The method of each product (i, l, k)."""
        if not (accuracy.per_entry and self._columns):
            shape = (len(self._region.rows.tiles), len(self._columns), 1)
            return np.full(shape, in_format(accuracy.format).code, np.uint8)
        facts, present = self._gather_facts(inner)
        methods = choose(facts, dict(accuracy.rates), 1.0)
        return with_required_methods(facts, np.where(present, methods, np.uint8(SKIP.code)))

    def _gather_facts(self, inner: Span) -> tuple[Facts, Array]:
        """What the chooser must know of each product, and whether both of its tiles exist."""
        rows = self._region.rows
        count = len(self._columns)
        # There is a line of tiles for each row of left operands, and a last one for the right ones.
        lines = [
            [column.tiles.get((i, j)) for j, column in enumerate(self._columns)] for i in rows.tiles
        ]
        lines.append([self._right.get(j) for j in range(count)])

        def tabulate(fact: Callable[[Tile], float], if_zero: float) -> tuple[Array, Array]:
            """A `fact` of each left operand, by (i, l), and of each right one, by (l, k)."""
            table = np.array([[fact(tile) if tile else if_zero for tile in line] for line in lines])
            return table[:-1], table[-1:].T

        codes = tabulate(lambda tile: tile.format.code, if_zero=0)
        log_left, log_right = tabulate(self._log_norm, if_zero=-math.inf)
        ranks = tabulate(lambda tile: tile.rank, if_zero=-1)
        present = (codes[0] > 0)[:, :, None] & (codes[1] > 0)

        # bound(i,l) = ‖L(i,l)‖·‖L(k,l)‖ / budget(i).
        budgets = _METHODS_SHARE * self._per_entry * math.sqrt(math.prod(self._region.shape))
        log_left = log_left - np.log2(budgets)[:, None]
        log_bounds = np.fmin(log_left[:, :, None] + log_right, _LOG_LARGEST_BOUND)
        bounds = np.where(present, np.exp2(log_bounds), 0.0)

        sizes = (
            np.array(rows.sizes),
            np.array(inner.sizes[:count]),
            np.array(self._region.cols.sizes),
        )
        # Products of L are far from random, so each is expected to be as large as its bound.
        return Facts(sizes, codes, ranks, bounds, typical=bounds), present

    def _sum_dense_products(self, row: Block) -> Block:
        """Sum the products that are not of low rank, as `gemm` does."""
        region = self._region
        methods = np.where(self._methods == FACTORS.code, np.uint8(SKIP.code), self._methods)
        used = np.flatnonzero(methods.any((0, 2))).tolist()
        if not used:
            return Block(region, {})
        k = region.cols.tiles[0]
        steps = [row.region.cols.only(j) for j in used]
        work = Work(region, steps, methods[:, used], symmetric=region.rows == region.cols)
        with resources(threaded=len(region.rows.tiles) > 1 and parallel.current.get().number > 1):
            total = BlockSum(work)
            for number, (j, step) in enumerate(zip(used, steps, strict=True)):
                left = Block.gather(Region(region.rows, step), [self._columns[j]])
                right = Block(Region(step, region.cols), {(j, k): self._right[j].T})
                total.add([StepTiles(number, left, right)])
            return total.result()


def _measure_log_norm(tile: Tile) -> float:
    """log2 of a tile's norm. That of a factored tile of L follows from its weights."""
    return log_weight(tile) if is_factored(tile) else tile.log2_norm()
