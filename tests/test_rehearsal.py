"""The rehearsal in benchmarks/ runs the real graph. Its times at this size mean nothing."""

import asyncio
import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.clock import Actor, Clock

SIZE = 16384
MANAGER = "DASK_DISTRIBUTED__SCHEDULER__ACTIVE_MEMORY_MANAGER__"
FOUR_WORKERS = pytest.mark.parametrize(("machine", "nodes"), [("fugaku", "4"), ("frontier", "1")])


def rehearsed(machine, nodes, environment, size=SIZE):
    arguments = [machine, nodes, "--size", str(size), "--network", "100"]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.rehearsal", *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@FOUR_WORKERS
def test_four_staged_workers_each_receive_half_of_an_operand(machine, nodes):
    run = rehearsed(machine, nodes, {f"{MANAGER}START": "False"})
    assert run["planned bytes"] == 2 * 4 * SIZE**2
    assert run["bytes"] == pytest.approx(run["planned bytes"], rel=1e-4)


def test_nine_send_no_panel_twice_beside_a_memory_manager_and_keep_to_their_plan():
    run = rehearsed("fugaku", "9", {f"{MANAGER}INTERVAL": "10ms"}, 18 * 1024)
    assert run["planned bytes"] == 4 * 4 * run["n"] ** 2
    assert run["bytes"] == pytest.approx(run["planned bytes"], rel=1e-4)
    assert 0.5 < run["most share of memory"] / run["planned share of memory"] <= 1


def test_an_update_may_pull_from_blocks_that_take_more_than_its_workers_memory():
    run = rehearsed("frontier", "4", {}, 190_464)
    assert run["most spilled blocks"] == 0
    assert 0.4 < run["most share of memory"] <= run["planned share of memory"] < 0.6
    assert run["tasks for each worker, inputs included"] <= 24


def test_an_actor_waits_for_its_own_work_and_for_no_other():
    clock, (first, second) = Clock(), (Actor(), Actor())

    async def work():
        with clock.skipping():
            await asyncio.sleep(3600)
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
        return clock.time() - 3600

    async def play():
        return await asyncio.gather(*(actor.start(work()) for actor in (first, first, second)))

    try:
        assert clock.run_until_complete(play()) == pytest.approx([0.1, 0.2, 0.1], abs=0.04)
    finally:
        clock.close()
        gc.enable()
    assert (first.cpu, second.cpu) == pytest.approx((0.2, 0.1), abs=0.04)
