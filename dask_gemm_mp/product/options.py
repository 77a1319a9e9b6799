"""The options of a product, and the checks that they must pass."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from dask_gemm_mp.tile.devices import scalar
from dask_gemm_mp.tile.formats import Format, parse_format
from dask_gemm_mp.tile.placement import Grid, check_grid


@dataclass(frozen=True)
class ProductOptions:
    """The keyword arguments of `gemm`."""

    alpha: Any = 1.0  #: A float once checked, as is `beta`.
    beta: Any = 1.0
    precision: object = None
    compute: Format | str | None = None
    tol: float | None = None
    atol: float | None = None
    conversion: str = "receiver"
    device: str = "auto"
    grid: Grid | None = None
    seed: int = 0

    @property
    def has_tolerance(self) -> bool:
        return bool(self.tol or self.atol)

    def checked(self) -> ProductOptions:
        """Return these options in their normal forms, or raise an error that names a bad one."""
        if self.conversion not in ("receiver", "sender"):
            raise ValueError(f"conversion must be 'receiver' or 'sender', not {self.conversion!r}")
        # Beside a tol, atol=0 means no atol, as in NumPy's `allclose`.
        atol = None if self.tol is not None and self.atol == 0 else self.atol
        options = replace(
            self,
            alpha=_check_real("alpha", self.alpha),
            beta=_check_real("beta", self.beta),
            compute=_check_compute(self.compute),
            tol=check_tol(self.tol, precision=self.precision, compute=self.compute),
            atol=check_tol(atol, "atol", precision=self.precision, compute=self.compute),
            grid=None if self.grid is None else check_grid(self.grid),
        )
        finite = math.isfinite(options.alpha) and math.isfinite(options.beta)
        if options.has_tolerance and not finite:
            raise ValueError(
                f"with tol, alpha and beta must be finite, not {options.alpha} and {options.beta}"
            )
        return options


def _check_real(name: str, value: Any) -> float:
    value = scalar(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _check_compute(compute: Any) -> Format | str | None:
    if compute is None or isinstance(compute, Format):
        return compute
    if isinstance(compute, str) and compute.lower() in ("output", "operands"):
        return compute.lower()
    try:
        return parse_format(compute, arithmetic=True)
    except ValueError as error:
        raise ValueError(
            f"compute must be 'output', 'operands', 'tf32' or a format: {error}"
        ) from None


def check_tol(tol: Any, name: str = "tol", /, **others: object) -> float | None:
    """Return `tol` as a float. `others` are the options that cannot go with it."""
    if tol is None:
        return None
    if isinstance(tol, bool) or not isinstance(tol, numbers.Real) or not 0 < float(tol) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, not {tol!r}")
    for other, value in others.items():
        if value is not None:
            raise ValueError(
                f"{name} chooses the formats, so it cannot go with {other}=; give only one"
            )
    return float(tol)
