"""`Schedule`: the tasks of a product, and what each of them reads.

An *update* is a task that multiplies. It adds to one or a few blocks of the result, in place, and
goes through its inner tiles in *rounds* of a few *steps*. The tiles that other workers hold reach
it in *panels*, which it asks those workers for while it multiplies the round before.

Three invariants hold:

1. An update is pure, and its steps have a fixed order, so a rerun gives the same bits.
2. It holds the panels of at most `Problem.look_ahead` rounds.
3. It starts only once the blocks that it reads exist, so it never waits for another task.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dask_gemm_mp.product.problem import Choice, Problem
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.placement import Axis, BlockId, Ints, Layout

#: The numbers of some tiles along an axis.
Tiles = tuple[int, ...]


class Need(NamedTuple):
    """The tiles that a task reads of an operand. B is turned, so that its lines are rows too."""

    rows: Tiles
    formats: Codes  #: `Panel.formats` for those rows, and all tile columns.


class Chain(NamedTuple):
    """The products that one worker adds to one sum of a block."""

    worker: int
    methods: Codes  #: The block's part of the cube of methods, over all inner tiles.
    #: The steps of each of its updates, as groups of `Schedule.inner`. It has several updates only
    #: where an operand streams from a dask array that is too large to hold.
    links: tuple[tuple[int, ...], ...]
    threaded: bool = False  #: Whether each update uses all threads of the worker.


class Output(NamedTuple):
    """A block of the result that is computed, and not copied from across the diagonal."""

    block: BlockId
    worker: int
    chains: tuple[Chain, ...]

    @property
    def needs_sum(self) -> bool:
        """Whether it is finished by a task of its own, and not by its only chain's last update."""
        return len(self.chains) != 1 or self.chains[0].worker != self.worker


class Part(NamedTuple):
    """What an update does for one block: a link of one of its chains."""

    output: Output
    chain_number: int
    link: int

    @property
    def chain(self) -> Chain:
        return self.output.chains[self.chain_number]

    @property
    def steps(self) -> tuple[int, ...]:
        return self.chain.links[self.link]

    @property
    def finishes(self) -> bool:
        """Whether it also finishes the block."""
        return self.link == len(self.chain.links) - 1 and not self.output.needs_sum


class Update(NamedTuple):
    """One task that multiplies. Its parts share their panels."""

    worker: int
    parts: tuple[Part, ...]
    rounds: tuple[tuple[int, ...], ...]  #: The steps of each round.
    needs: tuple[Need, Need]  #: Those of A and of B.

    @property
    def threaded(self) -> bool:
        return self.parts[0].chain.threaded


@dataclass(frozen=True, eq=False)
class Schedule:
    """Everything that a graph is built from, and a plan is counted from."""

    problem: Problem
    choice: Choice
    strategy: Strategy
    # These two follow from the three fields above, so the hash leaves out their many parts.
    outputs: tuple[Output, ...] = field(compare=False)
    updates: tuple[Update, ...] = field(compare=False)
    #: By block and chain, the rounding error that the sum may have after each link.
    budgets: Mapping[tuple[BlockId, int], tuple[float, ...]] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return self.strategy.layout

    @property
    def inner(self) -> Axis:
        """The inner tiles, with a group for each step."""
        return self.strategy.inner

    def tiles_in(self, *links: tuple[int, ...]) -> list[int]:
        """List the inner tiles of some runs of steps."""
        groups = self.inner.groups
        return [tile for steps in links for step in steps for tile in groups[step]]

    @cached_property
    def owners(self) -> Ints:
        """The worker of each block of the result."""
        return self.layout.owners % self.problem.machine.workers

    @cached_property
    def mirrors(self) -> list[BlockId]:
        """The blocks of a symmetric result that are copied from across the diagonal."""
        return sorted(set(self.layout.blocks()) - {output.block for output in self.outputs})

    @cached_property
    def relayed(self) -> list[BlockId]:
        """The blocks of the result that other tasks of the product read.

        One more task hands each of them on, because Dask fails when a client cancels a key that
        has dependents.
        """
        if self.choice.tolerance is not None:
            return list(self.layout.blocks())
        return sorted(block[::-1] for block in self.mirrors)
