"""Products on the integer units: exact ones of integers, and floats in slices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks import products
from benchmarks.harness import WORKERS, Figure, held, normal_pair, numpy_product, race, speed, venue
from dask_gemm_mp.backend.cpu import int8

GROUP = "int8"
N = 8192


def target(with_vnni: float, with_avx2: float) -> float:
    """Choose the target for this CPU."""
    return with_vnni if "VNNI" in int8.describe() or "AMX" in int8.describe() else with_avx2


def described(figure: Figure) -> Figure:
    figure.detail["library"] = int8.describe()
    return figure


def mixes(repeat: int) -> Iterator[Figure]:
    """The paper's mixes. A slower BLAS hides more of their conversions."""
    return products.mixes("mp.cluster", N, 1024, target(0.95, 0.97), repeat)


def raw_gram(g: np.ndarray) -> Callable[[], np.ndarray]:
    """The library alone, on a thread for each worker. It makes one triangle, in strips of rows."""
    kernel = int8.kernel(int(g.max()))
    out = np.zeros((len(g), len(g)), np.int32)

    def strip(start: int) -> None:
        rows = slice(start, start + 256)
        kernel.gemm(g[rows], g[start:], out[rows, start:], False)

    def run() -> np.ndarray:
        with threadpool_limits(1), ThreadPoolExecutor(WORKERS) as pool:
            list(pool.map(strip, range(0, len(g), 256)))
        return out

    return run


def genotypes(repeat: int) -> Iterator[Figure]:
    """G·Gᵀ for 6144 samples of 24,576 variants. Float32 is exact here, and NumPy uses syrk."""
    g = np.random.default_rng(0).integers(0, 3, (6144, 24_576), np.int8)
    single = g.astype(np.float32)
    peer = numpy_product(single, single.T)
    exact = peer()
    raw = raw_gram(g)
    # The raw product leaves out whole strips below the diagonal.
    strips = np.arange(len(g)) // 256
    references = {"numpy": exact, "raw": exact * (strips[:, None] <= strips)}
    with venue("mp.cluster"):
        stored = held(mp.asarray(g))
        t = race({"numpy": peer, "raw": raw, "ours": lambda: stored @ stored.T}, repeat, references)
    name = "G·Gᵀ of genotypes against"
    yield described(speed(GROUP, f"{name} NumPy's float32", t["ours"], t["numpy"], target(3, 1.3)))
    yield described(speed(GROUP, f"{name} the library alone", t["ours"], t["raw"], 0.75))


def square(repeat: int) -> Iterator[Figure]:
    """Full-range int8, and normal data under two tolerances, against NumPy's float64."""
    whole = np.random.default_rng(0).integers(-128, 128, (2, N, N), np.int8)
    with venue("mp.cluster"):
        p, q = (held(mp.asarray(x)) for x in whole)
        t = race({"numpy": numpy_product(*whole.astype(float)), "ours": lambda: p @ q}, repeat)
        name = "full-range int8 against NumPy's float64"
        yield described(speed(GROUP, name, t["ours"], t["numpy"], target(6, 2)))

        a, b = normal_pair((N, N), 1024)
        contenders = {
            "numpy": numpy_product(a.compute(), b.compute()),
            "1e-3": lambda: mp.gemm(a, b, tol=1e-3),
            "0.1": lambda: mp.gemm(a, b, tol=0.1),
        }
        t = race(contenders, repeat)
    for tol, at_least in (("1e-3", target(2.3, 1.9)), ("0.1", target(5, 2))):
        name = f"normal data at tol {tol} against NumPy's float64"
        yield described(speed(GROUP, name, t[tol], t["numpy"], at_least))
