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
from dask_gemm_mp.tile.devices import Array, is_column_major, library
from dask_gemm_mp.tile.formats import FLOAT64, Format
from dask_gemm_mp.tile.memory import GPU_ALIGNMENT

T = TypeVar("T")

#: Up to this many vectors, `add_products` is used. More are worth widening a tile for BLAS.
#: gpu.cu has the same number.
FEW_VECTORS = 16
#: A float64 tile with a shorter side than this is not worth a further call, of cuBLAS.
_LEAST_BLAS_SIDE = 128
#: A term that is scaled by up to this power of two has products that stay within float64's range.
_LARGEST_BLAS_SHIFT = 400
#: The threads of a block, and the most rows of a table that one grid can take.
_THREADS, _MOST_ROWS = 256, 65535
#: The most blocks of threads that share a tile to measure it.
_MEASURING_BLOCKS = 64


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

    The sum is taken in float64. For any other format it is rounded to float32, then magnitudes
    below `flush` become zero and finite ones above `limit` become that, and then it is rounded.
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
            flip = is_column_major(out)
            rest = _view(out, fmt, flip) + struct.pack("2d", flush, limit)
            table.add(out, flip, [_term(term, flip) for term in terms], rest)
        table.launch_by_entry("write_sums", 32)


def add_products(probes: Sequence[tuple[Array, Sequence[tuple[Term, Array]]]]) -> None:
    """For each ``(out, products)``, add Σ term @ vectors to `out`. All but terms are float64.

    Each product has a part of one array to itself, so that all can run at once. Then one launch
    adds up the parts, in their order.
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
                terms.append(term._replace(data=part))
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
        and all(x.data.ptr % GPU_ALIGNMENT == 0 for x in (term.data, vectors))
    )


def _multiply_by_blas(products: Sequence[_Product]) -> None:
    """Add ``term.data @ vectors`` to each `out`, in one call for each shape and layout."""
    alike: dict[object, list[_Product]] = defaultdict(list)
    for product in products:
        matrix = product.term.data
        alike[matrix.shape, matrix.strides, product.vectors.strides].append(product)
    for batch in alike.values():
        matrices = zip(*((term.data, vectors, out) for term, vectors, out in batch), strict=True)
        addresses = np.array([[x.data.ptr for x in side] for side in matrices], np.int64)
        term, vectors, out = batch[0]
        table = library("gpu").asarray(addresses)
        gpu_blas.gemm_batched(term.data, vectors, out.shape[1], table, FLOAT64)


def _multiply_by_kernel(products: Sequence[_Product]) -> None:
    """Write ``term @ vectors`` to each `out`, with a thread for each of its rows."""
    for batch in _batches(products):
        table = _Table()
        for term, vectors, out in batch:
            rest = struct.pack("q", out.shape[1]) + _view(vectors, FLOAT64) + _view(out, FLOAT64)
            table.add(term.data, False, [_term(term)], rest)
        height = max(len(product.out) for product in batch)
        table.launch("multiply_vectors", -(-height // _THREADS), (min(height, _THREADS),))


def extents(terms: Sequence[Term]) -> list[tuple[float, float, bool]]:
    """For each term, the largest finite magnitude, the least above zero, and if all are finite."""
    results: list[tuple[float, float, bool]] = []
    for batch in _batches([[term] for term in terms]):
        found = library("gpu").asarray(np.tile([0, math.inf, 0], (len(batch), 1)))
        _Table.of(batch).launch("find_extents", _MEASURING_BLOCKS, (_THREADS,), found)
        results += [(peak, floor, top < math.inf) for peak, floor, top in found.get().tolist()]
    return results


def log2_norms(sums: Sequence[Sequence[Term]]) -> list[float]:
    """log2 of the Frobenius norm of each sum of terms; NaN if any of its entries is not finite."""
    return log2_roots(squares(sums))


def squares(sums: Sequence[Sequence[Term]]) -> list[Array]:
    """The half of `log2_norms` that does not wait. The lists of several calls may be joined."""
    results = []
    for batch in _batches(sums):
        table = _Table.of(batch)
        # Each thread leaves three sums in memory, so it gets a few dozen entries at least.
        height, width = np.max(table.shapes, 0).tolist()
        blocks, threads = min(_MEASURING_BLOCKS, height // 32 + 1), min(_THREADS, width + 1)
        found = library("gpu").empty((len(batch), 3, blocks * threads))
        table.launch("add_squares", blocks, (threads,), found)
        results.append(found.sum(2))
    return results


def log2_roots(found: Sequence[Array]) -> list[float]:
    """The norms whose `squares` were `found`."""
    if not found:
        return []
    ranges = (library("gpu").concatenate(found) if found[1:] else found[0]).get()
    with np.errstate(divide="ignore", invalid="ignore"):
        total = np.logaddexp2.reduce(np.log2(ranges) + np.array([-1200, 0, 1200]), 1) / 2
    return np.where(total < math.inf, total, math.nan).tolist()  # type: ignore[no-any-return]


class _Table:
    """The rows for one launch. Each starts with a `Sum` of gpu.cu, which points into `parts`."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self.parts: list[bytes] = []
        self.shapes: list[tuple[int, int]] = []

    @classmethod
    def of(cls, sums: Sequence[Sequence[Term]]) -> _Table:
        """A table that reads each sum in the memory order of its first term."""
        table = cls()
        for terms in sums:
            flip = is_column_major(terms[0].data)
            table.add(terms[0].data, flip, [_term(term, flip) for term in terms])
        return table

    def add(self, like: Array, flip: bool, parts: list[bytes], rest: bytes = b"") -> None:
        shape, first = like.shape[::-1] if flip else like.shape, len(self.parts)
        self.parts += parts
        self.rows.append(struct.pack("4q", *shape, first, len(self.parts)) + rest)
        self.shapes.append(shape)

    def launch(self, name: str, blocks: int, threads: tuple[int, ...], *more: Array) -> None:
        """Run a kernel with `blocks` blocks of `threads` for each row."""
        table = library("gpu").asarray(np.frombuffer(b"".join(self.rows + self.parts), np.int64))
        parts = table[len(self.rows) * len(self.rows[0]) // table.itemsize :]
        _kernel(name)((blocks, len(self.rows)), threads, (table, parts, *more))

    def launch_by_entry(self, name: str, across: int) -> None:
        """Run a kernel with a thread for each entry, in patches that are `across` entries wide."""
        down = _THREADS // across
        patches = max(-(-height // down) * -(-width // across) for height, width in self.shapes)
        self.launch(name, patches, (across, down))


def _batches(rows: Sequence[T]) -> list[Sequence[T]]:
    return [rows[start : start + _MOST_ROWS] for start in range(0, len(rows), _MOST_ROWS)]


def _view(array: Array, fmt: Format, flip: bool = False) -> bytes:
    assert array.dtype == fmt.carrier
    strides = array.strides[::-1] if flip else array.strides
    return struct.pack("3q", array.data.ptr, *strides) + _format(fmt)


def _term(term: Term, flip: bool = False) -> bytes:
    # With the weight's exponent in the shift, the product cannot overflow before it is scaled.
    weight, power = math.frexp(term.weight) if term.shift and term.weight != 1 else (term.weight, 0)
    view = _view(term.data, term.format, flip and not term.mirrored)
    return view + struct.pack("d2q", weight, term.shift + power, term.mirrored)


@functools.cache
def _format(fmt: Format) -> bytes:
    info = ml_dtypes.finfo(fmt.dtype)
    largest = np.array(info.max, fmt.dtype).view(f"u{fmt.itemsize}")
    return struct.pack("4q", fmt.itemsize, info.nmant, info.minexp, int(largest))


def source() -> str:
    """The text of gpu.cu."""
    return files(__package__).joinpath("gpu.cu").read_text()


def options(is_hip: bool) -> tuple[str, ...]:
    """The compiler's options. A product that is fused with a sum would round unlike NumPy's."""
    return ("-ffp-contract=off",) if is_hip else ("--fmad=false",)


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    """CuPy compiles it at its first launch, and keeps the binary on disk."""
    cupy = library("gpu")
    return cupy.RawKernel(source(), name, options(cupy.cuda.runtime.is_hip))  # type: ignore[no-any-return]
