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
from dask_gemm_mp.backend.methods import METHODS, SKIP, methods_in
from dask_gemm_mp.product.problem import A, B, C
from dask_gemm_mp.product.schedule.records import (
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

#: For each tile, 0 if it is not read. If senders convert, a bit for each method that reads it.
Uses = NDArray[np.uint32]


class _Need(NamedTuple):
    """Some tiles of an operand, with their `Uses` as bytes, so that equal needs are found equal."""

    rows: Tiles
    cols: Tiles
    uses: bytes

    def unpack_uses(self) -> Uses:
        return np.frombuffer(self.uses, np.uint32).reshape(len(self.rows), len(self.cols))


class _Shipment(NamedTuple):
    """A panel in one round, while its consumers are being collected."""

    number: int
    panel: Panel
    consumers: list[int]


def add_routes(schedule: Schedule) -> Schedule:
    """Return a copy of `schedule` with its panels, and with what each task reads."""
    routes = _Routes(schedule)
    outputs = tuple(map(routes.add_reads, schedule.outputs))
    return replace(schedule, outputs=outputs, panels=routes.list_panels())


class _Routes:
    """It collects what each worker needs in each round, and splits that by owner into panels."""

    def __init__(self, schedule: Schedule) -> None:
        problem = schedule.problem
        self._schedule = schedule
        self._workers = problem.machine.workers
        self._sender_converts = problem.sender and not problem.is_probed
        #: The operands that are read from blocks, and not made again by the tasks that use them.
        self._matrices = {
            side: matrix
            for side, matrix in enumerate(problem.operands)
            if matrix is not None and not schedule.remade[side]
        }
        self._blocks = functools.cache(self._find_blocks)
        #: One object for all panels with the same contents, so that its `id` stands for them.
        self._by_contents: dict[object, Panel] = {}
        #: The panels that travel, by their round and that `id`.
        self._shipments: dict[tuple[int, int], _Shipment] = {}

        #: For an operand and a worker's round, what each task of that round needs.
        self._needs: dict[tuple[int, Round], list[_Need]] = defaultdict(list)
        if self._workers > 1:
            for output in schedule.outputs:
                self._note_needs(output)
        # The workers of a line of the grid have the same needs, so these calls repeat.
        merge = functools.cache(_merge_needs)
        split = functools.cache(self._split_by_owner)
        #: The same tiles by owner. Those that the worker owns itself will be read in place.
        self._parts = {
            (side, when): split(side, merge(*needs)) for (side, when), needs in self._needs.items()
        }

    def _tiles(self, side: int, block: BlockId, inner: Tiles) -> tuple[Tiles, Tiles]:
        """Return the tile rows and columns of an operand that `block` reads for `inner`."""
        layout = self._schedule.layout
        rows = inner if side == B else layout.rows.groups[block[0]]
        cols = inner if side == A else layout.cols.groups[block[1]]
        return rows, cols

    def _note_needs(self, output: Output) -> None:
        if C in self._matrices:
            rows, cols = self._tiles(C, output.block, ())
            need = _Need(rows, cols, np.ones((len(rows), len(cols)), np.uint32).tobytes())
            self._needs[C, (output.worker, output.round)].append(need)
        for side in (A, B):
            if side in self._matrices and output.chains:
                self._note_needs_of_updates(output, side)

    def _note_needs_of_updates(self, output: Output, side: int) -> None:
        # All chains of a block have the same cube of methods.
        block_uses = self._find_uses(output.chains[0].methods, side)
        for chain in output.chains:
            for update in chain.updates:
                rows, cols = self._tiles(side, output.block, update.inner)
                uses = np.empty((len(rows), len(cols)), np.uint32)
                if side == A:
                    uses[...] = cubes.part(block_uses, None, cols)
                else:
                    uses[...] = cubes.part(block_uses, rows, None)
                need = _Need(rows, cols, uses.tobytes())
                self._needs[side, (chain.worker, update.round)].append(need)

    def _find_uses(self, methods: Codes, side: int) -> Uses:
        """Reduce a cube of methods to the `Uses` of the tiles of A or of B."""
        axis = 2 if side == A else 0
        uses: Uses = np.asarray((methods != SKIP.code).any(axis), np.uint32)
        if not self._sender_converts:
            return uses
        bits = np.zeros_like(uses)
        for method in methods_in(methods):
            bits[(methods == method.code).any(axis)] |= np.uint32(1 << method.code)
        return bits

    def _split_by_owner(self, side: int, need: _Need) -> list[Panel]:
        """Make a panel, as yet without round or consumers, for each owner of the needed tiles."""
        layout = self._matrices[side].layout
        uses = need.unpack_uses()
        panels = []
        for at_rows, rows in layout.rows.by_line(need.rows):
            for at_cols, cols in layout.cols.by_line(need.cols):
                panel = self._make_panel(side, rows, cols, uses.take(at_rows, 0).take(at_cols, 1))
                if panel is not None:
                    panels.append(panel)
        return panels

    def _make_panel(self, side: int, rows: Tiles, cols: Tiles, uses: Uses) -> Panel | None:
        """Make the panel of these tiles, which have one owner. Return None if it would be empty."""
        matrix = self._matrices[side]
        codes = matrix.table.widest.take(rows, 0).take(cols, 1)
        sizes = matrix.table.bytes.take(rows, 0).take(cols, 1)
        keep = (uses != 0) | (sizes == 0)
        narrow = np.full_like(codes, ZERO.code)
        if self._sender_converts and side != C:
            dense = matrix.table.ranks[np.ix_(rows, cols)] < 0
            narrow = np.where(dense, _narrowest_for(uses, codes), narrow)
            entries = sizes // np.maximum(ITEMSIZES[codes], 1)
            sizes = np.where(narrow != ZERO.code, entries * ITEMSIZES[narrow], sizes)
        nbytes = int(sizes[keep].sum())
        if not nbytes:
            return None
        blocks = self._blocks(side, rows, cols)
        owner = int(matrix.layout.owners[blocks[0]]) % self._workers
        panel = Panel(side, owner, rows, cols, blocks, keep, narrow, nbytes)
        contents = side, rows, cols, keep.tobytes(), narrow.tobytes()
        return self._by_contents.setdefault(contents, panel)

    def _find_blocks(self, side: int, rows: Tiles, cols: Tiles) -> tuple[BlockId, ...]:
        layout = self._matrices[side].layout
        return tuple(
            (i, j) for i in layout.rows.find_groups(rows) for j in layout.cols.find_groups(cols)
        )

    def add_reads(self, output: Output) -> Output:
        """Return a copy of `output` that says what each of its tasks reads."""
        c = self._find_reads(C, output.block, (), (output.worker, output.round))
        chains = []
        for chain in output.chains:
            updates = []
            for update in chain.updates:
                when = (chain.worker, update.round)
                a = self._find_reads(A, output.block, update.inner, when)
                b = self._find_reads(B, output.block, update.inner, when)
                updates.append(update._replace(a=a, b=b))
            chains.append(chain._replace(updates=tuple(updates)))
        return output._replace(chains=tuple(chains), c=c)

    def _find_reads(self, side: int, block: BlockId, inner: Tiles, when: Round) -> Reads:
        """List the local blocks and the panels in which one task finds its tiles of an operand."""
        if side not in self._matrices:
            return ()
        rows, cols = self._tiles(side, block, inner)
        if self._workers == 1:
            return self._blocks(side, rows, cols)
        worker, number = when
        # If it is the only task of its round, it needs all of every part.
        needs_all = len(self._needs[side, when]) == 1
        reads: list[BlockId | int] = []
        for part in self._parts[side, when]:
            if not needs_all and not _overlaps(part, rows, cols):
                continue
            if part.owner != worker:
                reads.append(self._ship(part, worker, number))
            elif needs_all:
                reads += part.blocks
            else:
                wanted = set(self._blocks(side, rows, cols))
                reads += (own for own in part.blocks if own in wanted)
        return tuple(dict.fromkeys(reads))

    def _ship(self, panel: Panel, worker: int, number: int) -> int:
        """Send `panel` to `worker` for round `number`, and return the panel's number."""
        # Only workers in the same round share a panel, so that gates cannot form a cycle.
        key = (number, id(panel))
        if key not in self._shipments:
            self._shipments[key] = _Shipment(len(self._shipments), panel, [])
        shipment = self._shipments[key]
        if worker not in shipment.consumers:
            shipment.consumers.append(worker)
        return shipment.number

    def list_panels(self) -> tuple[Panel, ...]:
        """List the panels that `add_reads` has numbered, in that order."""
        panels = []
        for (number, contents), shipment in self._shipments.items():
            panel = shipment.panel._replace(round=number, consumers=tuple(shipment.consumers))
            before = self._shipments.get((number - 1, contents))
            if self._schedule.strategy.rings and before is not None:
                # It comes from the worker that used it last, and not from its first owner.
                panel = panel._replace(follows=before.number, owner=before.consumers[0])
            panels.append(panel)
        return tuple(panels)


def _overlaps(panel: Panel, rows: Tiles, cols: Tiles) -> bool:
    return not (set(rows).isdisjoint(panel.rows) or set(cols).isdisjoint(panel.cols))


def _merge_needs(*needs: _Need) -> _Need:
    """Return the one need that covers all of these."""
    distinct = list(dict.fromkeys(needs))
    if len(distinct) == 1:
        return distinct[0]
    rows = np.unique([tile for need in distinct for tile in need.rows])
    cols = np.unique([tile for need in distinct for tile in need.cols])
    uses = np.zeros((len(rows), len(cols)), np.uint32)
    for need in distinct:
        at = np.ix_(np.searchsorted(rows, need.rows), np.searchsorted(cols, need.cols))
        uses[at] |= need.unpack_uses()
    return _Need(tuple(rows.tolist()), tuple(cols.tolist()), uses.tobytes())


def _narrowest_for(uses: Uses, stored: Codes) -> Codes:
    """Find the narrowest format in which each tile gives all of its products the same bits.

    Where that is no smaller than the `stored` format, the code is ZERO's: it is sent as it is.
    """

    def readers(fmt: Format) -> np.uint32:
        return np.uint32(sum(1 << method.code for method in METHODS if method.reads is fmt))

    narrow = np.where(uses & readers(FLOAT64), FLOAT64.code, FLOAT32.code)
    for fmt in (FLOAT16, BFLOAT16):
        # A float32 tile that was stored as it came may need float64; only its receiver can tell.
        no_other_readers = (uses & ~readers(fmt)) == 0
        narrow = np.where(no_other_readers & (stored == FLOAT64.code), fmt.code, narrow)
    smaller = (uses != 0) & (ITEMSIZES[narrow] < ITEMSIZES[stored])
    return np.where(smaller, narrow, ZERO.code).astype(np.uint8)
