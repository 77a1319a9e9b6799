"""A MixedArray in place of a dask array: its methods, and every function of dask.array."""

import functools
import inspect
import pathlib
import re
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from dask.array.utils import assert_eq
from dask.graph_manipulation import bind, clone, wait_on

import dask_gemm_mp as mp
from dask_gemm_mp.runtime.task import PinnedTask

N = 8
VALUES = np.random.default_rng(0).uniform(0.1, 0.2, (N, N))
VALUES = VALUES + VALUES.T + np.diag(np.linspace(1, 2, N))
OTHER = da.from_array(VALUES[::-1] ** 2, chunks=4)
ROW = np.linspace(0, 1, N)
MASK = OTHER > 0.1


@pytest.fixture(autouse=True)
def _without_threads():
    with dask.config.set(scheduler="sync"):
        yield


def square():
    return mp.asarray(VALUES, chunks=4, precision="50D:50H")


@functools.cache
def product_and_twin(rows=N, cols=N, precision="50D:50H"):
    """A lazy product in mixed formats, and a plain dask array of its values."""
    product = mp.gemm(mp.asarray(VALUES[:rows, :cols], 4), mp.eye(cols, 4), precision=precision)
    return product, da.from_array(product.compute(), 4)


def centred(block):
    return block - block.mean()


def each(names, call):
    return dict.fromkeys(names.split(), call)


#: For each function but the ufuncs, a call of it, `f`, with the matrix `a`.
CALLS = {
    **each(
        """angle argwhere around array asanyarray asarray atleast_1d atleast_2d atleast_3d cholesky
        compute corrcoef cov diagonal ediff1d fftshift fix flatnonzero fliplr flipud frexp i0
        ifftshift imag inv iscomplex isneginf isnull isposinf isreal modf nan_to_num ndim nonzero
        notnull ones_like qr ravel real result_type rot90 round sfqr shape sinc squeeze svd trace
        transpose tril tril_indices_from triu triu_indices_from tsqr unique zeros_like""",
        lambda f, a: f(a),
    ),
    **each(
        """all any argmax argmin average count_nonzero cumprod cumsum diff flip gradient max mean
        min nanargmax nanargmin nanmax nanmean nanmin nanprod nanstd nansum nanvar norm prod ptp
        std sum var""",
        lambda f, a: (f(a), f(a, axis=0)),
    ),
    **each("median nancumprod nancumsum nanmedian", lambda f, a: f(a, axis=0)),
    **each(
        """allclose append broadcast_arrays divmod dot isclose isin matmul meshgrid outer tensordot
        union1d vdot""",
        lambda f, a: (f(a, a), f(OTHER, a), f(a, OTHER)),
    ),
    **each("lstsq solve solve_triangular", lambda f, a: (f(a, OTHER[:, 0]), f(a, a))),
    **each(
        "fft fft2 fftn hfft ifft ifft2 ifftn ihfft irfft irfft2 irfftn lu rfft rfft2 rfftn",
        lambda f, a: f(a.rechunk(-1)),
    ),
    "asarray/list": lambda f, a: f([a, a]),
    "empty_like": lambda f, a: f(a).shape,
    "optimize": lambda f, a: dask.get(f(a.dask, a.__dask_keys__()), a.__dask_keys__()),
    "apply_along_axis": lambda f, a: f(np.sort, 0, a),
    "apply_gufunc": lambda f, a: f(np.sin, "()->()", a),
    "apply_over_axes": lambda f, a: f(da.sum, a, [0]),
    "argtopk": lambda f, a: f(a, 2),
    "block": lambda f, a: f([[a, a]]),
    "blockwise": lambda f, a: f(centred, "ij", a, "ij", dtype=float),
    "broadcast_to": lambda f, a: f(a, (2, *a.shape)),
    "choose": lambda f, a: f(MASK.astype(int), [a, OTHER]),
    "clip": lambda f, a: f(a, 0.3, 1),
    "coarsen": lambda f, a: f(np.sum, a, {0: 2}),
    "compress": lambda f, a: f([True, False, True], a, axis=0),
    "concatenate": lambda f, a: f([a, a]),
    "delete": lambda f, a: f(a, [1], 0),
    "diag": lambda f, a: (f(a), f(a, 1)),
    "digitize": lambda f, a: f(a, ROW),
    "dstack": lambda f, a: f([a, a]),
    "einsum": lambda f, a: f("ij,kj->ik", a, a),
    "expand_dims": lambda f, a: f(a, 0),
    "extract": lambda f, a: f(MASK, a),
    "full_like": lambda f, a: f(a, 2),
    "histogram": lambda f, a: f(a, bins=ROW),
    "histogram/weights": lambda f, a: f(OTHER, bins=ROW, weights=a),
    "histogramdd": lambda f, a: f(a, bins=(2, 2, 2), range=((0, 2),) * 3),
    "hstack": lambda f, a: f([a, a]),
    "insert": lambda f, a: f(a, 1, 5.0, 0),
    "ldexp": lambda f, a: f(a, 2),
    "map_blocks": lambda f, a: f(centred, a),
    "map_blocks/dtype": lambda f, a: f(centred, a, dtype=float),
    "map_blocks/both": lambda f, a: f(lambda x, y: x - y.mean(), a, a, dtype=float),
    "map_overlap": lambda f, a: f(centred, a, depth=1, boundary="reflect"),
    "map_blocks/beside": lambda f, a: f(lambda p, q: q - p.mean(), a, a + 1),
    "moment": lambda f, a: f(a, 3),
    "moveaxis": lambda f, a: f(a, 0, 1),
    "nanpercentile": lambda f, a: f(a, 30, axis=0),
    "nanquantile": lambda f, a: f(a, 0.3, axis=0),
    "pad": lambda f, a: f(a, 2),
    "pad/reflect": lambda f, a: f(a, 2, "reflect"),
    "pad/mean": lambda f, a: f(a, 2, "mean"),
    "percentile": lambda f, a: f(a, 30, axis=0),
    "piecewise": lambda f, a: f(a, [MASK], [np.sin, 0]),
    "quantile": lambda f, a: f(a, 0.3, axis=0),
    "rechunk": lambda f, a: f(a, 3),
    "reduction": lambda f, a: f(a, np.sum, np.sum, dtype=float),
    "repeat": lambda f, a: f(a, 2, 0),
    "reshape": lambda f, a: f(a, (-1, 1)),
    "reshape_blockwise": lambda f, a: f(a, (a.size,)),
    "reshape_blockwise/same": lambda f, a: f(a, a.shape),
    "roll": lambda f, a: f(a, 2),
    "rollaxis": lambda f, a: f(a, 1),
    "select": lambda f, a: f([MASK], [a]),
    "shuffle": lambda f, a: f(a, [[2, 0], [1]], 0),
    "shuffle/same": lambda f, a: f(a, [[0, 1, 2, 3], [4, 5, 6, 7]], 0),
    "stack": lambda f, a: f([a, a]),
    "store": lambda f, a: (f(a, out := np.zeros(a.shape)), out)[1],
    "assert_eq": lambda f, a: (f(a, a.compute()), f(a.compute(), a)),
    "swapaxes": lambda f, a: f(a, 0, 1),
    "take": lambda f, a: f(a, [2, 0]),
    "tile": lambda f, a: f(a, 2),
    "topk": lambda f, a: f(a, 2),
    "unify_chunks": lambda f, a: f(a, "ij", OTHER, "ij")[1],
    "vstack": lambda f, a: f([a, a]),
    "where": lambda f, a: f(MASK, a, 0),
    "svd_compressed": lambda f, a: f(a, 2, seed=0),
    "compression_matrix": lambda f, a: f(a, 2, seed=0),
}
#: The shape of the matrix, for the functions that take no square one in chunks.
SHAPES = each("histogramdd lstsq qr svd tsqr", (N, 3)) | {"sfqr": (3, N)}
#: The first three lines take no array, and the next two no matrix of floats. The last has the
#: writers, which have a test below, `from_array`, which refuses dask arrays, and those that need
#: other packages or are deprecated.
LEFT_OUT = """
    arange array_expr_enabled as_gufunc compression_level empty eye fft_wrap fftfreq from_delayed
    from_npy_stack from_tiledb from_zarr fromfunction frompyfunc full indices linspace ones
    register_chunk_type rfftfreq tri tril_indices triu_indices zeros
    bincount bitwise_and bitwise_not bitwise_or bitwise_xor histogram2d invert left_shift
    ravel_multi_index right_shift searchsorted unravel_index
    to_hdf5 to_npy_stack to_zarr from_array push to_tiledb atop
"""
FUNCTIONS = {
    name: function
    for module in (da, da.linalg, da.fft)
    for name, function in vars(module).items()
    if not name.startswith("_") and callable(function) and not inspect.isclass(function)
    if module is da or getattr(function, "__module__", None) == module.__name__
    if name not in LEFT_OUT.split()
}


def computed(call, *args):
    with np.errstate(all="ignore"):
        return dask.compute(call(*args))[0]


def computed_beside_twin(call, ours, twin):
    """Both results. Ours may warn only of what the plain dask array warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = computed(call, twin)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for warning in caught:
            warnings.filterwarnings("ignore", re.escape(str(warning.message)), warning.category)
        return computed(call, ours), expected


def assert_same(got, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    assert type(got) is type(expected)
    if np.asarray(expected).dtype == object:
        assert got == expected
    else:
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-13, strict=True)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_dask_array_give_what_they_give_for_a_dask_array(name, scaled):
    function = FUNCTIONS[name]
    calls = [call for key, call in CALLS.items() if key.partition("/")[0] == name]
    if not calls and isinstance(function, da.ufunc.ufunc):
        calls = [CALLS["real" if function.nin == 1 else "dot"]]
    assert calls, f"{name} is new in dask.array: add it to CALLS or LEFT_OUT"
    ours, twin = product_and_twin(*SHAPES.get(name, ()))
    if scaled:
        ours, twin = (x * 1.1 / (1 + ROW[: x.shape[1]] / 1e3) for x in (ours, twin))
        ours, twin = (x / (1 + ROW[: x.shape[0], None] / 1e3) for x in (ours, twin))
    for call in calls:
        assert_same(*computed_beside_twin(functools.partial(call, function), ours, twin))


@pytest.mark.parametrize(
    "expression",
    """
    a.mean(axis=0); a.std(ddof=1); a.astype('f4'); a.reshape(-1); a.max(); a.argmin(1); a.real
    a.map_blocks(centred); a.map_blocks(np.add, a); a.blocks[1, 0]
    a.vindex[[0, 5], [1, 2]]; a.npartitions; a.to_delayed()[1, 0]; a.copy(); a.clip(0, a.T)
    a.transpose(); a.transpose(0, 1); a.transpose((-1, 0)); a.dot(ROW); list(a)
    a % 0.25; 3 % a; a // 0.25; 3 // a; divmod(a, 0.25); OTHER % a; ROW // a; float(a[:1, :1])
    a.sum(keepdims=True); a.sum(0, 'f4'); a.sum(axis=1, split_every=2); a.sum(0, None, True)
    da.random.default_rng(0).normal(a, 1, chunks=4); da.random.default_rng(0).normal(scale=a)
    OTHER.dot(a); da.lib.stride_tricks.sliding_window_view(a, 2, axis=0)
    a.trace(1); a.trace(offset=-2, dtype='f4'); a.trace(1, 1, 0)
    a.rechunk(3, balance=True).chunks; a.rechunk('auto', block_size_limit=64).chunks
    da.cumsum(a @ a, 0) - da.cumsum(da.asarray(a @ a), 0); da.tril(a.persist()[1:, 2:].T)
    """.strip()
    .replace("\n    ", "; ")
    .split("; "),
)
def test_methods_and_operators_agree_with_those_of_to_dask(expression):
    a = mp.asarray(VALUES[::-1], chunks=4, precision="50D:50H")
    call = lambda x: eval(expression, globals() | {"a": x})  # noqa: E731
    assert_same(*computed_beside_twin(call, a, a.to_dask()))


def test_it_is_a_dask_array_that_cannot_be_an_output():
    a = square()
    assert {name for name in dir(da.Array) if name[0] != "_"} <= set(dir(a))
    assert not any(hasattr(a, name) for name in ("iloc", "dims", "todense", "file", "data"))
    assert isinstance(a, da.Array)
    assert not isinstance(OTHER, mp.MixedArray)
    assert da.asarray(a) is a
    assert type(a.to_dask()) is da.Array
    for call in (lambda: a.cumsum(0, out=a)), (lambda: da.sin(OTHER, out=a)):
        with pytest.raises((TypeError, NotImplementedError), match=r"to_dask\(\)|MixedArray"):
            call()


def test_persist_keeps_blocks_after_dask_has_read_chunks():
    a = square()
    da.cumsum(a, 0)
    [kept] = dask.persist(a)
    assert sum(block.nbytes for block in dict(kept.expr.hlg).values()) == a.nbytes


def test_an_assignment_changes_only_the_array_assigned_to():
    a = square()
    before, twin, chunked, doubled = a.compute(), a.copy(), a.to_dask(), 2 * a
    chunked[0] = 7
    assert_same(a.to_dask().compute(), before)
    a[a > 1] = 0
    assert_same(dask.compute(a, a.to_dask()), [np.where(before > 1, 0, before)] * 2)
    assert_same(dask.compute(twin, doubled), [before, 2 * before])


def test_matmat_multiplies_columns():
    tall, twin = product_and_twin(N, 3)
    assert_same(tall.matmat(VALUES[:3]), twin.compute() @ VALUES[:3])


def test_writers_store_the_values(tmp_path):
    h5py = pytest.importorskip("h5py")
    a = square()
    a.to_zarr(tmp_path / "method.zarr")
    da.to_zarr(a, tmp_path / "function.zarr")
    da.to_npy_stack(tmp_path / "stack", a)
    da.to_hdf5(tmp_path / "a.h5", "/a", a)
    with h5py.File(tmp_path / "a.h5") as file:
        read = [file["a"][:], da.from_npy_stack(tmp_path / "stack")]
    read += [da.from_zarr(tmp_path / name) for name in ("method.zarr", "function.zarr")]
    assert_same(dask.compute(*read), [a.compute()] * 4)


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x,
        lambda x: x.mean("i"),
        lambda x: x.cumsum("j").T,
        lambda x: (x - x.std("j")).where(x > 0.3),
        lambda x: x.isel(i=[3, 1]).chunk(j=3),
        lambda x: x.rolling(i=3).mean(),
        lambda x: x.coarsen(i=2).sum(),
        lambda x: x.persist().stack(k=["i", "j"]),
        lambda x: x.to_dataset(name="x").compute().x,
        lambda x: dask.persist(x.to_dataset(name="x"))[0].x,
        lambda x: dask.optimize(x)[0],
        lambda x: dask.compute(x)[0],
        lambda x: dask.compute(x.variable)[0],
        lambda x: dask.persist(x.variable)[0],
        lambda x: x.map_blocks(lambda block: block - block.mean()),
    ],
)
def test_a_data_array_holds_a_mixed_array(step):
    a = square()
    got, expected = (step(xr.DataArray(x, dims=("i", "j"))).values for x in (a, a.to_dask()))
    assert_same(got, expected)


@pytest.mark.parametrize("make", [lambda a: a @ a, lambda a: a @ ROW, lambda a: a * ROW])
def test_a_dataset_holds_ours_beside_a_dask_array(make, tmp_path):
    ours = make(square())
    both = xr.Dataset({"ours": (("i", "j")[: ours.ndim], ours), "x": (("i", "j"), OTHER)})
    both.to_zarr(tmp_path, consolidated=False)
    for result in both.compute(), both.persist(), xr.open_zarr(tmp_path, consolidated=False):
        assert_same([result.ours.values, result.x.values], [ours.compute(), OTHER.compute()])
    kept = isinstance(ours, mp.MixedArray)
    assert type(both.persist().ours.data) is (mp.MixedArray if kept else da.Array)
    assert type(ours) is not da.Array


@pytest.mark.parametrize("make", [lambda a: a, lambda a: a.persist(), lambda a: (a @ a).T])
def test_clone_and_bind_give_the_same_values_from_new_tasks(make):
    a, ran = make(mp.asarray(np.arange(16.0).reshape(4, 4), 2)), []
    copy, bound = clone(a), bind(a, dask.delayed(lambda: ran.append(True))())
    assert not set(copy.dask) & set(a.dask)
    assert_same([copy.compute(), bound.compute()], [a.compute()] * 2)
    assert ran == [True]


@pytest.mark.parametrize("ufunc", [da.add, da.subtract, da.multiply, da.divide])
@pytest.mark.parametrize("first", [3.1, np.ones((2, 2), np.float32)], ids=["scalar", "array"])
def test_dasks_ufuncs_do_not_round_when_a_matrix_comes_second(ufunc, first):
    a = mp.asarray(np.full((2, 2), 1e-9), 1, "float32")
    result = ufunc(first, a)
    assert type(result) is da.Array
    np.testing.assert_array_equal(result, ufunc(first, a.to_dask()))


def test_map_blocks_gives_each_call_a_chunk_wherever_the_matrix_stands():
    a, values = square(), square().compute()
    for result in (
        OTHER.map_blocks(np.subtract, a),
        da.map_blocks(np.subtract, OTHER, a),
        da.map_blocks(lambda p, q: q - p, a, OTHER),
    ):
        assert_same(result.compute(), OTHER.compute() - values)
    whole = OTHER.rechunk((4, -1)).map_blocks(np.matmul, dask.delayed(a), dtype=float)
    assert_same(whole.compute(), OTHER.compute() @ values)


def test_dasks_differences_of_a_labelled_matrix_go_by_position():
    a = mp.asarray(xr.DataArray(VALUES, {"i": list("abcdefgh"), "j": ROW}), chunks=4)
    assert_same(da.diff(a, 2, axis=0).compute(), np.diff(VALUES, 2, axis=0))


def test_nothing_reads_the_call_stack_but_warnings():
    package = pathlib.Path(mp.__file__).parent
    reads = re.compile(r"_getframe|currentframe|inspect\.stack|f_back|f_locals")
    readers = {path.name for path in package.rglob("*.py") if reads.search(path.read_text())}
    assert readers == {"callers.py"}


def test_dasks_own_check_passes():
    assert_eq(square() @ square(), square().compute() @ square().compute(), rtol=1e-3)


def test_a_matrix_can_be_made_to_wait():
    waiting = wait_on(square())
    assert isinstance(waiting, mp.MixedArray)
    assert any("checkpoint" in str(key) for key in waiting.dask)
    assert_same(waiting.compute(), square().compute())


@pytest.mark.parametrize(
    "index",
    [
        np.ix_([5, 0, -1], [2, 7]),
        np.ix_(ROW > 0.5, [1]),
        (np.array([[1], [6]]), [3, 0, 3]),
        ([0, 5], [7, -2]),
        ([[0, 1], [5, 2]], [7, 1]),
    ],
)
def test_an_array_of_indices_for_each_axis(index):
    assert_same(square()[index].compute(), square().compute()[index])


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.coo_matrix])
def test_a_sparse_matrix_on_the_left_gives_a_lazy_product(kind):
    h, (b, twin) = kind(np.eye(N)[[6, 1]]), product_and_twin()
    with dask.config.set(scheduler=lambda *args: pytest.fail("something was computed")):
        products = [h @ b, h.tocsr().dot(b)]
    assert_same(dask.compute(*products), [twin.compute()[[6, 1]]] * 2)


def test_the_star_of_an_old_sparse_matrix_stays_a_product():
    h, (b, twin) = scipy.sparse.csr_matrix(np.eye(N)[::-1]), product_and_twin()
    assert_same(h * b, twin.compute()[::-1])


def test_xarrays_dot_of_plain_dask_arrays_is_left_to_dask():
    def is_ours(x):
        product = xr.dot(xr.DataArray(x, dims=("i", "j")), xr.DataArray(OTHER, dims=("j", "k")))
        assert_same(product.values, x.compute() @ OTHER.compute())
        return any(isinstance(task, PinnedTask) for task in product.data.dask.values())

    assert is_ours(mp.asarray(VALUES, 4))
    assert not is_ours(da.from_array(VALUES, 4))


def test_dask_multiplies_matrices_without_entries_whose_chunks_differ():
    a = mp.asarray(np.zeros((0, 0)), ((0, 0, 0), (0, 0, 0)))
    x = da.from_array(np.zeros((0, 0)), ((0, 0), (0, 0, 0)))
    assert da.dot(x, a).compute().shape == (0, 0)
