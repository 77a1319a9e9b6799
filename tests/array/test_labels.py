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
