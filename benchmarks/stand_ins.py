"""What stands in for blocks and kernels in a rehearsal. They count seconds and bytes.

The rounds of an update, its requests and the serving of panels are the real code.
"""

from __future__ import annotations

import asyncio
import math
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from distributed.protocol import dask_serialize

from dask_gemm_mp.backend import panels
from dask_gemm_mp.backend.methods import FORMAT_OF
from dask_gemm_mp.product import rounds
from dask_gemm_mp.product.sources import FromBlocks
from dask_gemm_mp.product.update import StepTiles, Work
from dask_gemm_mp.runtime.pulling import Puller
from dask_gemm_mp.runtime.resuming import Steps
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, ITEMSIZES


@dataclass(frozen=True)
class Rates:
    """What one worker has, and what it does in a second."""

    threads: int
    memory: int
    flops: float  #: In float32 BLAS, on all of its threads.
    copies: float  #: Bytes read plus bytes written, in conversions, copies and sums.
    network: float  #: Bytes sent, and as many received.
    gpu: str | None = None
    float64: float = 0.5  #: The rate of float64 BLAS over that of float32.


@dataclass(eq=False)
class Account:
    """The seconds and the bytes of one worker."""

    rates: Rates
    owed: float = 0.0  #: The seconds of all threads that it has yet to sleep for.
    arithmetic: float = 0.0  #: The seconds of BLAS so far.
    copying: float = 0.0  #: Those of its updates' other passes.
    serving: float = 0.0  #: Those of cutting panels for others.
    held: int = 0
    peak: int = 0

    def hold(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)

    def copy(self, nbytes: float) -> None:
        self.copying += nbytes / self.rates.copies
        self.owed += nbytes / self.rates.copies


#: The account of the worker whose code is running.
account: ContextVar[Account] = ContextVar("account")


@dataclass(frozen=True, eq=False)
class Payload(Block):
    """A block with no values. Dask and its worker's account count it at the block's size."""

    size: int = 0
    #: Of a panel, the account that it goes to, and the seconds that cutting it takes.
    receiver: int = 0
    cutting: float = 0.0

    def __post_init__(self) -> None:
        if own := account.get(None):
            own.hold(self.size)
            weakref.finalize(self, own.hold, -self.size)

    @property
    def nbytes(self) -> int:
        return self.size

    def __reduce__(self) -> tuple[Any, ...]:
        return Payload, (self.region, {}, None, None, None, self.size)


@dask_serialize.register(Payload)
def _leave_to_pickle(_: Payload) -> None:
    raise NotImplementedError


def _entries(region: Region, weights: Any) -> int:
    weights = np.broadcast_to(weights, region.numblocks)
    return int(np.array(region.rows.sizes) @ weights @ np.array(region.cols.sizes))


def _itemsize(payloads: Sequence[Block]) -> float:
    return sum(x.nbytes for x in payloads) / sum(math.prod(x.region.shape) for x in payloads)


def load(region: Region, codes: Any, *_: object) -> Payload:
    return Payload(region, {}, size=_entries(region, ITEMSIZES[codes]))


class _Request(NamedTuple):
    panel: panels.Panel
    receiver: int


def _pull(puller: Puller, keys: Any, panel: panels.Panel) -> Any:
    """Unlike the real method, this keeps the context, which says who pays."""
    request = _Request(panel, puller._worker.name)
    return asyncio.run_coroutine_threadsafe(puller.fetch(keys, request), asyncio.get_running_loop())


def _cut(request: _Request, blocks: Sequence[Block]) -> Payload:
    """One thread copies the panel. The owner's own update stops for that share of its time."""
    (region, formats), receiver = request
    own = account.get()
    size = round(_itemsize(blocks) * _entries(region, formats != 0))
    seconds = 2 * size / own.rates.copies
    own.serving += seconds
    own.owed += seconds
    return Payload(region, {}, size=size, receiver=receiver, cutting=seconds * own.rates.threads)


class _Operand(NamedTuple):
    """Some tiles of an operand, as they are stored, and the blocks and panels that hold them."""

    region: Region
    sources: Sequence[Block]

    def bytes_copied(self, itemsize: int) -> float:
        """The bytes read and written to make it. BLAS reads in place what one block has."""
        rows, cols = self.region.rows, self.region.cols
        in_place = (
            _itemsize([x]) == itemsize and rows.run_in(x.region.rows) and cols.run_in(x.region.cols)
            for x in self.sources
        )
        entries = math.prod(self.region.shape)
        return 0 if any(in_place) else (_itemsize(self.sources) + itemsize) * entries


def _tiles(source: FromBlocks, region: Region, blocks: Any, turn: bool = False) -> _Operand:
    return _Operand(region.T if source._stored.transposed else region, blocks)


class _Sum:
    """It stands in for `BlockSum`. The sum is zeroed, and each step converts and multiplies."""

    def __init__(self, work: Work, earlier: Block | None, *_: object) -> None:
        self._work = work
        formats = FORMAT_OF[work.methods]
        self._areas = {
            fmt: _entries(work.region, (formats == fmt.code).mean(1)) for fmt in (FLOAT32, FLOAT64)
        }
        self._block = load(work.region, formats.max(1))
        # Adding `earlier` is two reads and a write more.
        account.get().copy((1 if earlier is None else 4) * self._block.nbytes)

    def add(self, tiles: Sequence[StepTiles]) -> None:
        own = account.get()
        for number, a, b in tiles:
            for fmt, area in self._areas.items():
                if not area:
                    continue
                rate = own.rates.flops * (own.rates.float64 if fmt is FLOAT64 else 1)
                seconds = 2 * area * self._work.steps[number].length / rate
                own.arithmetic += seconds
                own.owed += seconds
                own.copy(a.bytes_copied(fmt.itemsize) + b.bytes_copied(fmt.itemsize))

    def needs_second_pass(self) -> bool:
        return False

    def result(self) -> Block:
        return self._block


def _finish(spec: Any, partials: Sequence[Block], c: object) -> Payload:
    result = load(spec.region, spec.codes)
    account.get().copy(3 * len(partials) * result.nbytes)
    return result


class Running(NamedTuple):
    """An update that has not run yet. The worker's threads take it through its steps."""

    steps: Steps[Any]
    threaded: bool


def run_update(order: rounds.Rounds, *arguments: Any) -> Running:
    return Running(rounds.update_steps(order, *arguments), order.threaded)


def install() -> None:
    """Replace the kernels of this process for good."""
    Puller.pull = _pull
    panels.cut = _cut
    FromBlocks.tiles = _tiles
    rounds.BlockSum = _Sum
    rounds.finish = _finish
