"""What a GPU says about itself, and the rates that plans assume for it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from dask.system import CPU_COUNT

from dask_gemm_mp.backend import cuda
from dask_gemm_mp.backend.machine import GPUS, Device, gpu_named
from dask_gemm_mp.backend.threads import cores
from dask_gemm_mp.settings import setting
from dask_gemm_mp.tile import devices


class Card(NamedTuple):
    """One GPU, as the process that uses it sees it."""

    name: str
    memory: int
    #: The formats that the card multiplies in.
    formats: tuple[str, ...]
    #: The card's rate in float32 divided by its rate in float64, without matrix cores.
    single_rate: float
    #: Workers on one host that have the same PCI bus id share the card.
    bus_id: str = ""
    #: The number of the host's cores that the process can use.
    host_cores: int = 1


def describe_current_card() -> Card:
    """Ask CuPy about the GPU that is current in this thread."""
    runtime = devices.library("gpu").cuda.runtime
    ordinal = runtime.getDevice()
    properties = runtime.getDeviceProperties(ordinal)
    formats = tuple(fmt.name for fmt in cuda.formats())
    name = properties["name"].decode()
    if runtime.is_hip:
        # HIP does not report the ratio. Only AMD's cards for data centres are fast in float64.
        single_rate = 2 if "instinct" in name.lower() else 32
    else:
        attribute = runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio
        single_rate = runtime.deviceGetAttribute(attribute, ordinal)
    return Card(
        name=name,
        memory=int(properties["totalGlobalMem"]),
        formats=formats,
        single_rate=single_rate,
        bus_id=runtime.deviceGetPCIBusId(ordinal),
        host_cores=min(CPU_COUNT, len(cores())),
    )


def model_cards(*cards: Card) -> Device:
    """Return the one set of rates by which work on all of `cards` is planned.

    The formats are those that the first card has, so that the plan names what will run.
    """
    first = cards[0]
    model = look_up_rates(first)
    rates = {name: rate for name, rate in model.rates if name in first.formats}
    return replace(model, rates=tuple(rates.items()))


def look_up_rates(card: Card | None) -> Device:
    """Return the rates that the settings give, or else those of `card`, or else an H100's."""
    model = setting("gpu-model")
    if isinstance(model, dict):
        return Device.of("gpu", model)
    if model == "auto":
        return gpu_named(card.name, card.single_rate) if card else GPUS["h100"]
    if model not in GPUS:
        raise ValueError(
            f"the setting gemm-mp.gpu-model must be 'auto', a dict of rates by format, or one of "
            f"{', '.join(GPUS)}; not {model!r}"
        )
    return GPUS[model]
