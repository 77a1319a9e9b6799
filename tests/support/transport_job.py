"""Checks of the MPI transport, which share one job of two workers."""

import asyncio
import gc
import itertools
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from distributed.comm import CommClosedError, connect, listen
from distributed.comm.tcp import TCP
from distributed.protocol import to_serialize

import dask_gemm_mp as mp
from dask_gemm_mp.launch import mpi_transport
from dask_gemm_mp.lowrank.tile import LowRankTile
from dask_gemm_mp.matrix.block_tasks import assemble
from dask_gemm_mp.runtime import serialize
from dask_gemm_mp.tile.formats import FLOAT32, ZERO
from dask_gemm_mp.transport import mpi_comm
from dask_gemm_mp.transport.mpi_comm import MPIComm
from dask_gemm_mp.transport.mpi_link import Link
from support import error, fake_cupy, normal
from support import transport_job as this  # Dask would pickle the functions of __main__ whole.
from support.blocks import block_of, span

MB = 2**20
COUNTS = (30, 10, 0, 0)
#: What a worker has done: its bytes over TCP, the threads that drove MPI, and its polls.
seen = {"tcp": 0, "threads": set(), "polls": 0}


def watch():
    write, poll, send = TCP.write, Link.poll, Link.send

    async def counted_write(*args, **kwargs):
        size = await write(*args, **kwargs)
        seen["tcp"] += size
        return size

    def counted_poll(link):
        seen["polls"] += 1
        seen["threads"].add(threading.current_thread().name)
        return poll(link)

    def noted_send(link, rank, inbox, frames, gpu):
        seen["threads"].add(threading.current_thread().name)
        seen["sent"] = [_memory(frame) for frame, flag in zip(frames, gpu, strict=True) if flag]
        return send(link, rank, inbox, frames, gpu)

    TCP.write, Link.poll, Link.send = counted_write, counted_poll, noted_send


def _memory(frame):
    if isinstance(frame, np.ndarray):
        frame = frame.base.obj if isinstance(frame.base, memoryview) else frame.base
    return type(frame).__name__


def noted(name):
    return seen[name]


def values(block):
    return assemble([block], block.region.shape, np.float64)


def factors(side):
    """A block of 4 × 4 tiles, of which all but the diagonal ones are factors."""
    tiles = span(*[side] * 4)
    dense = block_of(normal(4 * side, 4 * side), tiles, tiles, [FLOAT32, *[ZERO] * 4])
    return dense.including(
        {
            (i, j): LowRankTile.of(normal(40, 2 * side, seed=i + 4 * j), np.ones(40), side, COUNTS)
            for i, j in itertools.permutations(range(4), 2)
        }
    )


async def serve(dask_worker):
    """Echo messages, except for orders to send bytes, to drop some, or to read no further."""

    async def answer(comm):
        try:
            while True:
                match await comm.read():
                    case {"send": size}:
                        await comm.write(to_serialize(marked(size)))
                    case {"ignore": True}:
                        await asyncio.sleep(60)
                    case {"drop": _}:
                        pass
                    case other:
                        await comm.write(to_serialize(other))
        except CommClosedError:
            pass
        finally:
            comm.abort()

    dask_worker.echo = await listen("mpi://127.0.0.1:0", answer)
    return dask_worker.echo.contact_address


def marked(size):
    """Zeros, which take no memory until written, with a count every 2 MB and at the end."""
    x = np.zeros(size, np.uint8)
    marks = x[:: -(2 * MB + 1)]
    marks[:] = np.arange(len(marks)) % 251 + 1
    return x


async def echoed(comm, x):
    await comm.write(to_serialize(x))
    return await comm.read()


@contextmanager
def over_mpi(size):
    before = seen["tcp"]
    yield
    assert seen["tcp"] - before < 0.05 * size


async def a_frame_past_2_gb(peer):
    comm, size = await connect(peer), 2**31 + 12345
    await comm.write({"send": size})
    x = await comm.read()
    marks = x[:: -(2 * MB + 1)]
    assert x.size == size
    assert (marks == np.arange(len(marks)) % 251 + 1).all()
    await comm.close()


async def many_at_once(peer):
    async def talk(seed):
        comm, rng = await connect(peer), np.random.default_rng(seed)
        # Equal sizes would hide no mix-up behind an error of MPI's.
        sizes = [[9000] * 3, [0, 5], [0, 100, 70000, 128, 127], [3000] * 40, [seed]]
        messages = [[rng.random(size) for size in message] for message in sizes]
        await asyncio.gather(*(comm.write(to_serialize(message)) for message in messages))
        for message in messages:
            for sent, back in zip(message, await comm.read(), strict=True):
                assert back.flags.writeable
                assert np.array_equal(sent, back)
        await comm.close()

    with over_mpi(40 * 8 * 217_000):
        await asyncio.gather(*map(talk, range(40)))


async def _allocated(awaitable):
    """The result, and the most memory that was taken meanwhile."""
    tracemalloc.start()
    try:
        return await awaitable, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


async def nothing_is_copied(peer):
    # Dask would split the first into shards, and copy them to merge them.
    for x, whole in ((marked(65 * MB), np.asarray), (factors(512), values)):
        comm = await connect(peer)
        with over_mpi(x.nbytes):
            _, to_send = await _allocated(comm.write({"drop": to_serialize(x)}))
        back, to_echo = await _allocated(echoed(comm, x))
        assert to_send < 0.1 * x.nbytes
        assert x.nbytes < to_echo < 1.1 * x.nbytes
        assert np.array_equal(whole(x), whole(back))
        await comm.close()


async def _until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0)


async def a_cancel_in_mid_transfer(peer):
    link = MPIComm.link
    writer, reader, bystander = [await connect(peer) for _ in range(3)]
    await writer.write({"ignore": True})
    x = np.ones(16 * MB, np.uint8)
    buffer, write = weakref.ref(x), asyncio.create_task(writer.write(to_serialize(x)))
    await _until(lambda: link.busy)
    write.cancel()
    await asyncio.wait([write])
    assert write.cancelled()
    del x, write
    gc.collect()
    assert buffer() is not None or not link.busy

    await reader.write({"send": 16 * MB})
    read = asyncio.create_task(reader.read())
    await _until(lambda: link._waiters)
    read.cancel()
    await asyncio.wait([read])
    assert read.cancelled()
    for comm in (writer, reader):
        with pytest.raises(CommClosedError):
            await comm.read()

    # Neither message is taken for a later one of its size, and their memory is freed.
    later = np.full(16 * MB, 7, np.uint8)
    assert np.array_equal(await echoed(bystander, later), later)
    await _until(lambda: not link.busy)
    gc.collect()
    assert buffer() is None
    assert reader._inbox.empty()
    await bystander.close()


async def a_peer_that_closes_before_its_message(peer):
    async def announce_and_close(comm):
        await TCP.write(comm, None)
        await comm.close()

    async with listen("mpi://127.0.0.1:0", announce_and_close) as listener:
        comm = await connect(listener.contact_address)
        hasty = mock.patch.object(mpi_comm, "_GRACE_SECONDS", 0.05)
        with hasty, pytest.raises(CommClosedError, match="during a transfer over MPI"):
            await comm.read()


async def other_threads_and_jobs_get_tcp(peer):
    async def echo(address, **options):
        comm, x, before = await connect(address, **options), normal(300, 300), seen["tcp"]
        assert np.array_equal(await echoed(comm, x), x)
        assert seen["tcp"] - before > x.nbytes
        await comm.close()

    await asyncio.to_thread(asyncio.run, echo(peer))
    await echo(peer, handshake_overrides={"mpi": ("another job", 3, 0)})
    await echo(peer.replace("mpi://", "tcp-auth://"))


async def an_idle_link_backs_off(peer):
    before = seen["polls"]
    await asyncio.sleep(0.3)
    assert seen["polls"] - before <= 3


def become_gpu_worker(gpu_aware):
    fake_cupy.install()
    serialize.keep_blocks_on_gpu()
    MPIComm.link.gpu_aware = gpu_aware


async def gpu_blocks(peer, gpu_aware):
    """The stand-in's device memory is host memory, so a real MPI can take its pointers."""
    comm, gpu, block = await connect(peer), fake_cupy.Gpu.current, factors(16)
    on_gpu, empty_frame, received = block.on("gpu"), serialize.empty_frame, []

    def noted_frame(size, from_gpu, **options):
        frame = empty_frame(size, from_gpu, **options)
        received.extend([_memory(frame)] * from_gpu)
        return frame

    gpu.uploads.clear()
    serialize.empty_frame, launches = noted_frame, gpu.kernels
    back = await echoed(comm, on_gpu)
    serialize.empty_frame = empty_frame
    assert seen["sent"] == received == ["ndarray" if gpu_aware else "PinnedMemory"] * 13
    assert len(gpu.uploads) == len(gpu.downloads) == (0 if gpu_aware else 13)
    assert (back.device, gpu.kernels) == ("gpu", launches)
    assert np.array_equal(values(back), values(block))
    await comm.close()


def a_product(client):
    a, b = normal(1024, 1024), normal(1024, 1024, seed=1)
    A, B = mp.asarray(a, 256).persist(), mp.asarray(b, 256).persist()
    A.compute(), B.compute()
    before = sum(client.run(this.noted, "tcp").values())
    with mp.profile() as profile:
        C = (A @ B).persist()
        C.norm().compute()
    assert sum(client.run(this.noted, "tcp").values()) - before < 0.05 * profile.bytes_moved
    assert error(C.compute(), a @ b) < 1e-14


OUTSIDER = """
import asyncio, sys, distributed

async def fetch():
    async with distributed.core.ConnectionPool() as pool:
        reply = await distributed.worker.get_data_from_worker(pool, [sys.argv[2]], sys.argv[1])
    print(reply["data"][sys.argv[2]].sum(), "mpi4py" in sys.modules)

asyncio.run(fetch())
"""


def a_peer_outside_the_job(client):
    worker = min(client.nthreads())
    ones = client.submit(np.ones, MB, workers=[worker])
    assert ones.result().sum() == MB
    output = subprocess.check_output([sys.executable, "-c", OUTSIDER, worker, ones.key], text=True)
    assert output == f"{MB}.0 False\n"


async def leave_in_flight(peer):
    """The peer's loop ends before it has read this."""
    comm = await connect(peer)
    MPIComm.link.send(*comm.remote_info["mpi"][1:], [marked(32 * MB).data], [False])
    comm.abort()


async def die_in_mid_transfer(peer):
    comm = await connect(peer)
    await comm.write({"send": 256 * MB})
    await TCP.read(comm)
    os.kill(os.getpid(), signal.SIGKILL)


def this_mpi_takes_no_device_memory():
    from mpi4py import MPI

    return not mpi_transport.is_gpu_aware(MPI, amd=True)


ON_A_WORKER = [
    many_at_once,
    nothing_is_copied,
    a_frame_past_2_gb,
    a_cancel_in_mid_transfer,
    a_peer_that_closes_before_its_message,
    other_threads_and_jobs_get_tcp,
    an_idle_link_backs_off,
]


def main(ending):
    options = {"memory_limit": None, "dashboard_address": None, "silence_logs": logging.ERROR}
    with mp.cluster(mpi=True, threads_per_worker=1, **options) as c:
        (worker, _), (_, peer) = sorted(c.run(this.serve).items())
        assert worker.startswith("mpi://127.0.0.1:")
        assert c.scheduler.address.startswith("tcp-auth://127.0.0.1:")
        if ending == "death":
            print("started", flush=True)
            c.run(this.die_in_mid_transfer, peer, workers=[worker], on_error="ignore")
            time.sleep(600)
        c.run(this.watch)
        this.a_product(c)
        this.a_peer_outside_the_job(c)
        for check in this.ON_A_WORKER:
            c.run(check, peer, workers=[worker])
        assert all(c.run(this.this_mpi_takes_no_device_memory).values())
        for gpu_aware in (False, True):
            c.run(this.become_gpu_worker, gpu_aware)
            c.run(this.gpu_blocks, peer, gpu_aware, workers=[worker])
        assert list(c.run(this.noted, "threads").values()) == [{"MainThread"}] * 2
        c.run(this.leave_in_flight, peer, workers=[worker])
        print("passed")


if __name__ == "__main__":
    main(sys.argv[1])
