"""A cluster serves only those who hold its secret. All peers here are ours, on loopback."""

import asyncio
import os
import pickle
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
import pytest
from click.testing import CliRunner
from distributed import Client, futures_of
from distributed.comm import CommClosedError, connect, get_address_host_port, listen
from distributed.comm.core import FatalCommClosedError
from distributed.comm.tcp import TCPConnector
from distributed.protocol.serialize import ToPickle

import dask_gemm_mp as mp
from dask_gemm_mp.backend.panels import Panel
from dask_gemm_mp.cli import main
from dask_gemm_mp.launch import access, http_guard
from dask_gemm_mp.runtime.panel_server import OPERATION
from dask_gemm_mp.tile.formats import FLOAT64
from dask_gemm_mp.transport import auth_comm, secret

ROLES = ("scheduler", "worker", "nanny")
NOBODY = 65534
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can act as another user"
)


class Marker:
    """Unpickling this makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o700, True)


def plain(address):
    return "tcp://" + address.partition("://")[2]


def request(port, path, method="GET", **headers):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(method, path, headers=headers)
    status = connection.getresponse().status
    connection.close()
    return status


class TestOneCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def ours(cls):
        with mp.cluster(1, threads_per_worker=1, dashboard_address="127.0.0.1:0") as client:
            yield client

    @pytest.fixture
    def addresses(self, ours):
        ((worker, info),) = ours.scheduler_info()["workers"].items()
        return {"scheduler": ours.scheduler.address, "worker": worker, "nanny": info["nanny"]}

    @pytest.fixture
    def http_ports(self, ours):
        (worker,) = ours.scheduler_info()["workers"].values()
        return ours.scheduler_info()["services"]["dashboard"], worker["services"]["dashboard"]

    def test_a_plain_client_is_refused(self, ours):
        with pytest.raises(CommClosedError):
            Client(plain(ours.scheduler.address), set_as_default=False)
        assert ours.submit(abs, -1).result() == 1

    @pytest.mark.parametrize("role", ROLES)
    def test_only_a_peer_with_the_secret_has_its_message_unpickled(self, addresses, role, tmp_path):
        async def send(connector, name):
            comm = await connector.connect(addresses[role].partition("://")[2])
            try:
                await comm.write({"pickle-protocol": 4, "compression": None})
                await comm.write({"op": "echo", "data": ToPickle(Marker(tmp_path / name))})
                await comm.read()
                await comm.read()
            finally:
                comm.abort()

        with pytest.raises(CommClosedError):
            asyncio.run(send(TCPConnector(), "stranger"))
        asyncio.run(send(auth_comm.AuthConnector(), "owner"))
        assert os.listdir(tmp_path) == ["owner"]

    def test_only_a_peer_with_the_secret_is_served_a_panel(self, ours, addresses):
        matrix = mp.eye(4, 4).persist()
        [block] = futures_of(matrix)
        panel = Panel(block.result().region, np.full((1, 1), FLOAT64.code, np.uint8))

        async def ask(connector):
            comm = await connector.connect(addresses["worker"].partition("://")[2])
            try:
                await comm.write({"pickle-protocol": 4, "compression": None})
                await comm.write({"op": OPERATION, "request": pickle.dumps(([block.key], panel))})
                await comm.read()
                return await comm.read()
            finally:
                comm.abort()

        with pytest.raises(CommClosedError):
            asyncio.run(ask(TCPConnector()))
        answer = asyncio.run(ask(auth_comm.AuthConnector()))
        assert (answer["panel"].values((0, 0), float) == np.eye(4)).all()

    @pytest.mark.parametrize("role", ROLES)
    def test_a_wrong_proof_gets_no_proof_and_no_handshake(self, addresses, role):
        with socket.create_connection(get_address_host_port(addresses[role]), 20) as peer:
            peer.sendall(auth_comm._GREETING + bytes(64))
            answer = peer.makefile("rb").read()
        assert answer[32:] == bytes(32)

    def test_a_proof_holds_only_for_the_port_that_it_was_made_for(self, ours):
        async def pipe(reader, writer):
            while data := await reader.read(1024):
                writer.write(data)
            writer.close()

        async def forward(reader, writer):
            target = get_address_host_port(ours.scheduler.address)
            far_reader, far_writer = await asyncio.open_connection(*target)
            await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer))

        async def connect_through_another_port():
            async with await asyncio.start_server(forward, "127.0.0.1", 0) as relay:
                await connect(f"tcp-auth://127.0.0.1:{relay.sockets[0].getsockname()[1]}")

        with pytest.raises(FatalCommClosedError, match="forwarded"):
            asyncio.run(connect_through_another_port())

    def test_another_process_connects_by_the_address_alone(self, ours, tmp_path):
        script = """if True:
            import sys, dask, distributed
            with distributed.Client(sys.argv[1]) as client:
                print(client.submit(abs, -2).result())
            dask.config.set({"gemm-mp.secret-file": sys.argv[2]})
            distributed.Client(sys.argv[1])
        """
        command = [sys.executable, "-c", script, ours.scheduler.address, tmp_path / "other"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.stdout == "2\n", done.stderr
        assert f"does not share the secret in {tmp_path / 'other'}" in done.stderr

    def test_the_command_joins_by_the_address_alone(self, ours):
        line = f"bench --size 8 --mix 100D:0S --scheduler {ours.scheduler.address}"
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == 0, result.output
        assert ours.dashboard_link in result.output

    def test_the_owner_sees_the_dashboard_but_other_sites_do_not(self, http_ports):
        port, _ = http_ports
        assert request(port, "/gemm") == request(port, "/info/main/workers.html") == 200
        assert request(port, "/health", Origin=f"http://127.0.0.1:{port}") == 200
        assert request(port, "/status/ws", Origin="http://example.org") == 403
        assert request(port, "/health", Origin="null") == 403
        with dask.config.set({"distributed.dashboard.link": "https://example.org/{port}/status"}):
            assert request(port, "/health", Origin="https://example.org") == 200

    def test_no_page_makes_the_cluster_act(self, http_ports):
        port, worker_port = http_ports
        for path in ("/hardware", "/hardware/ws", f"/proxy/{worker_port}/127.0.0.1/health"):
            assert request(port, path) == 403
        assert request(port, "/api/v1/retire_workers", "POST") == 404

    @needs_root
    def test_another_user_sees_no_page(self, http_ports):
        script = f"""if True:
            import encodings.idna, http.client, os
            os.setuid({NOBODY})
            for port in {http_ports}:
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("GET", "/health")
                print(connection.getresponse().status)
        """
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == "403\n403\n"
        assert [request(port, "/health") for port in http_ports] == [200, 200]

    def test_no_other_user_reaches_the_folders_that_modules_are_imported_from(self, ours):
        (nanny,) = ours.cluster.workers.values()
        for folder in (ours.cluster.scheduler.local_directory, nanny.worker_dir):
            assert Path(folder).is_relative_to(access.make_scratch_folder())
        assert stat.S_IMODE(os.stat(access.make_scratch_folder()).st_mode) == 0o700


def test_a_client_refuses_a_server_without_the_secret(monkeypatch):
    async def accept_anyone(stream):
        await stream.read_bytes(len(auth_comm._GREETING) + 32)
        await stream.write(bytes(32))
        await stream.write(await stream.read_bytes(32))  # The client's own proof.
        return True

    async def meet():
        async with listen("tcp-auth://127.0.0.1:0", lambda comm: comm.close()) as listener:
            await connect(listener.contact_address)

    auth_comm.register()
    monkeypatch.setattr(auth_comm, "_challenge_client", accept_anyone)
    with pytest.raises(FatalCommClosedError, match="does not share the secret"):
        asyncio.run(meet())


def test_a_dashboard_that_cannot_tell_its_visitors_apart_is_read_only(monkeypatch):
    monkeypatch.setattr(http_guard, "_SOCKETS_HAVE_OWNERS", False)
    with (
        dask.config.set({"distributed.scheduler.http.routes": ["distributed.http.scheduler.api"]}),
        mp.cluster(1, processes=False, dashboard_address=None) as client,
    ):
        port = client.scheduler_info()["services"]["dashboard"]
        assert request(port, "/api/v1/get_workers") == 200
        assert request(port, "/api/v1/retire_workers", "POST") == 403


@pytest.mark.parametrize(
    ("asked", "extra", "protocol"),
    [
        (None, {}, "tcp-auth"),
        ("tcp://", {}, "tcp-auth"),
        (None, {"host": "tcp://127.0.0.1"}, "tcp-auth"),
        (None, {"security": SimpleNamespace(require_encryption=False)}, "tcp-auth"),
        (None, {"security": SimpleNamespace(require_encryption=True)}, "tls"),
        (None, {"security": True}, "tls"),
    ],
)
def test_no_way_of_asking_for_tcp_leaves_it_open(asked, extra, protocol):
    assert access.choose_protocol(asked, extra) == protocol


@pytest.mark.parametrize(("asked", "extra"), [("ucx", {}), (None, {"enable_nvlink": True})])
def test_asking_for_an_open_protocol_is_warned_of(asked, extra):
    with pytest.warns(UserWarning, match="cannot ask for the cluster's secret"):
        assert access.choose_protocol(asked, extra) == "ucx"


@pytest.fixture
def secret_file(tmp_path):
    with dask.config.set({secret.SETTING: str(tmp_path / "state" / "secret")}):
        yield secret.locate()


def test_those_who_make_the_secret_at_once_get_the_same_private_one(secret_file):
    barrier = threading.Barrier(8)

    def load(_):
        barrier.wait()
        return secret.load()

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(load, range(8))) == {secret_file.read_bytes().strip()}
    assert list(secret_file.parent.iterdir()) == [secret_file]
    assert stat.S_IMODE(secret_file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.chmod(0o640), "other users have access"),
        (lambda file: file.write_text("\n"), "fewer than 32 bytes"),
        pytest.param(lambda file: os.chown(file, NOBODY, -1), "other users", marks=needs_root),
    ],
)
def test_no_cluster_starts_on_a_secret_that_is_none(secret_file, spoil, message):
    secret.load()
    spoil(secret_file)
    with pytest.raises(ValueError, match=message), mp.cluster(1):
        pytest.fail("the block ran")


def test_a_cluster_without_a_home_still_has_a_secret(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file"))
    with mp.cluster(1, threads_per_worker=1, dashboard_address=None) as client:
        assert list(client.run(secret.get).values()) == [secret.get()]
        assert len(secret.get()) == 32


def test_a_scratch_folder_that_others_can_write_to_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    usual = access.make_scratch_folder()
    assert access.make_scratch_folder() == usual
    os.chmod(usual, 0o777)
    other = access.make_scratch_folder()
    assert other != usual
    assert stat.S_IMODE(os.stat(other).st_mode) == 0o700
