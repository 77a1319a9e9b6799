"""Pairwise correlations with missing values, against pandas."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd

import dask_gemm_mp as mp
from benchmarks.harness import Figure, fastest, speed, venue

GROUP = "correlations"


def make_frame(observations: int = 2000, variables: int = 4000) -> pd.DataFrame:
    """Draw variables that share ten factors, with 5% of the values missing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(observations, 10)) @ rng.normal(size=(10, variables))
    x += rng.normal(100, 3, x.shape)
    x[rng.random(x.shape) < 0.05] = np.nan
    return pd.DataFrame(x)


def pairwise(repeat: int) -> Iterator[Figure]:
    """From a DataFrame in the client to a NumPy array there. pandas has one thread."""
    frame = make_frame()
    results = []

    def by_pandas() -> np.ndarray:
        results.append(frame.corr().to_numpy())
        return results[0]

    def ours() -> np.ndarray:
        return mp.corrcoef(frame, rowvar=False, missing="pairwise").compute()

    def error_of(result: np.ndarray) -> float:
        return float(np.linalg.norm(result - results[0]) / np.linalg.norm(results[0]))

    peer = fastest(by_pandas, error_of, repeat)
    with venue("mp.cluster"):
        timing = fastest(ours, error_of, repeat)
    yield speed(GROUP, "pairwise, 4000 variables, against DataFrame.corr", timing, peer, 20)
