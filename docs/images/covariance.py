"""Draw covariance.png, the README's picture: python docs/images/covariance.py"""

from pathlib import Path

from matplotlib.figure import Figure

import dask_gemm_mp as mp

N, TILE, TOL = 4096, 128, 1e-9

K = mp.testing.covariance(N, "exponential", 0.03, chunks=TILE, tol=TOL)
matrices = {"K": K, "K·K": mp.gemm(K, K, tol=TOL).persist()}

figure = Figure((9.5, 5.8), layout="constrained")
for ax, (name, matrix) in zip(figure.subplots(1, 2), matrices.items(), strict=True):
    matrix.precision.plot(ax)
    ax.set_title(f"Tiles of {name}: {matrix.nbytes / (8 * N**2):.0%} of float64's bytes")
figure.suptitle(f"A {N}×{N} covariance matrix K, stored and squared with tol={TOL:g}")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130, bbox_inches="tight")
