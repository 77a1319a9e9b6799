"""`from_kernel` and `spatial_order`."""

import pickle
import threading

import cloudpickle
import dask
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import RBF, DotProduct, Matern, PairwiseKernel, WhiteKernel
from sklearn.metrics.pairwise import rbf_kernel

import dask_gemm_mp as mp
from dask_gemm_mp.array.kernel_functions import estimate_log_norm
from support import error, watch_memory
from support.spies import uncopied


def exponential(a, b):
    return np.exp(cdist(a, b) / -0.1)


def gaussian(a, b):
    return np.exp(-cdist(a, b, "sqeuclidean"))


def points(n, d=2, seed=0):
    x = np.random.default_rng(seed).random((n, d))
    return x[mp.spatial_order(x)]


@pytest.mark.parametrize("shape", [(0, 2), (1, 3), (5, 0), (17,), (700, 1), (1001, 2), (300, 40)])
@pytest.mark.parametrize("values", [1, 3, 10**9])
def test_an_order_is_a_permutation_however_many_points_repeat(shape, values):
    x = np.random.default_rng(0).integers(values, size=shape)
    order = mp.spatial_order(x)
    assert sorted(order) == list(range(len(x)))
    if x.size == len(x):
        assert (np.diff(x[order].ravel()) >= 0).all()


@pytest.mark.parametrize("n", [700, 1300, 5001])
def test_the_boxes_of_default_tiles_do_not_overlap(n):
    x = points(n)
    chunks = mp.from_kernel(lambda a, b: np.zeros((len(a), len(b))), x, tol=0.1).chunks[0]
    groups = np.split(x, np.cumsum(chunks)[:-1])
    low, high = (np.array([f(g, axis=0) for g in groups]) for f in (np.min, np.max))
    overlap = (np.maximum(low[:, None], low) < np.minimum(high[:, None], high)).all(-1)
    np.testing.assert_array_equal(overlap, np.eye(len(groups)))
    assert ((high - low).max(1) < 4 * (high - low).min(1)).all()


@pytest.mark.parametrize("workers", [1, 2, 6])
@pytest.mark.parametrize(
    ("kernel", "options", "bound"),
    [
        (exponential, {}, 0),
        (exponential, {"precision": "50D:50H"}, 1e-3),
        (exponential, {"tol": 1e-6}, 1e-6),
        (exponential, {"tol": 1e-6, "chunks": 40}, 1e-6),
        (exponential, {"tol": 1e-6, "chunks": 500}, 1e-6),
        (gaussian, {"tol": 1e-9}, 1e-9),
    ],
)
def test_one_triangle_is_evaluated_at_most_twice(kernel, options, bound, workers):
    @uncopied
    def watched(a, b):
        calls.append((a[:, 2].round().astype(int), b[:, 2].round().astype(int)))
        return kernel(a[:, :2], b[:, :2])

    x, calls = points(500), []
    with dask.config.set({"num_workers": workers, "gemm-mp.block-side": 256}):
        k = mp.from_kernel(watched, np.c_[x, np.arange(500) + 0.1], **{"chunks": 112, **options})
        values = k.compute()
    counts = np.zeros((500, 500), int)
    # Four calls try the copy and the noise, and two more whether other points matter.
    trials = 4 if k.numblocks == (1, 1) else 6
    assert sum(len(rows) * len(cols) for rows, cols in calls[:trials]) < 33 * 500
    for rows, cols in calls[trials:]:
        if rows[0] <= cols[0]:
            counts[np.ix_(rows, cols)] += 1
        else:
            assert min(len(rows), len(cols)) <= 5  # These lines check the symmetry.
    assert 1 <= counts.max() <= (2 if "tol" in options and (k.ranks < 0).all() else 1)
    assert error(values, kernel(x, x)) <= bound
    np.testing.assert_array_equal(values, values.T)
    assert (k.tol, k.dtype) == (options.get("tol"), np.float64)
    assert (k.ranks >= 0).any() == ("tol" in options and "chunks" not in options)
    assert sum(block.nbytes for block in dict(k.persist().expr.hlg).values()) == k.nbytes


def test_a_sample_estimates_the_norm_and_is_not_raised_by_one_large_point():
    x = np.linspace(0, 1, 4096)
    gaps = np.arange(-4095, 4096)
    norm = np.sqrt((4096 - abs(gaps)) @ np.exp(-20 * abs(gaps) / 4095))

    def kernel(a, b):
        return np.exp(-10 * abs(a[:, None] - b))

    drawn = x[np.random.default_rng(0).permutation(4096)[0]]

    def with_outlier(a, b):
        return kernel(a, b) * np.outer(1 + 1e6 * (a == drawn), 1 + 1e6 * (b == drawn))

    for k in kernel, with_outlier:
        assert 2 ** estimate_log_norm(k, "cpu", x) == pytest.approx(norm, rel=0.1)
    assert estimate_log_norm(lambda a, b: 1 / 0, "cpu", x) == -np.inf


@pytest.mark.parametrize("nugget", [1e-2, 1e-6, 1e-10])
def test_a_nugget_tightens_tol_and_keeps_the_matrix_positive_definite(nugget):
    x = points(200).repeat(2, 0)
    k = mp.from_kernel(gaussian, x, chunks=100, nugget=nugget, tol=1e-2)
    values, exact = k.compute(), gaussian(x, x) + nugget * np.eye(400)
    assert np.linalg.norm(values - exact) <= 0.002 * nugget
    assert np.linalg.eigvalsh(values)[0] > 0.99 * nugget
    assert k.tol == pytest.approx(
        max(0.002 * nugget / np.linalg.norm(exact), 1e-14), abs=0, rel=1e-6
    )


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_two_sets_of_points_keep_their_order_and_their_values_at_the_call(tol):
    x, y = points(400), points(130, seed=1)[::-1]
    exact, k = exponential(x, y), mp.from_kernel(exponential, x, y, (100, 70), tol=tol)
    x[:] = 0
    assert error(k, exact) <= (tol or 0)
    assert mp.from_kernel(exponential, x[:0], y, tol=tol).compute().shape == (0, 130)
    assert mp.from_kernel(exponential, x[:0], tol=tol).compute().shape == (0, 0)
    outer = mp.from_kernel(np.multiply.outer, [1, 2], nugget=1, tol=tol)
    assert outer.compute().tolist() == [[2, 2], [2, 5]]


@pytest.mark.parametrize("tol", [None, 1e-8])
def test_a_nugget_for_each_point_is_copied_at_the_call(tol):
    x, noise = points(300), np.linspace(0, 1, 300)
    exact = exponential(x, x) + np.diag(noise)
    k = mp.from_kernel(exponential, x, chunks=70, nugget=noise, tol=tol)
    noise[:] = 7
    assert error(k, exact) <= (tol or 0)


def test_a_graph_holds_each_point_once_and_a_task_only_its_own():
    x = points(4096, 50)
    with dask.config.set({"gemm-mp.block-side": 256}):
        graph = dict(mp.from_kernel(exponential, x, chunks=256).expr.hlg)
    assert len(graph) >= 64
    assert len(cloudpickle.dumps(graph)) < 1.3 * x.nbytes
    assert max(len(pickle.dumps(task)) for task in graph.values()) < 0.3 * x.nbytes


def test_a_cluster_never_holds_the_dense_matrix(client):
    x = points(2048)
    with watch_memory(client) as peaks:
        k = mp.from_kernel(lambda a, b: np.exp(cdist(a, b) / -0.1), x, nugget=0.1, tol=1e-6)
        values = k.compute()
    assert error(values, exponential(x, x) + 0.1 * np.eye(2048)) <= 1e-6
    np.testing.assert_array_equal(values, values.T)
    assert 0 < sum(peaks.values()) < 0.6 * values.nbytes


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kernel": "rbf"}, TypeError, "kernel must be a function"),
        ({"kernel": lambda a, b: a[:, 0]}, ValueError, r"shape \(4, 4\), got one of shape \(4,\)"),
        ({"kernel": lambda a, b: a[:, :1] - b[:, 0]}, ValueError, "not symmetric"),
        ({"kernel": lambda a, b: 1j * a @ b.T}, TypeError, "complex"),
        ({"x": np.ones((2, 2, 2))}, ValueError, "a point in each row"),
        ({"y": np.ones((4, 3))}, ValueError, "one dimension"),
        ({"y": np.ones((4, 2)), "nugget": 1}, ValueError, "leave out y or nugget"),
        ({"nugget": -1}, ValueError, "nugget must be"),
        ({"nugget": np.nan}, ValueError, "nugget must be"),
        ({"nugget": "1"}, ValueError, "nugget must be a real number"),
        ({"nugget": [1, 2, 3]}, ValueError, r"each of the 4 points, but it has shape \(3,\)"),
        ({"nugget": np.eye(4)}, ValueError, "each of the 4 points"),
        ({"nugget": [1, 2, -3, 4]}, ValueError, "not -3 at point 2"),
        ({"nugget": [1, np.nan, 3, 4]}, ValueError, "not nan at point 1"),
        ({"chunks": (2, 3)}, ValueError, "both axes alike"),
        ({"chunks": 2, "precision": [["D", "S"], ["D", "D"]]}, ValueError, "map must be too"),
        ({"precision": "S", "tol": 0.1}, ValueError, "give only one"),
    ],
)
def test_bad_arguments_are_named(options, kind, message):
    with pytest.raises(kind, match=message):
        mp.from_kernel(**{"kernel": exponential, "x": points(4), **options}).compute()


def test_points_without_an_order_are_refused():
    with pytest.raises(ValueError, match="NaN or inf"):
        mp.spatial_order([[0, np.nan]])
    with pytest.raises(TypeError, match="real numbers"):
        mp.spatial_order(["a", "b"])


@pytest.mark.parametrize("tol", [None, 1e-9])
def test_the_kernel_is_the_one_at_the_call(tol):
    rbf, lengths, length = RBF(1.0), np.ones(1), 1.0

    class Local:
        def __call__(self, a, b):
            return RBF(length)(a, b)

    kernels = rbf, Local(), lambda a, b: RBF(length)(a, b), lambda a, b: RBF(lengths[0])(a, b)
    before = [mp.from_kernel(kernel, [[0.0], [1.0]], tol=tol) for kernel in kernels]
    rbf.length_scale = lengths[0] = length = 10.0
    after = [mp.from_kernel(kernel, [[0.0], [1.0]], tol=tol) for kernel in kernels]
    found = [k[0, 1] for k in dask.compute(*before, *after)]
    assert found == pytest.approx([np.exp(-0.5)] * 4 + [np.exp(-0.005)] * 4)


def test_a_kernel_that_cannot_be_copied_is_refused():
    lock = threading.Lock()

    def locked(a, b):
        with lock:
            return gaussian(a, b)

    with pytest.raises(TypeError, match=r"kernel cannot be copied.*lock"):
        mp.from_kernel(locked, points(4))


def test_a_kernel_whose_copy_differs_is_refused():
    class Forgetful(RBF):
        def __reduce__(self):
            return RBF, ()

    with pytest.raises(ValueError, match="its copy gives other values"):
        mp.from_kernel(Forgetful(0.1), points(40))


def noisy_on_one_array(a, b):
    return gaussian(a, b) + (0.3 * np.eye(len(a)) if a is b else 0)


def noisy_at_one_point(a, b=None):
    return gaussian(a, b) if b is not None else gaussian(a, a) + np.diag(a[:, 0] == LAST[0])


LAST = points(150)[-1]


@pytest.mark.parametrize("options", [{}, {"chunks": 64}, {"chunks": 64, "tol": 1e-10}])
@pytest.mark.parametrize("nugget", [0, 0.25])
@pytest.mark.parametrize(
    "kernel",
    [
        RBF() + WhiteKernel(0.5),
        DotProduct() * (Matern() + WhiteKernel(1e-5)),
        RBF() + WhiteKernel(np.linspace(0.1, 1, 150), "fixed"),
        noisy_at_one_point,
    ],
)
def test_white_noise_is_kept_and_the_nugget_is_added(kernel, nugget, options):
    x = points(150)
    k = mp.from_kernel(kernel, x, nugget=nugget, **options)
    assert error(k, kernel(x) + nugget * np.eye(150)) < options.get("tol", 1e-15)


def test_white_noise_tightens_tol_like_a_nugget_and_stays_out_of_two_sets():
    x, kernel = points(200), RBF() + WhiteKernel(1e-4)
    same = mp.from_kernel(RBF(), x, nugget=1e-4, tol=1e-2)
    assert mp.from_kernel(kernel, x, tol=1e-2).tol == pytest.approx(same.tol)
    assert same.tol < 1e-6
    assert error(mp.from_kernel(kernel, x, x, 64), kernel(x, x)) < 1e-15


def test_a_kernel_gets_one_array_twice_unless_it_writes_to_it():
    def scaling(a, b):
        a *= 2
        b *= 2
        return a @ b.T

    x = points(100)
    assert error(mp.from_kernel(noisy_on_one_array, x, chunks=32), noisy_on_one_array(x, x)) < 1e-15
    assert error(mp.from_kernel(scaling, x, chunks=32), 4 * x @ x.T) < 1e-15


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (lambda a: np.equal.outer(a[:, 0] % 200, a[:, 0] % 200), "noise that points share"),
        (lambda a: np.diag(1.0 + np.arange(len(a))), "its noise does"),
        (lambda a: np.eye(400), "fails on a part of x"),
    ],
)
def test_noise_that_tiles_cannot_show_is_refused(noise, message):
    def kernel(a, b=None):
        return gaussian(a, a) + noise(a) if b is None else gaussian(a, b)

    x = np.arange(400.0)[:, None]
    with pytest.raises(ValueError, match=message):
        mp.from_kernel(kernel, x, chunks=100)
    assert error(mp.from_kernel(kernel, x, chunks=-1), kernel(x)) < 1e-15


@pytest.mark.parametrize("tol", [None, 1e-10])
@pytest.mark.parametrize(
    "skew",
    [
        lambda a, b: 0.6 * (a - b.T > 0.5),
        lambda a, b: 4e-4 * (a - b.T),
        lambda a, b: 1e-9 * (a - b.T),
        lambda a, b: (a == a.dtype.type(0.001)) * (b.T > 0.8),
        lambda a, b: np.where(a - b.T > 0.5, np.nan, 0),
    ],
)
def test_an_unsymmetric_kernel_needs_y(skew, tol):
    def kernel(a, b):
        return gaussian(a, b) + skew(a, b)

    x = np.linspace(0.001, 1, 200)[:, None]
    with pytest.raises(ValueError, match=r"not symmetric.*y=x"):
        mp.from_kernel(kernel, x, chunks=50, tol=tol).compute()
    values = mp.from_kernel(kernel, x, x, chunks=50, tol=tol).compute()
    np.testing.assert_allclose(values, kernel(x, x), 0, 200 * (tol or 0))


@pytest.mark.parametrize("dtype", [int, float])
def test_one_unsymmetric_entry_of_a_table_is_found(dtype):
    table = np.ones((200, 200))
    table[171, 13] = 2
    k = mp.from_kernel(
        lambda i, j: table[np.ix_(i.astype(int), j.astype(int))],
        np.arange(200, dtype=dtype),
        chunks=100,
    )
    with pytest.raises(ValueError, match="y=x"):
        k.compute()


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e4), (np.float32, 3)])
@pytest.mark.parametrize("power", [0.5, 1])
def test_a_kernel_that_loses_digits_still_counts_as_symmetric(dtype, offset, power):
    def expanded(a, b):
        squares = (a * a).sum(1)[:, None] - (20 * a) @ (b.T / 10) + (b * b).sum(1)
        return np.exp(-(squares.clip(0) ** power))

    x = (points(200, 3) + offset).astype(dtype)
    exact = expanded(x, x)
    assert (exact != exact.T).any()
    assert error(mp.from_kernel(expanded, x, chunks=50), exact) < 1e-3


@pytest.mark.parametrize("kernel", [Matern(0.1), DotProduct(), PairwiseKernel(), rbf_kernel, cdist])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_ordinary_kernels_are_accepted(kernel, dtype):
    x = (points(40, 3) + 100).astype(dtype)
    assert error(mp.from_kernel(kernel, x, chunks=16), kernel(x, x)) < 1e-6


@pytest.mark.parametrize("x", [[[0.0], [1], [10], [11]], points(300), points(300, 30)])
@pytest.mark.parametrize(
    "kernel",
    [
        lambda a, b: np.exp(-cdist(a, b, "seuclidean")),
        lambda a, b: np.exp(-cdist(a, b, "mahalanobis")),
        lambda a, b: np.exp(-cdist(a, b) / cdist(a, b).mean()),
    ],
)
def test_a_kernel_that_depends_on_the_other_points_is_refused(kernel, x):
    for y in (None, x[::-1]):
        with pytest.raises(ValueError, match="depend on the other points"):
            mp.from_kernel(kernel, x, y, chunks=len(x) // 2)
    assert error(mp.from_kernel(kernel, x), kernel(x, x)) < 1e-15  # One tile has all points.


def test_a_kernel_that_adds_noise_to_square_tiles_is_refused():
    def noisy(a, b):
        return gaussian(a, b) + 0.1 * np.eye(len(a), len(b)) * (len(a) == len(b))

    with pytest.raises(ValueError, match="depend on the other points"):
        mp.from_kernel(noisy, points(100), chunks=50)


def test_columns_in_another_order_are_refused():
    d = pd.DataFrame(points(5), columns=["u", "v"])
    with pytest.raises(ValueError, match="columns of x and y differ, or are in different orders"):
        mp.from_kernel(cdist, d, d[["v", "u"]])
    assert error(mp.from_kernel(cdist, d, d[::-1]), cdist(d, d[::-1])) == 0


def test_nullable_points_are_float64():
    plain = pd.DataFrame({"u": [0.5, 2.5, 1.5], "v": [3.0, 1, 2], "w": [1.0, 0, 1]})
    nullable = plain.astype({"u": "Float64", "v": "Int64", "w": "boolean"})
    assert mp.spatial_order(nullable).tolist() == mp.spatial_order(plain).tolist() == [0, 2, 1]
    nullable.loc[1, "v"] = plain.loc[1, "v"] = None
    np.testing.assert_array_equal(mp.from_kernel(cdist, nullable).compute(), cdist(plain, plain))
    with pytest.raises(ValueError, match="NaN or inf"):
        mp.spatial_order(nullable)
    with pytest.raises(ValueError, match=r"past 2\*\*53"):
        mp.spatial_order(nullable.assign(v=pd.array([2**53 + 1, None, 0])))


@pytest.mark.parametrize("holder", [pd.Index, pd.Series, pd.array, pd.DataFrame])
def test_times_with_a_zone_are_instants(holder):
    def seconds(a, b):
        return np.subtract.outer(a.ravel(), b.ravel()).astype(float)

    # Clocks go forward between these two, so they are one hour apart.
    times = pd.DatetimeIndex(["2021-03-28 03:30", "2021-03-28 01:30"], tz="Europe/Paris")
    x, y = (holder(t.as_unit("s")) for t in (times, times.tz_convert("Asia/Tokyo")))
    assert mp.spatial_order(x).tolist() == [1, 0]
    assert mp.from_kernel(seconds, x, y).compute().tolist() == [[0, 3600], [-3600, 0]]


@pytest.mark.parametrize("holder", [scipy.sparse.coo_array, scipy.sparse.csr_matrix])
def test_sparse_points_reach_the_kernel_as_sparse_rows(holder):
    dense = points(30, 8) * (points(30, 8, seed=1) < 0.3)
    x = holder(dense)
    k = mp.from_kernel(lambda a, b: a.multiply(2) @ b.T, x, chunks=8, nugget=1)
    cross = mp.from_kernel(rbf_kernel, x, dense[:5], chunks=8)
    x.data[:] = 0
    assert error(k, 2 * dense @ dense.T + np.eye(30)) < 1e-15
    assert error(cross, rbf_kernel(dense, dense[:5])) < 1e-15
    with pytest.raises(TypeError, match="sparse"):
        mp.spatial_order(x)
    with pytest.raises(TypeError, match="sparse, so it must be a SciPy matrix"):
        mp.from_kernel(rbf_kernel, sparse.COO.from_numpy(dense))


@pytest.mark.parametrize("tol", [None, 1e-4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_narrow_kernel_gives_a_float32_matrix(dtype, tol):
    def narrow(a, b):
        return exponential(a, b).astype(dtype)

    x = points(200)
    for y, nugget in (None, 0.5), (x, 0):
        k = mp.from_kernel(narrow, x, y, 100, nugget=nugget, tol=tol, dtype=dtype)
        assert k.dtype == k.compute().dtype == np.float32
        assert k.nbytes <= np.dtype(dtype).itemsize * k.size
        assert error(k, narrow(x, x) + nugget * np.eye(200)) <= (tol or 0)
        with pytest.raises(TypeError, match="got float64, which would be rounded"):
            mp.from_kernel(exponential, x, y, dtype=dtype).compute()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_nugget_is_not_rounded_to_the_dtype_of_the_kernel(dtype):
    k = mp.from_kernel(lambda a, b: np.ones((len(a), len(b)), dtype), points(4), nugget=1e-10)
    np.testing.assert_array_equal(k.compute(), 1 + 1e-10 * np.eye(4))
