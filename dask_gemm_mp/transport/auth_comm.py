"""Dask's comm backend ``tcp-auth://``: TCP, once both ends have proved that they hold the secret.

The proof is the challenge of `multiprocessing.connection`, an HMAC of random bytes, in both
directions:

    client → server   greeting, client's nonce
    server → client   server's nonce
    client → server   HMAC(secret, "client", both nonces, server's host and port)
    server → client   HMAC(secret, "server", both nonces, server's host and port), or zeros

Until then, each end reads only these fixed numbers of bytes, and decodes nothing. A proof includes
its author's role, so that it cannot be sent back to that author. It includes the server's address,
so that someone who takes over a closed port cannot pass the proof on to a live one. After the
challenge the stream is Dask's own, so tiles lose no bandwidth.

Dask finds the backend by an entry point, so a client need not import this package.
"""

from __future__ import annotations

import hmac
import secrets
from typing import Any

import dask
from distributed.comm import CommClosedError, get_address_host, registry
from distributed.comm.core import FatalCommClosedError
from distributed.comm.tcp import TCP, TCPBackend, TCPConnector, TCPListener
from distributed.utils import get_ip
from tornado.iostream import IOStream, StreamClosedError

from dask_gemm_mp.transport import secret

SCHEME = "tcp-auth"
_GREETING = b"gemm-mp1"
#: The length of a nonce, and of a proof.
_TOKEN_BYTES = 32


def register() -> None:
    """Let this process use ``tcp-auth://`` addresses, even if the package is not installed."""
    registry.backends[SCHEME] = AuthBackend()


def _prove(role: bytes, nonces: bytes, server: tuple[Any, ...]) -> bytes:
    host, port = server[:2]
    return hmac.digest(secret.get(), role + nonces + f"{host}:{port}".encode(), "sha256")


async def _challenge_server(stream: IOStream) -> bool:
    """Prove that we hold the secret, and return whether the server does."""
    server = stream.socket.getpeername()
    nonce = secrets.token_bytes(_TOKEN_BYTES)
    await stream.write(_GREETING + nonce)
    nonces = nonce + await stream.read_bytes(_TOKEN_BYTES)
    await stream.write(_prove(b"client", nonces, server))
    proof = await stream.read_bytes(_TOKEN_BYTES)
    return hmac.compare_digest(proof, _prove(b"server", nonces, server))


async def _challenge_client(stream: IOStream) -> bool:
    """Return whether the client holds the secret, and only if so prove that we do."""
    server = stream.socket.getsockname()
    if await stream.read_bytes(len(_GREETING)) != _GREETING:
        return False
    nonce = secrets.token_bytes(_TOKEN_BYTES)
    nonces = await stream.read_bytes(_TOKEN_BYTES) + nonce
    await stream.write(nonce)
    proof = await stream.read_bytes(_TOKEN_BYTES)
    is_right = hmac.compare_digest(proof, _prove(b"client", nonces, server))
    if is_right:
        await stream.write(_prove(b"server", nonces, server))
    else:
        await stream.write(bytes(_TOKEN_BYTES))
    return is_right


class AuthComm(TCP):
    """A stream that runs the challenge before its first message.

    That message is Dask's handshake, which has no time-out. The challenge cannot be part of
    connecting, because that has a time-out, which a worker that is busy for long would miss.
    """

    is_server = False
    _is_trusted = False

    async def read(self, deserializers: Any = None) -> Any:
        if not self._is_trusted:
            await self._authenticate()
        return await TCP.read(self, deserializers)

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> Any:
        if not self._is_trusted:
            await self._authenticate()
        return await TCP.write(self, msg, serializers, on_error)

    async def _authenticate(self) -> None:
        if self.stream is None or self.stream.closed():
            raise CommClosedError(f"in {self}: closed before the challenge")
        challenge = _challenge_client if self.is_server else _challenge_server
        try:
            self._is_trusted = await challenge(self.stream)
        except StreamClosedError as error:
            raise CommClosedError(f"in {self}: closed during the challenge") from error
        finally:
            if not self._is_trusted:
                self.abort()
        if not self._is_trusted:
            raise FatalCommClosedError(
                f"{self.peer_address} does not share the secret in {secret.locate()}, or is "
                "forwarded to another host or port; DASK_GEMM_MP__SECRET_FILE can name a copy "
                "of the cluster's file"
            )


class AuthConnector(TCPConnector):
    prefix = f"{SCHEME}://"
    comm_class = AuthComm


class AuthListener(TCPListener):
    prefix = f"{SCHEME}://"
    comm_class = AuthComm

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        TCPListener.__init__(self, *args, **kwargs)
        # A worker that listens on all interfaces must advertise the one that faces its scheduler.
        # Dask sees to that only for its own schemes.
        scheduler = dask.config.get("scheduler-address", None)
        if not self.ip and scheduler:
            self.default_host = get_ip(get_address_host(scheduler))

    async def on_connection(self, comm: Any, handshake_overrides: Any = None) -> None:
        comm.is_server = True
        await super().on_connection(comm, handshake_overrides)


class AuthBackend(TCPBackend):
    _connector_class = AuthConnector
    _listener_class = AuthListener
