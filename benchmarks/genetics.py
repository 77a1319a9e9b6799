"""The steps of the genotypes notebook beside plink2, each from its own files on two cores."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import zarr
from threadpoolctl import threadpool_limits

import dask_gemm_mp as mp
from benchmarks.harness import WORKERS, Figure, Timing, speed, take_turns, venue
from benchmarks.int8 import described

GROUP = "genetics"
SAMPLES, VARIANTS = 4096, 16_384
CHUNKS = 1024, 4096
POPULATIONS, DRIFT, MISSING = 3, 0.05, 0.02
TOL = 1e-3
#: Kinship halves with each degree. This lies midway between the second and the third, in ratio.
SECOND_DEGREE = 2**-3.5


def simulate(samples: int, variants: int) -> np.ndarray:
    """Allele counts, with -1 for a missing call.

    Of each 64 samples, the last two are half-siblings, whose parents are the first three.
    """
    rng = np.random.default_rng(0)
    ancestral = rng.uniform(0.1, 0.9, variants)
    shape = (1 - DRIFT) / DRIFT
    frequencies = rng.beta(shape * ancestral, shape * (1 - ancestral), (POPULATIONS, variants))
    calls = np.empty((samples, variants), np.int8)
    for number, start in enumerate(range(0, samples, 64)):
        alleles = rng.random((64, 2, variants), np.float32) < frequencies[number % POPULATIONS]
        for child, parents in ((62, (0, 1)), (63, (0, 2))):
            for side, parent in enumerate(parents):
                alleles[child, side] = np.where(rng.random(variants) < 0.5, *alleles[parent])
        missing = rng.random((64, variants), np.float32) < MISSING
        calls[start : start + 64] = np.where(missing, -1, alleles.sum(1, np.int8))
    return calls


def write_plink(stem: Path, calls: np.ndarray) -> None:
    """Write a .bed with its .fam and .bim. The number of samples is a multiple of four."""
    samples, variants = calls.shape
    codes = np.array([3, 2, 0, 1], np.uint8)[calls]
    packed = codes[::4] | codes[1::4] << 2 | codes[2::4] << 4 | codes[3::4] << 6
    stem.with_suffix(".bed").write_bytes(bytes.fromhex("6c1b01") + packed.T.tobytes())
    stem.with_suffix(".fam").write_text("".join(f"0 s{i} 0 0 0 -9\n" for i in range(samples)))
    stem.with_suffix(".bim").write_text("".join(f"1 v{j} 0 {j + 1} G A\n" for j in range(variants)))


def standardize(calls: da.Array) -> mp.MixedArray:
    """(g − 2p) / √(2p(1 − p)) for each variant's frequency p, and 0 for a missing call."""
    total, count = dask.compute(da.maximum(calls, 0).sum(0, "i4"), (calls >= 0).sum(0, "i4"))
    mean = (total / count).astype(np.float32)
    scale = 1 / np.sqrt(mean * (1 - mean / 2))
    return mp.asarray((calls - mean) * scale * (calls >= 0)).persist()


def relate(calls: da.Array, standardized: mp.MixedArray) -> np.ndarray:
    called = mp.asarray(calls >= 0)
    sums, counts = dask.compute(mp.gemm(standardized, standardized.T, tol=TOL), called @ called.T)
    return sums / counts


def find_components(relationship: np.ndarray) -> np.ndarray:
    with threadpool_limits(WORKERS):
        _, vectors = scipy.sparse.linalg.eigsh(relationship, POPULATIONS - 1)
    return vectors


def estimate_kinship(calls: da.Array) -> np.ndarray:
    """The KING-robust estimate, from three exact products."""
    called = mp.asarray(calls >= 0)
    centred = mp.asarray((calls - 1) * (calls >= 0))
    products = called @ called.T, mp.asarray(calls == 1) @ called.T, centred @ centred.T
    both, heterozygous, agreement = dask.compute(*products)
    distance = 2 * (both - agreement) - heterozygous - heterozygous.T
    return 0.5 - distance / (4 * np.minimum(heterozygous, heterozygous.T))


def find_relatives(standardized: mp.MixedArray, components: np.ndarray) -> Any:
    """The pairs of the second degree or closer, once the components are projected out."""
    components = components.astype(np.float32)
    residuals = mp.gemm(components, components.T @ standardized, standardized, alpha=-1, beta=1)
    return mp.pairs(residuals, metric="cosine", above=2 * SECOND_DEGREE)


class Cohort:
    """The same calls in Zarr and in PLINK's files. Each race's error is against plink2's result."""

    def __init__(self, folder: Path, samples: int = SAMPLES, variants: int = VARIANTS) -> None:
        calls = simulate(samples, variants)
        self.stem = folder / "cohort"
        self.samples = samples
        write_plink(self.stem, calls)
        zarr.create_array(folder / "cohort.zarr", data=calls, chunks=CHUNKS)
        self._zarr = str(folder / "cohort.zarr")

    def read_calls(self) -> da.Array:
        return da.from_zarr(self._zarr).persist()

    def race(self, ours: Callable[[], Any], options: str, repeat: int) -> tuple[Any, list[Timing]]:
        files = ["--bfile", str(self.stem), "--out", str(self.stem)]
        command = [
            "plink2",
            *files,
            "--threads",
            str(WORKERS),
            "--memory",
            "2000",
            *options.split(),
        ]

        def run_plink2() -> None:
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

        timings, (result, _) = take_turns([ours, run_plink2], repeat)
        return result, timings

    def read_square(self, suffix: str) -> np.ndarray:
        return np.fromfile(self.stem.with_suffix(suffix)).reshape(self.samples, self.samples)

    def race_relationship(self, repeat: int) -> Figure:
        def ours() -> np.ndarray:
            calls = self.read_calls()
            return relate(calls, standardize(calls))

        result, timings = self.race(ours, "--make-rel square bin", repeat)
        error = _measure_error(result, self.read_square(".rel.bin"))
        return _make_figure("relationship matrix against --make-rel", timings, error)

    def race_kinship(self, repeat: int) -> Figure:
        result, timings = self.race(
            lambda: estimate_kinship(self.read_calls()), "--make-king square bin", repeat
        )
        error = _measure_error(result, self.read_square(".king.bin"))
        return _make_figure("KING kinship against --make-king", timings, error)

    def race_whole(self, repeat: int) -> Figure:
        """The error is the sine of the largest angle between the two spans of components."""

        def ours() -> tuple[np.ndarray, Any]:
            calls = self.read_calls()
            standardized = standardize(calls)
            components = find_components(relate(calls, standardized))
            return components, find_relatives(standardized, components)

        options = f"--pca {POPULATIONS - 1} --make-king-table --king-table-filter {SECOND_DEGREE}"
        (components, relatives), timings = self.race(ours, options, repeat)
        vectors = np.loadtxt(self.stem.with_suffix(".eigenvec"), usecols=range(1 - POPULATIONS, 0))
        error = np.sin(scipy.linalg.subspace_angles(components, vectors).max())
        table = np.loadtxt(self.stem.with_suffix(".kin0"), str, ndmin=2)
        theirs = {frozenset(cell for cell in line if cell.startswith("s")) for line in table}
        found = {frozenset((f"s{i}", f"s{j}")) for i, j in zip(*relatives.nonzero(), strict=True)}
        figure = _make_figure("components and relatives against --pca and KING", timings, error)
        figure.detail |= {"pairs": len(found), "pairs that only one found": len(found ^ theirs)}
        return figure


def _measure_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


def _make_figure(name: str, timings: list[Timing], error: float) -> Figure:
    ours, peer = timings
    ours.error = float(error)
    return described(speed(GROUP, name, ours, peer))


def against_plink2(repeat: int) -> Iterator[Figure]:
    """Our cluster is running already. Our results end in memory, and plink2's in files.

    Debian's plink2 needs the package libopenblas0 too. On the reference BLAS it is far slower.
    """
    if shutil.which("plink2") is None:
        print("genetics: skipped, as plink2 is not on PATH")
        return
    with tempfile.TemporaryDirectory() as folder, venue("mp.cluster"):
        cohort = Cohort(Path(folder))
        yield cohort.race_relationship(repeat)
        yield cohort.race_kinship(repeat)
        yield cohort.race_whole(repeat)
