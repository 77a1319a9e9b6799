"""Under tol, an operand that is costly to make is made once, where memory allows."""

import gc

import dask.array as da
import numpy as np
import pytest

import dask_gemm_mp as mp
from dask_gemm_mp.runtime import workers
from support import error, normal
from support.spies import uncopied

X = normal(64, 64).astype(np.float32)


def counted(kind):
    """A lazy matrix of four tiles, and the list that gets an entry for each tile that is made."""
    made = []

    @uncopied
    def note(tile):
        made.append(tile.shape)
        return tile

    if kind == "dask":
        return da.from_array(X, 32).map_blocks(note, meta=X[:0, :0]), made
    matrix = mp.from_function(lambda r, c: note(X[r, c]), X.shape, 32, dtype=np.float32)
    return (matrix if kind == "function" else (-matrix.T).T * -1.0), made


@pytest.mark.parametrize("kind", ["function", "dask", "derived"])
def test_each_tile_is_made_once(kind):
    a, made = counted(kind)
    assert error(mp.gemm(a, a.T, tol=1e-5), X.astype(float) @ X.T) < 1e-5
    assert len(made) == 4


def test_lazy_products_together_hold_no_more_than_fits(monkeypatch):
    def tiles_made_twice(product, made):
        product.compute()
        return len(made) - 4

    gc.collect()
    monkeypatch.setattr(workers, "MEMORY_LIMIT", 4 * 40 * X.nbytes)
    products = [(mp.gemm(a, X, tol=1e-5), made) for a, made in map(counted, ["function"] * 42)]
    assert [tiles_made_twice(*pair) for pair in products[39:]] == [0, 4, 4]
    del products
    gc.collect()
    a, made = counted("function")
    assert tiles_made_twice(mp.gemm(a, X, tol=1e-5), made) == 0
