"""The network of a rehearsal, on which a transfer is a sleep."""

from __future__ import annotations

import asyncio
import contextvars
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.clock import Clock


@dataclass(eq=False)
class _Transfer:
    ends: tuple[tuple[str, str], tuple[str, str]]  #: ("out", sender) and ("in", receiver).
    left: float  #: The bytes that were still to go at the time `since`.
    done: asyncio.Event
    rate: float = 0.0
    since: float = 0.0
    timer: asyncio.TimerHandle | None = None


class Network:
    """A worker's sends share its rate evenly, as do its receives. The slower end sets the pace."""

    def __init__(self, rate: float, clock: Clock) -> None:
        self._rate = rate
        self._clock = clock
        self._at: dict[tuple[str, str], set[_Transfer]] = defaultdict(set)

    async def carry(self, sender: str, receiver: str, nbytes: int) -> None:
        transfer = _Transfer((("out", sender), ("in", receiver)), nbytes, asyncio.Event())
        # In an empty context, the CPU time of simulating the network is charged to no actor.
        self._clock.call_soon(self._depart, transfer, context=contextvars.Context())
        with self._clock.skipping():
            await transfer.done.wait()

    def _depart(self, transfer: _Transfer) -> None:
        for end in transfer.ends:
            self._at[end].add(transfer)
        self._share(transfer)

    def _arrive(self, transfer: _Transfer) -> None:
        for end in transfer.ends:
            self._at[end].remove(transfer)
        self._share(transfer)
        transfer.done.set()

    def _share(self, changed: _Transfer) -> None:
        """Work out new rates and arrival times for the transfers that meet `changed`."""
        now = self._clock.now
        for one in self._at[changed.ends[0]] | self._at[changed.ends[1]]:
            rate = self._rate / max(len(self._at[end]) for end in one.ends)
            if rate != one.rate:
                one.left -= one.rate * (now - one.since)
                one.rate = rate
                one.since = now
                if one.timer:
                    one.timer.cancel()
                one.timer = self._clock.call_at(now + one.left / rate, self._arrive, one)


class SlowComm:
    """A connection that awaits ``delay(message)`` before it writes a message."""

    def __init__(self, comm: Any, delay: Callable[[Any], Awaitable[None]]) -> None:
        self._comm = comm
        self._delay = delay

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: Any, **options: Any) -> Any:
        await self._delay(message)
        return await self._comm.write(message, **options)
