"""The kernels, without Dask: one suite for NumPy, the CuPy double and real CuPy."""

import itertools
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays

from dask_gemm_mp.backend import cpu, meter, panels, probes
from dask_gemm_mp.backend.boxes import cover
from dask_gemm_mp.backend.methods import IN_FORMAT, in_format
from dask_gemm_mp.backend.sums import Finish
from dask_gemm_mp.elementwise import tasks as arithmetic
from dask_gemm_mp.matrix import block_tasks, reductions, retile_tasks
from dask_gemm_mp.product.check import Budget
from dask_gemm_mp.product.finish import finish
from dask_gemm_mp.product.update import Work
from dask_gemm_mp.tile import Block, Region
from dask_gemm_mp.tile.devices import move
from dask_gemm_mp.tile.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, TF32, ZERO
from support import error, normal
from support import reference_kernel as reference
from support.blocks import block_of, dense, host, span, update

COMPUTE = (*FLOATS, TF32)


def work_for(a, b, fmt, mask=True, **options):
    methods = np.uint8(in_format(fmt).code) * np.array(mask, ndmin=3)
    return Work(Region(a.region.rows, b.region.cols), [a.region.cols], methods, **options)


def expected(a, b, fmt):
    """The reference's product in `fmt`, and the error that each entry may have."""

    def seen(values, stored):
        return reference.operand(values, stored.dtype, fmt.dtype)

    exact, size = reference.product(dense(a, seen), dense(b, seen))
    sums = (FLOAT64 if fmt is FLOAT64 else FLOAT32).roundoff
    # Tensor cores may truncate, both their sums and the operands of TF32.
    return exact, (2 * (a.region.shape[1] + 1) * sums + (fmt is TF32) * 4 * fmt.roundoff) * size


@pytest.mark.parametrize("compute", COMPUTE, ids=repr)
def test_every_triple_of_formats_against_the_reference(backend, compute):
    rows, inner, cols = span(5), span(7, 12), span(4)
    lefts = [block_of(normal(5, 19), rows, inner, [f]) for f in FLOATS]
    rights = [block_of(normal(19, 4, seed=1), inner, cols, [f]) for f in FLOATS]
    for a, b in itertools.product(lefts, rights):
        exact, allowed = expected(a, b, backend.runs_as(compute))
        work = work_for(a, b, compute)
        for fmt in FLOATS:
            spec = Finish(work.region, np.full((1, 1), fmt.code, np.uint8), FLOAT64.dtype, 1, 0)
            result = update(work, [a], [b], None, spec)
            assert result.tiles[0, 0].format is fmt
            # Rounding is monotonic, so the result lies between the roundings of these two.
            low, high = (
                reference.rounded((exact + d).astype(float), fmt.dtype) for d in (-allowed, allowed)
            )
            assert ((low <= dense(result)) & (dense(result) <= high)).all(), (a.tiles, b.tiles, fmt)


@pytest.mark.parametrize("compute", COMPUTE, ids=repr)
@pytest.mark.parametrize("k", [1, 300])
@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True)])
@pytest.mark.arm
def test_mixed_ragged_blocks_against_the_reference(backend, compute, k, transposed):
    rows, inner, cols = span(3, 1, 0, 4), span(k, 2, 1), span(1, 5)
    a = block_of(normal(8, k + 3), rows, inner, [*FLOATS, ZERO])
    b = block_of(normal(k + 3, 6, seed=1), inner, cols, FLOATS[::-1])
    operands = [
        [Block.collect(x.T.region, x.T.tiles).T if flip else x]
        for x, flip in zip((a, b), transposed, strict=True)
    ]
    result = update(work_for(a, b, compute), *operands, None)
    exact, allowed = expected(a, b, backend.runs_as(compute))
    assert (np.abs(dense(result) - exact) <= allowed).all()


def test_only_the_products_in_the_mask_run(backend):
    tiles, x, y = span(2, 2, 2, 2), normal(8, 8), normal(8, 8, seed=1)
    a, b = (block_of(v, tiles, tiles, [FLOAT64]) for v in (x, y))
    mask = np.random.default_rng(0).random((4, 4, 4)) < 0.6
    entries = np.kron(mask, np.ones((2, 2, 2)))
    result = update(work_for(a, b, FLOAT64, mask), [a], [b], None)
    assert error(dense(result), np.einsum("ilj,il,lj->ij", entries, x, y)) < 1e-15


@pytest.mark.parametrize("compute", [FLOAT64, FLOAT32, TF32, FLOAT16, BFLOAT16], ids=repr)
@pytest.mark.parametrize("scales", [(1e300, 1e-300), (1e150, 1e150), (1e-150, 1e-150), (1e9, 1e9)])
def test_products_far_from_one(backend, compute, scales):
    tiles = span(4, 4)
    a, b = (block_of(normal(8, 8) * s, tiles, tiles, FLOATS[:4]) for s in scales)
    result = update(work_for(a, b, compute), [a], [b], None)
    assert error(dense(result), dense(a) @ dense(b)) < 8 * compute.roundoff


@pytest.mark.parametrize("compute", [FLOAT64, FLOAT32, FLOAT16, BFLOAT16], ids=repr)
@pytest.mark.parametrize("formats", [[FLOAT64], [FLOAT32], [FLOAT16], FLOATS], ids=repr)
def test_update_is_pure(backend, compute, formats):
    tiles = span(3, 4)
    a, b = (block_of(normal(7, 7, seed=s), tiles, tiles, formats) for s in (0, 1))
    work = work_for(a, b, compute)
    earlier = update(work, [a], [b], None)
    before = [dense(x) for x in (a, b, earlier)]
    first, second = (dense(update(work, [a], [b], earlier)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, 2 * before[2])
    np.testing.assert_array_equal([dense(x) for x in (a, b, earlier)], before)


@pytest.mark.parametrize("sizes", [(3, 3, 3, 3), (4, 2, 0, 6), (512, 4, 512)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_products_are_summed_in_the_results_own_memory(monkeypatch, sizes, share):
    tiles, n, written, gemm = span(*sizes), sum(sizes), [], cpu.gemm
    monkeypatch.setattr(cpu, "gemm", lambda *call: (written.append(call[2]), gemm(*call)))
    a, c = (block_of(normal(n, n, seed=s), tiles, tiles, [FLOAT64, FLOAT32]) for s in (0, 1))
    wide = np.random.default_rng(0).random(a.region.numblocks) < share
    codes = np.where(wide, FLOAT64.code, FLOAT32.code).astype(np.uint8)
    work = Work(a.region, [tiles], IN_FORMAT[codes][:, None, :])
    spec = Finish(a.region, codes, FLOAT64.dtype, 2.0, 3.0)
    result = update(work, [a], [a], None, spec, [c])
    assert error(dense(result), 2 * dense(a) @ dense(a) + 3 * dense(c)) < 1e-6
    assert sum(out.size for out in written) == n * n
    for out in written:
        assert any(np.shares_memory(out, tile.data) for tile in result.tiles.values())
    np.testing.assert_array_equal(dense(pickle.loads(pickle.dumps(result))), dense(result))


@pytest.mark.parametrize(("budget", "redone"), [(1.0, False), (1e-12, True)])
def test_products_past_their_budget_are_redone_in_float64(backend, budget, redone):
    tiles, x = span(4, 4), normal(8, 8)
    a = block_of(x, tiles, tiles, [FLOAT64])
    previous = meter.current.set(reading := meter.Reading())
    result = update(work_for(a, a, FLOAT16, budget=Budget(budget, (0, 0))), [a], [a], None)
    meter.current.reset(previous)
    assert (("flops", "float64") in reading.totals) == redone
    assert (error(dense(result), x @ x) < 1e-14) == redone
    assert np.linalg.norm(result.residual) <= budget


@pytest.mark.parametrize("compute", [FLOAT32, TF32, BFLOAT16], ids=repr)
@pytest.mark.parametrize("stored", FLOATS, ids=repr)
def test_no_kernel_sees_a_subnormal_from_a_decaying_matrix(backend, monkeypatch, stored, compute):
    tiles, points = span(16, 16, 16), np.arange(48.0)
    a = block_of(np.exp(-0.3 * np.subtract.outer(points, points) ** 2), tiles, tiles, [stored])
    gemm, floors = backend.gemm, []

    def spy(x, y, out, fmt, alpha):
        for values in (np.abs(host(v).view(fmt.dtype).astype(np.float64)) for v in (x, y)):
            floors.append(values[values > 0].min(initial=1))
        gemm(x, y, out, fmt, alpha)

    monkeypatch.setattr(backend, "gemm", spy)
    monkeypatch.setattr("dask_gemm_mp.backend.cuda.blas.can_batch", lambda fmt: False)
    result = update(work_for(a, a, compute), [a], [a], None)
    assert min(floors) >= np.finfo(np.float32).tiny
    assert error(dense(result), dense(a) @ dense(a)) < 8 * compute.roundoff


def strided(x, layout):
    """`x` on the device, as a view into a larger array in C or Fortran order."""
    if layout == "F":
        return strided(x.T, "C").T
    return move(np.pad(x, ((1, 2), (3, 1))))[1:-2, 3:-1]


def check_gemm(backend, fmt, alpha):
    total = np.float64 if fmt is FLOAT64 else np.float32
    for m, k, n, left, right in itertools.product((1, 3), (1, 4), (1, 5), "CF", "CF"):
        # Small integers, so that the answer is exact in every format.
        x, y, z = (np.rint(4 * normal(*s, seed=sum(s))) for s in ((m, k), (k, n), (m, n)))
        a, b = (v.astype(fmt.dtype).view(fmt.carrier) for v in (x, y))
        whole = move(np.pad(z, 1).astype(total))
        backend.gemm(strided(a, left), strided(b, right), whole[1:-1, 1:-1], fmt, alpha)
        np.testing.assert_array_equal(host(whole), np.pad(z + alpha * x @ y, 1))


@pytest.mark.parametrize("compute", [FLOAT64, FLOAT32, TF32, FLOAT16, BFLOAT16], ids=repr)
@pytest.mark.parametrize("alpha", [1.0, -0.25])
@pytest.mark.arm
def test_gemm_adds_to_a_view_and_leaves_its_surroundings(backend, compute, alpha):
    check_gemm(backend, backend.runs_as(compute), alpha)


@pytest.mark.parametrize("fmt", [FLOAT64, FLOAT32], ids=repr)
def test_matmul_stands_in_where_scipy_has_no_pointers(monkeypatch, fmt):
    assert cpu.blas.function("dgemm") is not None
    monkeypatch.setattr(cpu.blas, "function", lambda name: None)
    check_gemm(cpu, fmt, 1.0)
    x, out = normal(4, 6).astype(fmt.dtype), np.ones((4, 4), fmt.dtype)
    cpu.syrk(x, out)
    assert error(np.triu(out), np.triu(1 + x @ x.T)) < 8 * fmt.roundoff


@given(arrays(bool, array_shapes(min_dims=3, max_dims=3, max_side=5)))
def test_boxes_cover_each_product_once(mask):
    for down in (None, mask.any(1) & (np.arange(len(mask)) % 3 > 0)[:, None]):
        counts, boxes = np.zeros(mask.shape, int), cover(mask, down)
        for i0, i1, l0, l1, j0, j1 in boxes:
            counts[i0:i1, l0:l1, j0:j1] += 1
            assert down is None or (j1 == j0 + 1 and down[i0 : i1 - 1, j0].all())
        np.testing.assert_array_equal(counts, mask)
        assert len(boxes) <= (np.diff(mask.astype(int), axis=1, prepend=0) > 0).sum()


def test_boxes_join_neighbours():
    assert cover(np.pad(np.ones((2, 3, 2), bool), 1)) == [[1, 3, 1, 4, 1, 3]]


@pytest.mark.parametrize("formats", [[FLOAT64], [FLOAT32], [*FLOATS[:3], ZERO]], ids=repr)
def test_every_kernel_takes_a_transposed_view(backend, formats):
    tiles = span(3, 4)
    view = block_of(normal(7, 7), tiles, tiles, formats).T
    region, f64 = view.region, FLOAT64.dtype
    half, double = (np.full((2, 2), f.code, np.uint8) for f in (FLOAT16, FLOAT64))
    parts = {t: [(t, slice(None), slice(None))] for t in (0, 1)}
    room = np.full((2, 2), 128)
    checked = work_for(view, view, FLOAT32, budget=Budget(1.0, (0, 0)))
    kernels = [
        lambda x: dense(update(checked, [x], [x], x)),
        lambda x: dense(finish(Finish(region, half, f64, 2.0, 3.0), [x], [x])),
        lambda x: dense(panels.cut(panels.Panel(x.region, np.tril(half)), [x])),
        lambda x: dense(block_tasks.cut(Region(span(3), tiles), [x])),
        lambda x: dense(block_tasks.convert(region, half, [x])),
        lambda x: dense(arithmetic.elementwise(region, double, room, f64, "mul", [x], [x])),
        lambda x: dense(retile_tasks.retile(region, double, room, f64, False, parts, parts, [x])),
        lambda x: block_tasks.assemble([x], (7, 7), f64),
        lambda x: block_tasks.diagonal(x, (0, 1), 1, 3, f64),
        lambda x: probes.probe(x, 1, None)[1],
        lambda x: probes.storage_errors(x, f64),
        lambda x: reductions.row_sums(x)[1],
        reductions.norm_parts,
    ]
    copy = Block.collect(region, view.tiles)
    for kernel in kernels:
        np.testing.assert_allclose(kernel(view), kernel(copy), rtol=0, atol=1e-5)
