"""The two small decompositions of the range finder, by routes that suit their shapes.

LAPACK's own QR and SVD are level 2 at these sizes, and would take longer than the sampling does.
"""

from __future__ import annotations

import functools

import numpy as np
from scipy.linalg import blas, lapack

from dask_gemm_mp.tile.devices import Array, Floats, Mask, library_of, move

#: Cholesky QR loses orthogonality as the square of a condition number, which is kept within this.
_LARGEST_CONDITION = 100.0
#: This bounds that loss, with a margin.
_LOST_ORTHOGONALITY = 1e-11


def orthonormalize(rows: Array, negligible: float) -> tuple[Array, Floats]:
    """Factor rowsᵀ = Q·R, and give Qᵀ, and R's diagonal on the host.

    QᵀQ may differ from I by what changes a row by far less than `negligible`.
    """
    if type(rows) is np.ndarray and (found := _qr_through_lu(rows)):
        _, diagonal = found
        if _LOST_ORTHOGONALITY * abs(diagonal).max() <= negligible:
            return found
    q, r = library_of(rows).linalg.qr(rows.T)
    return q.T, move(r.diagonal(), "cpu")


def _qr_through_lu(rows: Floats) -> tuple[Floats, Floats] | None:
    """Factor rowsᵀ = L·U, and then L = Q·R by Cholesky; None if L is too ill-conditioned for that.

    However steeply the rows' singular values fall, pivoting leaves that fall in U. This is the
    LU-Cholesky QR of Terao, Ozaki and Ogita.
    """
    count = len(rows)
    lower, pivots, _ = lapack.dgetrf(rows.T)
    diagonal = lower.diagonal().copy()
    top = lower[:count]
    top *= _triangle(count, -1)
    np.fill_diagonal(top, 1)
    triangle, failed = lapack.dpotrf(lower.T @ lower, overwrite_a=True)
    diagonal *= triangle.diagonal()
    inverse, _ = lapack.dtrtri(triangle)
    if failed or not abs(triangle).max() * abs(inverse).max() <= _LARGEST_CONDITION:
        return None
    q = blas.dtrmm(1.0, inverse, lower, side=1, overwrite_b=True)
    return lapack.dlaswp(q, pivots, inc=-1, overwrite_a=True).T, diagonal


def find_sorting_rotation(gram: Floats) -> Floats:
    """Find an orthogonal Z that sorts the rows of Z·b by their norms, given `gram` = b·bᵀ.

    This is Stewart's QLP decomposition: b = L·P by pivoted Cholesky, and then L = Zᵀ·R. It cuts
    off nearly as well as an SVD does. The rows of b fall steeply already, and Cholesky keeps the
    digits of the small ones, which an eigensolver would lose.
    """
    lower, pivots, rank, _ = lapack.dpstrf(gram, tol=0.0, lower=True)
    lower *= _triangle(len(gram), 0)
    lower[:, rank:] = 0
    reflectors, scales, _, _ = lapack.dgeqrf(lower, overwrite_a=True)
    q, _, _ = lapack.dorgqr(reflectors, scales, overwrite_a=True)
    rotation = np.empty(q.shape)
    rotation[:, pivots - 1] = q.T
    return rotation


@functools.lru_cache(maxsize=256)
def _triangle(side: int, offset: int) -> Mask:
    """Mark the entries on and below a diagonal, in LAPACK's order."""
    return np.asfortranarray(np.tri(side, k=offset, dtype=bool))
