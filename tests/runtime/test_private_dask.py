"""The private parts of Dask that pulled panels rest on. If a test fails, Dask has changed one."""

import asyncio
import threading

import dask
import pytest
from distributed import Reschedule, get_worker
from distributed.spill import SpillBuffer

from support import stock_cluster
from support.midway import until


@pytest.fixture(scope="module")
def pair():
    """Two workers in this process, so that tests can look inside them. Its size must not count."""
    options = {"processes": False, "memory_limit": "1GiB", "silence_logs": 50}
    unwatched = {f"distributed.worker.memory.{name}": False for name in ("spill", "pause")}
    with dask.config.set(unwatched), stock_cluster(2, default=False, **options) as client:
        yield client, client.cluster.scheduler, list(client.cluster.workers.values())


class Large:
    def __sizeof__(self):
        return 2**29 + 2**20


def test_a_worker_fetches_only_the_dependencies_that_its_message_names(pair, monkeypatch):
    client, scheduler, workers = pair
    source = client.submit(abs, -1, workers=workers[0].address, pure=False)
    source.result()
    describe = scheduler._task_to_msg

    def hide(task):
        message = describe(task)
        assert set(message["who_has"]) == set(message["nbytes"]) == {source.key}
        return message | {"who_has": {}, "nbytes": {}}

    monkeypatch.setattr(scheduler, "_task_to_msg", hide)
    reader = client.submit(abs, source, workers=workers[1].address)
    assert "missing" in str(reader.exception()).lower()
    assert source.key not in workers[1].data


def test_the_limit_on_dependencies_is_applied_as_a_task_is_assigned(pair, monkeypatch):
    client, scheduler, workers = pair
    sources = [client.submit(Large, workers=w.address, pure=False) for w in workers]
    with pytest.raises(MemoryError, match="input dependencies"):
        client.submit(len, sources, pure=False).result()
    assign = scheduler._add_to_processing

    def assign_without_limit(task, worker, stimulus_id):
        with monkeypatch.context() as patch:
            patch.setattr(worker, "memory_limit", 2**40)
            return assign(task, worker, stimulus_id=stimulus_id)

    monkeypatch.setattr(scheduler, "_add_to_processing", assign_without_limit)
    assert client.submit(len, sources, pure=False).result() == 2


def test_a_handler_may_be_added_to_a_running_worker(pair):
    client, _, (asker, server) = pair

    async def ask():
        return await asker.rpc(server.address).double(number=2)

    assert client.cluster.sync(ask) is None
    server.handlers["double"] = lambda number: 2 * number
    assert client.cluster.sync(ask) == 4


def test_a_cancelled_request_leaves_its_answer_to_no_later_one(pair):
    client, _, (asker, server) = pair
    asked = threading.Event()

    async def echo_late(number):
        asked.set()
        return await asyncio.sleep(0.1, number)

    async def ask_twice():
        first = asyncio.ensure_future(asker.rpc(server.address).echo_late(number=1))
        await asyncio.to_thread(asked.wait, 60)
        first.cancel()
        await asyncio.wait([first])
        return await asker.rpc(server.address).echo_late(number=2)

    server.handlers["echo_late"] = echo_late
    assert client.cluster.sync(ask_twice) == 2


def test_a_spilled_value_can_be_read_without_taking_it_back(pair):
    client, _, (worker, _) = pair
    future = client.submit(list, range(3), workers=worker.address, pure=False)
    future.result()
    assert isinstance(worker.data, SpillBuffer)
    client.cluster.sync(asyncio.to_thread, worker.data.fast.evict, future.key)
    assert worker.data.slow[future.key] == [0, 1, 2]
    assert future.key not in worker.data.fast


def test_a_task_can_tell_that_it_was_taken_back(pair):
    client, _, (worker, _) = pair
    key = "taken-back"

    def run_until_cancelled():
        own = get_worker()
        state = own.state.tasks[own.get_current_task()]
        own.run_id_seen = state.run_id
        until(lambda: state.state == "cancelled")
        raise Reschedule

    async def read_status():
        return await worker.scheduler.get_task_status(keys=[key])

    future = client.submit(run_until_cancelled, key=key, workers=worker.address)
    until(lambda: hasattr(worker, "run_id_seen"))
    assert worker.run_id_seen == client.cluster.scheduler.tasks[key].run_id
    assert client.cluster.sync(read_status) == {key: "processing"}
    future.cancel()
    until(lambda: key not in worker.state.tasks)
    assert client.cluster.sync(read_status) == {key: None}
