"""The planner on its own: it needs no Dask, no workers and no values."""

import dataclasses
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.backend.methods import FORMAT_OF, IN_FORMAT, METHODS, NAN_CHECK, SKIP
from dask_gemm_mp.matrix.description import Matrix
from dask_gemm_mp.matrix.tokens import token_of
from dask_gemm_mp.product.choice.rules import choose_by_rules
from dask_gemm_mp.product.problem import A, B, Problem
from dask_gemm_mp.product.schedule import cost, remainders
from dask_gemm_mp.product.schedule.balance import balance
from dask_gemm_mp.product.schedule.updates import make_schedule
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import FLOAT64, FORMATS, ZERO
from dask_gemm_mp.tile.placement import BlockSize, Layout, fit_grid
from dask_gemm_mp.tile.table import TileTable


def problem_of(shape, tile, grid, mix="50D:50S", side=2048, threads=1, memory=None, **options):
    size = BlockSize(side, 2 * side, 2 * side if side == 512 else None)

    def matrix(name, *counts):
        chunks = tuple((tile,) * n for n in counts)
        table = TileTable(chunks, maps.resolve(mix, counts, ord(name)))
        return Matrix(name, table, Layout.cyclic(chunks, grid, size), np.dtype(float), False)

    machine = Machine(grid[0] * grid[1], threads, memory)
    a, b = matrix("a", *shape[:2]), matrix("b", *shape[1:])
    return Problem(a, b, grid=grid, machine=machine, block_size=size, **options)


def schedule_of(problem):
    return make_schedule(problem, choose_by_rules(problem))


problems = st.builds(
    problem_of,
    shape=st.tuples(*[st.integers(1, 12)] * 3),
    tile=st.just(512),
    grid=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    side=st.sampled_from([512, 2048]),
    threads=st.sampled_from([1, 4]),
    memory=st.sampled_from([None, 2**27]),
    look_ahead=st.integers(1, 3),
)


@settings(max_examples=60)
@given(problems, st.booleans())
def test_every_product_runs_once_on_tiles_that_its_update_asks_for(problem, share_remainders):
    with mock.patch.object(remainders, "WORTH_BALANCING", 0 if share_remainders else np.inf):
        schedule = schedule_of(replace(problem, compute=FLOAT64) if share_remainders else problem)
    counts = np.zeros(problem.shape, int)
    for update in schedule.updates:
        steps = [step for steps in update.rounds for step in steps]
        assert sorted(steps) == sorted({step for part in update.parts for step in part.steps})
        for part in update.parts:
            assert part.chain.worker == update.worker
            rows, cols = (index.ravel() for index in schedule.layout.tiles_of(part.output.block))
            inner = schedule.tiles_in(part.steps)
            shape = len(rows), problem.shape[1], len(cols)
            mask = np.broadcast_to(part.chain.methods != SKIP.code, shape)[:, inner]
            counts[np.ix_(rows, inner, cols)] += mask
            for side, lines, needed in (A, rows, mask.any(2)), (B, cols, mask.any(0).T):
                need = update.needs[side]
                asked = need.formats[np.ix_([need.rows.index(x) for x in lines], inner)]
                assert asked[needed].all()
    assert (counts == 1).all()
    assert cost.flops(schedule).sum() == 2 * 512**3 * counts.size


@pytest.mark.parametrize("side", [3, 4, 8])
def test_an_owner_serves_one_worker_of_its_row_and_one_of_its_column_at_a_time(side):
    schedule = schedule_of(problem_of((4 * side,) * 3, 1024, (side, side), mix="D"))
    assert len(schedule.updates) == side**2
    served = Counter()
    for update in schedule.updates:
        p, q = divmod(update.worker, side)
        for number, steps in enumerate(update.rounds):
            [line] = {tile % side for tile in schedule.tiles_in(steps)}
            served.update([(number, A, p, line), (number, B, line, q)])
    assert set(served.values()) == {1}


@pytest.mark.parametrize(("side", "tiles"), [(4, 93), (8, 186), (4, 95), (3, 31)])
def test_tiles_that_do_not_divide_evenly_cost_little(side, tiles):
    schedule = schedule_of(problem_of((tiles,) * 3, 2048, (side, side), mix="S", side=8192))
    loads = cost.flops(schedule).sum(1)
    assert loads.max() / loads.mean() < 1.025
    assert len(schedule.updates) == side**2


def test_no_owner_of_a_last_tile_row_takes_a_sum_from_every_line():
    schedule = schedule_of(problem_of((305,) * 3, 2048, (16, 16), mix="S", side=8192))
    assert max(len(output.chains) for output in schedule.outputs) == 4


def test_each_strategy_is_chosen_where_it_pays():
    square = schedule_of(problem_of((16, 16, 16), 1024, (2, 2))).strategy
    assert (square.stationary, square.out_of_core) == (None, False)
    assert schedule_of(problem_of((1, 64, 1), 1024, (1, 4), mix="D")).strategy.stationary == A
    assert schedule_of(problem_of((16, 16, 16), 1024, (2, 2), memory=2**29)).strategy.out_of_core


def test_the_token_follows_every_field_of_the_problem():
    problem = problem_of((4, 4, 4), 512, (2, 2))
    changes = {
        "a": problem.b, "b": problem.a, "c": problem.a, "alpha": 2.0, "beta": 2.0, "tol": 0.1,
        "precision": problem.a.table.codes, "compute": "output", "sender": True, "grid": None,
        "machine": Machine(4, 2), "block_size": BlockSize(512), "look_ahead": 1,
        "find_symmetry": False, "atol": 0.1,
    }  # fmt: skip
    assert changes.keys() == {field.name for field in dataclasses.fields(Problem)}
    variants = [problem, *(dataclasses.replace(problem, **{k: v}) for k, v in changes.items())]
    assert len({token_of(schedule_of(p)) for p in variants}) == len(variants)
    again = problem_of((4, 4, 4), 512, (2, 2))
    assert token_of(schedule_of(again)) == token_of(schedule_of(problem))


def test_a_schedule_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        schedule_of(problem_of((2, 2, 2), 512, (1, 1))).updates = ()


def test_methods_and_formats_translate_both_ways():
    assert [method.code for method in METHODS] == list(range(len(METHODS)))
    assert FORMAT_OF[IN_FORMAT].tolist() == [fmt.code for fmt in FORMATS]
    assert IN_FORMAT[ZERO.code] == SKIP.code
    assert NAN_CHECK.code not in IN_FORMAT


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 4), st.integers(1, 4))
def test_a_layout_deals_tiles_cyclically_and_transposes(sizes, p, q):
    layout = Layout.cyclic((sizes, sizes[::-1]), (p, q), BlockSize(4, 8))
    tiles = np.arange(len(sizes))
    owners = layout.owners[np.ix_(layout.rows.group_of, layout.cols.group_of)]
    np.testing.assert_array_equal(owners, np.add.outer(tiles % p * q, tiles % q))
    np.testing.assert_array_equal(layout.T.owners, layout.owners.T)
    assert all(
        n <= 8 or len(g) == 1 for n, g in zip(layout.rows.lengths, layout.rows.groups, strict=True)
    )


def test_the_grid_is_square_unless_that_leaves_workers_without_a_tile():
    assert [fit_grid(12, n) for n in [(9, 9), (100, 1), (1, 100)]] == [(3, 4), (12, 1), (1, 12)]


def test_balancing_evens_out_a_striped_load():
    size, work = BlockSize(), np.outer(np.ones(8), np.resize([3.0, 1.0], 8))
    layout = Layout.cyclic([(64,) * 8] * 2, (1, 2), size)
    assert layout.per_owner(work).tolist() == [96, 32]
    assert balance(layout, work, size).per_owner(work).tolist() == [64, 64]
