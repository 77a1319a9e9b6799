"""The kernels of gpu.cu, each of which takes a whole list of tiles in one launch.

A launch costs a GPU about as much as converting a tile does, so callers collect their work first.
Each function here uploads a table that says where the tiles lie, and queues one kernel on the
current stream. Only those that return numbers wait for it.
"""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np

from dask_gemm_mp.tile import gpu_blas
from dask_gemm_mp.tile.devices import Array, Floats, address_of, is_column_major, library
from dask_gemm_mp.tile.formats import FLOAT32, FLOAT64, INT8, Format
from dask_gemm_mp.tile.memory import GPU_ALIGNMENT

T = TypeVar("T")

#: Up to this many vectors, `add_products` is used. More are worth widening a tile for BLAS.
#: gpu.cu has the same number.
FEW_VECTORS = 16
#: A float64 tile with a shorter side than this is not worth an extra call of cuBLAS.
_LEAST_BLAS_SIDE = 128
#: A term that is scaled by up to this power of two has products that stay within float64's range.
_LARGEST_BLAS_SHIFT = 400
#: A block of threads has this many.
_THREADS = 256
#: CUDA's limit on the second side of a grid is the most rows of a table that one launch can take.
_MOST_ROWS = 65535
#: In `write`, a block of threads covers a patch of entries that is this wide.
_PATCH_WIDTH = 32
#: The most blocks of threads that share a tile to measure it.
_MEASURING_BLOCKS = 64
#: This many threads share a row to measure it. A warp then reads 4 rows and 8 columns, which fill
#: whole sectors of float64 in either memory order.
_THREADS_PER_ROW = 8


class Term(NamedTuple):
    """The matrix ``weight * data * 2**shift``, whose `data` is in `format`."""

    data: Array
    format: Format
    shift: int = 0
    weight: float = 1.0
    #: Whether the upper triangle of square `data` stands for the lower one too.
    mirrored: bool = False


class Target(NamedTuple):
    """An array in `format` that is to hold the sum of `terms`, or zeros if there are none.

    The sum is taken in float64. For a narrower float it is rounded to float32, then magnitudes
    below `flush` become zero and finite ones above `limit` become that, and then it is rounded.
    For int8 it is rounded once, with ties to even, and clipped to `limit` and to [-128, 127].
    NaN gives zero.
    """

    out: Array
    format: Format
    terms: Sequence[Term]
    flush: float = 0.0
    limit: float = math.inf


def write(targets: Sequence[Target]) -> None:
    """Fill `targets`. One may be among its own terms, but must not overlap those of another."""
    for batch in _batches([target for target in targets if target.out.size]):
        table = _Table()
        for out, fmt, terms, flush, limit in batch:
            # Threads that are neighbours write entries that are neighbours.
            transpose = is_column_major(out)
            packed_terms = [_pack_term(term, transpose) for term in terms]
            fields = _pack_view(out, fmt, transpose) + struct.pack("2d", flush, limit)
            table.add(out, packed_terms, transpose=transpose, fields=fields)
        table.launch_by_entry("write_sums")


def add_products(probes: Sequence[tuple[Array, Sequence[tuple[Term, Array]]]]) -> None:
    """For each ``(out, products)``, add Σ term @ vectors to `out`. Both arrays are float64.

    Each product writes its own part of one new array, so that all can run at once. Then one
    launch adds up the parts, in their order.
    """
    probes = [(out, products) for out, products in probes if out.size and products]
    if not probes:
        return
    count = probes[0][0].shape[1]
    assert count <= FEW_VECTORS
    # An even number of rows keeps the next part aligned.
    heights = [len(out) + len(out) % 2 for out, products in probes for _ in products]
    parts = library("gpu").zeros((sum(heights), count))
    starts = itertools.accumulate(heights, initial=0)
    can_batch = gpu_blas.can_batch(FLOAT64)
    by_kernel: list[_Product] = []
    by_blas: list[_Product] = []
    targets = []
    for out, products in probes:
        terms = [Term(out, FLOAT64)]
        for term, vectors in products:
            assert (*term.data.shape, count) == (len(out), *vectors.shape)
            start = next(starts)
            part = parts[start : start + len(out)]
            if can_batch and _suits_blas(term, vectors):
                by_blas.append(_Product(term, vectors, part))
                terms.append(term._replace(data=part))  # The sum applies its weight and shift.
            else:
                by_kernel.append(_Product(term, vectors, part))
                terms.append(Term(part, FLOAT64))
        targets.append(Target(out, FLOAT64, terms))
    _multiply_by_kernel(by_kernel)
    _multiply_by_blas(by_blas)
    write(targets)


class _Product(NamedTuple):
    term: Term
    vectors: Array
    out: Array


def _suits_blas(term: Term, vectors: Array) -> bool:
    """Whether cuBLAS can read both as they lie, and the term can be scaled after its product."""
    return (
        term.format is FLOAT64
        and not term.mirrored
        and abs(term.shift) <= _LARGEST_BLAS_SHIFT
        and min(term.data.shape) >= _LEAST_BLAS_SIDE
        and all(min(x.strides) == x.itemsize for x in (term.data, vectors))
        and all(address_of(x) % GPU_ALIGNMENT == 0 for x in (term.data, vectors))
    )


def _multiply_by_blas(products: Sequence[_Product]) -> None:
    """Add ``term.data @ vectors`` to each `out`, in one call for each shape and layout."""
    alike: dict[object, list[_Product]] = defaultdict(list)
    for product in products:
        matrix = product.term.data
        alike[matrix.shape, matrix.strides, product.vectors.strides].append(product)
    for batch in alike.values():
        addresses = [
            [address_of(product.term.data) for product in batch],
            [address_of(product.vectors) for product in batch],
            [address_of(product.out) for product in batch],
        ]
        table = library("gpu").asarray(np.array(addresses, np.int64))
        term, vectors, out = batch[0]
        gpu_blas.gemm_batched(term.data, vectors, ldc=out.shape[1], addresses=table, fmt=FLOAT64)


def _multiply_by_kernel(products: Sequence[_Product]) -> None:
    """Write ``term @ vectors`` to each `out`, with a thread for each of its rows."""
    for batch in _batches(products):
        table = _Table()
        for term, vectors, out in batch:
            count = struct.pack("q", out.shape[1])
            fields = count + _pack_view(vectors, FLOAT64) + _pack_view(out, FLOAT64)
            table.add(term.data, [_pack_term(term)], fields=fields)
        height = max(len(product.out) for product in batch)
        blocks = math.ceil(height / _THREADS)
        table.launch("multiply_vectors", blocks, threads=(min(height, _THREADS),))


def extents(terms: Sequence[Term]) -> list[tuple[float, float, bool]]:
    """Return the fields of an `Extent` for each term: its peak, its floor, and if it is finite."""
    results: list[tuple[float, float, bool]] = []
    for batch in _batches([[term] for term in terms]):
        found = library("gpu").asarray(np.tile([0, math.inf, 0], (len(batch), 1)))
        _Table.of(batch).launch("find_extents", _MEASURING_BLOCKS, (_THREADS,), found)
        results += [(peak, floor, top < math.inf) for peak, floor, top in found.get().tolist()]
    return results


def log2_norms(sums: Sequence[Sequence[Term]]) -> list[float]:
    """Return log2 of the Frobenius norm of each sum of terms; NaN if an entry is not finite."""
    return log2_roots(squares(sums))


def squares(sums: Sequence[Sequence[Term]]) -> list[Array]:
    """Queue the sums of squares for `log2_roots`, without waiting for them.

    Each sum of terms gets three: of its small, middle and large entries. The lists that several
    calls return may be joined.
    """
    results = []
    for batch in _batches(sums):
        table = _Table.of(batch)
        # Each thread leaves three sums in memory, so it gets a few dozen entries at least.
        height, width = np.max(table.shapes, 0).tolist()
        blocks = min(_MEASURING_BLOCKS, height // 32 + 1)
        threads = min(_THREADS, width + 1)
        found = library("gpu").empty((len(batch), 3, blocks * threads))
        table.launch("add_squares", blocks, (threads,), found)
        results.append(found.sum(2))
    return results


def log2_roots(found: Sequence[Array]) -> list[float]:
    """Wait for the `squares` that were `found`, and return log2 of the norms."""
    if not found:
        return []
    joined: Any = library("gpu").concatenate(found) if len(found) > 1 else found[0]
    # The kernel scaled small entries by 2**600, and large ones by 2**-600, before it squared them.
    log_scales = np.array([-1200, 0, 1200])
    with np.errstate(divide="ignore", invalid="ignore"):
        total = np.logaddexp2.reduce(np.log2(joined.get()) + log_scales, 1) / 2
    norms: list[float] = np.where(total < math.inf, total, math.nan).tolist()
    return norms


def measure_rows(terms: Sequence[Term]) -> list[tuple[Floats, Floats]]:
    """Return the largest magnitude and the sum of squares of each row of each finite term."""
    results = []
    for batch in _batches(terms):
        heights = [len(term.data) for term in batch]
        starts = list(itertools.accumulate(heights, initial=0))
        table = _Table()
        for term, start in zip(batch, starts, strict=False):
            table.add(term.data, [_pack_term(term)], fields=struct.pack("q", start))
        found = library("gpu").empty((2, starts[-1], _THREADS_PER_ROW))
        rows_per_block = _THREADS // _THREADS_PER_ROW
        blocks = max(heights) // rows_per_block + 1
        table.launch("measure_rows", blocks, (_THREADS_PER_ROW, rows_per_block), found[0], found[1])
        peaks, sums = library("gpu").stack([found[0].max(1), found[1].sum(1)]).get()
        results += [(peaks[i:j], sums[i:j]) for i, j in itertools.pairwise(starts)]
    return results


def cut_slices(cuts: Sequence[tuple[Term, Floats, int, Array]]) -> None:
    """For each ``(term, factors, offset, out)``, cut ``rint(term * factors) - offset`` into digits.

    Each row has a factor. `out` is int8, and its first index counts the digits from the highest.
    """
    for batch in _batches([cut for cut in cuts if cut[0].data.size]):
        table = _Table()
        start = 0
        for term, factors, offset, out in batch:
            assert out.dtype == np.int8
            assert out.shape[1:] == term.data.shape == (len(factors), out.shape[2])
            fields = _pack_stack(out) + struct.pack("2q", start, offset)
            table.add(term.data, [_pack_term(term)], fields=fields)
            start += len(factors)
        table.launch_by_entry("cut_slices", _upload_joined([factors for _, factors, _, _ in batch]))


def add_levels(additions: Sequence[tuple[Array, Array, Floats, Floats]]) -> None:
    """For each ``(out, levels, row_scales, col_scales)``, scale Σₙ levels[n]/256ⁿ and add it.

    `levels` is int32, and `out` is float64 or float32.
    """
    for batch in _batches([addition for addition in additions if addition[0].size]):
        table = _Table()
        scales = []
        start = 0
        for out, levels, row_scales, col_scales in batch:
            assert levels.dtype == np.int32
            assert levels.shape[1:] == out.shape == (len(row_scales), len(col_scales))
            term = Term(out, FLOAT64 if out.itemsize == 8 else FLOAT32)
            table.add(out, [_pack_term(term)], fields=_pack_stack(levels) + struct.pack("q", start))
            scales += [row_scales, col_scales]
            start += sum(out.shape)
        table.launch_by_entry("add_levels", _upload_joined(scales))


def _upload_joined(vectors: Sequence[Floats]) -> Array:
    joined: Array = library("gpu").asarray(np.concatenate(vectors, dtype=np.float64))
    return joined


class _Table:
    """The rows for one launch. Each starts with a `Sum` of gpu.cu, which points into `terms`."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self.terms: list[bytes] = []
        self.shapes: list[tuple[int, int]] = []

    @classmethod
    def of(cls, sums: Sequence[Sequence[Term]]) -> _Table:
        """Make a table that reads each sum in the memory order of its first term."""
        table = cls()
        for terms in sums:
            transpose = is_column_major(terms[0].data)
            packed_terms = [_pack_term(term, transpose) for term in terms]
            table.add(terms[0].data, packed_terms, transpose=transpose)
        return table

    def add(
        self, like: Array, terms: list[bytes], *, transpose: bool = False, fields: bytes = b""
    ) -> None:
        """Add a row: a `Sum` of `terms` with the shape of `like`, and then other `fields`."""
        height, width = like.shape[::-1] if transpose else like.shape
        first = len(self.terms)
        self.terms += terms
        self.rows.append(struct.pack("4q", height, width, first, len(self.terms)) + fields)
        self.shapes.append((height, width))

    def launch(self, name: str, blocks: int, threads: tuple[int, ...], *arrays: Array) -> None:
        """Run a kernel with `blocks` blocks of `threads` for each row."""
        # The rows and the terms go up in one copy.
        on_host = np.frombuffer(b"".join(self.rows + self.terms), np.int64)
        table = library("gpu").asarray(on_host)
        rows_nbytes = len(self.rows) * len(self.rows[0])
        terms = table[rows_nbytes // table.itemsize :]
        grid = blocks, len(self.rows)
        _kernel(name)(grid, threads, (table, terms, *arrays))

    def launch_by_entry(self, name: str, *arrays: Array) -> None:
        """Run a kernel with a thread for each entry, and a block of threads for each patch."""
        patch_height = _THREADS // _PATCH_WIDTH
        patches = max(
            math.ceil(height / patch_height) * math.ceil(width / _PATCH_WIDTH)
            for height, width in self.shapes
        )
        self.launch(name, patches, (_PATCH_WIDTH, patch_height), *arrays)


def _batches(rows: Sequence[T]) -> list[Sequence[T]]:
    return [rows[start : start + _MOST_ROWS] for start in range(0, len(rows), _MOST_ROWS)]


def _pack_view(array: Array, fmt: Format, transpose: bool = False) -> bytes:
    """Return the bytes of a `View` of gpu.cu."""
    assert array.dtype == fmt.carrier
    down, across = array.strides[::-1] if transpose else array.strides
    return struct.pack("3q", address_of(array), down, across) + _pack_format(fmt)


def _pack_stack(stack: Array) -> bytes:
    """Return the bytes of a `Stack` of gpu.cu."""
    return struct.pack("5q", address_of(stack), *stack.strides, len(stack))


def _pack_term(term: Term, transpose: bool = False) -> bytes:
    """Return the bytes of a `Term` of gpu.cu."""
    weight = term.weight
    shift = term.shift
    if shift and weight != 1:
        # With the weight's exponent in the shift, the product cannot overflow before it is scaled.
        weight, power = math.frexp(weight)
        shift += power
    # A mirrored term is its own transpose.
    view = _pack_view(term.data, term.format, transpose and not term.mirrored)
    return view + struct.pack("d2q", weight, shift, term.mirrored)


@functools.cache
def _pack_format(fmt: Format) -> bytes:
    """Return the bytes of a `Format` of gpu.cu."""
    if fmt is INT8:
        return struct.pack("4q", 1, 0, 0, 127)
    info = ml_dtypes.finfo(fmt.dtype)
    largest = np.array(info.max, fmt.dtype).view(f"u{fmt.itemsize}")
    return struct.pack("4q", fmt.itemsize, info.nmant, info.minexp, int(largest))


def source() -> str:
    """Read the text of gpu.cu."""
    return files(__package__).joinpath("gpu.cu").read_text()


def options(is_hip: bool) -> tuple[str, ...]:
    """Return the compiler's options. A product fused with a sum would round unlike NumPy's."""
    return ("-ffp-contract=off",) if is_hip else ("--fmad=false",)


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    """Return a kernel. CuPy compiles it at its first launch, and keeps the binary on disk."""
    cupy = library("gpu")
    kernel: Callable[..., Any] = cupy.RawKernel(source(), name, options(cupy.cuda.runtime.is_hip))
    return kernel
