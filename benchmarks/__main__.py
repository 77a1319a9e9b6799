"""Run the benchmarks, print each figure beside its target, and write tables, JSON and plots."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import click
from dask.array import PerformanceWarning

from benchmarks import (
    cholesky,
    correlations,
    covariance,
    earlier,
    factors,
    genetics,
    growth,
    int8,
    pairs,
    products,
    purification,
    regressor,
    rehearsal,
    report,
    stacks,
    transport,
    vectors,
)
from benchmarks.harness import Figure

_ON_BOTH_CLUSTERS = {
    "square": products.square,
    "narrow": products.narrow,
    "small-tiles": products.small_tiles,
    "tall": products.tall,
}
SUITES: dict[str, Callable[[int], Iterator[Figure]]] = {
    **{f"{name}-stock": partial(run, "stock") for name, run in _ON_BOTH_CLUSTERS.items()},
    **{f"{name}-tuned": partial(run, "mp.cluster") for name, run in _ON_BOTH_CLUSTERS.items()},
    "mixes-stock": partial(products.mixes, "stock", products.N, 1024, 0.93),
    "mixes": int8.mixes,
    "mixes-small-tiles": partial(products.mixes, "mp.cluster", 4096, 256, 0.80),
    "int8": int8.square,
    "genotypes": int8.genotypes,
    "correlations": correlations.pairwise,
    "pairs-above": pairs.above,
    "pairs-top": partial(pairs.top, 0.5),
    "pairs-top-unrelated": partial(pairs.top, 0.0),
    "pairs-memory": pairs.memory,
    "genetics": genetics.against_plink2,
    "float64": products.float64,
    "threads-or-workers": products.threads_or_workers,
    "threaded": products.threaded,
    "tile-sizes": products.tile_sizes,
    "vectors": vectors.matvec,
    "factors-stored": partial(factors.product, factors.N, 2, True, 6.0),
    "factors-dense": partial(factors.product, factors.N, 2, False, 4.0),
    "factors-3d": partial(factors.product, factors.N, 3, True, 2.0),
    "factors-large": partial(factors.product, factors.LARGE, 2, True, 30.0),
    "factors-points": factors.whole_job,
    "factors-symmetric": factors.symmetric,
    "factors-chain": factors.chain,
    "factors-result": factors.result_bytes,
    "factors-huge": factors.from_points,
    "factors-bytes": factors.stored_bytes,
    "factors-matvec": factors.matvec,
    "factors-afterwards": factors.small_results,
    "earlier": earlier.low_rank,
    "purification": purification.purification,
    "incompressible": factors.incompressible,
    "cholesky": cholesky.under_tol,
    "cholesky-dense": cholesky.dense,
    "likelihood": cholesky.likelihood,
    "regressor": partial(regressor.fit, 8192, 5.0),
    "regressor-small": partial(regressor.fit, 2000, 0.8),
    "regressor-memory": regressor.memory,
    "stacks": stacks.small_members,
    "complex": stacks.complex_product,
    "tolerances": covariance.tolerances,
    "plans": covariance.plans,
    "growth": growth.sizes,
    "scale": growth.paper_scale,
    "transport": transport.against_tcp,
    "rehearsal": rehearsal.efficiency,
}


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--repeat", default=2, show_default=True, help="Runs of each; the fastest counts.")
@click.option("--out", default="benchmarks/results", show_default=True, type=Path)
def main(suites: tuple[str, ...], repeat: int, out: Path) -> None:
    # dask.array's own product warns of its many chunks.
    warnings.simplefilter("ignore", PerformanceWarning)
    figures: list[Figure] = []
    for name in suites or SUITES:
        for figure in SUITES[name](repeat):
            click.echo(report.line(figure))
            figures.append(figure)
        report.write(figures, out)


if __name__ == "__main__":
    main()
