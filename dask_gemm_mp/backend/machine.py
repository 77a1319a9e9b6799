"""What devices can do and how fast, as data, so that a GPU run can be planned on a laptop."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dask_gemm_mp.backend.methods import METHODS
from dask_gemm_mp.backend.methods.dense import stand_in
from dask_gemm_mp.tile.formats import (
    E4M3,
    E5M2,
    FLOAT32,
    FLOAT64,
    FORMATS,
    INT8,
    ZERO,
    Codes,
    parse_format,
)

#: The bytes of a worker process that holds no data.
_INTERPRETER_BYTES = 200 * 10**6
#: The protocols that take tiles from GPU to GPU without Dask's sockets.
DIRECT_PROTOCOLS = ("mpi", "ucx", "ucxx")
#: The bytes a second that a GPU worker is assumed to get over those, as from Frontier's cards.
_DIRECT_BANDWIDTH = 25e9
#: The bytes a second that Dask's TCP reaches between two processes.
_SOCKET_BANDWIDTH = 1.5e9
#: The Tflop/s in float32 that are assumed of an unknown card, as of an A100.
_SINGLE_PEAK = 19.5


@dataclass(frozen=True)
class Device:
    """A kind of processor."""

    name: str
    #: Each format that it multiplies in, with its rate over float64's.
    rates: tuple[tuple[str, float], ...]
    kind: str = "gpu"  #: "cpu" or "gpu".

    @classmethod
    def of(cls, name: str, rates: Mapping[str, float], kind: str = "gpu") -> Device:
        """Make a device from its rate in each format, in any one unit."""
        known = {parse_format(f, arithmetic=True): float(rate) for f, rate in rates.items()}
        usable = all(rate > 0 and fmt not in (E4M3, E5M2) for fmt, rate in known.items())
        if not usable or not {FLOAT32, FLOAT64} <= set(known):
            raise ValueError(
                "a device needs positive rates, for float64, float32 and any of tf32, float16, "
                f"bfloat16 and int8, not {dict(rates)}"
            )
        return cls(name, tuple((f.name, rate / known[FLOAT64]) for f, rate in known.items()), kind)

    def with_int8(self, rate: float | None) -> Device:
        """Give this device with integer units of that `rate`, or without any."""
        rates = [entry for entry in self.rates if entry[0] != INT8.name]
        if rate:
            rates.append((INT8.name, rate))
        return replace(self, rates=tuple(rates))

    @property
    def peak(self) -> float:
        """A GPU's flops in a second, in float64."""
        if self.name in _PEAKS:
            return 1e12 * _PEAKS[self.name]["float64"]
        return 1e12 * _SINGLE_PEAK / dict(self.rates)["float32"]

    @cached_property
    def runs_as(self) -> Codes:
        """For each format code, the code of the format that this device uses for it."""
        rates = dict(self.rates)
        used = [ZERO if fmt is ZERO else stand_in(fmt, rates) for fmt in FORMATS]
        return np.array([fmt.code for fmt in used], np.uint8)

    @cached_property
    def costs(self) -> NDArray[np.float64]:
        """For each method code, the time of a flop relative to float64; 0 if it does none here."""
        return np.nan_to_num([method.cost(dict(self.rates)) for method in METHODS], posinf=0)


#: The rate of a CPU's integer units varies too much to assume, so each worker times its own.
CPU = Device.of("cpu", {"float64": 1, "float32": 2}, kind="cpu")

#: Peak dense Tflop/s with matrix cores, as their makers state them. Choices go by their ratios.
#: CuPy passes no bfloat16 to AMD's library.
_PEAKS: dict[str, dict[str, float]] = {
    "a100": {
        "float64": 19.5,
        "float32": 19.5,
        "tf32": 156,
        "float16": 312,
        "bfloat16": 312,
        "int8": 624,
    },
    "h100": {
        "float64": 67,
        "float32": 67,
        "tf32": 495,
        "float16": 989,
        "bfloat16": 989,
        "int8": 1979,
    },
    "v100": {"float64": 7.8, "float32": 15.7, "float16": 125},
    "mi250": {"float64": 95.7, "float32": 95.7, "float16": 383},
    "mi300": {"float64": 163.4, "float32": 163.4, "float16": 1307},
}
GPUS = {name: Device.of(name, rates) for name, rates in _PEAKS.items()}
#: The words in a card's name that show which of these it is built like.
_NAMES = {
    "a100": "a100|a800|a30",
    "h100": "g?h[12]00|h800",
    "v100": "g?v100s?",
    "mi300": r"mi3\d\d[ax]?",
    "mi250": r"mi2\d\dx?",
}


def gpu_named(name: str, single_rate: float) -> Device:
    """Look up a card. For an unknown one, go by `single_rate`: its float32 rate over float64's."""
    for model, words in _NAMES.items():
        if re.search(rf"\b({words})\b", name.lower()):
            return GPUS[model]
    # Matrix cores are taken to gain what they do on an L40S.
    gains = {"float32": 1, "tf32": 2, "float16": 4, "bfloat16": 4}
    return Device.of("gpu", {"float64": 1} | {f: single_rate * n for f, n in gains.items()})


@dataclass(frozen=True)
class Machine:
    """The workers that a product is planned for."""

    workers: int = 1
    threads: int = 1  #: The threads of each worker.
    memory: int | None = None  #: The memory limit of the smallest worker, if known.
    device: Device = CPU
    protocol: str | None = None  #: What a live cluster's GPU workers send tiles over.

    @property
    def bandwidth(self) -> float:
        """The bytes that a GPU worker is assumed to receive in a second."""
        return _DIRECT_BANDWIDTH if self.protocol in DIRECT_PROTOCOLS else _SOCKET_BANDWIDTH

    def holds(self, nbytes: float) -> bool:
        """Whether the workers can keep `nbytes` between them, with as much again to spare."""
        return self.memory is None or nbytes <= self.workers * self.memory / 2

    @property
    def spare_memory(self) -> int | None:
        """What tasks can take, next to Python and its libraries, before Dask pauses a worker."""
        if self.memory is None:
            return None
        return int(max(0.8 * self.memory - _INTERPRETER_BYTES, 0.05 * self.memory))
