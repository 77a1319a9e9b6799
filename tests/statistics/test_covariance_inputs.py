"""The ways into `cov` and `corrcoef`, the arithmetic that they run, and what they read."""

import collections
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import dask_gemm_mp as mp

CALLS = np.random.default_rng(0).choice(np.int8([-1, 0, 1, 2]), (48, 96), p=[0.1, 0.5, 0.3, 0.1])
WITH_NAN = np.where(CALLS < 0, np.nan, CALLS)
#: The flops of one whole product of such a matrix with its transpose.
FLOPS = 2 * 48 * 48 * 96


def profiled(array):
    with mp.profile() as profile:
        values = array.compute()
    return values, {name: n for name, n in profile.flops.items() if n and name != "skipped"}


def reference(x, missing):
    frame = pd.DataFrame(x.T)
    return (frame.fillna(frame.mean()) if missing == "mean" else frame).cov().to_numpy()


def stepped():
    """Every pair of an even and an odd variable shares only values that are far from a mean."""
    x = np.random.default_rng(1).normal(size=(12, 60))
    x[::2, :25] += 1e4
    x[1::2, 25:] = np.nan
    return x


@pytest.mark.parametrize("missing", ["pairwise", "mean"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: WITH_NAN,
        lambda: WITH_NAN.astype(np.float16),
        lambda: np.ma.masked_equal(CALLS, -1),
        lambda: np.ma.masked_equal(CALLS.astype(np.int64) + 2**40, 2**40 - 1),
        lambda: da.ma.masked_equal(da.from_array(CALLS, (20, 50)), -1),
        lambda: pd.DataFrame(WITH_NAN).astype("Int8"),
        lambda: pd.DataFrame(WITH_NAN).astype("Float64"),
    ],
)
def test_whole_numbers_with_gaps_run_as_integers(make, missing):
    values, flops = profiled(mp.cov(make(), missing=missing))
    np.testing.assert_allclose(values, reference(WITH_NAN, missing), rtol=0, atol=1e-14)
    assert set(flops) == set(profiled(mp.gemm(CALLS, CALLS.T))[1]) != {"float64"}


@pytest.mark.parametrize(
    ("x", "missing", "triangles", "squares"),
    [
        (CALLS, "pairwise", 1, 0),
        (WITH_NAN / 3, "mean", 1, 0),
        (WITH_NAN, "mean", 2, 1),
        (WITH_NAN / 3, "pairwise", 2, 2),
    ],
)
def test_only_the_products_that_are_needed_run(x, missing, triangles, squares):
    tiled = mp.asarray(x, chunks=(8, 48))
    triangle = sum(profiled(tiled @ tiled.T)[1].values())
    assert triangle < 0.7 * FLOPS
    _, flops = profiled(mp.corrcoef(tiled, missing=missing))
    assert sum(flops.values()) == triangles * triangle + squares * FLOPS


@pytest.mark.parametrize("missing", ["propagate", "pairwise", "mean"])
def test_nothing_is_computed_at_the_call(missing, no_compute):
    for x in (da.ones((4, 6)), np.ma.masked_equal(CALLS, -1), mp.standard_normal((4, 6))):
        result = mp.corrcoef(x, missing=missing)
        assert result.shape == (len(x), len(x))
        assert result.T._tiles is result._tiles


def test_masked_entries_propagate():
    x = np.ma.masked_equal([[1, 2, 4], [1, -1, 3]], -1)
    np.testing.assert_allclose(mp.cov(x).compute(), [[7 / 3, np.nan], [np.nan, np.nan]])
    np.testing.assert_allclose(mp.cov(x[1], missing="pairwise").compute(), [[2]])


def test_later_changes_to_the_input_do_not_count():
    for x in (WITH_NAN.copy(), np.ma.masked_equal(CALLS, -1)):
        result = mp.cov(x, missing="pairwise")
        x[:] = 0
        np.testing.assert_allclose(result.compute(), reference(WITH_NAN, "pairwise"), atol=1e-14)


def test_labels_are_carried_to_the_result():
    frame = pd.DataFrame(stepped().T[:20, :3], columns=list("abc"))
    weights = pd.Series({"c": 1.0, "a": 2.0, "b": 3.0})
    for result in (mp.cov(frame, rowvar=False), mp.cov(frame.T)):
        np.testing.assert_allclose((result @ weights).compute(), frame.cov() @ weights)
    np.testing.assert_allclose(mp.cov(frame["a"]).compute(), [[frame["a"].var()]])


READS = collections.Counter()


@pytest.mark.parametrize(("x", "passes"), [(WITH_NAN[:12, :60], 0), (stepped(), 1)])
def test_the_data_is_read_for_redoing_only_if_a_pair_needs_it(x, passes):
    def read(rows, cols):
        import test_covariance_inputs  # The function is copied, with the globals that it reads.

        test_covariance_inputs.READS[rows.start, cols.start] += 1
        return x[rows, cols]

    READS.clear()
    result = mp.cov(mp.from_function(read, x.shape, chunks=(4, 16)), missing="pairwise")
    np.testing.assert_allclose(result.compute(), reference(x, "pairwise"), rtol=1e-9, atol=1e-10)
    # One pass finds the means, and three make the operands.
    assert set(READS.values()) == {4 + passes}


@pytest.mark.parametrize("missing", ["pairwise", "mean"])
def test_on_a_cluster(client, missing):
    x = stepped()
    held = mp.asarray(x, chunks=(3, 7)).persist()
    for data, source in [(x, held), (x, da.from_array(x, (5, 7))), (WITH_NAN, WITH_NAN)]:
        result = mp.cov(source, missing=missing).compute()
        np.testing.assert_allclose(result, reference(data, missing), rtol=1e-9, atol=1e-10)
        assert np.array_equal(result, result.T)


def test_a_result_that_was_built_before_the_cluster_runs_on_it(request):
    x = stepped()
    result = mp.cov(mp.asarray(x, chunks=(3, 7)), missing="pairwise")
    copy = pickle.loads(pickle.dumps(result))
    client = request.getfixturevalue("client")
    held = result.persist()
    for array in (held, copy):
        np.testing.assert_allclose(array.compute(), reference(x, "pairwise"), rtol=1e-9, atol=1e-10)
    assert (
        len({where for names in client.who_has(held._tiles.futures).values() for where in names})
        == 2
    )


@pytest.mark.parametrize("missing", ["pairwise", "mean"])
def test_on_a_gpu(cupy, missing):
    for x in (stepped(), WITH_NAN):
        result = mp.cov(mp.asarray(cupy.asarray(x), chunks=(6, 32)), missing=missing).compute()
        np.testing.assert_allclose(result, reference(x, missing), rtol=1e-9, atol=1e-10)


def test_the_result_can_be_factored():
    x = np.random.default_rng(2).normal(size=(16, 200))
    factor = mp.linalg.cholesky(mp.cov(mp.asarray(x, chunks=8)))
    assert factor.logdet() == pytest.approx(np.linalg.slogdet(np.cov(x))[1])


@pytest.mark.parametrize(
    "call",
    [
        np.cov,
        np.corrcoef,
        lambda a: np.cov(a, rowvar=False, bias=True),
        lambda a: np.cov(a, CALLS[0], ddof=3),
        lambda a: np.corrcoef(a, a[:2]),
        lambda a: np.corrcoef(a[:1]),
    ],
)
def test_numpys_functions_call_ours(call):
    values, flops = profiled(call(mp.asarray(CALLS, chunks=24)))
    np.testing.assert_allclose(values, call(CALLS), rtol=0, atol=1e-14, strict=True)
    assert flops
    assert "float64" not in flops


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.corrcoef(a, dtype=np.float32),
        lambda a: np.corrcoef(a, 1j * CALLS[0]),
        lambda a: np.cov(a, aweights=np.arange(96.0)),
    ],
)
@pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")
def test_numpys_other_arguments_give_its_values(call):
    values = call(mp.asarray(CALLS, chunks=24)).compute()
    np.testing.assert_allclose(values, call(CALLS), rtol=0, atol=1e-6, strict=True)


def test_sparse_input():
    x = np.where(CALLS > 1, CALLS, 0)
    x[:24, :48] = 0
    result = mp.corrcoef(mp.asarray(scipy.sparse.csr_array(x), chunks=24)).compute()
    np.testing.assert_allclose(result, np.corrcoef(x), rtol=0, atol=1e-14)


def test_plinks_missing_calls_stay_on_the_integer_units(tmp_path):
    codes = np.choose(CALLS.T + 1, [1, 3, 2, 0]).reshape(96, 12, 4)
    packed = (codes << [0, 2, 4, 6]).sum(2).astype(np.uint8)
    (tmp_path / "g.bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    (tmp_path / "g.fam").write_text("sample\n" * 48)
    (tmp_path / "g.bim").write_text("variant\n" * 96)
    values, flops = profiled(mp.cov(mp.load(tmp_path / "g.bed"), missing="pairwise"))
    np.testing.assert_allclose(values, reference(WITH_NAN, "pairwise"), rtol=0, atol=1e-14)
    assert set(flops) == set(profiled(mp.gemm(CALLS, CALLS.T))[1])
