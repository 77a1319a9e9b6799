"""Who may use the HTTP server of a scheduler or a worker, which preload this module.

A browser cannot answer the cluster's challenge. But Linux tells who owns the other end of a local
connection, so there a server on loopback answers only its owner. Any other server shows its pages
to all who reach it, and lets them change nothing.
"""

from __future__ import annotations

import ipaddress
import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dask
from tornado.httputil import HTTPServerRequest
from tornado.web import RequestHandler

#: Merely opening these runs benchmarks on every worker, or connects to a host of the visitor's
#: choice. A link on any web site could make the owner's browser do so.
_ACTIVE_PAGES = re.compile(r"/(hardware(/|$)|proxy/\d+/)")
#: Under WSL the browser's socket belongs to Windows.
_SOCKETS_HAVE_OWNERS = sys.platform == "linux" and "microsoft" not in platform.release().lower()
#: The state of an open connection in /proc/net/tcp.
_ESTABLISHED = "01"
_ROOT_UID = 0


class _Refusal(RequestHandler):
    def initialize(self, reason: str) -> None:
        self.reason = reason

    def prepare(self) -> None:
        self.set_status(403)
        self.set_header("Content-Type", "text/plain")
        self.finish(self.reason)


def dask_setup(server: Any) -> None:
    """Check each request to `server` before it is routed."""
    application = server.http_application
    route = application.find_handler
    is_local = _SOCKETS_HAVE_OWNERS and ipaddress.ip_address(server.http_server.address).is_loopback

    def find_handler(request: HTTPServerRequest, **kwargs: Any) -> Any:
        if reason := _find_objection(request, is_local):
            return application.get_handler_delegate(request, _Refusal, {"reason": reason})
        return route(request, **kwargs)

    application.find_handler = find_handler


def _find_objection(request: Any, is_local: bool) -> str | None:
    """Return why the request is refused, if it is. `is_local` says that its user can be known."""
    if _ACTIVE_PAGES.search(request.path):
        return "This page is turned off, because it makes the cluster act for its visitor."
    if _is_from_another_site(request):
        return "The dashboard does not answer other web sites."
    if is_local:
        # Root can read the secret anyway.
        if _find_peer_user(request.connection.stream.socket) not in (os.geteuid(), _ROOT_UID):
            return "The dashboard answers only the user who started the cluster."
    elif request.method not in ("GET", "HEAD"):
        return "The dashboard is read-only."
    return None


def _is_from_another_site(request: HTTPServerRequest) -> bool:
    """Dask by itself lets the scripts of any web site open the dashboard's WebSockets."""
    origin = request.headers.get("Origin")
    if origin is None or dask.config.get("distributed.dashboard.link").startswith(f"{origin}/"):
        return False
    return urlsplit(origin).netloc not in (request.host, request.headers.get("X-Forwarded-Host"))


def _find_peer_user(connection: socket.socket) -> int | None:
    """The user who holds the other end of a connection on loopback, if it is still open."""
    try:
        ends = [connection.getpeername(), connection.getsockname()]
    except OSError:
        return None
    # A socket of IPv6 can also connect to an address of IPv4.
    ends_as_ipv6 = [(f"::ffff:{host}", port) for host, port, *_ in ends if "." in host]
    wanted = [[_format_address(end) for end in pair] for pair in (ends, ends_as_ipv6)]
    for table in sorted(Path("/proc/net").glob("tcp*")):
        for line in table.read_text().splitlines():
            _, local, remote, state, _, _, _, uid, *_ = line.split()
            if state == _ESTABLISHED and [local, remote] in wanted:
                return int(uid)
    return None


def _format_address(address: tuple[Any, ...]) -> str:
    """A host and port as in /proc/net/tcp, which prints words of 32 bits in the machine's order."""
    host, port = address[:2]
    words = memoryview(ipaddress.ip_address(host).packed).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
