"""Time products and Cholesky on one GPU beside CuPy's own, each with its error and its target.

At its peak this holds about eight float64 matrices: 16 GiB at the default size.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, NamedTuple

import click
import dask
import numpy as np

import dask_gemm_mp as mp
from dask_gemm_mp.tile import devices

MATMUL, POTRF = "cupy.matmul", "cupy.linalg.cholesky"
#: The products whose times make up the ideal of a mix, by the format that each runs in.
PURE = {"float64": "100D:0S", "float32": "0D:100S"}
MIXES = ("80D:20S", "50D:50S", "20D:80S")
#: By name, how the operands of a product are stored, and its options.
PRODUCTS: dict[str, tuple[str, dict[str, Any]]] = {
    **{mix: (mix, {"precision": mix}) for mix in (PURE["float64"], *MIXES, PURE["float32"])},
    "tf32": ("float32", {"compute": "tf32"}),
    "float16": ("float16", {"compute": "float16"}),
    "bfloat16": ("bfloat16", {"compute": "bfloat16"}),
    "float8_e4m3fn": ("float8_e4m3fn", {"compute": "float16"}),
    **{f"tol={tol}": ("float64", {"tol": float(tol)}) for tol in ("1e-8", "1e-5", "1e-2")},
}


class Contender(NamedTuple):
    """``prepare()`` returns the call to time. ``error`` takes what that call returns."""

    prepare: Callable[[], Callable[[], Any]]
    error: Callable[[Any], float]
    flops: float


@dataclass
class Row:
    """A contender's runs. `flops` is empty for CuPy's own routines."""

    error: float
    flops: dict[str, float]
    all_seconds: list[float] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return min(self.all_seconds)


class Target(NamedTuple):
    """How many times as fast as `against` a contender is, and should be."""

    name: str
    against: str
    ratio: float
    at_least: float | None
    error: float

    @property
    def met(self) -> bool | None:
        return None if self.at_least is None else self.ratio >= self.at_least


def contenders(size: int, chunks: int) -> Iterator[tuple[str, Contender]]:
    """Errors are estimated with random vectors, against the float64 operands."""
    cupy = devices.library("gpu")
    generator = cupy.random.default_rng(0)
    a, b, probes = (generator.standard_normal((size, width)) for width in (size, size, 16))
    # The eigenvalues of a + aᵀ lie within about 2.9·√n of zero.
    k = a + a.T
    k.reshape(-1)[:: size + 1] += 4 * math.sqrt(size) + 8
    x, abx, kx = probes.get(), (a @ (b @ probes)).get(), (k @ probes).get()

    # With whole numbers for probes too, an exact product shows an error of exactly zero.
    i, j = (cupy.clip(cupy.rint(64 * m), -128, 127).astype(np.int8) for m in (a, b))
    whole = cupy.rint(probes)
    w, ijw = whole.get(), (i.astype(float) @ (j.astype(float) @ whole)).get()

    def gemm_integers() -> Callable[[], Any]:
        A, B = (mp.asarray(m, chunks).persist() for m in (i, j))
        return lambda: (A @ B).persist()

    def gemm(stored: str, options: dict[str, Any]) -> Callable[[], Any]:
        A, B = (mp.asarray(m, chunks, stored, seed=n).persist() for n, m in enumerate((a, b)))
        return lambda: mp.gemm(A, B, **options).persist()

    def product(prepare: Callable[[], Any], probed: Callable[[Any], Any]) -> Contender:
        return Contender(prepare, lambda c: distance(probed(c), abx), 2 * size**3)

    def factor(prepare: Callable[[], Any], probed: Callable[[Any], Any]) -> Contender:
        return Contender(prepare, lambda f: distance(probed(f), kx), size**3 / 3)

    yield MATMUL, product(lambda: partial(cupy.matmul, a, b), lambda c: (c @ probes).get())
    for name, case in PRODUCTS.items():
        yield name, product(partial(gemm, *case), lambda C: C.matvec(x))
    yield "int8", Contender(gemm_integers, lambda C: distance(C.matvec(w), ijw), 2 * size**3)
    yield (
        POTRF,
        factor(lambda: partial(cupy.linalg.cholesky, k), lambda L: (L @ (L.T @ probes)).get()),
    )
    yield (
        "mp.linalg.cholesky",
        factor(
            lambda: partial(mp.linalg.cholesky, mp.asarray(k, chunks).persist()),
            lambda F: F.L.matvec(F.L.T.matvec(x)),
        ),
    )


def distance(found: Any, exact: Any) -> float:
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


def race(entered: Mapping[str, Contender], repeat: int) -> dict[str, Row]:
    """Run the contenders in turn, `repeat` times over, so that a card that heats up slows all.

    Only one contender's tiles are held at a time.
    """
    rows = {name: first_run(contender) for name, contender in entered.items()}
    for _ in range(repeat):
        for name, contender in entered.items():
            rows[name].all_seconds.append(seconds_of(contender.prepare()))
    return rows


def first_run(contender: Contender) -> Row:
    """This run compiles the kernels, so it is not timed."""
    run = contender.prepare()
    with mp.profile() as profile:
        result = run()
    return Row(contender.error(result), dict(profile.flops))


def seconds_of(run: Callable[[], Any]) -> float:
    devices.synchronize()
    start = time.perf_counter()
    run()
    devices.synchronize()
    return time.perf_counter() - start


def targets(rows: Mapping[str, Row]) -> list[Target]:
    def beside(name: str, peer: str, at_least: float | None) -> Target:
        ratio = rows[peer].seconds / rows[name].seconds
        return Target(name, peer, ratio, at_least, rows[name].error)

    def of_ideal(mix: str) -> Target:
        """The ideal is the mean of the pure products' times, weighted by the flops of `mix`."""
        flops = rows[mix].flops
        ideal = sum(n * rows[PURE[fmt]].seconds for fmt, n in flops.items()) / sum(flops.values())
        return Target(mix, "its ideal", ideal / rows[mix].seconds, 0.85, rows[mix].error)

    return [
        beside(PURE["float64"], MATMUL, 0.90),
        *map(of_ideal, MIXES),
        beside("int8", MATMUL, 10),
        beside("tol=1e-5", MATMUL, 3),
        beside("tol=1e-8", MATMUL, 1.3),
        beside("mp.linalg.cholesky", POTRF, None),
    ]


def report(size: int, chunks: int, repeat: int) -> dict[str, Any]:
    entered = dict(contenders(size, chunks))
    rows, runtime = race(entered, repeat), devices.library("gpu").cuda.runtime
    return {
        "gpu": runtime.getDeviceProperties(runtime.getDevice())["name"].decode(),
        "size": size,
        "chunks": chunks,
        "results": [
            {
                "name": name,
                "runs_in": "+".join(row.flops) or "float64",
                "seconds": row.seconds,
                "tflops": entered[name].flops / row.seconds / 1e12,
                **asdict(row),
            }
            for name, row in rows.items()
        ],
        "targets": [target._asdict() | {"met": target.met} for target in targets(rows)],
    }


def as_text(found: dict[str, Any]) -> str:
    result = "{name:<22}{seconds:>9.3f}{tflops:>9.1f}{error:>10.1e}  {runs_in}"
    target = "{name:<22}{against:<22}{ratio:>7.2f}{error:>10.1e}  "
    verdicts = {True: "{at_least:.2f}, met", False: "{at_least:.2f}, missed", None: "none"}
    return "\n".join(
        [
            "{gpu}, n={size}, tiles of {chunks}".format(**found),
            f"{'':<22}{'seconds':>9}{'Tflop/s':>9}{'error':>10}  runs in",
            *(result.format(**row) for row in found["results"]),
            f"\n{'':<22}{'against':<22}{'speed':>7}{'error':>10}  target",
            *((target + verdicts[row["met"]]).format(**row) for row in found["targets"]),
        ]
    )


@click.command(help=__doc__)
@click.option("--size", type=click.IntRange(1), default=16384, show_default=True)
@click.option("--chunks", type=click.IntRange(1), default=1024, show_default=True)
@click.option("--repeat", type=click.IntRange(1), default=5, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def main(size: int, chunks: int, repeat: int, as_json: bool) -> None:
    if not devices.gpu_available():
        raise click.ClickException("this benchmark needs a GPU and CuPy")
    # One thread, as a GPU worker has.
    with dask.config.set(scheduler="sync"):
        found = report(size, chunks, repeat)
    click.echo(json.dumps(found, indent=2) if as_json else as_text(found))


if __name__ == "__main__":
    main()
