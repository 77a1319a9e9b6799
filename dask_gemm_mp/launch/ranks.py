"""The ranks of an MPI job: how they share a node, and how they are kept in step.

A rank that simply raises goes on to MPI_Finalize and waits there for ranks that are waiting for
it. So every way out is either agreed among all ranks or aborts the job, and the job
always ends with a true status. Only the thread that made the `Job` calls MPI.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import NoReturn

from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.launch.cluster import cause_of
from dask_gemm_mp.transport.mpi_link import Link

SCHEDULER_RANK = 0
CLIENT_RANK = 1
FIRST_WORKER_RANK = 2

# A closing worker waits up to 30 s for the tasks that are still running.
_CLOSING_SECONDS = 90


@dataclass(frozen=True)
class Node:
    """The ranks on one node, each with the cores on which it may run."""

    cores: Mapping[int, frozenset[int]]

    @property
    def workers(self) -> list[int]:
        """The worker ranks, in order."""
        return sorted(rank for rank in self.cores if rank >= FIRST_WORKER_RANK)

    def threads(self, rank: int, usable: int) -> int:
        """A worker's share of its cores, of which a container's quota may leave only `usable`.

        Each core is split among the workers that may run on it. The scheduler and the client
        mostly wait, so they take no share.
        """
        users = Counter(core for worker in self.workers for core in self.cores[worker])
        own = self.cores[rank]
        share = sum(Fraction(1, users[core]) for core in own)
        allowed_by_quota = Fraction(min(usable, len(own)), len(own))
        return max(1, int(share * allowed_by_quota))

    def memory(self, total: int) -> int:
        """A worker's share of `total` bytes. The scheduler and the client need theirs too."""
        return total // len(self.cores)


class Job:
    """This process's view of the job. `status` is what the other ranks will exit with."""

    def __init__(self) -> None:
        # This import initialises MPI, which merely importing our package must not do.
        from mpi4py import MPI

        self.mpi = MPI
        self.comm = MPI.COMM_WORLD
        self.rank: int = self.comm.Get_rank()
        self.size: int = self.comm.Get_size()
        # Even a job that is too small for a cluster needs a rank to say so.
        self.client_rank = min(CLIENT_RANK, self.size - 1)
        self.status = 1
        #: Only a worker has a link, and only if tiles go over MPI.
        self.link: Link | None = None
        self._thread = threading.get_ident()

    def node(self) -> Node:
        """Find the ranks that share this one's node. All ranks must call this."""
        shared = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        node = Node(dict(shared.allgather((self.rank, frozenset(cores())))))
        shared.Free()
        return node

    def first_error(self, error: Exception | None) -> Exception | None:
        """Return the client's error, or else that of the lowest rank that has one.

        All ranks must call this, each with its own error or None.
        """
        errors: list[Exception | None] = self.comm.allgather(error)
        if errors[self.client_rank]:
            # A rank's own exception is better than a copy, as it has its traceback.
            return error or errors[self.client_rank]
        for rank, found in enumerate(errors):
            if found:
                return RuntimeError(f"rank {rank} cannot start: {found}")
        return None

    def release_others_at_exit(self) -> None:
        """On the client: let the other ranks go when the script ends.

        They must not go sooner, as a launcher may kill the client when a rank exits with an error.
        """

        def release_unless_finalized() -> None:
            if not self.mpi.Is_finalized():
                self.mpi.COMM_SELF.Delete_attr(key)

        # MPI_Finalize deletes the attributes of COMM_SELF first, so this also serves a script
        # that finalises by itself. mpi4py's own call comes too late to run Python code.
        key = self.mpi.Comm.Create_keyval(delete_fn=lambda *_: self._release_others())
        self.mpi.COMM_SELF.Set_attr(key, True)
        atexit.register(release_unless_finalized)

    def exit_with_client(self) -> NoReturn:
        """On the other ranks: wait for the client's script to end, and exit as its block did."""
        sys.exit(self._share_status())

    @contextmanager
    def record_status(self) -> Iterator[None]:
        """Note how the block ends. Any exception but SystemExit leaves the status at 1."""
        try:
            yield
        except SystemExit as stop:
            # As in Python itself, None means 0, and a message means 1.
            if isinstance(stop.code, int):
                self.status = stop.code
            else:
                self.status = 0 if stop.code is None else 1
            raise
        self.status = 0

    @contextmanager
    def abort_on_error(self, action: str) -> Iterator[None]:
        """Abort the job if the block raises."""
        try:
            yield
        except BaseException as error:
            self._abort(f"failed to {action}: {cause_of(error)}")

    @contextmanager
    def deadline(self, seconds: float, awaited: str) -> Iterator[None]:
        """Abort the job if the block takes too long. MPI's calls have no time-outs."""
        timer = threading.Timer(seconds, self._abort, [f"waited {seconds:g} s for {awaited}"])
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _release_others(self) -> None:
        # Python 3.12 starts no threads at exit, so `deadline` is of no use here.
        self._share_status(give_up=time.monotonic() + _CLOSING_SECONDS)

    def _share_status(self, give_up: float = float("inf")) -> int:
        """Wait for all ranks, and return the client's status."""
        # MPI_Finalize needs every transfer to be over. A rank enters the barrier when its peers
        # have seen all that it sent, so after the barrier no message is still to show up.
        self._wait(lambda: True, give_up)
        # A blocking barrier would spin, on cores that the client may still be using.
        self._wait(self.comm.Ibarrier().Test, give_up)
        return int(self.comm.bcast(self.status, root=self.client_rank))

    def _wait(self, done: Callable[[], bool], give_up: float) -> None:
        """Wait until `done`, and until this rank has no transfer in flight."""
        while not done() or self._is_transferring():
            if time.monotonic() > give_up:
                self._abort(f"waited {_CLOSING_SECONDS} s for the other ranks to close")
            moved = self.link is not None and self.link.poll()
            if not self._is_transferring():
                time.sleep(0.02)
            elif not moved:
                time.sleep(0.001)

    def _is_transferring(self) -> bool:
        return self.link is not None and self.link.busy

    def _abort(self, message: str) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.write(f"dask-gemm-mp: rank {self.rank} {message}\n")
        sys.stderr.flush()
        time.sleep(0.3)  # An abort drops output that the launcher has not yet forwarded.
        if threading.get_ident() == self._thread:
            self.comm.Abort(1)
        # MPI_Abort is only a best attempt, and a deadline's thread may not call it. A launcher
        # also ends the job when a rank exits without MPI_Finalize.
        os._exit(1)
