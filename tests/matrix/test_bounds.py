"""Matrices whose tasks choose how to hold the tiles, so that their tables are only bounds."""

import pickle
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from distributed import Event, wait
from matplotlib.figure import Figure

import dask_gemm_mp as mp
from dask_gemm_mp.backend.machine import Machine
from dask_gemm_mp.matrix import block_tasks
from dask_gemm_mp.matrix.lazy import Blueprint
from dask_gemm_mp.matrix.materialize import fits_in_memory
from dask_gemm_mp.tile.table import TileTable
from support import error, normal, stock_cluster

TOL, N = 1e-8, 384
POINTS = np.linspace(0, 1, N)
#: In tiles of 64 it has dense tiles, factors and zero tiles.
VALUES = np.exp(-(((POINTS[:, None] - POINTS) / 0.07) ** 2)) + np.eye(N)


def stored():
    return mp.asarray(VALUES, 64, tol=TOL).persist()


def bounded(array, cut=block_tasks.cut):
    """The same tiles, made lazily under a table that says only that they fit in float64."""
    x = array._matrix
    table = TileTable(x.chunks, np.full_like(x.table.codes, x.table.codes.max()), tol=array.tol)
    place = Blueprint(replace(table, exact=False), x.dtype, x.layout, x.workers)
    return mp.MixedArray(place.derive("bounded", x.token, [x], lambda region: (cut, region)))


def assert_same_tiles(found, expected):
    np.testing.assert_array_equal(found.ranks, expected.ranks)
    assert (found.precision, found.nbytes) == (expected.precision, expected.nbytes)
    assert (found.dtype, found.tol) == (expected.dtype, expected.tol)


@pytest.fixture(scope="module")
def K():
    K = stored()
    assert {"zero", "float64"} <= set(K.precision.shares)
    assert 0 < (K.ranks > 0).sum() < K.ranks.size
    return K


def test_a_lazy_matrix_states_bounds_and_computes_nothing(K, no_compute):
    C = bounded(K)
    assert (C.nbytes, C.precision.shares, C.ranks.max()) == (8 * N * N, {"float64": 1}, -1)
    assert "precision=at most float64>" in repr(C)
    assert "at most 1.12 MiB" in C._repr_html_()


def test_a_held_matrix_reads_its_own_blocks_without_a_graph(K, request):
    part = K[:, 64:]
    C = bounded(part).persist()
    request.getfixturevalue("no_compute")
    assert_same_tiles(C.T, part.T)
    assert_same_tiles(C, part)
    assert repr(C) == repr(part)
    assert "at most" not in C._repr_html_()
    assert_same_tiles(pickle.loads(pickle.dumps(C)), part)


def test_persist_and_reprs_do_not_wait_and_the_tiles_are_measured_once(client, request):
    def once_allowed(region, found):
        Event("allowed").wait(60)
        return block_tasks.cut(region, found)

    K = stored()
    C = bounded(K, once_allowed).persist()
    assert "at most" in repr(C)
    assert "at most" in C._repr_html_()
    Event("allowed").set()
    wait(C)
    assert repr(C) == repr(K)
    with dask.config.set(scheduler="sync"):  # Here no task could read the blocks.
        assert_same_tiles(C.T, K.T)


def test_a_matrix_of_a_closed_cluster_still_describes_itself():
    with stock_cluster(1):
        C = bounded(stored()).persist()
        wait(C)
    assert C.nbytes == 8 * N * N
    assert "at most" in repr(C)


def test_what_is_really_small_fits(K):
    C = bounded(K).persist()._matrix
    small = Machine(memory=next(m for m in range(10**6, 10**9, 10**4) if holds(m, K.nbytes)))
    assert not small.holds(C.table.bytes.sum())
    assert fits_in_memory(replace(C, workers=replace(C.workers, machine=small)))


def holds(memory, nbytes):
    return Machine(memory=memory).holds(nbytes)


@pytest.mark.parametrize("options", [{}, {"tol": 1e-6}, {"precision": "S"}])
def test_products_are_planned_from_the_tiles_that_are_held(K, options):
    C = bounded(K).persist()
    # K's table has bounds on its norms. Without them, both plans measure the same ones.
    unmeasured = mp.MixedArray(K._matrix.with_table(norms=None))
    found, expected = (mp.plan(x, x.T, x, **options) for x in (C, unmeasured))
    assert found.flops == expected.flops
    assert found.flops["skipped"] > N**3
    assert "left factors" in repr(found)
    assert error(mp.gemm(C, C.T, C, **options), VALUES @ VALUES + VALUES) < 1e-6


def test_tol_holds_and_measures_a_lazy_operand(K):
    assert mp.plan(bounded(K), K, tol=TOL).flops == mp.plan(K, K, tol=TOL).flops


def test_a_cluster_holds_a_lazy_operand_whose_bound_would_not_fit(client, monkeypatch):
    K = stored()
    expected = mp.plan(K, K, tol=TOL).flops
    monkeypatch.setattr("dask_gemm_mp.product.probe.fits_in_core", lambda problem: False)
    assert mp.plan(bounded(K), K, tol=TOL).flops == expected


@pytest.mark.parametrize("held", [False, True])
def test_scaled_rows_keep_their_factors_and_zeros(K, held):
    C, scales = bounded(K).persist() if held else bounded(K), 1 + POINTS[:, None]
    expected = mp.asarray(K * scales)
    assert mp.plan(C * scales, K, tol=TOL).flops == mp.plan(K * scales, K, tol=TOL).flops
    found = mp.asarray((C * scales).T).persist()
    assert_same_tiles(found, expected.T)
    assert error(found.T, VALUES * scales) < 2 * TOL


def test_the_map_of_a_held_matrix_serves_as_a_precision_and_is_drawn_with_its_ranks(K):
    found = bounded(K).persist().precision
    dense = mp.asarray(VALUES, 64, precision=found)
    assert (dense.precision, dense.ranks.max()) == (found, -1)
    assert error(dense, VALUES) < 3 * TOL
    legends = (x.plot(Figure().subplots()).get_legend() for x in (found.T, dense.precision))
    assert [any("rank" in t.get_text() for t in x.get_texts()) for x in legends] == [True, False]
    assert "rank " in found._repr_html_()


@pytest.mark.parametrize("held", [False, True])
def test_a_store_gets_the_tiles_as_they_are(K, held, tmp_path):
    C = bounded(K[64:]).persist() if held else bounded(K[64:])
    mp.save(tmp_path / "C", C.T)
    assert_same_tiles(mp.load(tmp_path / "C"), K[64:].T)
    mp.save(tmp_path / "C.npy", C)
    for found in (mp.load(tmp_path / "C").T, mp.load(tmp_path / "C.npy")):
        np.testing.assert_array_equal(found.compute(), K[64:].compute())


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("tol", [TOL, None])
def test_cholesky_factors_it(K, held, tol):
    C = bounded(mp.MixedArray(replace(K._matrix, table=replace(K._matrix.table, tol=tol))))
    F = mp.linalg.cholesky(C.persist() if held else C)
    assert error(F.L, scipy.linalg.cholesky(VALUES, lower=True)) < 100 * TOL
    assert (F.L.ranks.max() > 0) == bool(tol)
    assert error(F.solve(C), np.eye(N)) < 100 * TOL


@pytest.mark.parametrize(
    "use",
    [
        lambda A: A.matvec(normal(N, 2)),
        lambda A: A @ normal(N),
        lambda A: A.T.sum(0),
        lambda A: A.norm(),
        lambda A: A[:, 200:].diagonal(),
        lambda A: A.to_dask(),
        lambda A: mp.gemm(A, normal(N, 3) * 1j).imag,
        lambda A: mp.gemm(normal(2, 3, N), A),
        lambda A: np.einsum("ij,jk->ki", A, normal(N, 3)),
        lambda A: da.tensordot(A, A, 2),
    ],
)
def test_other_uses_give_the_same_values(K, use):
    for C in (bounded(K), bounded(K).persist()):
        assert error(use(C), np.asarray(use(K))) < TOL
