"""`Schedule`: the tasks of a product, and what travels between them.

Each worker works through numbered *rounds*. In a round it runs *updates*, which multiply. The
operand tiles that it does not own reach it in *panels*. Dask would make and send every panel at
once, so a *gate*, an empty task, marks the end of each round, and later panels wait for it.

Panels travel in one of three ways. With L for `Problem.look_ahead`, a panel for round r goes so:

- *Shared*, the usual way. Its owner cuts it when all who need it have finished round r − L. Each
  of them has a *fetch* task, which pulls it in during the round before.
- *Self-paced* (`Schedule.self_paced`). It is shared too, but tasks wait only for the gates of their
  own worker. The owner cuts it after round r − L − 1, and each consumer's gate r − L fetches it.
- In *rings* (`Strategy.rings`). It has one consumer, which takes it over from the worker that used
  it in round r − 1. The consumer does so once it has finished round r − 2, and the panels of that
  round have been taken over in turn.

Three invariants hold, whatever the way:

1. The updates of a chain run in a fixed order and are pure, so a rerun gives the same bits.
2. A worker gets panels at most L rounds ahead, which bounds the memory that they take.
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
    a: Reads = ()  #: Where it finds its tiles of A, and likewise of B.
    b: Reads = ()


class Chain(NamedTuple):
    """The updates that add a block's products to one partial sum."""

    worker: int
    #: The block's part of the cube of methods, over all inner tiles.
    methods: Codes
    updates: tuple[Update, ...]
    threaded: bool = False  #: Whether each update uses all threads of the worker.

    @property
    def inner_tiles(self) -> list[int]:
        """The inner tiles that its updates cover."""
        return [tile for update in self.updates for tile in update.inner]


class Output(NamedTuple):
    """A block of the result that is computed, and not copied from across the diagonal."""

    block: BlockId
    worker: int
    round: int  #: The round of its owner's last update, in which C is read.
    chains: tuple[Chain, ...]
    c: Reads = ()  #: Where its tiles of C are found.

    @property
    def needs_sum(self) -> bool:
        """Whether it is finished by a task of its own, and not by its only chain's last update."""
        return len(self.chains) != 1 or self.chains[0].worker != self.worker


class Panel(NamedTuple):
    """The tiles of an operand that one owner sends for one round, to the workers that need them."""

    side: int  #: The operand: A, B or C.
    owner: int  #: The worker that sends it.
    rows: Tiles
    cols: Tiles
    blocks: tuple[BlockId, ...]  #: The owner's blocks that hold them.
    keep: Mask  #: The tiles that are sent.
    narrow: Codes  #: The format to send each tile in. ZERO's code leaves it as it is.
    nbytes: int
    round: int = 0
    consumers: tuple[int, ...] = ()
    #: In a ring, the number of the same panel in the round before. None if it is cut from `blocks`.
    follows: int | None = None

    @property
    def gated_by(self) -> list[int]:
        """The workers whose gates it waits for.

        A shared panel also waits for its owner, which keeps a whole line of the grid in step.
        """
        if len(self.consumers) > 1:
            return sorted([*self.consumers, self.owner])
        return list(self.consumers)


@dataclass(frozen=True, eq=False)
class Schedule:
    """Everything that a graph is built from, and a plan is counted from."""

    problem: Problem
    choice: Choice
    strategy: Strategy
    # These two follow from the three fields above, so the hash leaves out their thousands of parts.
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
    def chains(self) -> list[Chain]:
        """The chains of all blocks."""
        return [chain for output in self.outputs for chain in output.chains]

    @cached_property
    def all_threaded(self) -> bool:
        """Whether every update uses all threads of its worker."""
        return all(chain.threaded for chain in self.chains)

    @cached_property
    def rounds(self) -> list[list[int]]:
        """For each worker, the rounds in which it has an update."""
        found: list[set[int]] = [set() for _ in range(self.problem.machine.workers)]
        for chain in self.chains:
            found[chain.worker].update(update.round for update in chain.updates)
        return [sorted(numbers) for numbers in found]

    @cached_property
    def self_paced(self) -> bool:
        """Whether tasks wait only for their own worker's gates, which also do the fetching.

        No gate's result then travels, which halves the transfers of a large grid, and no round
        needs a fetch task. The workers must have threads to spare for short tasks. In every round,
        each must also send to all those that send to it, so that none can run more than a round
        ahead of another.
        """
        if self.strategy.rings or self.problem.machine.workers <= 2 or not self.all_threaded:
            return False
        every_round = list(range(len(self.rounds[0])))
        if any(own != every_round for own in self.rounds):
            return False
        links = {
            (panel.round, panel.owner, consumer)
            for panel in self.panels
            if panel.side != C
            for consumer in panel.consumers
        }
        return all((number, consumer, owner) in links for number, owner, consumer in links)

    @cached_property
    def opening_panels(self) -> dict[int, list[int]]:
        """For each worker that has any, the panels that it sends before its first round."""
        if self.self_paced or self.strategy.rings:
            return {}
        found: dict[int, list[int]] = {}
        for number, panel in enumerate(self.panels):
            if not self.panel_gates(panel):
                found.setdefault(panel.owner, []).append(number)
        return found

    @cached_property
    def ring_gates(self) -> dict[Round, list[Round]]:
        """The gates that a worker of a ring waits for before it fetches the panels of round r.

        One is its own gate r − 2. The others belong to the workers that take over its panels of
        that round, which makes room for the new ones.
        """
        if not self.strategy.rings:
            return {}
        found = {
            (worker, number): [(worker, number - 2)]
            for worker, rounds in enumerate(self.rounds)
            for number in rounds[2:]
        }
        for panel in self.panels:
            gates = found.get((panel.owner, panel.round + 1))
            if gates is not None:
                gates.extend((consumer, panel.round - 1) for consumer in panel.consumers)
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
        """The panels that a fetch task brings to each worker ahead of a round.

        Rings have none of these, as each of their panels has a task on its consumer anyway.
        """
        if self.strategy.rings:
            return {}
        found: dict[Round, list[int]] = {}
        for number, panel in enumerate(self.panels):
            fetched_by_gate = self.self_paced and panel.round >= self.problem.look_ahead
            if fetched_by_gate or panel.side == C:
                continue
            for worker in panel.consumers:
                # Before a worker's first round there is no work to hide the transfer behind.
                if self._latest_round(worker, panel.round - 1):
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
        before_a_gate = {
            output.block
            for output in self.outputs
            if not output.needs_sum and (output.worker, output.round) in self.gates
        }
        mirrored = {block[::-1] for block in self.mirrors}
        return sorted(before_a_gate | mirrored)

    def panel_gates(self, panel: Panel) -> list[Round]:
        """Return the rounds that must have ended before `panel` is cut."""
        if self.self_paced:
            # It is cut a round before its consumers' gates ask for it.
            lag = self.problem.look_ahead + 1
            workers = [panel.owner]
        elif self.strategy.rings:
            lag = 2
            workers = [panel.owner] if panel.follows is None else []
        else:
            lag = self.problem.look_ahead
            workers = panel.gated_by
        gates = (self._latest_round(worker, panel.round - lag) for worker in workers)
        return [gate for gate in gates if gate]

    def update_gate(self, worker: int, number: int) -> Round | None:
        """Return the round that `worker` must have finished before it starts round `number`."""
        if self.self_paced:
            # The last round waits for the gate just before it, which keeps that gate in the graph.
            is_last = number == self.rounds[worker][-1]
            lag = 1 if is_last else self.problem.look_ahead
            return self._latest_round(worker, number - lag)
        lag = 1 if self._rounds_take_turns else self.problem.look_ahead
        gate = self._latest_round(worker, number - lag)
        if gate is None and worker in self.opening_panels:
            # The panels that other workers need first must not queue behind a long update.
            return worker, OPENING
        return gate

    @cached_property
    def _rounds_take_turns(self) -> bool:
        """Whether each round waits for the one just before it.

        A worker with one thread must not start a round early, or the gate of the round before would
        queue behind a long update. Updates that use all threads lose little by waiting, and the
        gate between their rounds keeps Dask from dropping the panels that were fetched ahead.
        """
        shares_panels = bool(self.panels) and not self.strategy.rings
        return self.problem.machine.threads == 1 or (self.all_threaded and shares_panels)

    def _latest_round(self, worker: int, number: int) -> Round | None:
        """Return the worker's last round up to `number`, if it has one."""
        position = bisect.bisect_right(self.rounds[worker], number)
        return (worker, self.rounds[worker][position - 1]) if position else None
