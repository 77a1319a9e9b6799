"""`Schedule`: the tasks of a product and what travels between them, as a frozen value.

Each worker works through numbered rounds. Three invariants hold, whatever the strategy:

1. The updates of a chain run in a fixed order and are pure, so a rerun gives the same bits.
2. A panel for round r sets out only when its consumers have finished round r − look_ahead. That
   bounds the memory that panels take. On a `self_paced` grid, each worker fetches at that point.
   Rings look no further than 2, and also wait until the panels of that round are passed on.
3. A task waits only for gates of earlier rounds, so gates cannot form a cycle.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from dask_gemm_mp.product.problem import C, Choice, Problem
from dask_gemm_mp.product.schedule.strategy import Strategy
from dask_gemm_mp.tile.devices import Mask
from dask_gemm_mp.tile.formats import Codes
from dask_gemm_mp.tile.placement import Axis, BlockId, Ints, Layout

#: A worker and the number of one of its rounds.
Round = tuple[int, int]
#: The numbers of some tiles along an axis.
Tiles = tuple[int, ...]
#: What a task reads of an operand: blocks on its own worker, and panels by their number.
Reads = tuple[BlockId | int, ...]
#: The round before the first, in which a worker sends the panels that wait for no gate.
OPENING = -1


class Update(NamedTuple):
    """One task that multiplies."""

    round: int
    inner: Tiles  #: The inner tiles that it covers.
    a: Reads = ()
    b: Reads = ()


class Chain(NamedTuple):
    """The updates that add a block's products to one partial sum."""

    worker: int
    #: The block's part of the cube of methods, over all inner tiles.
    methods: Codes
    updates: tuple[Update, ...]
    threaded: bool = False  #: Whether each update uses all threads of the worker.


class Output(NamedTuple):
    """A block of the result that is computed, and not copied from across the diagonal."""

    block: BlockId
    worker: int
    round: int
    chains: tuple[Chain, ...]
    c: Reads = ()

    @property
    def needs_sum(self) -> bool:
        """Whether it is finished by a task of its own, and not by its only chain's last update."""
        return len(self.chains) != 1 or self.chains[0].worker != self.worker


class Panel(NamedTuple):
    """The tiles of an operand that one owner sends for one round, to the workers that need them."""

    side: int
    owner: int  #: The worker that sends it.
    rows: Tiles
    cols: Tiles
    blocks: tuple[BlockId, ...]  #: The owner's blocks that hold them.
    keep: Mask  #: The tiles that are sent.
    narrow: Codes  #: The format to send each tile in. ZERO's code leaves it as it is.
    nbytes: int
    round: int = 0
    consumers: tuple[int, ...] = ()
    #: In a ring, the number that it had in the round before, unless it is cut from `blocks`.
    follows: int | None = None

    @property
    def gated_by(self) -> list[int]:
        """The workers whose gates it waits for.

        A shared panel also waits for its owner, which keeps a whole line of the grid in step.
        """
        return sorted([*self.consumers, self.owner] if self.consumers[1:] else self.consumers)


@dataclass(frozen=True, eq=False)
class Schedule:
    """Everything that a graph is built from, and a plan is counted from."""

    problem: Problem
    choice: Choice
    strategy: Strategy
    # These two follow from the three above, so a fingerprint is spared their thousands of parts.
    outputs: tuple[Output, ...] = field(compare=False)
    panels: tuple[Panel, ...] = field(compare=False)
    #: For A, B and C, whether tasks make the tiles themselves, by the operand's recipe.
    remade: tuple[bool, ...]
    #: By block and chain, the rounding error that the sum may have after each update.
    budgets: Mapping[tuple[BlockId, int], tuple[float, ...]] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return self.strategy.layout

    @property
    def inner(self) -> Axis:
        return self.strategy.inner

    @cached_property
    def owners(self) -> Ints:
        """The worker of each block of the result."""
        return self.layout.owners % self.problem.machine.workers

    @cached_property
    def mirrors(self) -> list[BlockId]:
        """The blocks of a symmetric result that are copied from across the diagonal."""
        return sorted(set(self.layout.blocks()) - {output.block for output in self.outputs})

    @cached_property
    def rounds(self) -> list[list[int]]:
        """For each worker, the rounds in which it has an update."""
        found: list[set[int]] = [set() for _ in range(self.problem.machine.workers)]
        for chain in (chain for output in self.outputs for chain in output.chains):
            found[chain.worker].update(update.round for update in chain.updates)
        return [sorted(numbers) for numbers in found]

    @cached_property
    def self_paced(self) -> bool:
        """Whether tasks wait only for their own worker's gates, which also do the fetching.

        That halves the transfers of a large grid, and saves a task in each round. It needs workers
        with threads to spare for short tasks, each of which sends to all those that send to it in
        every round. Then none can run more than a round ahead of another.
        """
        chains = (chain for output in self.outputs for chain in output.chains)
        if self.strategy.rings:
            return False
        if self.problem.machine.workers <= 2 or not all(chain.threaded for chain in chains):
            return False
        links = {(p.round, p.owner, w) for p in self.panels if p.side != C for w in p.consumers}
        alike = all(own == list(range(len(self.rounds[0]))) for own in self.rounds)
        return alike and all((n, w, owner) in links for n, owner, w in links)

    @cached_property
    def opening_panels(self) -> dict[int, list[int]]:
        """For each worker that has any, the panels that it sends before its first round."""
        found: dict[int, list[int]] = {}
        rings = self.strategy.rings
        for number, panel in enumerate(() if self.self_paced or rings else self.panels):
            if not self.panel_gates(panel):
                found.setdefault(panel.owner, []).append(number)
        return found

    @cached_property
    def ring_gates(self) -> dict[Round, list[Round]]:
        """What a worker of a ring waits for before it fetches the panels of a round.

        Those are its own gate, and those of the workers that take over the panels that make room.
        """
        workers = enumerate(self.rounds if self.strategy.rings else ())
        found = {(w, n): [(w, n - 2)] for w, rounds in workers for n in rounds[2:]}
        for panel in self.panels:
            if (gates := found.get((panel.owner, panel.round + 1))) is not None:
                gates += ((w, panel.round - 1) for w in panel.consumers)
        return found

    @cached_property
    def gates(self) -> set[Round]:
        """The rounds whose end some task waits for."""
        if self.self_paced:
            return {(w, n) for w, rounds in enumerate(self.rounds) for n in rounds[:-1]}
        found = {self.update_gate(w, n) for w, rounds in enumerate(self.rounds) for n in rounds}
        found.update(gate for panel in self.panels for gate in self.panel_gates(panel))
        found.update(gate for gates in self.ring_gates.values() for gate in gates)
        return {gate for gate in found if gate is not None}

    @cached_property
    def fetches(self) -> dict[Round, list[int]]:
        """The panels that each worker fetches ahead of a round, and not only when it starts."""
        found: dict[Round, list[int]] = {}
        for number, panel in enumerate(() if self.strategy.rings else self.panels):
            if self.self_paced and panel.round >= self.problem.look_ahead:
                continue
            for worker in panel.consumers:
                if self._latest(worker, panel.round - 1) and panel.side != C:
                    found.setdefault((worker, panel.round), []).append(number)
        return found

    @cached_property
    def relayed(self) -> list[BlockId]:
        """The blocks of the result that other tasks of the product read or wait for.

        One more task hands each of them on, because Dask fails when a client cancels a key that
        has dependents.
        """
        if self.choice.tolerance is not None:
            return list(self.layout.blocks())
        gated = (
            o.block for o in self.outputs if not o.needs_sum and (o.worker, o.round) in self.gates
        )
        return sorted({*gated, *(block[::-1] for block in self.mirrors)})

    def panel_gates(self, panel: Panel) -> list[Round]:
        """The rounds that must have ended before `panel` sets out, or in a ring is cut."""
        lag, workers = self.problem.look_ahead, panel.gated_by
        if self.self_paced:  # It is made a round before its consumers' gates ask for it.
            lag, workers = lag + 1, [panel.owner]
        elif self.strategy.rings:
            lag, workers = 2, [panel.owner] if panel.follows is None else []
        gates = (self._latest(w, panel.round - lag) for w in workers)
        return [gate for gate in gates if gate]

    def update_gate(self, worker: int, number: int) -> Round | None:
        """The round that `worker` must have finished before it starts round `number`.

        A worker with one thread must not start a round early, or the gate of the round before would
        queue behind a long update. Its first round waits for the opening panels for that reason.
        """
        if self.self_paced:  # The last round keeps the gate before it in the graph.
            is_last = number == self.rounds[worker][-1]
            return self._latest(worker, number - (1 if is_last else self.problem.look_ahead))
        lag = 1 if self._in_turns else self.problem.look_ahead
        opening = (worker, OPENING) if worker in self.opening_panels else None
        return self._latest(worker, number - lag) or opening

    @cached_property
    def _in_turns(self) -> bool:
        """Whether each round waits for the one before it.

        Updates that use all threads lose little by that, and the gate between their rounds keeps
        Dask from dropping the panels that were fetched ahead.
        """
        threaded = all(chain.threaded for output in self.outputs for chain in output.chains)
        shared = bool(self.panels) and not self.strategy.rings
        return self.problem.machine.threads == 1 or (threaded and shared)

    def _latest(self, worker: int, number: int) -> Round | None:
        """The worker's last round up to `number`."""
        position = bisect.bisect_right(self.rounds[worker], number)
        return (worker, self.rounds[worker][position - 1]) if position else None
