"""Tuning knobs, which live in `dask.config` under ``gemm-mp``."""

from __future__ import annotations

from typing import Any

import dask.config

DEFAULTS = {
    # The number of rounds of panels that an update may hold.
    "look-ahead": 2,
    # The side, in entries, that a block of tiles aims for on a CPU.
    "block-side": 2048,
    # Whether a product under `tol` looks for a symmetric result.
    "find-symmetry": True,
    # The rates by which `tol` chooses formats on a GPU.
    "gpu-model": "auto",
    # The rate of int8 products over float64's. With "auto" the workers time it; 0 is for none.
    "int8-rate": "auto",
    # The seconds before a blocking call shows its progress. None turns that off.
    "progress-after": 3,
}
dask.config.update_defaults({"gemm-mp": DEFAULTS})


def setting(name: str) -> Any:
    return dask.config.get(f"gemm-mp.{name}", DEFAULTS[name])


def count_setting(name: str) -> int:
    """Return a setting that must be a positive integer."""
    value = setting(name)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"the setting gemm-mp.{name} must be a positive integer, not {value!r}")
    return value
