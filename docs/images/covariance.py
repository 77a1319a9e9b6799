"""Draw covariance.png, the README's picture: python docs/images/covariance.py"""

from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import dask_gemm_mp as mp
from dask_gemm_mp.display import legend

N, TILE, TOL = 4096, 128, 1e-9

K = mp.testing.covariance(N, "exponential", 0.03, chunks=TILE, tol=TOL)
plan = mp.plan(K, K, tol=TOL, grid=(2, 2))

figure = Figure((9.5, 5.8), layout="constrained")
axes = figure.subplot_mosaic([["map", "formats"], ["map", "loads"]], gridspec_kw={"hspace": 0.08})

# A precision map has no ranks, so it is painted over in the colours of K's HTML repr.
shades = legend.shades(K._matrix.table.codes, K.ranks)
labels, colours = list(legend.COLOURS), to_rgba_array(list(legend.COLOURS.values()))
K.precision.plot(axes["map"]).images[0].set_data(colours[shades])
axes["map"].legend(
    handles=[
        Patch(color=colours[shade], label=f"{labels[shade]}: {count / shades.size:.1%}")
        for shade, count in zip(*np.unique(shades, return_counts=True), strict=True)
    ],
    loc="upper center",
    bbox_to_anchor=(0.5, -0.12),
    ncols=3,
    frameon=False,
    fontsize="small",
    handlelength=1,
    columnspacing=1,
)
axes["map"].set_title(f"Tiles of K: {K.nbytes / (8 * N**2):.0%} of float64's bytes")

plan.plot([axes["formats"], axes["loads"]])
axes["formats"].set_title("Flops of K·K, against a dense product")
figure.suptitle(f"A {N}×{N} covariance matrix K, stored and squared with tol={TOL:g}")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=130, bbox_inches="tight")
