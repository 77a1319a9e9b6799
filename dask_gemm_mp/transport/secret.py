"""The secret that a user's clusters and clients share, in a file that nobody else can read."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import dask

SETTING = "gemm-mp.secret-file"
_DEFAULT_FILE = "~/.local/state/dask-gemm-mp/secret"
_LEAST_BYTES = 32

#: The secret that this process holds for each file.
_held: dict[Path, bytes] = {}


def locate() -> Path:
    """Return the path of the secret's file."""
    return Path(os.path.expanduser(dask.config.get(SETTING, None) or _DEFAULT_FILE))


def get() -> bytes:
    """Return the secret. The file is read only once, so a running cluster does not need it."""
    secret = _held.get(locate())
    return load() if secret is None else secret


def hold(secret: bytes) -> None:
    """Use this secret in place of the file's, as the ranks of a job need not share a home."""
    _held[locate()] = secret


def load() -> bytes:
    """Read the secret from its file, which is made if it is missing, and hold it."""
    path = locate()
    if not os.path.exists(path):
        # Another process may have been first, or the home directory may be read-only.
        with suppress(OSError):
            _create(path)
    if os.path.exists(path) or dask.config.get(SETTING, None):
        secret = _read(path)
    else:
        # No file could be made. This key is random, and the workers that we start inherit it.
        secret = bytes(multiprocessing.current_process().authkey)
    hold(secret)
    return secret


def is_private(status: os.stat_result) -> bool:
    """Whether a file belongs to this user and is closed to others. Windows has no modes."""
    if sys.platform == "win32":
        return True
    is_ours = status.st_uid == os.geteuid()
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return is_ours and not is_open_to_others


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        draft.write(secrets.token_hex(_LEAST_BYTES) + "\n")
        draft.flush()
        os.fsync(draft.fileno())
        # The file appears whole, and a link never replaces a secret that is in use.
        os.link(draft.name, path)


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        secret = file.read().strip()
    if not is_private(status):
        raise ValueError(
            f"other users have access to the secret in {path}; delete the file to get a new "
            "secret, or name a file of your own with mode 600 in DASK_GEMM_MP__SECRET_FILE"
        )
    if len(secret) < _LEAST_BYTES:
        raise ValueError(
            f"the secret in {path} has fewer than {_LEAST_BYTES} bytes; "
            "delete the file to get a new secret"
        )
    return secret
