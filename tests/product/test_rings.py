"""Rings, in which the workers of a large grid pass their panels on. They run here on tiny tiles."""

import random
from collections import Counter

import dask
import numpy as np
import pytest
from dask.core import reverse_dict

import dask_gemm_mp as mp
from dask_gemm_mp.array.operands import align
from dask_gemm_mp.product.gemm import probe_and_choose, schedule_product
from dask_gemm_mp.product.graph import build
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.schedule import cost, strategy
from dask_gemm_mp.runtime.task import URGENT
from support import error, normal


@pytest.fixture(autouse=True)
def small_panels(monkeypatch):
    monkeypatch.setattr(strategy, "_PANEL_FLOOR", 1)


def planned(a, b, grid, c=None, conversion="receiver"):
    options = ProductOptions(2.0, -1.0, None, None, None, None, conversion, "auto", grid, 0)
    aligned = align(a, b, c, options)
    return schedule_product(*probe_and_choose(aligned.problem, compress=None)), aligned.workers


@pytest.mark.parametrize(
    ("grid", "look_ahead", "flip"), [((3, 3), 2, True), ((4, 4), 3, False), ((3, 4), 2, False)]
)
def test_a_ring_gives_the_product_and_moves_the_planned_bytes(grid, look_ahead, flip):
    x, y, z = normal(34, 51), normal(51, 36), normal(34, 36)
    a = mp.asarray(x.T.copy(), 4).T if flip else mp.asarray(x, 4)
    b, c = mp.asarray(y, 4), mp.asarray(z, 4)
    with dask.config.set({"gemm-mp.look-ahead": look_ahead}):
        schedule, _ = planned(a, b, grid, c)
        product = mp.gemm(a, b, c, alpha=2, beta=-1, grid=grid)
    assert schedule.strategy.rings
    with mp.profile() as profile:
        assert error(product, 2 * x @ y - z) < 1e-14
    assert profile._totals["bytes", "float64"] == cost.bytes_moved(schedule)


@pytest.mark.parametrize("side", [3, 4, 8])
def test_a_worker_sends_and_receives_one_panel_of_each_operand_in_a_round(side):
    a, b = (mp.standard_normal((128, 128), 4, seed=seed) for seed in (0, 1))
    schedule, _ = planned(a, b, (side, side))
    sent = Counter((p.side, p.round, p.owner) for p in schedule.panels)
    received = Counter((p.side, p.round, *p.consumers) for p in schedule.panels)
    assert set(sent.values()) == set(received.values()) == {1}
    assert cost.bytes_moved(schedule) == (side - 1) * (a.nbytes + b.nbytes)


@pytest.mark.parametrize(
    ("grid", "look_ahead"), [((3, 3), 3), ((4, 4), 2), ((3, 4), 2), ((3, 6), 2)]
)
def test_panels_stay_within_the_plan_however_slow_some_workers_are(grid, look_ahead, monkeypatch):
    """Tasks run in a random order, in which two workers act only when no other can."""
    a, b = (mp.standard_normal((96, 96), 4, seed=seed) for seed in (0, 1))
    with dask.config.set({"gemm-mp.look-ahead": look_ahead}):
        schedule, workers = planned(a, b, grid)
    monkeypatch.setattr(type(workers), "name_of", lambda _, owner: int(owner))
    result = build(schedule, workers)
    tasks = dict(result.graph.layers[result.name])
    assert len(tasks) == cost.task_count(schedule)
    needs = {key: set(task.dependencies & tasks.keys()) for key, task in tasks.items()}
    users, bound = reverse_dict(needs), cost._panel_bytes(schedule)
    assert all(users[key] for key, task in tasks.items() if task.pin.round == URGENT)
    sizes = {k: schedule.panels[k[1]].nbytes for k in tasks if k[0][5:10] in ("panel", "fetch")}
    for seed in range(3):
        rng, held = random.Random(seed), np.zeros(len(bound))
        slow = rng.sample(range(len(bound)), 2)
        waiting, readers = ({k: len(v) for k, v in x.items()} for x in (needs, users))
        ready = sorted(key for key, count in waiting.items() if not count)
        while ready:
            key = rng.choice([k for k in ready if tasks[k].pin.worker not in slow] or ready)
            ready.remove(key)
            held[tasks[key].pin.worker] += sizes.get(key, 0)
            assert (held <= bound).all()
            for need in needs[key]:
                readers[need] -= 1
                held[tasks[need].pin.worker] -= 0 if readers[need] else sizes.get(need, 0)
            for user in sorted(users[key]):
                waiting[user] -= 1
                ready += [] if waiting[user] else [user]
        assert not any(waiting.values())


def test_small_grids_and_panels_that_differ_by_consumer_stay_shared():
    a, b = (mp.standard_normal((96, 96), 4, seed=seed) for seed in (0, 1))
    assert planned(a, b, (3, 3))[0].strategy.rings
    assert not planned(a, b, (2, 2))[0].strategy.rings
    assert not planned(a, a.T, (3, 3))[0].strategy.rings
    assert not planned(a, b, (3, 3), conversion="sender")[0].strategy.rings
