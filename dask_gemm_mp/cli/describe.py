"""``dask-gemm-mp plan`` and ``dask-gemm-mp info``, which need no cluster."""

from __future__ import annotations

from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.array.creation import standard_normal
from dask_gemm_mp.array.matmul import plan as plan_product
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
        name = [] if opened.name is None else [("name", opened.name)]
        rows = [("path", opened.path), *name, ("kind", f"{opened.kind} of {opened.dtype.name}")]
    array = as_array(opened, chunks, tol=tol)
    shares = ", ".join(f"{share:.1%} {name}" for name, share in array.precision.shares.items())
    of_float64 = f" ({array.nbytes / (8 * array.size):.1%} of float64)" if array.size else ""
    return [
        *rows,
        ("shape", "{} x {}".format(*array.shape)),
        ("dtype", array.dtype.name),
        ("tiles", "{} x {}, of up to {} x {}".format(*array.numblocks, *array.chunksize)),
        ("precision", shares),
        *([("factors", factors)] if (factors := text.ranks(array.ranks)) else []),
        ("bytes", text.size(array.nbytes) + of_float64),
        *_drawing(array.precision, array.ranks),
    ]


def _drawing(precision: maps.PrecisionMap, ranks: NDArray[np.int64]) -> list[tuple[str, str]]:
    """The letter of each tile's format, or its rank, unless they are all the same letter."""
    if len(precision.shares) == 1 and (ranks < 0).all():
        return []
    steps = [-(-count // _LARGEST_DRAWING) for count in precision.shape]
    sample = np.s_[:: steps[0], :: steps[1]]
    codes, ranks = maps.codes_of(precision)[sample], ranks[sample]
    cells = np.where(ranks < 0, np.array([f.letter for f in FORMATS])[codes], ranks.astype(str))
    width = max(map(len, cells.flat), default=0)
    lines = [" ".join(cell.rjust(width) for cell in row) for row in cells]
    if max(steps) > 1:
        lines.append("(one tile of every {} x {})".format(*steps))
    return [("" if number else "map", line) for number, line in enumerate(lines)]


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
def plan(files: Any, size: int | None, shape: Any, chunks: int | None, **values: Any) -> None:
    """Print what a product would do, without a cluster.

    Give --size, --shape, or two files.
    """
    flags.check_arithmetic(values)
    transposes = values.pop("transpose_a"), values.pop("transpose_b")
    labels = flags.take_labels(values)
    if sum(map(bool, (files, size, shape))) != 1 or len(files) not in (0, 2):
        raise click.UsageError("give one of --size N, --shape M K N, or two files")
    if files:
        operands = InputFiles(files[0], files[1], None, *transposes, labels)
        click.echo(plan_product(*operands.arrays(chunks, **values), **values))
    elif values["tol"] or values["atol"] or any(transposes):
        raise click.UsageError("--tol and the transposes depend on the data, so give two files")
    else:  # This is the product that `bench` would run.
        sides, mix = shape or (size or 0,) * 3, values["precision"]
        a, b = (standard_normal(sides[n : n + 2], chunks, mix, seed=n) for n in (0, 1))
        click.echo(plan_product(a, b, seed=2, **values))


@click.command()
@click.argument("file")
@flags.labels
@flags.chunks
@click.option("--tol", type=flags.TOLERANCE, help="Show the smallest map with this error.")
def info(file: str, chunks: int | None, tol: float | None, **values: Any) -> None:
    """Describe the matrix in a store or file, and its precision map."""
    show(describe_file(file, chunks, tol, flags.take_labels(values)))
