"""One server for several images or a pool, and one that a socket starts."""

import contextlib
import json
import os
import random
import socket
import subprocess
import uuid

import nbd as libnbd
import pytest

from support import (KIB, MIB, NBD, Server, block, error_of, evict, lock_holder, nbd, paused_cluster, rbd, rbd_json,
                     run, wait_for)


@pytest.fixture
def space(cluster):
    """A namespace with the images `a` and `b`."""
    rbd("namespace", "create", space := f"rbd/{uuid.uuid4().hex[:8]}")
    for image, size in [("a", "8M"), ("b", "16M")]:
        rbd("create", f"{space}/{image}", "--size", size)
    return space


def listed(server):
    exports = json.loads(run("nbdinfo", "--json", "--list", server.uri))["exports"]
    return {it["export-name"]: (it["export-size"] // MIB, it["is_read_only"]) for it in exports}


def watchers(spec):
    return rbd_json("status", spec)["watchers"]


def is_unknown(server, export):
    return error_of(lambda: server.connect(export=export)) == "ENOENT"


def test_several_specs_are_listed_and_nothing_else_is_reached(store, name):
    for suffix in "abc":
        nbd(*store, "create", name + suffix, "--size", "8M")
    with Server(f"{name}a", f"rbd/{name}b", *store) as server:
        assert listed(server) == {f"rbd/{name}a": (8, False), f"rbd/{name}b": (8, False)}
        assert all(is_unknown(server, export) for export in ["", f"{name}c", f"{name}a@s", f"other/{name}a", "../x"])
        clients = [server.connect(export=export) for export in (f"{name}a", f"rbd/{name}a", f"{name}b")]
        clients[0].pwrite(block(1), 0)
        assert [client.pread(4 * KIB, 0) for client in clients] == [block(1), block(1), block(0)]
    with Server(f"{name}a", *store) as server:
        assert server.connect().pread(4 * KIB, 0) == block(1)
    assert f"{name}d" in nbd(*store, "serve", f"{name}a", f"{name}d", "--socket", server.socket, status=1)


@pytest.mark.ceph16
def test_a_pool_is_read_only_and_follows_its_images(space, name):
    rbd("create", name, "--size", "1M")
    with Server("--pool", space, "--id", "user") as server:
        assert listed(server) == {f"{space}/a": (8, True), f"{space}/b": (16, True)}
        assert all(is_unknown(server, export) for export in ["", name, f"rbd/{name}", "a@none", "c"])
        old = server.connect(export="a")
        assert error_of(lambda: old.pwrite(b"x", 0)) == "EPERM" and not lock_holder(f"{space}/a")
        rbd("rename", f"{space}/a", f"{space}/c")
        rbd("rename", f"{space}/b", f"{space}/a")
        rbd("snap", "create", "--no-progress", f"{space}/a@s")
        sizes = [server.connect(export=export).get_size() // MIB for export in ("a", "a@s", "c")]
        assert (old.get_size() // MIB, sizes) == (8, [16, 16, 8])
    assert "cannot list" in nbd("serve", "--pool", "absent", "--socket", server.socket, status=1)


@pytest.mark.ceph16
def test_an_image_is_open_only_while_it_has_clients(space, state, open_image):
    with Server("--pool", space, "--writable") as server:
        assert not watchers(f"{space}/a")
        client = server.connect(export="a")
        client.pwrite(block(1), 0)
        assert watchers(f"{space}/a") and not watchers(f"{space}/b") and f"{space}/a" in nbd("stats")
        # It neither flushes nor says goodbye.
        del client
        wait_for(lambda: not watchers(f"{space}/a"))
        assert not lock_holder(f"{space}/a") and f"{space}/a" not in nbd("stats")
        with open_image(f"{space}/a") as image:
            assert image.read(0, 4 * KIB) == block(1)
            image.write(block(2), 0)
        assert server.connect(export="a").pread(4 * KIB, 0) == block(2)


def test_a_client_that_returns_while_its_writes_are_stored_reads_them(space):
    with Server("--pool", space, "--writable") as server:
        for number in range(1, 30):
            client = server.connect(export="a")
            assert client.pread(4 * KIB, 0) == block(number - 1)
            client.pwrite(block(number), 0)
            client.shutdown()


def test_writes_that_a_client_leaves_in_a_stall_are_stored_afterwards(space, open_image):
    with Server("--pool", space, "--writable", "--rados_osd_op_timeout", "2") as server:
        client = server.connect(export="a")
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        with paused_cluster(server, export="b"):
            client.pwrite(block(2), 0)
            client.shutdown()
            wait_for(lambda: "timed out" in server.log())
        wait_for(lambda: not watchers(f"{space}/a"))
        with open_image(f"{space}/a") as image:
            assert image.read(0, 4 * KIB) == block(2)


def test_a_client_can_come_back_to_writes_that_the_store_refuses(directory):
    nbd(*directory, "create", "disk", "--size", "8M")
    with Server("--pool", "rbd", "--writable", *directory) as server:
        with refused_writes(directory, server.connect(export="disk")):
            wait_for(lambda: "Is a directory" in server.log())
            assert server.connect(export="disk").pread(4 * KIB, 0) == block(2)
        server.connect(export="disk").flush()


@contextlib.contextmanager
def refused_writes(directory, client):
    """The client leaves `block(2)` behind, for an object that cannot be written within this block."""
    client.pwrite(block(1), 4 * MIB, libnbd.CMD_FLAG_FUA)
    [second] = directory[1].rglob("rbd_data.*")
    (first := second.with_name(second.name[:-1] + "0")).mkdir()
    client.pwrite(block(2), 0)
    client.shutdown()
    yield
    first.rmdir()


def test_an_image_that_has_lost_writes_takes_no_more_clients(space):
    with Server("--pool", space, "--writable", "--rbd_cache_max_dirty_age", "60", status=1) as server:
        client = server.connect(export="a")
        client.flush()
        client.pwrite(block(1), 0)
        evict(lock_holder(f"{space}/a")["address"])
        wait_for(lambda: "all I/O fails" in server.log())
        client.shutdown()
        wait_for(lambda: "did not reach the store" in server.log())
        assert is_unknown(server, "a")
        wait_for(lambda: "has lost writes" in server.log())
        assert server.connect(export="b").get_size() == 16 * MIB


def test_a_fence_with_nothing_dirty_ends_only_its_own_image(space):
    with Server("--pool", space, "--writable") as server:
        a, b = (server.connect(export=export) for export in "ab")
        for client in (a, b):
            client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        evict(lock_holder(f"{space}/a")["address"])
        wait_for(lambda: "all I/O fails" in server.log())
        assert error_of(lambda: a.pwrite(block(2), 0, libnbd.CMD_FLAG_FUA)) == "EIO"
        b.pwrite(block(2), 0, libnbd.CMD_FLAG_FUA)
        a.shutdown()
        a = server.connect(export="a")
        a.pwrite(block(3), 4 * KIB, libnbd.CMD_FLAG_FUA)
        assert a.pread(8 * KIB, 0) == block(1) + block(3)


def test_listing_many_images_again_and_again_leaks_nothing(space):
    for number in range(100):
        nbd("create", f"{space}/copy-{number}", "--size", "1M")
    with Server("--pool", space) as server:
        def usage():
            assert len(listed(server)) == 102
            wait_for(lambda: not watchers(f"{space}/copy-99"))
            threads, files = (len(os.listdir(f"/proc/{server.process.pid}/{kind}")) for kind in ("task", "fd"))
            return threads, files, server.memory("RssAnon") // MIB

        first, _, _, last = (usage() for _ in range(4))
        assert all(after <= before + slack for before, after, slack in zip(first, last, (24, 24, 8))), (first, last)


def test_a_wrong_choice_of_images_says_what_is_possible(directory, tmp_path):
    serve = [*directory, "serve", "--socket", tmp_path / "socket"]
    assert "<SPEC|--pool" in nbd(*serve, status=1)
    assert "--pool" in nbd(*serve, "disk", "--pool", "rbd", status=1)
    assert "--writable is for --pool" in nbd(*serve, "disk", "--writable", status=1)


@pytest.mark.parametrize("count, request_size, cache_mib", [(4, "64k", 64), (8, "32m", 128)])
def test_images_share_the_cache(directory, count, request_size, cache_mib):
    names = [f"disk-{number}" for number in range(count)]
    for name in names:
        nbd(*directory, "create", name, "--size", "64M")
    with Server("--pool", "rbd", "--writable", *directory, "--cache-size", f"{cache_mib}M") as server:
        jobs = " ".join(f"--name={name} --uri=nbd+unix:///{name}?socket={server.socket}" for name in names).split()
        depth = 32 if request_size == "64k" else 1
        run("fio", "--ioengine=nbd", "--rw=randrw", f"--bs={request_size}", f"--iodepth={depth}", "--loops=2", *jobs)
        assert server.peak_memory() < (cache_mib + 48) * MIB


def test_a_cache_gives_way_to_the_next_image_and_goes_with_its_own(directory):
    def fill(client):
        for offset in random.Random(1).sample(offsets := range(0, 64 * MIB, 64 * KIB), len(offsets)):
            client.pwrite(block(1) * 16, offset)
            client.pread(64 * KIB, 64 * MIB - 64 * KIB - offset)

    names = [f"disk-{number}" for number in range(4)]
    for name in names:
        nbd(*directory, "create", name, "--size", "64M")
    with Server("--pool", "rbd", "--writable", *directory, "--cache-size", "64M") as server:
        idle, clients = server.memory("VmRSS"), []
        for name in names:
            clients.append(server.connect(export=name))
            fill(clients[-1])
        while clients:
            fill(clients[-1])
            clients.pop().shutdown()
        assert server.peak_memory() < (64 + 48) * MIB
        wait_for(lambda: server.memory("VmRSS") < idle + 16 * MIB)


def test_a_writer_yields_memory_to_another_image_and_outlasts_it(space):
    rbd("resize", "--no-progress", f"{space}/a", "--size", "1G")
    for image in "ab":
        rbd("feature", "enable", f"{space}/{image}", "journaling")
    with Server("--pool", space, "--writable", "--cache-size", "32M", "--commit", "journal") as server:
        writer = ["fio", "--name=a", "--ioengine=nbd", f"--uri=nbd+unix:///a?socket={server.socket}", "--thread",
                  "--rw=randwrite", "--bs=64k", "--iodepth=32", "--time_based", "--runtime=150"]
        with subprocess.Popen(writer, stdout=subprocess.DEVNULL) as fio:
            try:
                wait_for(lambda: server.memory("RssShmem") > 12 * MIB)
                for _ in range(3):
                    assert len(listed(server)) == 2
                reader = server.connect(export="b")
                wait_for(lambda: reader.pread(4 * KIB, 0) and server.memory("RssShmem") < 10 * MIB)
                reader.shutdown()
                wait_for(lambda: not watchers(f"{space}/b"))
                server.connect(export="a").flush()
            finally:
                fio.kill()


def test_libnbd_starts_a_server_of_its_own(store, name, tmp_path):
    nbd(*store, "create", name, "--size", "24M")
    (source := tmp_path / "source").write_bytes(os.urandom(9 * MIB) + bytes(14 * MIB) + os.urandom(MIB))
    server = ["[", NBD, "serve", name, *store, "]"]
    run("nbdcopy", "--flush", "--", source, *server)
    run("nbdcopy", "--", *server, tmp_path / "copy")
    run("cmp", source, tmp_path / "copy")
    done = subprocess.run(["nbdcopy", "--", *server[:-1], "--read-only", "]", tmp_path / "again"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    run("cmp", source, tmp_path / "again")
    run("pgrep", "-f", name, status=1)


def test_systemd_starts_a_server_that_ends_when_it_is_idle_and_has_stored_all(directory, tmp_path):
    nbd(*directory, "create", "disk", "--size", "8M")
    activate = ["systemd-socket-activate", "-E", "NBD_STATE_DIR", "-E", "CEPH_CONF", "-l", path := tmp_path / "socket"]
    with subprocess.Popen([*activate, NBD, "serve", "disk", *directory]) as server:
        try:
            wait_for(path.exists)
            assert run("nbdinfo", "--size", f"nbd+unix:///?socket={path}") == f"{8 * MIB}\n"
            (client := libnbd.NBD()).connect_unix(str(path))
            with refused_writes(directory, client), pytest.raises(subprocess.TimeoutExpired):
                server.wait(13)
            assert server.wait(30) == 0 and path.exists()
        finally:
            server.kill()
    with Server("disk", *directory) as server:
        assert server.connect().pread(4 * KIB, 0) == block(2)


def test_a_passed_socket_must_listen(directory):
    nbd(*directory, "create", "disk", "--size", "1M")
    assert "--socket PATH" in nbd(*directory, "serve", "disk", status=1)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        script = 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&0'
        assert "Accept=no" in run("sh", "-c", script, "sh", NBD, "serve", "disk", *directory, stdin=theirs, status=1)
