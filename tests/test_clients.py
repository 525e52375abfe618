"""Other people's NBD clients against `nbd serve`."""

import json
import random
import stat

import nbd as libnbd
import pytest

from support import GIB, KIB, MIB, Server, allocation, error_of, nbd, run

SIZE = 48 * MIB


@pytest.fixture
def server(store, name):
    nbd(*store, "create", name, "--size", "48M")
    with Server(name, *store, "--cache-size", "8M") as server:
        yield server


@pytest.fixture
def sparse_file(tmp_path):
    with open(tmp_path / "source", "wb") as file:
        file.truncate(SIZE)
        for offset, length in [(0, 9 * MIB), (21 * MIB + 77, 3000), (SIZE - MIB, MIB)]:
            file.seek(offset)
            file.write(random.Random(offset).randbytes(length))
    return tmp_path / "source"


def test_nbdinfo(server, name):
    assert stat.S_IMODE(server.socket.stat().st_mode) == 0o600
    report = json.loads(run("nbdinfo", "--json", "--list", server.uri))
    [export] = report["exports"]
    assert (report["protocol"], report["structured"]) == ("newstyle-fixed", True)
    expected = {
        "export-name": f"rbd/{name}", "export-size": SIZE, "contexts": ["base:allocation"], "is_read_only": False,
        "block_size_minimum": 1, "block_size_preferred": 4096, "block_size_maximum": 32 * MIB,
        **{f"can_{ability}": True for ability in "cache df fast_zero flush fua multi_conn trim zero".split()},
    }
    assert {key: export[key] for key in expected} == expected


def test_dirty_data_is_no_hole(server):
    client = server.connect()
    assert allocation(client, 0, SIZE) == [(0, SIZE, True)]
    client.pwrite(b"x" * 4 * KIB, 9 * MIB)
    assert allocation(client, 9 * MIB, 4 * KIB) == [(9 * MIB, 4 * KIB, False)]
    client.flush()
    runs = json.loads(run("nbdinfo", "--json", "--map", server.uri))
    assert [(run["offset"], run["type"]) for run in runs] == [(0, 3), (8 * MIB, 0), (9 * MIB + 4 * KIB, 3)]
    found = []
    client.block_status(SIZE, 0, lambda _context, _offset, entries, _error: found.extend(entries),
                        libnbd.CMD_FLAG_REQ_ONE)
    assert found == [8 * MIB, 3]


@pytest.mark.ceph16
def test_reads_of_holes_come_as_holes(server):
    client, chunks = server.connect(), []
    client.pwrite(b"x" * 4 * KIB, MIB)

    def collect(data, offset, kind, _error):
        chunks.append((offset, len(data), kind))

    expected = bytes(MIB) + b"x" * 4 * KIB + bytes(MIB - 4 * KIB)
    assert client.pread_structured(2 * MIB, 0, collect, libnbd.CMD_FLAG_DF) == expected
    assert client.pread_structured(MIB, MIB // 2, collect) == expected[MIB // 2:][:MIB]
    data, hole = libnbd.READ_DATA, libnbd.READ_HOLE
    assert chunks == [(0, 2 * MIB, data), (MIB // 2, MIB // 2, hole), (MIB, 4 * KIB, data),
                      (MIB + 4 * KIB, MIB // 2 - 4 * KIB, hole)]


def test_extended_headers_take_requests_past_4_gib(store, name):
    nbd(*store, "create", name, "--size", "20G")
    with Server(name, *store) as server:
        client, runs = server.connect(), []
        assert client.get_extended_headers_negotiated()
        for offset in (0, 7 * GIB, 19 * GIB):
            client.pwrite(b"x" * 512, offset)
        client.zero(9 * GIB, 0)
        client.flush()
        client.block_status_64(20 * GIB, 0, lambda _context, _offset, entries, _error: runs.extend(entries),
                               libnbd.CMD_FLAG_REQ_ONE)
        [(length, state)] = runs
        assert state == 3 and length <= 19 * GIB and (length == 19 * GIB or "--store" in store)
        assert [client.pread(1, offset) for offset in (0, 7 * GIB, 19 * GIB)] == [b"\0", b"\0", b"x"]
        assert error_of(lambda: client.trim(20 * GIB, 1)) == "EINVAL"


@pytest.mark.ceph16
def test_nbdcopy(server, sparse_file, tmp_path):
    server.connect().pwrite(b"old" * MIB, 30 * MIB)
    run("nbdcopy", "--connections=4", "--threads=4", "--flush", sparse_file, server.uri)
    run("nbdcopy", server.uri, tmp_path / "copy")
    run("cmp", sparse_file, tmp_path / "copy")


def test_qemu_img(server, sparse_file, tmp_path):
    server.connect().pwrite(b"old" * MIB, 30 * MIB)
    run("qemu-img", "convert", "-n", "-W", "-f", "raw", "-O", "raw", sparse_file, server.uri)
    run("qemu-img", "compare", "-f", "raw", "-F", "raw", sparse_file, server.uri)
    run("qemu-img", "convert", "-f", "raw", "-O", "raw", server.uri, tmp_path / "copy")
    run("cmp", sparse_file, tmp_path / "copy")


@pytest.mark.parametrize("job", ["rw=randwrite bsrange=512-128k fsync=64", "rw=randrw bs=4k", "rw=write bs=1m"])
def test_fio_verifies(server, job):
    report = run("fio", "--output-format=json", "--name=job", "--ioengine=nbd", f"--uri={server.uri}", "--iodepth=32",
                 "--verify=crc32c", "--verify_state_save=0", *(f"--{option}" for option in job.split()))
    [result] = json.loads(report[report.index("{"):])["jobs"]
    assert result["error"] == 0 and result["read"]["io_bytes"] >= result["write"]["io_bytes"] > SIZE // 3


def test_the_largest_requests_pass_through_a_small_cache(server):
    client, data = server.connect(), random.Random(1).randbytes(32 * MIB)
    client.pwrite(data, 512)
    assert client.pread(len(data), 512) == data


@pytest.mark.ceph16
def test_flushed_and_fua_writes_outlive_the_server_and_sigterm_flushes(store, name):
    nbd(*store, "create", name, "--size", "48M")
    with Server(name, *store) as server:
        server.connect().pwrite(b"a" * 512, 0)
    assert not server.socket.exists()
    with Server(name, *store) as server:
        writer, flusher = server.connect(), server.connect()
        writer.pwrite(b"b" * 512, 8 * MIB)
        flusher.flush()
        writer.pwrite(b"c" * 512, 16 * MIB, libnbd.CMD_FLAG_FUA)
        server.kill()
    with Server(name, *store, "--read-only") as server:
        client = server.connect()
        assert b"".join(client.pread(1, offset * MIB) for offset in (0, 8, 16)) == b"abc"


def test_tcp(directory):
    nbd(*directory, "create", "disk", "--size", "1M")
    with Server("disk", *directory, "--listen", "127.0.0.1:0") as server:
        assert run("nbdinfo", "--size", f"{server.uri}/rbd/disk") == f"{MIB}\n"
    assert "--allow-remote" in nbd(*directory, "serve", "disk", "--listen", "0.0.0.0:0", status=1)


def test_a_socket_path_is_taken_over_only_from_a_dead_server(directory, tmp_path):
    for image in ("one", "two"):
        nbd(*directory, "create", image, "--size", "1M")
    (tmp_path / "file").write_text("precious")
    assert "not a socket" in nbd(*directory, "serve", "one", "--socket", tmp_path / "file", status=1)
    assert (tmp_path / "file").read_text() == "precious"
    with Server("one", *directory) as server:
        assert "another server" in nbd(*directory, "serve", "two", "--socket", server.socket, status=1)
        server.kill()
        run("timeout", "--preserve-status", "1", *server.process.args)


@pytest.mark.parametrize("structured, flags", [(True, 0), (True, libnbd.CMD_FLAG_DF), (False, 0)])
def test_requests_too_large_for_a_small_cache_come_back_whole(server, structured, flags):
    client, data = libnbd.NBD(), random.Random(3).randbytes(32 * MIB)
    client.set_request_structured_replies(structured)
    client.connect_uri(server.uri)
    client.pwrite(data, 3 * MIB + 7, libnbd.CMD_FLAG_FUA)
    spans = [(3 * MIB + 7, 32 * MIB), (4 * MIB, 512), (4 * MIB, 8 * MIB), (8 * MIB - 1, 4 * MIB + 2), (5 * MIB, 1)]
    buffers = [libnbd.Buffer(length) for _, length in spans]
    chunks = []
    cookies = [client.aio_pread_structured(buffer, offset, lambda *_: chunks.append(1), flags=flags)
               for buffer, (offset, _) in zip(buffers, spans)]
    while client.aio_in_flight():
        client.poll(-1)
    assert all(client.aio_command_completed(cookie) for cookie in cookies)
    assert (len(chunks) > len(spans)) == (structured and not flags)
    for buffer, (offset, length) in zip(buffers, spans):
        assert (buffer.to_bytearray() == data[offset - 3 * MIB - 7:][:length]) is True
    assert server.peak_memory() < (8 + 48) * MIB


def test_a_long_read_that_fails_midway_leaves_the_connection_usable(directory):
    nbd(*directory, "create", "disk", "--size", "16M")
    with Server("disk", *directory, "--cache-size", "1M") as server:
        client = server.connect()
        client.pwrite(b"x" * 16 * MIB, 0, libnbd.CMD_FLAG_FUA)
    third = sorted(directory[1].rglob("rbd_data.*"))[2]
    third.unlink()
    third.mkdir()
    with Server("disk", *directory, "--cache-size", "1M") as server:
        client = server.connect()
        with pytest.raises(libnbd.Error) as failure:
            client.pread(16 * MIB, 0)
        assert failure.value.errno == "EIO" and client.pread(8 * MIB, 0).count(b"x") == 8 * MIB
