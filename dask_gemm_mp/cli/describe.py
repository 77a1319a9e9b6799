"""``dask-gemm-mp plan`` and ``dask-gemm-mp info``, which need no cluster."""

from __future__ import annotations

import math
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.array.matmul import plan as plan_product
from dask_gemm_mp.array.mixed import MixedArray
from dask_gemm_mp.cli import flags
from dask_gemm_mp.cli.input_files import InputFiles
from dask_gemm_mp.cli.printing import show
from dask_gemm_mp.display import text
from dask_gemm_mp.storage.load import as_array, open_any
from dask_gemm_mp.storage.readers import Labels
from dask_gemm_mp.storage.store import Store
from dask_gemm_mp.tile import maps
from dask_gemm_mp.tile.formats import FORMATS

#: Maps with more tiles than this along an axis are drawn from a sample.
_LARGEST_DRAWING = 32


def describe_file(
    path: str, chunks: int | None = None, tol: float | None = None, labels: Labels | None = None
) -> list[tuple[str, str]]:
    """Labels and values that describe a file, and the matrix that `load` makes of it."""
    opened = open_any(path, labels=labels)
    if isinstance(opened, Store):
        opened.generation.check_complete(opened.manifest)
        rows = [("path", opened.generation.store.path), ("kind", "dask_gemm_mp store")]
    else:
        rows = [("path", opened.path)]
        if opened.name is not None:
            rows.append(("name", opened.name))
        rows.append(("kind", f"{opened.kind} of {opened.dtype.name}"))
    return rows + _describe_matrix(as_array(opened, chunks, tol=tol))


def _describe_matrix(array: MixedArray) -> list[tuple[str, str]]:
    shares = ", ".join(f"{share:.1%} {name}" for name, share in array.precision.shares.items())
    rows = [
        ("shape", "{} x {}".format(*array.shape)),
        ("dtype", array.dtype.name),
        ("tiles", "{} x {}, of up to {} x {}".format(*array.numblocks, *array.chunksize)),
        ("precision", shares),
    ]
    if factors := text.ranks(array.ranks):
        rows.append(("factors", factors))
    size = text.size(array.nbytes)
    if array.size:
        size += f" ({array.nbytes / (8 * array.size):.1%} of float64)"
    rows.append(("bytes", size))
    return rows + _draw_map(array.precision, array.ranks)


def _draw_map(precision: maps.PrecisionMap, ranks: NDArray[np.int64]) -> list[tuple[str, str]]:
    """Lines with the letter of each dense tile's format, and the rank of each other tile.

    There are none if all tiles would have the same letter.
    """
    if len(precision.shares) == 1 and (ranks < 0).all():
        return []
    row_step, column_step = (math.ceil(tiles / _LARGEST_DRAWING) for tiles in precision.shape)
    codes = maps.codes_of(precision)[::row_step, ::column_step]
    ranks = ranks[::row_step, ::column_step]
    letters = np.array([fmt.letter for fmt in FORMATS])
    cells = np.where(ranks < 0, letters[codes], ranks.astype(str))
    width = max(map(len, cells.flat), default=0)
    lines = [" ".join(cell.rjust(width) for cell in row) for row in cells]
    if row_step > 1 or column_step > 1:
        lines.append(f"(one tile of every {row_step} x {column_step})")
    return [("map" if number == 0 else "", line) for number, line in enumerate(lines)]


@click.command()
@click.argument("files", nargs=-1, metavar="[A B]")
@click.option("--size", type=flags.POSITIVE, metavar="N", help="For N x N matrices.")
@click.option(
    "--shape", type=flags.POSITIVE, nargs=3, metavar="M K N", help="For M x K times K x N."
)
@flags.transposes
@flags.labels
@flags.chunks
@flags.arithmetic
@click.option("--grid", type=flags.GRID, metavar="PxQ", help="The workers, such as 8x8.")
@flags.device
def plan(
    files: tuple[str, ...],
    size: int | None,
    shape: tuple[int, int, int] | None,
    chunks: int | None,
    transpose_a: bool,
    transpose_b: bool,
    **values: Any,
) -> None:
    """Print what a product would do, without a cluster.

    Give --size, --shape, or two files.
    """
    flags.check_arithmetic(values)
    labels = flags.take_labels(values)
    given = [source for source in (files, size, shape) if source]
    if len(given) != 1 or len(files) not in (0, 2):
        raise click.UsageError("give one of --size N, --shape M K N, or two files")
    if size is not None:
        shape = size, size, size

    if shape is None:
        operands = InputFiles(
            files[0], files[1], transpose_a=transpose_a, transpose_b=transpose_b, labels=labels
        )
        click.echo(plan_product(*operands.arrays(chunks, **values), **values))
        return
    if values["tol"] or values["atol"] or transpose_a or transpose_b:
        raise click.UsageError("--tol and the transposes depend on the data, so give two files")
    # The seeds are those of `bench`, so this is the product that it would run.
    m, k, n = shape
    a = standard_normal((m, k), chunks, values["precision"], seed=0)
    b = standard_normal((k, n), chunks, values["precision"], seed=1)
    click.echo(plan_product(a, b, seed=2, **values))


@click.command()
@click.argument("file")
@flags.labels
@flags.chunks
@click.option("--tol", type=flags.TOLERANCE, help="Show the smallest map with this error.")
def info(file: str, chunks: int | None, tol: float | None, **values: Any) -> None:
    """Describe the matrix in a store or file, and its precision map."""
    show(describe_file(file, chunks, tol, flags.take_labels(values)))
