"""`Matrix`: what planners know of a matrix, without its graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dask_gemm_mp.tile.placement import Layout
from dask_gemm_mp.tile.table import TileTable


@dataclass(frozen=True, eq=False)
class Matrix:
    """The part of a `LazyMatrix` that needs no Dask. Its table and layout are as users see it."""

    name: str  #: The name of its blocks in the graph, which its transpose shares.
    table: TileTable
    layout: Layout
    dtype: np.dtype[Any]
    #: Whether the blocks in the graph are those of its transpose.
    transposed: bool

    @property
    def has_recipe(self) -> bool:
        """Whether any task can make its tiles anew, without fetching them."""
        return False

    @property
    def made_alone(self) -> bool:
        """Whether it has a recipe that needs no other task, and so can run at any time."""
        return False

    @property
    def has_scales(self) -> bool:
        """Whether its rows or columns are scaled by the tasks that read its blocks."""
        return False

    def remake_in(self, layout: Layout) -> Self:
        """Return this matrix in other blocks, which its recipe makes as cheaply as its own."""
        return replace(self, layout=layout)
