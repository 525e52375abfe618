"""Malformed handshakes and requests get the protocol's error or a closed connection, and other clients carry on."""

import contextlib
import random
import socket
import struct
from pathlib import Path

import nbd as libnbd
import pytest

from raw_client import ACK, GO, INVALID, TOO_BIG, UNKNOWN, UNSUP, Raw, request
from support import KIB, MIB, Server, nbd, paused_cluster, wait_for

SIZE = 64 * MIB


@pytest.fixture
def server(directory):
    nbd(*directory, "create", "disk", "--size", "64M")
    with Server("disk", *directory) as server:
        bystander = server.connect()
        bystander.pwrite(b"kept" * 128, SIZE - 512)
        yield server
        assert bystander.pread(512, SIZE - 512) == b"kept" * 128
        bystander.flush()


@pytest.mark.parametrize("code, data, expected", [
    (0, b"", UNSUP),
    (5, b"", UNSUP),
    (12345, b"anything", UNSUP),
    (3, b"x", INVALID),
    (8, b"x", INVALID),
    (7, b"", INVALID),
    (7, struct.pack(">IH", 2**32 - 1, 0), INVALID),
    (7, struct.pack(">IH", 0, 9), INVALID),
    (6, GO + b"x", INVALID),
    (7, struct.pack(">I5sH", 5, b"other", 0), UNKNOWN),
    (7, struct.pack(">I5000sH", 5000, b"", 0), TOO_BIG),
    (9, struct.pack(">II", 0, 2**32 - 1), INVALID),
    (10, struct.pack(">II", 0, 0), INVALID),
], ids=lambda value: len(value) if isinstance(value, bytes) else None)
def test_a_bad_option_is_answered_and_the_handshake_goes_on(server, code, data, expected):
    client = Raw(server)
    assert client.option(code, data) == expected
    client.transmit().send(request(3))
    assert client.reply() == (0, 1)


def test_what_cannot_be_followed_closes_the_connection(server):
    assert Raw(server, flags=4).is_closed()
    client = Raw(server)
    client.send(b"NOTANOPT" + bytes(8))
    assert client.is_closed()
    client = Raw(server)
    assert client.option(7, length=2**32 - 1) == TOO_BIG and client.is_closed()
    client = Raw(server)
    client.send_option(1, b"other")
    assert client.is_closed()
    client = Raw(server)
    assert client.option(2, b"ignored") == ACK and client.is_closed()
    client = Raw(server)
    assert [client.option(3) for _ in range(64)] == [ACK] * 64
    client.send_option(3)
    assert client.is_closed()
    client = Raw(server).transmit()
    client.send(bytes(28))
    assert client.is_closed()


def test_a_silent_client_is_dropped(server):
    assert Raw(server).is_closed()


def test_connections_are_limited(server):
    clients = [Raw(server).transmit() for _ in range(63)]
    with pytest.raises(libnbd.Error):
        server.connect()
    wait_for(lambda: "refusing a client" in server.log())
    clients[0].send(request(2))
    assert clients[0].is_closed()
    assert server.connect().get_size() == SIZE


@pytest.mark.ceph16
def test_clients_that_hang_up_in_a_stall_keep_no_slot_and_bounded_memory(name):
    nbd("create", name, "--size", "64M")
    with Server(name, "--cache-size", "8M") as server:
        client = server.connect()
        client.pwrite(b"cached" * MIB, 0, libnbd.CMD_FLAG_FUA)
        client.pread(6, 0)
        with paused_cluster(server):
            for number in range(100):
                Raw(server).hang_up_after(request(0, MIB + number * 8 * KIB, 512))
            assert server.connect().pread(6, 0) == b"cached"
            for number in range(1500):
                Raw(server).hang_up_after(request(0, MIB + number % 50 * 64 * KIB, 16 * KIB) * 20)
            late = Raw(server).transmit()
            late.send(request(0, length=6))
            wait_for(lambda: "clients that have hung up" in server.log())
            assert len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())) < 300
        assert late.reply() == (0, 1) and late.receive(6) == b"cached"
        clients = [server.connect() for _ in range(60)]
        assert {client.pread(6, 0) == b"cached" for client in clients} == {True}
        assert "refusing" not in server.log() and server.peak_memory() < (8 + 48) * MIB


def test_writes_of_clients_that_have_hung_up_never_land_on_later_ones(name):
    nbd("create", name, "--size", "64M")
    with Server(name, "--cache-size", "1M") as server:
        with paused_cluster(server):
            # The first are started, and the rest wait for memory.
            for number in range(100):
                Raw(server).hang_up_after(request(1, number * 512, 512, flags=1) + b"o" * 512)
            last = Raw(server).transmit()
            last.send(request(1, length=100 * 512, flags=1) + b"n" * 100 * 512)
            wait_for(lambda: "clients that have hung up" in server.log())
        assert last.reply() == (0, 1)
    with Server(name) as server:
        assert server.connect().pread(100 * 512, 0) == b"n" * 100 * 512


@pytest.mark.parametrize("flags", [0, libnbd.HANDSHAKE_FLAG_NO_ZEROES])
def test_export_name_serves_old_clients(server, flags):
    client = libnbd.NBD()
    client.set_handshake_flags(flags)
    client.connect_uri(server.uri)
    assert client.get_protocol() == "newstyle" and client.pread(4, SIZE - 4) == b"kept"


@pytest.mark.parametrize("structured", [True, False])
def test_bad_requests_get_the_protocols_errors(server, structured):
    client = server.connect(structured)
    for number, (expected, call) in enumerate([
        ("ENOSPC", lambda: client.pwrite(b"x" * 1024, SIZE - 512)),
        ("ENOSPC", lambda: client.pwrite(b"x" * 1024, 2**64 - 512)),
        ("ENOSPC", lambda: client.zero(1024, SIZE - 512)),
        ("EINVAL", lambda: client.pread(1024, SIZE - 512)),
        ("EINVAL", lambda: client.trim(1024, SIZE - 512)),
        ("EINVAL", lambda: client.cache(1024, SIZE - 512)),
        ("EINVAL", lambda: client.block_status(1024, SIZE - 512, lambda *_: 0)),
        ("EINVAL", lambda: client.pread(0, 0)),
        ("EINVAL", lambda: client.pwrite(b"x" * 512, SIZE - 512, libnbd.CMD_FLAG_NO_HOLE)),
        ("EINVAL", lambda: client.pwrite(b"x" * 33 * MIB, 31 * MIB)),
        ("EOVERFLOW" if structured else "EINVAL", lambda: client.pread(33 * MIB, 0)),
        ("ENOTSUP", lambda: client.zero(512, SIZE - 512, libnbd.CMD_FLAG_NO_HOLE | libnbd.CMD_FLAG_FAST_ZERO)),
    ]):
        with pytest.raises(libnbd.Error) as refusal:
            call()
        assert refusal.value.errno.replace("EOPNOTSUPP", "ENOTSUP") == expected, number
        assert client.pread(4, SIZE - 4) == b"kept"


def test_requests_that_no_library_sends(server):
    client = Raw(server).transmit()
    for message in [request(99), request(7, length=512), request(3, offset=1), request(0, length=1, flags=1 << 15)]:
        client.send(message)
        assert client.reply() == (22, 1)


def test_read_only_refuses_changes(directory):
    nbd(*directory, "create", "disk", "--size", "1M")
    with Server("disk", *directory, "--read-only") as server:
        client = server.connect()
        for call in (lambda: client.pwrite(b"x" * MIB, 0), lambda: client.trim(512, 0), lambda: client.zero(512, 0)):
            with pytest.raises(libnbd.Error) as refusal:
                call()
            assert refusal.value.errno == "EPERM"
        assert client.pread(512, 0) == bytes(512)


def test_replies_come_out_of_order_and_disconnect_waits_for_them(server):
    client = Raw(server).transmit()
    client.send(request(1, length=512, flags=1, cookie=1) + b"x" * 512 + request(1, 4096, 512, cookie=2) + b"y" * 512
                + request(2))
    assert [client.reply(), client.reply()] == [(0, 2), (0, 1)] and client.is_closed()


def test_half_a_write_changes_nothing(server):
    client = Raw(server).transmit()
    client.send(request(1, SIZE - 512, 512) + b"x" * 511)
    client.socket.shutdown(socket.SHUT_WR)
    assert client.is_closed()


def test_a_client_that_has_only_finished_sending_is_served_beside_a_newer_one(directory):
    nbd(*directory, "create", "disk", "--size", "8M")
    with Server("disk", *directory, "--cache-size", "1M") as server:
        client, newer, length = Raw(server).transmit(), server.connect(), 4 * MIB + 512
        client.send(request(1, length=length, flags=1) + b"x" * length + request(0, length=length) + request(2))
        client.socket.shutdown(socket.SHUT_WR)
        assert [client.reply(), client.reply()] == [(0, 1)] * 2
        assert client.receive(length).count(b"x") == length and newer.pread(512, 4 * MIB) == b"x" * 512


def test_a_client_that_never_reads_costs_bounded_memory(server):
    client = Raw(server).transmit()
    client.send(request(0, length=4 * MIB) * 1000)
    assert server.connect().pread(SIZE // 2, 0) == bytes(SIZE // 2)
    assert server.peak_memory() < 300 * MIB


def test_seeded_garbage(server):
    rng = random.Random(5)
    for _ in range(300):
        script = bytearray(b"IHAVEOPT" + struct.pack(">II", 7, 6) + GO + request(1, length=8) + bytes(8)
                           + request(0, length=512) + request(6, length=512) + request(3))
        for _ in range(rng.randint(1, 4)):
            script[rng.randrange(len(script))] = rng.choice([0, 1, 0x80])
        client = Raw(server)
        with contextlib.suppress(ConnectionError):
            client.send(script)
            client.socket.shutdown(socket.SHUT_WR)
            client.receive()
        assert client.is_closed()
