"""How the operands' tiles reach the tasks that read them: in place, or in panels.

For each round, a worker gets one panel from each owner of tiles that it needs. Workers that need
the same tiles in the same round, as a row of the grid does of A, share their panels. In
rings they need them in successive rounds, and each has them from the one before.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend import cubes
from dask_gemm_mp.backend.methods import METHODS, methods_in
from dask_gemm_mp.product.problem import A, B, C
from dask_gemm_mp.product.schedule.records import (
    Chain,
    Output,
    Panel,
    Reads,
    Round,
    Schedule,
    Tiles,
)
from dask_gemm_mp.tile.formats import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    ITEMSIZES,
    ZERO,
    Codes,
    Format,
)
from dask_gemm_mp.tile.placement import BlockId

#: For each tile, a bit for each method that reads it.
Uses = NDArray[np.uint32]


class _Need(NamedTuple):
    """Some tiles of an operand, with their `Uses` as bytes, so that equal needs are found equal."""

    rows: Tiles
    cols: Tiles
    uses: bytes


def routed(schedule: Schedule) -> Schedule:
    """`schedule` with its panels, and with what each task reads."""
    routes = _Routes(schedule)
    outputs = tuple(map(routes.fill, schedule.outputs))
    return replace(schedule, outputs=outputs, panels=routes.panels())


class _Routes:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, problem = schedule, schedule.problem
        self._matrices = {
            s: x for s, x in enumerate(problem.operands) if x and not schedule.remade[s]
        }
        self._narrows = problem.sender and not problem.is_probed
        self._by_owner = functools.cache(self._by_owner_uncached)
        self._blocks = functools.cache(self._blocks_uncached)
        self._needs: dict[tuple[int, Round], list[_Need]] = defaultdict(list)
        #: The number and the consumers of each panel, by its round and its contents.
        self._numbers: dict[tuple[int, int], tuple[int, Panel, dict[int, None]]] = {}
        self._contents: dict[object, Panel] = {}
        for output in schedule.outputs if problem.machine.workers > 1 else ():
            self._note_needs(output)
        union = functools.cache(_union)
        self._parts = {
            (side, when): self._by_owner(side, union(*needs))
            for (side, when), needs in self._needs.items()
        }

    def _tiles(self, side: int, block: BlockId, inner: Tiles) -> tuple[Tiles, Tiles]:
        layout = self._schedule.layout
        rows, cols = layout.rows.groups[block[0]], layout.cols.groups[block[1]]
        return inner if side == B else rows, inner if side == A else cols

    def _note_needs(self, output: Output) -> None:
        if C in self._matrices:
            rows, cols = self._tiles(C, output.block, ())
            need = _Need(rows, cols, np.ones((len(rows), len(cols)), np.uint32).tobytes())
            self._needs[C, (output.worker, output.round)].append(need)
        for side in {A, B} & self._matrices.keys() if output.chains else ():
            uses = self._uses(output.chains[0].methods, side)
            for chain in output.chains:
                for update in chain.updates:
                    rows, cols = self._tiles(side, output.block, update.inner)
                    own = cubes.part(uses, *((None, cols) if side == A else (rows, None)))
                    whole = np.empty((len(rows), len(cols)), np.uint32)
                    whole[...] = own
                    self._needs[side, (chain.worker, update.round)].append(
                        _Need(rows, cols, whole.tobytes())
                    )

    def _uses(self, methods: Codes, side: int) -> Uses:
        axis = 2 if side == A else 0
        if not self._narrows:
            return np.asarray(methods.any(axis), np.uint32)
        bits = [(methods == m.code).any(axis) * np.uint32(1 << m.code) for m in methods_in(methods)]
        return np.bitwise_or.reduce(bits)  # type: ignore[no-any-return]

    def _by_owner_uncached(self, side: int, need: _Need) -> list[Panel]:
        """A panel, as yet without round or consumers, for each position of the operand's grid."""
        layout, table = self._matrices[side].layout, self._matrices[side].table
        uses = np.frombuffer(need.uses, np.uint32).reshape(len(need.rows), len(need.cols))
        found = []
        for at_rows, rows in layout.rows.by_line(need.rows):
            for at_cols, cols in layout.cols.by_line(need.cols):
                own = uses.take(at_rows, 0).take(at_cols, 1)
                codes = table.widest.take(rows, 0).take(cols, 1)
                sizes = table.bytes.take(rows, 0).take(cols, 1)
                keep, narrow = (own != 0) | (sizes == 0), np.zeros_like(codes)
                if self._narrows and side != C:
                    narrow = _narrowest_for(own, codes) * (table.ranks[np.ix_(rows, cols)] < 0)
                    entries = sizes // np.maximum(ITEMSIZES[codes], 1)
                    sizes = np.where(narrow, entries * ITEMSIZES[narrow], sizes)
                if nbytes := int(sizes[keep].sum()):
                    blocks = self._blocks(side, rows, cols)
                    owner = int(layout.owners[blocks[0]]) % self._schedule.problem.machine.workers
                    panel = Panel(side, owner, rows, cols, blocks, keep, narrow, nbytes)
                    key = side, rows, cols, keep.tobytes(), narrow.tobytes()
                    found.append(self._contents.setdefault(key, panel))
        return found

    def _blocks_uncached(self, side: int, rows: Tiles, cols: Tiles) -> tuple[BlockId, ...]:
        layout = self._matrices[side].layout
        return tuple((i, j) for i in layout.rows.touching(rows) for j in layout.cols.touching(cols))

    def fill(self, output: Output) -> Output:
        """`output` with what each of its tasks reads."""

        def filled(chain: Chain) -> Chain:
            updates = (
                update._replace(
                    a=self._reads(A, output.block, update.inner, (chain.worker, update.round)),
                    b=self._reads(B, output.block, update.inner, (chain.worker, update.round)),
                )
                for update in chain.updates
            )
            return chain._replace(updates=tuple(updates))

        c = self._reads(C, output.block, (), (output.worker, output.round))
        return output._replace(chains=tuple(map(filled, output.chains)), c=c)

    def _reads(self, side: int, block: BlockId, inner: Tiles, when: Round) -> Reads:
        if side not in self._matrices:
            return ()
        rows, cols = self._tiles(side, block, inner)
        if self._schedule.problem.machine.workers == 1:
            return self._blocks(side, rows, cols)
        reads: list[BlockId | int] = []
        alone = len(self._needs[side, when]) == 1
        for panel in self._parts[side, when]:
            if not alone and (set(rows).isdisjoint(panel.rows) or set(cols).isdisjoint(panel.cols)):
                continue
            if panel.owner == when[0]:
                wanted = set(panel.blocks if alone else self._blocks(side, rows, cols))
                reads += (own for own in panel.blocks if own in wanted)
            else:
                # Only workers in the same round share a panel, so that gates cannot form a cycle.
                entry = self._numbers.setdefault(
                    (when[1], id(panel)), (len(self._numbers), panel, {})
                )
                entry[2][when[0]] = None
                reads.append(entry[0])
        return tuple(dict.fromkeys(reads))

    def panels(self) -> tuple[Panel, ...]:
        """The panels that `fill` has numbered."""
        found = []
        for (number, contents), (_, panel, consumers) in self._numbers.items():
            if self._schedule.strategy.rings and (
                last := self._numbers.get((number - 1, contents))
            ):
                panel = panel._replace(follows=last[0], owner=next(iter(last[2])))
            found.append(panel._replace(round=number, consumers=tuple(consumers)))
        return tuple(found)


def _union(*needs: _Need) -> _Need:
    if len(needs := tuple(dict.fromkeys(needs))) == 1:
        return needs[0]
    rows, cols = (np.unique([t for need in needs for t in need[axis]]) for axis in (0, 1))
    uses = np.zeros((len(rows), len(cols)), np.uint32)
    for need in needs:
        at = np.ix_(np.searchsorted(rows, need.rows), np.searchsorted(cols, need.cols))
        uses[at] |= np.frombuffer(need.uses, np.uint32).reshape(len(need.rows), len(need.cols))
    return _Need(tuple(rows.tolist()), tuple(cols.tolist()), uses.tobytes())


def _narrowest_for(uses: Uses, stored: Codes) -> Codes:
    """The format that gives all of a tile's products the same bits, where it is smaller."""

    def readers(fmt: Format) -> np.uint32:
        return np.uint32(sum(1 << method.code for method in METHODS if method.reads is fmt))

    narrow = np.where(uses & readers(FLOAT64), FLOAT64.code, FLOAT32.code)
    for fmt in (FLOAT16, BFLOAT16):
        # A float32 tile that was stored as it came may need float64; only its receiver can tell.
        only = uses & ~readers(fmt) == 0
        narrow = np.where(only & (stored == FLOAT64.code), fmt.code, narrow)
    smaller = (uses != 0) & (ITEMSIZES[narrow] < ITEMSIZES[stored])
    return np.where(smaller, narrow, ZERO.code).astype(np.uint8)
