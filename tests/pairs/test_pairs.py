"""Whole calls of `mp.pairs`, held to the full product."""

import re
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import dask_gemm_mp as mp
from dask_gemm_mp.array import inputs
from dask_gemm_mp.pairs import limits, schedule
from dask_gemm_mp.runtime import progress
from support import normal
from support.all_pairs import assert_is_answer, small_panels, whole_numbers

KINDS = {
    "numpy": lambda x, chunks: x,
    "fortran": lambda x, chunks: np.asfortranarray(x),
    "dask": da.from_array,
    "sparse": lambda x, chunks: scipy.sparse.coo_matrix(x),
    "mixed": mp.asarray,
    "held": lambda x, chunks: mp.asarray(x, chunks).persist(),
    "transposed": lambda x, chunks: mp.asarray(x.T, chunks[::-1]).persist().T,
}


def draw_rows(rng, width, dtype, style):
    height = rng.integers(1, 70)
    x = rng.standard_normal((height, width))
    if style == "ties" or dtype == "int8":
        x = rng.integers(-2, 3, x.shape)
    elif style == "unequal norms":
        x *= 10 ** rng.uniform(0, 3, (height, 1))
    elif style == "large means":
        x = 3 * x + 1000
    elif style == "one huge":
        x[np.arange(height), rng.integers(width, size=height)] = 1000
    x = x.astype(dtype)
    x[np.ptp(x, axis=1) == 0, 0] += 5
    return x


def check_random_call(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    width = rng.integers(2, 40)
    dtype = pick("int8", "int32", "float32", "float64")
    style = pick("ties", "plain", "unequal norms", "large means", "one huge")
    arrays = [draw_rows(rng, width, dtype, style) for _ in range(pick(1, 2))]
    given = [KINDS[pick(*KINDS)](x, (pick(7, 16, 100), pick(7, 100))) for x in arrays]
    metric = pick("dot", "cosine", "correlation")
    # A dot product gets one of its own values as the threshold.
    own = arrays[0][0].astype(float) @ arrays[-1][-1]
    above = own if metric == "dot" else pick(-0.2, 0, 0.3, 0.9)
    top = pick(1, 3, 20, 1000)
    options = pick({"above": above}, {"top": top}, {"above": above, "top": top})
    options |= {"metric": metric, "absolute": pick(False, True)}
    with small_panels(pick(9, 25, 100), held=pick(False, True)):
        found = mp.pairs(*given, grid=pick(None, (1, 2), (2, 2), (3, 2)), **options)
    assert_is_answer(found, *arrays, **options)


@pytest.mark.parametrize("seed", range(80))
def test_threads_give_the_pairs_of_the_full_product(seed):
    check_random_call(seed)


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_cluster_gives_the_pairs_of_the_full_product(client, seed):
    check_random_call(seed)


@pytest.mark.parametrize("kind", ["numpy", "dask", "held", "cupy"])
def test_a_gpu_gives_the_pairs_of_the_full_product(cupy, kind):
    for x, options in [
        (whole_numbers(60, 16), {"top": 3}),
        (normal(60, 16).astype("f4"), {"metric": "cosine", "above": 0.4}),
    ]:
        given = cupy.asarray(x) if kind == "cupy" else KINDS[kind](x, (16, 8))
        with small_panels(30):
            found = mp.pairs(given, device="auto" if kind == "cupy" else "gpu", **options)
        assert_is_answer(found, x, **options)


@pytest.mark.parametrize("held", [True, False])
def test_files_are_read_by_path_by_load_and_as_open_arrays(tmp_path, held):
    x = whole_numbers(90, 12)
    np.save(tmp_path / "x.npy", x)
    np.savetxt(tmp_path / "x.csv", x, "%d", ",")
    stored = zarr.create_array(tmp_path / "x.zarr", data=x, chunks=(40, 5))
    mp.save(tmp_path / "store", mp.asarray(x, chunks=32))
    paths = [tmp_path / "x.npy", str(tmp_path / "x.zarr"), tmp_path / "x.csv", tmp_path / "store"]
    with small_panels(45, held=held):
        for given in [*paths, mp.load(paths[0], chunks=7), stored]:
            assert_is_answer(mp.pairs(given, top=2), x, top=2)


def test_a_large_memmap_is_read_by_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "_READ_BYTES", 0)
    x = normal(40, 14)
    np.save(tmp_path / "x.npy", x)
    with small_panels(16):
        found = mp.pairs(np.load(tmp_path / "x.npy", mmap_mode="r"), top=2)
    assert_is_answer(found, x, top=2)


def test_a_mixed_array_is_compared_by_the_values_that_it_holds():
    x = normal(48, 48)
    integers = 37 * whole_numbers(48, 48).astype(int)
    for given in [
        mp.asarray(x, 16, "30S:30H:40Q"),
        mp.asarray(x, 16, "int8"),
        mp.asarray(integers, 16, "50I:50Q"),
        mp.asarray(integers, 16, tol=0.1),
        mp.asarray(integers, 16) @ mp.asarray(integers.T, 16),
        mp.asarray(integers, 16) * 0.3,
        mp.asarray(x, 16) * np.arange(1.0, 49)[:, None],
        mp.testing.covariance(128, chunks=64, tol=1e-2),
        mp.eye(48, chunks=16),
    ]:
        with small_panels(20):
            assert_is_answer(mp.pairs(given, top=3), given.compute(), top=3)


def test_chunks_without_rows_are_passed_over():
    x = whole_numbers(30, 4)
    given = da.from_array(x, ((0, 10, 0, 0, 20, 0), (4, 0)))
    for panel_rows in (5, 15):
        with small_panels(panel_rows):
            assert_is_answer(mp.pairs(given, top=2), x, top=2)


def test_zeros_are_stored_and_ties_go_to_the_lower_column():
    found = mp.pairs(np.eye(4), top=2)
    assert found.indices.tolist() == [1, 2, 0, 2, 0, 1, 0, 1]
    assert found.data.tolist() == [0] * 8


def test_the_diagonal_is_left_out_only_without_y():
    x = np.eye(3)
    assert mp.pairs(x, above=1).nnz == 0
    np.testing.assert_array_equal(mp.pairs(x, x, above=1).toarray(), x)
    assert mp.pairs(x, top=10**30).nnz == 6


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ("f4", "f4", "f4"),
        ("f2", "f2", "f4"),
        ("f4", "i1", "f4"),
        ("f4", "i4", "f8"),
        ("f4", "f8", "f8"),
        ("?", "u1", "f8"),
    ],
)
def test_the_values_have_the_operands_dtype(left, right, expected):
    x, y = np.ones((3, 4), left), np.ones((2, 4), right)
    for given in (x, da.from_array(x)):
        for above in (4, 5):
            found = mp.pairs(given, y, above=above)
            assert (found.dtype, found.sum()) == (expected, 24 * (above == 4))


@pytest.mark.parametrize("present", [np.asarray, da.from_array, scipy.sparse.csr_array, mp.asarray])
def test_empty_operands(present):
    none, some, flat = (present(np.ones(shape, "f4")) for shape in [(0, 3), (2, 3), (3, 0)])
    for operands, shape in [((none,), (0, 0)), ((none, some), (0, 2)), ((some, none), (2, 0))]:
        found = mp.pairs(*operands, top=1)
        assert (found.shape, found.nnz, found.dtype) == (shape, 0, "f4")
    assert mp.pairs(flat, above=0).data.tolist() == [0] * 6
    with pytest.raises(ValueError, match="Row 0 of X has no norm"):
        mp.pairs(flat, metric="cosine", top=1)


def test_columns_are_paired_by_their_labels():
    x, y = whole_numbers(9, 3), whole_numbers(7, 3, seed=1)
    left = pd.DataFrame(x, columns=list("abc"))
    right = pd.DataFrame(y, columns=list("abc"))[list("cab")]
    for given in (right, mp.asarray(right)):
        assert_is_answer(mp.pairs(left, given, top=2), x, y, top=2)
    with pytest.raises(ValueError, match="labels of the columns of X and Y differ"):
        mp.pairs(left, right.rename(columns={"c": "d"}), top=2)


ONES = np.ones((3, 2))


@pytest.mark.parametrize(
    ("operands", "options", "error", "message"),
    [
        ((ONES,), {}, ValueError, "give above= .* top="),
        ((ONES,), {"above": np.nan}, ValueError, "not NaN"),
        ((ONES,), {"above": "0.5"}, TypeError, "above must be a real number"),
        ((ONES,), {"above": 1j}, TypeError, "above must be a real number"),
        ((ONES,), {"top": 0}, ValueError, "top must be at least 1"),
        ((ONES,), {"top": 2.5}, TypeError, "top must be an integer"),
        ((ONES,), {"top": True}, TypeError, "top must be an integer"),
        ((ONES,), {"top": 1, "absolute": "no"}, TypeError, "absolute must be True or False"),
        ((ONES,), {"top": 1, "metric": "euclidean"}, ValueError, "metric must be"),
        ((ONES,), {"top": 1, "device": "tpu"}, ValueError, "device must be"),
        ((ONES,), {"top": 1, "grid": (0, 1)}, ValueError, "grid"),
        ((1j * ONES,), {"top": 1}, TypeError, "X must be real"),
        ((ONES, ONES[0]), {"top": 1}, ValueError, r"Y must have 2 axes.*Y\[None, :\]"),
        ((ONES, ONES.T), {"top": 1}, ValueError, "X have 2 entries and those of Y have 3"),
        ((np.ma.masked_equal(np.eye(2), 0),), {"top": 1}, ValueError, "masked entries"),
        ((da.ma.masked_equal(da.eye(2), 0),), {"top": 1}, ValueError, "masked entries"),
        (([[2**53 + 1], [1]], ONES[:, :1]), {"top": 1}, ValueError, r"past 2\*\*53"),
        (([[2**30], [2**30]],), {"top": 1}, OverflowError, "float"),
    ],
)
def test_bad_arguments_are_named(operands, options, error, message):
    with pytest.raises(error, match=message):
        mp.pairs(*operands, **options)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize(
    ("metric", "value", "fault"),
    [("dot", np.nan, "holds NaN"), ("cosine", 0, "has no norm"), ("correlation", 3, "has no var")],
)
def test_a_bad_row_is_named(metric, value, fault, held):
    x, y = normal(5, 4), normal(50, 4)
    y[37] = value
    with small_panels(8, held=held), pytest.raises(ValueError, match=f"Row 37 of Y {fault}"):
        mp.pairs(x, da.from_array(y, 4), metric=metric, top=1)


def test_the_operand_is_not_changed_and_its_chunks_are_made_once(little_memory):
    x = normal(600, 4)
    made = []
    given = da.from_array(x, (100, 4)).map_blocks(lambda b: made.append(1) or b, meta=x[:0, :0])
    with small_panels(60):
        for operand in (x, given):
            mp.pairs(operand, metric="correlation", above=0.999)
    assert len(made) == 6
    np.testing.assert_array_equal(x, normal(600, 4))


@pytest.fixture
def little_memory(monkeypatch):
    """Leave room for 10,000 pairs."""
    monkeypatch.setattr(limits, "MEMORY_LIMIT", 2 * 10_000 * limits._PAIR_BYTES)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("options", [{}, {"absolute": True}, {"top": 500}])
def test_too_low_a_threshold_is_refused_early_with_one_that_fits(little_memory, options, held):
    x = normal(1000, 8)
    refusal = pytest.raises(MemoryError, match=r"above=0\.1.* keeps about .* room for 10,000")
    with small_panels(50, held=held), mp.profile() as profile, refusal as no:
        mp.pairs(x, metric="cosine", above=0.1, **options)
    assert not profile.flops
    above, top = re.search(r"give above=(.*), or top=(\d+)", str(no.value)).groups()
    assert 2000 < mp.pairs(x, metric="cosine", above=float(above), **options).nnz <= 10_000
    assert mp.pairs(x, top=int(top)).nnz == 10_000


def test_the_threshold_that_fits_passes_a_tie(little_memory):
    with pytest.raises(MemoryError, match=r"give above=2\.001"):
        mp.pairs(np.ones((1000, 2)), above=1)


def test_too_large_a_top_is_refused_before_any_task(little_memory, no_compute):
    with pytest.raises(MemoryError, match=r"top=11 keeps 11,000 pairs.*top=10"):
        mp.pairs(normal(1000, 2), top=11)


@pytest.mark.parametrize("grid", [None, (2, 2)])
@pytest.mark.parametrize("top", [None, 100])
def test_tasks_stop_if_the_sample_was_fooled(little_memory, top, grid):
    # Of 32 panels that are not held, the sample reads only the even ones.
    x = np.zeros((32, 20, 2))
    x[1::2] = 1
    with (
        small_panels(20, held=False),
        pytest.raises(MemoryError, match=r"keeps too many pairs.*higher threshold, or top="),
    ):
        mp.pairs(x.reshape(-1, 2), above=1, top=top, grid=grid)


def test_an_operand_larger_than_memory_is_made_again_in_parts(monkeypatch):
    def make(rows, cols):
        return np.random.default_rng(rows.start).standard_normal((rows.stop - rows.start, 2000))

    x = mp.from_function(make, (1000, 2000), chunks=(20, 2000))
    queries = make(slice(500, 520), None)[:3]
    monkeypatch.setattr(limits.Machine, "spare_memory", x.nbytes)
    with dask.config.set(scheduler="sync"):
        mp.pairs(queries, x, top=1)  # This loads the kernels.
        tracemalloc.start()
        try:
            found = mp.pairs(queries, x, top=1)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert found.indices.tolist() == [500, 501, 502]
    assert peak < x.nbytes / 2


def test_a_profile_shows_that_only_one_triangle_is_computed():
    x = whole_numbers(400, 32)
    with small_panels(20), mp.profile() as profile:
        mp.pairs(x, above=40)
    assert 0.5 <= sum(profile.flops.values()) / (2 * 400 * 400 * 32) < 0.55


def test_progress_counts_the_steps(monkeypatch):
    lines = []
    count_task = progress._Line.count_task

    def note(line, *args):
        count_task(line, *args)
        lines.append(line._text())

    monkeypatch.setattr(progress, "_is_watched", lambda: True)
    monkeypatch.setattr(progress._Line, "count_task", note)
    with small_panels(10):
        mp.pairs(normal(100, 4), top=1)
    assert len({line for line in lines if re.match(r"pairs: comparing, \d+%", line)}) > 10


GRIDS = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (2, 3), (4, 4)]


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("heights", [(100_000,), (700_000,), (50_000, 300_000)])
def test_workers_get_equal_shares_of_all_pairs_and_only_their_panels(grid, heights):
    sizes = [schedule.Size(height, 1500) for height in heights]
    machine = limits.Machine(workers=grid[0] * grid[1])
    plan = schedule.make_plan(sizes, machine.workers, 10**9, grid)
    chains = schedule.make_chains(plan, sizes, 256, machine, has_top=False)
    rows, cols = np.diff(plan.edges[0]), np.diff(plan.edges[-1])
    met = np.zeros((len(rows), len(cols)), int)
    loads = np.zeros(machine.workers)
    symmetric = len(heights) == 1
    for position, steps in chains.items():
        for step in steps:
            left, right = (set(side) for side in zip(*step, strict=True))
            assert 1500 * (rows[list(left)].sum() + cols[list(right)].sum()) <= plan.step_bytes
            for i, j in step:
                assert (i % grid[0], j % grid[1]) == divmod(position, grid[1])
                met[i, j] += 1
                loads[position] += rows[i] * cols[j] / (2 if symmetric and i == j else 1)
    assert ((met + met.T - np.diag(met.diagonal()) if symmetric else met) == 1).all()
    assert loads.max() < 1.08 * loads.mean()
