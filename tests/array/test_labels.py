"""Labels decide which rows and columns belong together: they are aligned, or refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_gemm_mp as mp
from support import error, normal

TABLE = pd.DataFrame(normal(3, 3), list("abc"), list("abc"))
WRAPS = pytest.mark.parametrize(
    "wrap", [pd.DataFrame, xr.DataArray, lambda x: mp.asarray(x, chunks=2).persist()]
)


@WRAPS
def test_the_inner_axis_is_aligned_as_pandas_does(wrap):
    x, rows = wrap(TABLE), wrap(TABLE.iloc[[2, 0, 1]])
    square, column = TABLE @ TABLE, TABLE["a"].iloc[[2, 0, 1]]
    assert error(mp.gemm(x, rows), square) < 1e-14
    assert error(mp.gemm(x, rows, tol=1e-12), square) < 1e-12
    assert error(mp.gemm(x, column), TABLE @ column) < 1e-14
    assert error(mp.gemm(column, x), column @ TABLE) < 1e-14
    assert error((2 * mp.asarray(rows)).T @ mp.asarray(x), 2 * TABLE.T @ TABLE) < 1e-14
    assert error(mp.asarray(x).matvec(column), TABLE @ column) < 1e-14
    assert error(mp.asarray(x).rmatvec(column), TABLE.T @ column) < 1e-14
    assert error(mp.gemm(x, rows, alpha=1j).imag, square) < 1e-14


def test_a_product_keeps_its_labels_for_the_next():
    rows, columns = TABLE.iloc[[2, 0, 1]], TABLE.iloc[:, [1, 2, 0]]
    assert error(mp.gemm(TABLE, columns) @ TABLE, TABLE @ TABLE @ TABLE) < 1e-14
    assert error(mp.gemm(TABLE, mp.gemm(rows, TABLE)), TABLE @ TABLE @ TABLE) < 1e-14


@WRAPS
def test_other_axes_that_disagree_are_refused(wrap):
    x, rows, cols = map(wrap, (TABLE, TABLE.iloc[::-1], TABLE.iloc[:, ::-1]))
    others, repeated = (wrap(TABLE.set_axis(list(names))) for names in ("abd", "aab"))
    for call, cause in [
        (lambda: mp.gemm(x, others), "A's columns and B's rows"),
        (lambda: mp.gemm(x, repeated), "A's columns and B's rows"),
        (lambda: mp.gemm(x, x, rows), "A's rows and of C"),
        (lambda: mp.gemm(x, x, cols), "B's columns and of C"),
        (lambda: mp.asarray(x) - cols, "the two operands"),
        (lambda: mp.gemm(x, x) + rows, "the two operands"),
        (lambda: mp.asarray(x) * TABLE["a"].iloc[::-1], "the two operands"),
        (lambda: np.maximum(mp.asarray(x), mp.asarray(cols)), "the operands"),
        (lambda: mp.einsum("ij,jk", x, rows), "two axes with one subscript"),
        (lambda: mp.linalg.cholesky(rows), "K's rows and columns"),
    ]:
        with pytest.raises(ValueError, match=f"{cause} differ.*to_numpy"):
            call()


@WRAPS
def test_entries_are_paired_by_position_where_labels_agree_or_say_nothing(wrap):
    x, values = wrap(TABLE), TABLE.to_numpy()
    for same in (x, mp.asarray(TABLE.iloc[::-1])[::-1], values):
        assert error(mp.gemm(x, same, x), values @ values + values) < 1e-14
    assert error(mp.gemm(x, pd.DataFrame(values), x), values @ values + values) < 1e-14


def test_missing_labels_and_default_ones_are_aligned_too():
    values = normal(3, 3)
    missing = pd.DataFrame(values, [1.0, np.nan, 2.0], [1.0, np.nan, 2.0])
    for table in (missing, pd.DataFrame(values)):
        assert error(mp.gemm(table, table.iloc[::-1]), values @ values) < 1e-14


@pytest.mark.parametrize(
    "name", ["pow", "mod", "floordiv", "divmod", "eq", "ne", "lt", "le", "gt", "ge"]
)
def test_every_operator_refuses_labels_that_disagree(name):
    table = abs(TABLE)
    operator = getattr(mp.asarray(table), f"__{name}__")
    with pytest.raises(ValueError, match="labels"):
        operator(mp.asarray(table[::-1]))
    exact = getattr(table.to_numpy(), f"__{name}__")(2 * table.to_numpy())
    np.testing.assert_allclose(operator(mp.asarray(2 * table)), exact)


def test_assignment_refuses_labels_that_disagree():
    a = mp.asarray(TABLE, 2)
    backwards = mp.asarray(TABLE[::-1])
    for index, value in [(..., backwards), (slice(3), backwards), (0, TABLE["a"][::-1])]:
        with pytest.raises(ValueError, match="labels"):
            a[index] = value
    a[1:] = a[:-1]
    a[:1] = mp.asarray(2 * TABLE[:1])
    np.testing.assert_array_equal(a, TABLE.to_numpy()[[0, 0, 1]] * [[2], [1], [1]])


@pytest.mark.parametrize("wrap", [pd.Series, xr.DataArray])
def test_a_labelled_vector_scales_and_shifts_columns(wrap):
    a, v = mp.asarray(TABLE, 2), TABLE["a"]
    assert isinstance(a * wrap(v), mp.MixedArray)
    assert error(a * wrap(v), TABLE * v) < 1e-15
    assert error(a / wrap(v), TABLE / v) < 1e-15
    assert error(a - wrap(v), TABLE - v) < 1e-15
    assert error(a / (2 * TABLE), np.full((3, 3), 0.5)) == 0
    with pytest.raises(ValueError, match="labels"):
        a * wrap(v[::-1])


def test_a_table_that_only_counts_is_paired_by_position_with_its_own_reverse():
    x = TABLE.to_numpy()
    a = mp.asarray(pd.DataFrame(x), 2)
    np.testing.assert_array_equal(a - a[::-1], x - x[::-1])
    np.testing.assert_array_equal(a > a[::-1], x > x[::-1])
    a[::-1] = a
    np.testing.assert_array_equal(a, x[::-1])
