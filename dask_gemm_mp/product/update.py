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
from dask_gemm_mp.backend.methods import FACTORS, FORMAT_OF, IS_CHECKED, NAN_CHECK, methods_in
from dask_gemm_mp.backend.sums import Finish, Sums
from dask_gemm_mp.product.check import Budget, Check
from dask_gemm_mp.product.finish import finish, partial_sum
from dask_gemm_mp.tile import Block, Region, Span, parallel
from dask_gemm_mp.tile.block import Index, OutputBuffers
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT32, ZERO, Codes
from dask_gemm_mp.tile.memory import keeping_buffers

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
    """The partial sum `earlier` plus the products of `work`. No argument is changed.

    `gate` is not read. As an argument, it makes Dask wait for that task.
    """
    with _resources(work):
        if work.may_overflow:
            integers.check_sum(lambda: _summands(work, a, b, earlier, 1.0))
        codes = _expected_formats(work, earlier) * _dense_tiles(work, earlier)
        sums, earlier, residual = _products(work, a, b, earlier, codes)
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
    """The last `update` of a block that has only one chain."""
    with _resources(work):
        if work.may_overflow:
            addend = spec.beta, [Block.gather(work.region, c)]
            integers.check_sum(
                lambda: itertools.chain(_summands(work, a, b, earlier, spec.alpha), [addend])
            )
        dense = spec.exact or _dense_tiles(work, earlier, Block.gather(work.region, c))
        codes = spec.codes * dense
        codes = np.maximum(codes, codes.T) if spec.symmetric else codes
        sums, earlier, _ = _products(work, a, b, earlier, codes)
        return finish(spec, [earlier] if earlier else [], c, sums)


def _summands(
    work: Work, a: Tiles, b: Tiles, earlier: Block | None, weight: float
) -> Iterator[integers.Summand]:
    for steps in _group_steps(work, a, b):
        for left, right, _ in steps:
            yield weight, [left, right]
    if earlier:
        yield weight, [earlier]


@contextmanager
def _resources(work: Work) -> Iterator[None]:
    with ExitStack() as stack:
        if work.threaded:
            stack.enter_context(parallel.turn())
        else:
            stack.callback(parallel.current.reset, parallel.current.set(parallel.Threads()))
        stack.enter_context(keeping_buffers())
        yield


def _expected_formats(work: Work, earlier: Block | None) -> Codes:
    """The format of each tile of the partial sum, unless its products turn out to need float64."""
    formats = FORMAT_OF[work.methods].max(1, initial=ZERO.code)
    formats = np.where(formats == ZERO.code, formats, np.maximum(formats, FLOAT32.code))
    before = earlier.dense_codes if earlier else np.zeros(work.region.numblocks, np.uint8)
    return np.maximum(formats, before)  # type: ignore[no-any-return]


def _dense_tiles(work: Work, *addends: Block | None) -> Mask:
    """The tiles that are expected to be dense, and so get homes."""
    runs = FORMAT_OF[work.methods] != ZERO.code
    dense = np.zeros(work.region.numblocks, bool) | (runs & (work.methods != FACTORS.code)).any(1)
    dense |= runs.any(1) & (work.dense_formats is None or work.dense_formats == ZERO.code)
    for block in filter(None, addends):
        dense |= block.dense_codes != ZERO.code
    return dense  # type: ignore[no-any-return]


def _products(
    work: Work, a: Tiles, b: Tiles, earlier: Block | None, codes: Codes
) -> tuple[list[Sums], Block | None, Floats | None]:
    """The sums of the products, what they have not taken over of `earlier`, and the residual.

    The sums are for a block in the formats `codes`.
    """
    output_buffers, budget = OutputBuffers(work.region, codes), work.budget
    exact, checked = (
        interface.current().new_sums(output_buffers, name, work.symmetric)
        for name in ("sums", "checked sums")
    )
    check = Check(budget, work.region) if budget and IS_CHECKED[work.methods].any() else None
    residual = earlier.residual if earlier else None
    if check and work.dense_formats is not None:
        carried = earlier.factored if earlier else {}
        checked.keep_compressed(work.dense_formats * (codes == ZERO.code), work.narrow, carried)
        if earlier and carried:
            earlier = Block(
                work.region, {k: t for k, t in earlier.tiles.items() if k not in carried}
            )
    log_cutoff = budget.log_cutoff if budget and check else -math.inf
    for steps in _group_steps(work, a, b):
        for method in _methods_of(steps):
            sums = checked if check and method.checked else exact
            method.run(_own(steps, method), sums, log_cutoff)
        if check:
            for left, right, own in steps:
                check.subtract_exact((left, right, IS_CHECKED[own]))
    if check:
        residual, redo = check.verdict(checked, residual)
        checked.forget(redo)
        for steps in _group_steps(work, a, b) if redo.any() else ():
            steps = [(left, right, own * redo[:, None, None]) for left, right, own in steps]
            for method in (m for m in _methods_of(steps) if m.checked):
                method.run_exactly(_own(steps, method), exact)
    return [exact, checked], earlier, residual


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


def _methods_of(steps: Sequence[tuple[Block, Block, Codes]]) -> list[Method]:
    found = {method for _, _, codes in steps for method in methods_in(codes)}
    return sorted(found, key=lambda method: -method.code)


def _own(steps: Sequence[tuple[Block, Block, Codes]], method: Method) -> list[Step]:
    return [(left, right, codes == method.code) for left, right, codes in steps]
