"""``dask-gemm-mp multiply``: a product from files to a file."""

from __future__ import annotations

import math
import os
import time
from contextlib import ExitStack
from typing import Any

import click

from dask_gemm_mp.array.matmul import gemm
from dask_gemm_mp.cli import connect, flags
from dask_gemm_mp.cli.input_files import InputFiles
from dask_gemm_mp.cli.printing import show, show_progress
from dask_gemm_mp.cli.result_file import ResultFile
from dask_gemm_mp.display import text
from dask_gemm_mp.storage.atomic import check_folder_of
from dask_gemm_mp.storage.fs import locate
from dask_gemm_mp.storage.manifest import is_store
from dask_gemm_mp.storage.npy_output import NpyOutput
from dask_gemm_mp.storage.save import StoreOutput
from dask_gemm_mp.testing import relative_error
from dask_gemm_mp.tile import maps

Output = NpyOutput | StoreOutput


def choose_output(path: str, overwrite: bool = False) -> Output:
    """The .npy file or store that `path` names. This raises if it may not be written."""
    location = locate(path, None)
    extension = os.path.splitext(location.path.rstrip("/"))[1].lower()
    output: Output
    if extension == ".zarr" or is_store(location):
        output = StoreOutput(location, overwrite, "--overwrite")
        if location.is_local and not location.exists():
            check_folder_of(location.path)
    elif extension == ".npy":
        output = NpyOutput(location, overwrite, "--overwrite")
    else:
        raise ValueError(f"cannot tell what to write to {path}; end its name in .npy or .zarr")
    output.check()
    return output


def multiply_files(
    operands: InputFiles,
    output: Output,
    name: str,
    chunks: int | None,
    report: ResultFile | None,
    **options: Any,
) -> list[tuple[str, str]]:
    """Write ``gemm(*operands, **options)`` to `output`, and return the lines to print about it."""
    scalars = {key: options[key] for key in ("alpha", "beta") if key in options}
    with ExitStack() as stack:
        with connect.record_report(report):
            start = time.perf_counter()
            result = gemm(*operands.arrays(chunks, **options), **options)
            written = stack.enter_context(output.stage(result, show_progress))
            seconds = time.perf_counter() - start
        # The error is measured before the output takes its place, as it may replace an input.
        error = relative_error(written, *operands.arrays(chunks), **scalars)
    stored = written if isinstance(output, StoreOutput) else result
    rows = [
        ("wrote", f"{name}: {result.shape[0]} x {result.shape[1]}, {result.dtype.name}"),
        ("precision", maps.describe(stored.precision)),
    ]
    if factors := text.ranks(stored.ranks):
        rows.append(("factors", factors))
    rows.append(("time", f"{seconds:.2f} s, with reading and writing"))
    rows.append(("rate", f"{2 * math.prod(operands.shape) / seconds / 1e9:.2f} Gflop/s"))
    if math.isnan(error):
        rows.append(("error", "not measurable, as there is NaN or inf"))
    else:
        rows.append(("error", f"{error:.1e} (relative, measured by probes)"))
    if report is not None:
        rows.append(("report", report.path))
    return rows


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("-o", "--output", required=True, metavar="FILE", help="A .npy file or .zarr store.")
@click.option("--overwrite", is_flag=True, help="Replace an existing output or report.")
@click.option("--c", metavar="FILE", help="A matrix to add.")
@click.option("--alpha", type=flags.NUMBER, default=1.0, help="The factor of AB. By default 1.")
@click.option("--beta", type=flags.NUMBER, help="The factor of C. By default 1.")
@flags.transposes
@flags.labels
@flags.chunks
@flags.arithmetic
@flags.cluster
@flags.report
def multiply(
    a: str,
    b: str,
    c: str | None,
    transpose_a: bool,
    transpose_b: bool,
    output: str,
    overwrite: bool,
    report: str | None,
    **values: Any,
) -> None:
    """Write alpha*A*B + beta*C to a file.

    A, B and C are stores, or Zarr, npy, npz, HDF5, NetCDF, MATLAB, safetensors, PLINK, Matrix
    Market or CSV files. FILE:NAME picks one matrix of several.
    """
    flags.check_arithmetic(values)
    flags.refuse_reuse("--report", report, output, a, b, c)
    if values["beta"] and c is None:
        raise click.UsageError("--beta is the factor of C, so it needs --c FILE")
    if values["beta"] is None:
        del values["beta"]
    cluster_flags = flags.take_cluster(values)
    labels = flags.take_labels(values)
    report_file = None if report is None else ResultFile(report, overwrite)

    def open_files() -> tuple[InputFiles, Output]:
        connect.check_report(report_file)
        target = choose_output(output, overwrite)
        operands = InputFiles(
            a, b, c, transpose_a=transpose_a, transpose_b=transpose_b, labels=labels
        )
        return operands, target

    with cluster_flags.prepare_and_connect(open_files) as (client, (operands, target)):
        show(connect.describe(client))
        rows = multiply_files(
            operands, target, name=output, report=report_file, device=cluster_flags.device, **values
        )
        show(rows)
