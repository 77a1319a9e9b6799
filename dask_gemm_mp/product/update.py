"""One SUMMA update: a block's products over some inner tiles, on all threads of a worker."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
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
from dask_gemm_mp.tile import Block, LowRankTile, Region, Span, parallel
from dask_gemm_mp.tile.block import OutputBuffers
from dask_gemm_mp.tile.devices import Floats, Mask
from dask_gemm_mp.tile.formats import FLOAT32, ZERO, Codes
from dask_gemm_mp.tile.memory import keeping_buffers

#: Blocks that hold an operand's tiles, or for each step a function that makes the block it needs.
Tiles = Sequence[Block] | Sequence[Callable[[], Block]]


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
    for steps in _groups(work, a, b):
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
    for steps in _groups(work, a, b):
        for method in _methods_of(steps):
            sums = checked if check and method.checked else exact
            method.run(_own(steps, method), sums, log_cutoff)
        if check:
            for left, right, own in steps:
                check.subtract_exact((left, right, IS_CHECKED[own]))
    if check:
        residual, redo = check.verdict(checked, residual)
        checked.forget(redo)
        for steps in _groups(work, a, b) if redo.any() else ():
            steps = [(left, right, own * redo[:, None, None]) for left, right, own in steps]
            for method in (m for m in _methods_of(steps) if m.checked):
                method.run_exactly(_own(steps, method), exact)
    return [exact, checked], earlier, residual


def _groups(work: Work, a: Tiles, b: Tiles) -> Iterator[list[tuple[Block, Block, Codes]]]:
    """All steps together, unless the tiles of each are made for it alone and dropped after it."""

    def made(given: Tiles) -> bool:
        return bool(given) and callable(given[0])

    def tiles(given: Any, number: int, region: Region) -> Block:
        return given[number]() if made(given) else Block.gather(region, given)

    (rows, cols), starts = (work.region.rows, work.region.cols), [0]
    starts += itertools.accumulate(len(inner.tiles) for inner in work.steps)
    methods = np.broadcast_to(work.methods, (len(rows.tiles), starts[-1], len(cols.tiles)))
    steps = (
        _as_held(
            tiles(a, n, Region(rows, inner)),
            tiles(b, n, Region(inner, cols)),
            methods[:, starts[n] : starts[n + 1]],
        )
        for n, inner in enumerate(work.steps)
    )
    yield from ([step] for step in steps) if made(a) or made(b) else [list(steps)]


def _as_held(a: Block, b: Block, methods: Codes) -> tuple[Block, Block, Codes]:
    """A step with the methods that its tiles call for, where the plan had only bounds on them."""

    def either(kind: type) -> Mask:
        left, right = (
            np.reshape([type(x.tiles.get(k)) is kind for _, k in x.region], x.region.numblocks)
            for x in (a, b)
        )
        return left[:, :, None] | right  # type: ignore[no-any-return]

    if any(x.factored or len(x.tiles) < math.prod(x.region.numblocks) for x in (a, b)):
        runs = FORMAT_OF[methods] != ZERO.code
        methods = np.where(runs & either(LowRankTile), np.uint8(FACTORS.code), methods)
        methods = np.where(runs & either(type(None)), np.uint8(NAN_CHECK.code), methods)
    return a, b, methods


def _methods_of(steps: Sequence[tuple[Block, Block, Codes]]) -> list[Method]:
    found = {method for _, _, codes in steps for method in methods_in(codes)}
    return sorted(found, key=lambda method: -method.code)


def _own(steps: Sequence[tuple[Block, Block, Codes]], method: Method) -> list[Step]:
    return [(left, right, codes == method.code) for left, right, codes in steps]
