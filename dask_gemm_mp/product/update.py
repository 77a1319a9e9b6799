"""The sum of one block's products, which an update adds to in place, round by round."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dask_gemm_mp.backend import integers, interface
from dask_gemm_mp.backend.method import Method, Step
from dask_gemm_mp.backend.methods import (
    FACTORS,
    FORMAT_OF,
    IS_CHECKED,
    NAN_CHECK,
    SKIP,
    SUM_FORMAT_OF,
    methods_in,
)
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.product.check import Budget, Check
from dask_gemm_mp.product.finish import finish, partial_sum
from dask_gemm_mp.tile import Block, FactoredTile, Region, Span, parallel
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.memory import keep_buffers

#: Some tiles of A, some of B, and the code of the method for each of their products (i, l, j).
_PlannedStep = tuple[Block, Block, Codes]


@dataclass(frozen=True)
class Work:
    """What the schedule asks of one update: which tile products to run, and by which methods."""

    #: The tiles of the result that the products add to.
    region: Region
    #: The inner tiles, in steps. The operand tiles of a step are converted, used and dropped.
    steps: Sequence[Span]
    #: A method for each product (i, l, j), with length 1 along any axis that it does not depend on.
    methods: Codes
    #: Whether B is Aᵀ and the block lies on the diagonal.
    symmetric: bool = False
    #: Under ``tol``, the error past which products are redone in float64.
    budget: Budget | None = None
    #: If sums may be compressed, the format whose bytes each must beat, or ZERO if it stays dense.
    dense_formats: Codes | None = None
    #: Whether the result is float32, so that no direction of a compressed sum may be wider.
    narrow: bool = False
    #: Whether it sums integers that might pass 2⁵³, which is then an error.
    may_overflow: bool = False


class StepTiles(NamedTuple):
    """The operands' tiles for one of `Work.steps`."""

    number: int
    a: Block
    b: Block


class BlockSum:
    """Call `add` with all steps, then `add_again` if it `needs_second_pass`, and then `result`.

    The result is the partial sum `earlier` plus the products. With a `spec`, it is the finished
    block, with the tiles `c`. Sums that are alive together have different names.
    """

    def __init__(
        self,
        work: Work,
        earlier: Block | None = None,
        spec: Finish | None = None,
        c: Sequence[Block] = (),
        name: str = "sums",
    ) -> None:
        self._work = work
        self._spec = spec
        self._c = Block.gather(work.region, c)
        self._starts = [0, *itertools.accumulate(len(step.tiles) for step in work.steps)]
        self._residual = earlier.residual if earlier else None
        self._failed_rows = np.zeros(len(work.region.rows.tiles), bool)
        self._alpha = spec.alpha if spec else 1.0
        self._overflow = integers.OverflowCheck() if work.may_overflow else None

        # Products that ``tol`` checks have sums of their own, so that they can be redone.
        backend = interface.current()
        codes = self._expect_codes(earlier)
        output_buffers = OutputBuffers(work.region, codes)
        self._exact = backend.new_sums(output_buffers, name, work.symmetric)
        self._checked = backend.new_sums(output_buffers, f"checked {name}", work.symmetric)
        self._check = None
        self._log_cutoff = -math.inf
        if work.budget is not None and IS_CHECKED[work.methods].any():
            self._check = Check(work.budget, work.region)
            self._log_cutoff = work.budget.log_cutoff
            if work.dense_formats is not None:
                # A tile that has an output buffer stays dense.
                formats = np.where(codes == ZERO.code, work.dense_formats, np.uint8(ZERO.code))
                earlier, carried = _take_factored(earlier)
                self._checked.allow_compression(formats, work.narrow, carried)
        self._earlier = earlier

    def _expect_codes(self, earlier: Block | None) -> Codes:
        """Give the format of each tile's output buffer, and ZERO for a tile that needs none."""
        work, spec = self._work, self._spec
        if spec is None:
            is_dense = _expect_dense(work, earlier)
            return np.where(is_dense, _expect_formats(work, earlier), np.uint8(ZERO.code))
        codes = spec.codes.copy()
        if not spec.exact:
            codes[~_expect_dense(work, earlier, self._c)] = ZERO.code
        return np.maximum(codes, codes.T) if spec.symmetric else codes

    def add(self, tiles: Sequence[StepTiles]) -> None:
        """Add the products of some steps."""
        steps = self._plan(tiles)
        for method in _list_methods(steps):
            sums = self._checked if self._check and method.checked else self._exact
            method.run(_select_products(steps, method), sums, self._log_cutoff)
        for left, right, methods in steps:
            if self._check:
                self._check.subtract_exact((left, right, IS_CHECKED[methods]))
            if self._overflow:
                self._overflow.add_bound((self._alpha, [left, right]))

    def needs_second_pass(self) -> bool:
        """Say whether some rows have failed their check, or integers may have passed 2⁵³."""
        if self._check:
            self._residual, self._failed_rows = self._check.verdict(self._checked, self._residual)
            self._checked.forget(self._failed_rows)
        if self._overflow:
            summands = [(self._alpha, [self._earlier])] if self._earlier else []
            if self._spec:
                summands.append((self._spec.beta, [self._c]))
            if self._overflow.is_settled_with(summands):
                self._overflow = None
        return bool(self._overflow or self._failed_rows.any())

    def add_again(self, tiles: Sequence[StepTiles]) -> None:
        """Redo the failed rows of some steps as accurately as float64, or add their magnitudes."""
        failed = self._failed_rows[:, None, None]
        steps = [
            (left, right, np.where(failed, methods, np.uint8(SKIP.code)))
            for left, right, methods in self._plan(tiles)
        ]
        for method in _list_methods(steps):
            if method.checked:
                method.run_exactly(_select_products(steps, method), self._exact)
        if self._overflow:
            for left, right, _ in steps:
                self._overflow.add_magnitudes((self._alpha, [left, right]))

    def result(self) -> Block:
        sums = [self._exact, self._checked]
        if self._spec is None:
            return replace(partial_sum(sums, self._earlier), residual=self._residual)
        spec = self._spec
        if spec.per_entry and self._check and self._residual is not None:
            # Float32's rounding has full rank. A tile compresses only if it may lose more.
            log_unspent = self._check.log2_unspent(self._residual) + math.log2(abs(spec.alpha))
            spec = replace(spec, unspent=2.0**log_unspent)
        return finish(spec, [self._earlier] if self._earlier else [], [self._c], sums)

    def _plan(self, tiles: Sequence[StepTiles]) -> list[_PlannedStep]:
        """Give each step the methods of its products."""
        rows, cols = self._work.region.numblocks
        methods = np.broadcast_to(self._work.methods, (rows, self._starts[-1], cols))
        return [
            (a, b, _adapt_methods(a, b, methods[:, self._starts[n] : self._starts[n + 1]]))
            for n, a, b in tiles
        ]


@contextmanager
def resources(threaded: bool) -> Iterator[None]:
    """Give the update all threads of its worker or one, and let it reuse temporary arrays."""
    with ExitStack() as stack:
        if threaded:
            stack.enter_context(parallel.turn())
        else:
            token = parallel.current.set(parallel.Threads())
            stack.callback(parallel.current.reset, token)
        stack.enter_context(keep_buffers())
        yield


def _expect_formats(work: Work, earlier: Block | None) -> Codes:
    """Give the format of each tile of the partial sum, unless it turns out to need float64."""
    formats = SUM_FORMAT_OF[work.methods].max(1, initial=ZERO.code)
    before = earlier.dense_codes if earlier else np.zeros(work.region.numblocks, np.uint8)
    codes: Codes = np.maximum(formats, before)
    return codes


def _expect_dense(work: Work, *addends: Block | None) -> Mask:
    """Mark the tiles of the sum that are expected to be dense, and so get output buffers."""
    runs = FORMAT_OF[work.methods] != ZERO.code
    dense = np.zeros(work.region.numblocks, bool)
    if work.dense_formats is None:
        dense |= runs.any(1)
    else:
        dense |= runs.any(1) & (work.dense_formats == ZERO.code)
        dense |= (runs & (work.methods != FACTORS.code)).any(1)
    for block in addends:
        if block is not None:
            dense |= block.dense_codes != ZERO.code
    return dense


def _take_factored(block: Block | None) -> tuple[Block | None, dict[Index, FactoredTile]]:
    """Part a partial sum into a block of its dense tiles, and its factored tiles."""
    if block is None:
        return None, {}
    factored = block.factored
    if not factored:
        return block, {}
    dense = {index: tile for index, tile in block.tiles.items() if index not in factored}
    return Block(block.region, dense), factored


def _adapt_methods(a: Block, b: Block, methods: Codes) -> Codes:
    """Change `methods` to those that the tiles call for, where the plan had only bounds on them."""
    if _is_all_dense(a) and _is_all_dense(b):
        return methods
    runs = FORMAT_OF[methods] != ZERO.code
    has_factors = _mark(a, a.factored)[:, :, None] | _mark(b, b.factored)
    has_both_tiles = _mark(a, a.tiles)[:, :, None] & _mark(b, b.tiles)
    methods = np.where(runs & has_factors, np.uint8(FACTORS.code), methods)
    return np.where(runs & ~has_both_tiles, np.uint8(NAN_CHECK.code), methods)


def _is_all_dense(block: Block) -> bool:
    """Say whether no tile of `block` is factored or left out."""
    return not block.factored and len(block.tiles) >= math.prod(block.region.numblocks)


def _mark(block: Block, indices: Container[Index]) -> Mask:
    """Mark the positions in `block` of the tiles with these `indices`."""
    return np.reshape([index in indices for _, index in block.region], block.region.numblocks)


def _list_methods(steps: Sequence[_PlannedStep]) -> list[Method]:
    """List the methods that `steps` use, the most accurate first."""
    found = {method for _, _, codes in steps for method in methods_in(codes)}
    return sorted(found, key=lambda method: -method.code)


def _select_products(steps: Sequence[_PlannedStep], method: Method) -> list[Step]:
    """Mark in each step the products that run by `method`."""
    return [(left, right, codes == method.code) for left, right, codes in steps]
