"""The tasks that multiply: they go through their rounds, and fetch the next while they run one."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.product.finish import finish
from dask_gemm_mp.product.sources import Requested, Source
from dask_gemm_mp.product.update import BlockSum, StepTiles, Work, resources
from dask_gemm_mp.runtime.resuming import Steps, run_to_end
from dask_gemm_mp.tile import Block, Region, Span


class Target(NamedTuple):
    """A block that an update adds to."""

    work: Work
    #: How to finish the block, and its tiles of C. Without these, it becomes a partial sum.
    spec: Finish | None
    c: Source | None
    earlier: Block | None  #: The partial sum of its chain so far.


@dataclass(frozen=True)
class Rounds:
    """The order of an update's work."""

    name: Hashable  #: No other update has it.
    steps: Sequence[Sequence[Span]]  #: The steps of each round.
    look_ahead: int
    threaded: bool  #: Whether it uses all threads of its worker, or one.


@dataclass(frozen=True)
class Blocks:
    """The result of an update with several targets. A task for each hands its block on."""

    blocks: list[Block]

    def __sizeof__(self) -> int:
        return 0  # Dask counts the blocks under their own keys, and would spill at twice that.


def run_update(rounds: Rounds, targets: Sequence[Target], a: Source, b: Source) -> Block | Blocks:
    """Add the products of all rounds to `targets`. No argument is changed."""
    with resources(rounds.threaded):
        return run_to_end(rounds.name, update_steps(rounds, targets, a, b))


def pick(result: Blocks, number: int) -> Block:
    return result.blocks[number]


def run_sum(name: Hashable, spec: Finish, partials: Sequence[Block], c: Source | None) -> Block:
    """Finish a block to which several chains have added."""
    return finish(spec, partials, run_to_end(name, _fetch_addend(spec.region, c)))


def _fetch_addend(region: Region, c: Source | None) -> Steps[list[Block]]:
    if c is None:
        return []
    requested = c.request(region.cols)
    try:
        yield from _unfinished(requested)
    finally:
        _cancel(requested)
    return [c.tiles(region, c.receive(region.cols, requested))]


def update_steps(
    rounds: Rounds, targets: Sequence[Target], a: Source, b: Source
) -> Steps[Block | Blocks]:
    """The work of `run_update`, which can be set aside between its rounds."""
    addends = []
    for target in targets:
        addends.append((yield from _fetch_addend(target.work.region, target.c)))
    sums: dict[int, BlockSum] = {}
    results: dict[int, Block] = {}
    is_one_round = len(rounds.steps) == 1

    def multiply(number: int, tiles: list[StepTiles], is_last: bool) -> None:
        if number not in sums:
            work, spec, _, earlier = targets[number]
            # In one round each target is finished before the next starts, so they share scratch.
            name = "sums" if is_one_round else f"sums {number}"
            sums[number] = BlockSum(work, earlier, spec, addends[number], name)
        sums[number].add(tiles)
        if not is_last:
            return
        if not sums[number].needs_second_pass():
            results[number] = sums.pop(number).result()
        elif is_one_round:
            sums[number].add_again(tiles)
            results[number] = sums.pop(number).result()

    def multiply_again(number: int, tiles: list[StepTiles], is_last: bool) -> None:
        sums[number].add_again(tiles)
        if is_last:
            results[number] = sums.pop(number).result()

    works = {number: target.work for number, target in enumerate(targets)}
    yield from _pass_over(rounds, works, a, b, multiply)
    if sums:
        yield from _pass_over(rounds, {n: works[n] for n in sums}, a, b, multiply_again)
    return results[0] if len(works) == 1 else Blocks([results[number] for number in works])


#: For each step of a round, what was requested of A and of B.
_Requests = list[tuple[list[Requested], list[Requested]]]


def _pass_over(
    rounds: Rounds,
    works: dict[int, Work],
    a: Source,
    b: Source,
    use: Callable[[int, list[StepTiles], bool], None],
) -> Steps[None]:
    """Call ``use(target, tiles, is_last)`` for each round and target, with its tiles at hand."""
    numbers = {n: {step.tiles: at for at, step in enumerate(w.steps)} for n, w in works.items()}

    def run_round(steps: Sequence[Span], requests: _Requests, is_last: bool) -> None:
        received = [
            (a.receive(step, of_a), b.receive(step, of_b))
            for step, (of_a, of_b) in zip(steps, requests, strict=True)
        ]
        for target, work in works.items():
            tiles = [
                StepTiles(
                    numbers[target][step.tiles],
                    a.tiles(Region(work.region.rows, step), of_a),
                    b.tiles(Region(work.region.cols, step), of_b, turn=True),
                )
                for step, (of_a, of_b) in zip(steps, received, strict=True)
                if step.tiles in numbers[target]
            ]
            use(target, tiles, is_last)

    ahead: deque[_Requests] = deque()

    def request_rounds(first: int, count: int) -> None:
        for later in rounds.steps[first + len(ahead) : first + count]:
            ahead.append([(a.request(step), b.request(step)) for step in later])

    try:
        for number, steps in enumerate(rounds.steps):
            # Later rounds are asked for once this one has come, so that they cannot slow it down.
            request_rounds(number, 1)
            yield from _unfinished(_flatten(ahead[0]))
            request_rounds(number, rounds.look_ahead)
            run_round(steps, ahead[0], is_last=number == len(rounds.steps) - 1)
            if len(rounds.steps) > 1 or not all(isinstance(x, Block) for x in _flatten(ahead[0])):
                yield None
            ahead.popleft()
    finally:
        for requests in ahead:
            _cancel(_flatten(requests))


def _flatten(requests: _Requests) -> list[Requested]:
    return [item for sides in requests for side in sides for item in side]


def _unfinished(requested: Iterable[Requested]) -> Steps[None]:
    for item in requested:
        if isinstance(item, Future) and not item.done():
            yield item


def _cancel(requested: Iterable[Requested]) -> None:
    for item in requested:
        if isinstance(item, Future):
            item.cancel()
