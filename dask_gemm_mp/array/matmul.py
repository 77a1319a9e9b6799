"""`gemm` and `plan` as users call them, on any kind of array. The work is in `product.gemm`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import dask.array as da

from dask_gemm_mp.array.labels import align_for_product
from dask_gemm_mp.array.matrix_vector import vector_product
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.array.operands import align
from dask_gemm_mp.array.scales import combine_numbers
from dask_gemm_mp.fitting.product_operands import with_compressed_operands
from dask_gemm_mp.interop.general import general_product, is_general
from dask_gemm_mp.product.gemm import make_plan, multiply
from dask_gemm_mp.product.options import ProductOptions
from dask_gemm_mp.product.plan import Plan
from dask_gemm_mp.runtime import progress


def gemm(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: complex = 1.0,
    beta: complex = 1.0,
    precision: Any = None,
    compute: Any = None,
    tol: float | None = None,
    atol: float | None = None,
    conversion: str = "receiver",
    device: str = "auto",
    grid: tuple[int, int] | None = None,
    seed: int = 0,
) -> Any:
    """The lazy product αAB + βC. No operand is modified.

    Parameters
    ----------
    A, B, C
        Each a `MixedArray`, or anything that `asarray` takes. C is optional. They may also be
        complex, and 1-D or stacks of matrices as in `np.matmul`.
    alpha, beta
        With ``alpha=0`` A and B are never read, and with ``beta=0`` C is not.
    precision
        The result's map, in any form that `asarray` takes. By default it is the map that was named
        for C. Without one, each tile gets the widest format in its row of A, its column of B and
        its tile of C, and float32 at least.
    compute
        The format of each tile product: "output" (the result tile's), "operands" (the wider of
        the two tiles), a format, or "tf32". By default it is "output" if C or `precision` is
        given, else "operands". Sums never run below float32.
    tol
        Choose all formats so that ‖result − exact‖ ≤ tol·‖exact‖ in the Frobenius norm. The call
        then blocks while it measures the operands. It cannot go with `precision` or `compute`.
        Tiles of the result may be zero, or held as low-rank factors.
        Without `tol`, `precision` or `compute`, an operand's own `MixedArray.tol` bounds the error
        relative to the size of the terms that are summed.
    atol
        Allow an error of max(tol·‖exact‖, atol), for results that may cancel to nearly nothing. It
        may be given without `tol`.
    conversion
        "sender" narrows a tile before it travels, if no product at its destination needs more.
        The result has the same bits as with "receiver".
    device
        "cpu", "gpu", or "auto" for the GPU workers if there are any.
    grid
        The process grid (P, Q); by default as square as the live cluster allows.
    seed
        Places the formats when `precision` is a mix.

    Returns
    -------
    MixedArray, or a dask array if A or B is 1-D or a stack, or anything is complex

    Raises
    ------
    MemoryError
        If a single tile product cannot fit in a worker.
    OverflowError
        When it is computed, if the sums of a product of integers reach 2⁵³.

    Warns
    -----
    AccuracyWarning
        If not even float64 can meet `tol`.

    Examples
    --------
    >>> A = mp.standard_normal((256, 256), chunks=64)
    >>> mp.gemm(A, A, tol=1e-5).precision.shares
    {'float32': 1.0}
    >>> mp.gemm([[1, 2]], [[3], [4]], [[10]], alpha=2, beta=-1).compute()
    array([[12.]])
    """
    options = ProductOptions(
        alpha=alpha,
        beta=beta,
        precision=precision,
        compute=compute,
        tol=tol,
        atol=atol,
        conversion=conversion,
        device=device,
        grid=grid,
        seed=seed,
    )
    B = align_for_product(A, B)
    if is_general(A, B, C, options):
        return general_product(A, B, C, options, _real_product)
    return _real_product(A, B, C, options)


def _real_product(A: Any, B: Any, C: Any, options: ProductOptions) -> Any:
    if C is None and (product := vector_product(A, B, options)) is not None:
        return product
    A, B, C, options = _fold_numbers(A, B, C, options)
    with progress.stage("Measuring the operands of a product"):
        aligned = align(A, B, C, options)
        matrix = multiply(
            aligned.problem, aligned.workers, options.device, with_compressed_operands
        )
    result = MixedArray(matrix, aligned.labels)
    return result if aligned.squeeze is None else result.to_dask()[aligned.squeeze]


def _fold_numbers(
    A: Any, B: Any, C: Any, options: ProductOptions
) -> tuple[Any, Any, Any, ProductOptions]:
    """Move the numbers that scale operands into α and β, so that their tiles keep their formats."""
    A, of_a = _split_number(A)
    B, of_b = _split_number(B)
    C, of_c = _split_number(C)
    if of_a == of_b == of_c == 1:
        return A, B, C, options
    options = options.checked()
    return A, B, C, replace(options, alpha=options.alpha * of_a * of_b, beta=options.beta * of_c)


def _split_number(x: Any) -> tuple[Any, float]:
    """Return `x` without the number that scales it, and that number, which is 1 if it has none."""
    if not isinstance(x, MixedArray) or not x._scales:
        return x, 1.0
    number = combine_numbers(x._scales)
    if number is None:
        return x, 1.0
    return MixedArray(x._tiles, x._labels), number


def plan(
    A: Any,
    B: Any,
    C: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    precision: Any = None,
    compute: Any = None,
    tol: float | None = None,
    atol: float | None = None,
    conversion: str = "receiver",
    device: str = "auto",
    grid: tuple[int, int] | None = None,
    seed: int = 0,
) -> Plan:
    """What `gemm` would do with these arguments.

    Nothing is computed, except that `tol` needs the operands measured. Without a cluster, `grid`
    is planned with a worker for each owner, and ``device="gpu"`` needs no GPU.

    Examples
    --------
    >>> A = mp.standard_normal((8192, 8192), chunks=1024, precision="float32")
    >>> p = mp.plan(A, A, grid=(2, 2))
    >>> p.flops, p.bytes_moved == 2 * A.nbytes
    ({'float32': 1099511627776, 'skipped': 0}, True)
    """
    options = ProductOptions(
        alpha=alpha,
        beta=beta,
        precision=precision,
        compute=compute,
        tol=tol,
        atol=atol,
        conversion=conversion,
        device=device,
        grid=grid,
        seed=seed,
    )
    B = align_for_product(A, B)
    if is_general(A, B, C, options):
        raise TypeError(
            "plan describes one product of real matrices, so it takes no stacks and no complex "
            "numbers; plan one member, or the real parts"
        )
    A, B, C, options = _fold_numbers(A, B, C, options)
    with progress.stage("Measuring the operands of a product"):
        aligned = align(A, B, C, options, pretend=True)
        return make_plan(aligned.problem, with_compressed_operands)


def mp_matmul(self: da.Array, other: Any, *args: Any, **options: Any) -> Any:
    """The mixed-precision product ``dask_gemm_mp.gemm(self, other, ...)``.

    Examples
    --------
    >>> import dask.array as da
    >>> da.ones((2, 300), chunks=100).mp_matmul(da.ones((300, 1)), tol=1e-6).compute()
    array([[300.],
           [300.]])
    """
    return gemm(self, other, *args, **options)


da.Array.mp_matmul = mp_matmul  # type: ignore[attr-defined]
