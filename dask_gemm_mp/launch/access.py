"""Keeping other users out of a cluster: its protocol, and the folder that its servers work in."""

from __future__ import annotations

import os
import sys
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import dask

from dask_gemm_mp.transport import auth_comm, mpi_comm, secret

#: These protocols check their peers, or have none outside the process.
_CLOSED_PROTOCOLS = (auth_comm.SCHEME, mpi_comm.SCHEME, "tls", "wss", "inproc")
#: With any of these, dask-cuda takes UCX.
_UCX_FLAGS = ("enable_tcp_over_ucx", "enable_infiniband", "enable_nvlink")


def choose_protocol(asked: str | None, extra: Mapping[str, Any]) -> str:
    """Choose the protocol to use in place of `asked`, given the keywords that go to Dask.

    TCP always gets the challenge. TLS needs none, as Dask then demands a peer's certificate.
    """
    auth_comm.register()
    protocol = (asked or _infer_protocol(extra)).removesuffix("://")
    if protocol == "tcp":
        return auth_comm.SCHEME
    if protocol not in _CLOSED_PROTOCOLS:
        warnings.warn(
            f"the protocol {protocol!r} cannot ask for the cluster's secret, so anyone who "
            "reaches its ports can run code as you",
            stacklevel=2,
        )
    return protocol


def _infer_protocol(extra: Mapping[str, Any]) -> str:
    """The protocol that Dask would take for worker processes."""
    scheme, separator, _ = str(extra.get("host")).partition("://")
    if separator:
        return scheme
    if any(extra.get(flag) for flag in _UCX_FLAGS):
        return "ucx"
    security = extra.get("security")
    # Dask takes a Security object, a bool, or None for what its configuration says.
    if security is None:
        encrypts = dask.config.get("distributed.comm.require-encryption")
    else:
        encrypts = getattr(security, "require_encryption", security)
    return "tls" if encrypts else "tcp"


def make_scratch_folder() -> str:
    """Make a folder for Dask's working files that no other user controls, and return it.

    Dask's own is shared by all users of a machine, and whoever made it can replace a worker's
    folder, from which modules are imported and spilled tiles are unpickled. Ours keeps its name,
    so that Dask can clear away what a killed worker has left.
    """
    if sys.platform == "win32":
        return tempfile.gettempdir()  # Each user has their own.
    folder = os.path.join(tempfile.gettempdir(), f"dask-gemm-mp-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    if secret.is_private(os.lstat(folder)):
        return folder
    return tempfile.mkdtemp(prefix="dask-gemm-mp-")
