"""One SUMMA update: a block's products over some inner tiles, on all threads of a worker."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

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
from dask_gemm_mp.backend.sums import Finish, Sums
from dask_gemm_mp.product.check import Budget, Check
from dask_gemm_mp.product.finish import finish, partial_sum
from dask_gemm_mp.tile import Block, FactoredTile, Region, Span, parallel
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import ZERO, Codes
from dask_gemm_mp.tile.memory import keep_buffers

#: Blocks that hold an operand's tiles, or for each step a function that makes the block it needs.
Tiles = Sequence[Block] | Sequence[Callable[[], Block]]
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
    #: Whether it uses all threads of its worker, or one.
    threaded: bool = False
    #: If sums may be compressed, the format whose bytes each must beat, or ZERO if it stays dense.
    dense_formats: Codes | None = None
    #: Whether the result is float32, so that no direction of a compressed sum may be wider.
    narrow: bool = False
    #: Whether it sums integers that might pass 2⁵³, which is then an error.
    may_overflow: bool = False


def update(work: Work, a: Tiles, b: Tiles, earlier: Block | None, gate: object = None) -> Block:
    """Add the products of `work` to the partial sum `earlier`. No argument is changed.

    `gate` is not read. As an argument, it makes Dask wait for that task.
    """
    with _resources(work):
        if work.may_overflow:
            integers.check_sum(lambda: _summands(work, a, b, earlier, 1.0))
        is_dense = _expect_dense(work, earlier)
        codes = np.where(is_dense, _expect_formats(work, earlier), np.uint8(ZERO.code))
        sums, earlier, residual = _run_products(work, a, b, earlier, codes)
        return replace(partial_sum(sums, earlier), residual=residual)


def update_and_finish(
    spec: Finish,
    c: Sequence[Block],
    work: Work,
    a: Tiles,
    b: Tiles,
    earlier: Block | None,
    gate: object = None,
) -> Block:
    """Run the last `update` of a block that has only one chain, and `finish` the block."""
    with _resources(work):
        if work.may_overflow:
            addend = spec.beta, [Block.gather(work.region, c)]
            integers.check_sum(
                lambda: itertools.chain(_summands(work, a, b, earlier, spec.alpha), [addend])
            )
        codes = spec.codes.copy()
        if not spec.exact:
            is_dense = _expect_dense(work, earlier, Block.gather(work.region, c))
            codes[~is_dense] = ZERO.code
        if spec.symmetric:
            codes = np.maximum(codes, codes.T)
        sums, earlier, _ = _run_products(work, a, b, earlier, codes)
        return finish(spec, [earlier] if earlier else [], c, sums)


def _summands(
    work: Work, a: Tiles, b: Tiles, earlier: Block | None, weight: float
) -> Iterator[integers.Summand]:
    """Yield all that the update adds up, to check that a sum of integers stays exact."""
    for steps in _group_steps(work, a, b):
        for left, right, _ in steps:
            yield weight, [left, right]
    if earlier:
        yield weight, [earlier]


@contextmanager
def _resources(work: Work) -> Iterator[None]:
    """Give the update all threads of its worker or one, and let it reuse temporary arrays."""
    with ExitStack() as stack:
        if work.threaded:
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


def _run_products(
    work: Work, a: Tiles, b: Tiles, earlier: Block | None, codes: Codes
) -> tuple[list[Sums], Block | None, Floats | None]:
    """Sum the products of `work`, for a block in the formats `codes`.

    It gives the sums, the tiles of `earlier` that they have not taken over, and the chain's
    residual. Products that ``tol`` checks have sums of their own, so that they can be redone.
    """
    backend = interface.current()
    output_buffers = OutputBuffers(work.region, codes)
    exact = backend.new_sums(output_buffers, "sums", work.symmetric)
    checked = backend.new_sums(output_buffers, "checked sums", work.symmetric)
    residual = earlier.residual if earlier else None

    check = None
    log_cutoff = -math.inf
    if work.budget is not None and IS_CHECKED[work.methods].any():
        check = Check(work.budget, work.region)
        log_cutoff = work.budget.log_cutoff
        if work.dense_formats is not None:
            # A tile that has an output buffer stays dense.
            formats = np.where(codes == ZERO.code, work.dense_formats, np.uint8(ZERO.code))
            earlier, carried = _take_factored(earlier)
            checked.allow_compression(formats, work.narrow, carried)

    for steps in _group_steps(work, a, b):
        for method in _list_methods(steps):
            sums = checked if check and method.checked else exact
            method.run(_select_products(steps, method), sums, log_cutoff)
        if check:
            for left, right, methods in steps:
                check.subtract_exact((left, right, IS_CHECKED[methods]))
    if check:
        residual, failed_rows = check.verdict(checked, residual)
        checked.forget(failed_rows)
        if failed_rows.any():
            _redo_exactly(work, a, b, failed_rows, exact)
    return [exact, checked], earlier, residual


def _take_factored(block: Block | None) -> tuple[Block | None, dict[Index, FactoredTile]]:
    """Part a partial sum into a block of its dense tiles, and its factored tiles."""
    if block is None:
        return None, {}
    factored = block.factored
    if not factored:
        return block, {}
    dense = {index: tile for index, tile in block.tiles.items() if index not in factored}
    return Block(block.region, dense), factored


def _redo_exactly(work: Work, a: Tiles, b: Tiles, rows: Mask, sums: Sums) -> None:
    """Add the checked products of some tile `rows` to `sums`, as accurately as float64."""
    for group in _group_steps(work, a, b):
        steps = [
            (left, right, np.where(rows[:, None, None], methods, np.uint8(SKIP.code)))
            for left, right, methods in group
        ]
        for method in _list_methods(steps):
            if method.checked:
                method.run_exactly(_select_products(steps, method), sums)


def _group_steps(work: Work, a: Tiles, b: Tiles) -> Iterator[list[_PlannedStep]]:
    """Yield all steps as one group, or one at a time if each makes its own tiles and drops them."""
    rows, cols = work.region.rows, work.region.cols
    starts = [0, *itertools.accumulate(len(inner.tiles) for inner in work.steps)]
    methods = np.broadcast_to(work.methods, (len(rows.tiles), starts[-1], len(cols.tiles)))

    def prepare(number: int) -> _PlannedStep:
        inner = work.steps[number]
        left = _fetch_tiles(a, number, Region(rows, inner))
        right = _fetch_tiles(b, number, Region(inner, cols))
        planned = methods[:, starts[number] : starts[number + 1]]
        return left, right, _adapt_methods(left, right, planned)

    numbers = range(len(work.steps))
    if _is_made_on_demand(a) or _is_made_on_demand(b):
        for number in numbers:
            yield [prepare(number)]
    else:
        yield [prepare(number) for number in numbers]


def _is_made_on_demand(operand: Tiles) -> bool:
    return bool(operand) and callable(operand[0])


def _fetch_tiles(operand: Any, step_number: int, region: Region) -> Block:
    """Make or gather the tiles of an operand, given as `Tiles`, that a step needs."""
    if _is_made_on_demand(operand):
        block: Block = operand[step_number]()
        return block
    return Block.gather(region, operand)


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
