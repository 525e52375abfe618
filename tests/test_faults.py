"""Daemons restart, the cluster pauses or fills up, and clients die, stall or are cut off. Nothing may be lost."""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import nbd as libnbd
import pytest

from daemons import full_osds, full_quota, is_full, kill_daemon, start_daemon
from model import Load, assert_exported
from support import (KIB, MIB, NBD, Server, assert_object_map_valid, block, clone, error_of, lock_holder, nbd,
                     paused_cluster, rbd, rbd_json, run, stored_objects, wait_for)

# Longer than the 30 s for which an OSD keeps a silent watch.
PAUSE_SECONDS = int(os.environ.get("PAUSE_SECONDS", 40))


@pytest.fixture
def loads(name):
    """One image with the lock and one without, both busy. What they hold is checked afterwards."""
    with contextlib.ExitStack() as stack:
        loads = []
        for spec, features in [(name, "61"), (f"{name}-plain", "1")]:
            rbd("create", spec, "--size", "24M", "--rbd-default-features", features)
            loads.append(Load(spec, stack.enter_context(Server(spec, "--id", "user", "--cache-size", "4M"))))
            stack.callback(loads[-1].finished.set)
            loads[-1].advance()
        yield loads
        for load in loads:
            load.advance()
            load.finished.set()
            load.result.result(60)
            # This finishes only if the watch, the lock and the snapshot context are all in order again.
            rbd("snap", "create", "--no-progress", f"{load.spec}@end")
            load.server.connect().pwrite(block(1), 0)
    for load in loads:
        assert_exported(f"{load.spec}@end", load.model)
    assert_object_map_valid(name)


def test_no_flush_passes_a_write_that_has_timed_out_and_may_still_land(name, cluster):
    rbd("create", name, "--size", "4M")
    osds = [int(path.read_text()) for path in Path(cluster, "run").glob("osd.*.pid")]
    with Server(name, "--cache", "writethrough", "--rados-osd-op-timeout", "2") as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        try:
            for osd in osds:
                os.kill(osd, signal.SIGSTOP)
            assert error_of(lambda: client.pwrite(block(2) * 128, 0)) == error_of(client.flush) == "EIO"
        finally:
            for osd in osds:
                os.kill(osd, signal.SIGCONT)
        client.flush()


@pytest.mark.parametrize("mode", ["none", "writethrough", "auto"])
def test_a_write_that_has_failed_is_not_tried_again(name, open_image, mode):
    rbd("create", name, "--size", "8M", "--image-feature", "layering")
    with open_image(name) as peer, Server(name, "--cache", mode, "--rados-osd-op-timeout", "3") as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        with paused_cluster(server):
            assert error_of(lambda: client.pwrite(block(2), 0)) == "EIO"
            server.process.send_signal(signal.SIGSTOP)
        peer.write(block(3), 0)
        server.process.send_signal(signal.SIGCONT)
        client.pwrite(block(4), 4 * KIB)
        client.flush()
        assert client.pread(8 * KIB, 0) == peer.read(0, 8 * KIB) == block(3) + block(4)


def test_osds_and_the_monitor_restart(loads, cluster):
    for daemons in (["osd.0", "osd.1", "osd.2"], ["mon.a"]):
        for daemon in daemons:
            kill_daemon(cluster, daemon)
        time.sleep(7)
        for daemon in daemons:
            start_daemon(cluster, daemon)
        for load in loads:
            load.advance()
    assert all("I/O is waiting: the OSDs do not answer" in load.server.log() for load in loads)


@pytest.mark.timeout(PAUSE_SECONDS + 180)
def test_a_long_pause(loads, name):
    rbd("create", f"{name}-flood", "--size", "1G")
    with Server(f"{name}-flood", "--cache-size", "16M") as server:
        client, data = server.connect(), libnbd.Buffer.from_bytearray(bytearray(block(1) * 256))
        with paused_cluster(server):
            cookies = [client.aio_pwrite(data, number * MIB) for number in range(400)]
            end = time.monotonic() + PAUSE_SECONDS
            while time.monotonic() < end:
                client.poll(100)
            assert client.aio_in_flight() > 380 and server.peak_memory() < (16 + 48) * MIB
        while client.aio_in_flight():
            client.poll(-1)
        assert all(client.aio_command_completed(cookie) for cookie in cookies)
        client.flush()
        assert len(stored_objects(f"{name}-flood")) == 101


def test_a_stall_past_the_watchs_timeout(loads, name, open_image):
    """Three clients stall. Two find their images as they left them. The third has been replaced, and by the time it
    wakes its blocklist entry is gone, as it would be after an hour."""
    taken = f"{name}-taken"
    rbd("create", taken, "--size", "8M")
    with Server(taken, status=1) as server:
        client, holder = server.connect(), lock_holder(taken)
        client.pread(4 * KIB, 4 * MIB)
        client.pwrite(block(1), 0)
        with server.stopped(), loads[0].server.stopped(), loads[1].server.stopped():
            for spec in (taken, loads[0].spec, loads[1].spec):
                wait_for(lambda: rbd_json("status", spec)["watchers"] == [], 60)
            with open_image(taken) as peer:
                peer.write(block(2), 0)
                peer.write(block(2), 4 * MIB)
            run("ceph", "osd", "blocklist", "rm", holder["address"])
            buffer = libnbd.Buffer(4 * KIB)
            cookie = client.aio_pread(buffer, 4 * MIB)
        client.poll(-1)
        with contextlib.suppress(libnbd.Error):
            assert client.aio_command_completed(cookie) and buffer.to_bytearray() == block(2)
        assert error_of(client.flush) == "EIO"
    with open_image(taken) as image:
        assert image.read(0, 4 * KIB) == block(2)
    for load in loads:
        wait_for(lambda: "watched again" in load.server.log())
    [watcher] = rbd_json("status", name)["watchers"]
    assert lock_holder(name)["id"] == f"auto {watcher['cookie']}"


@pytest.mark.parametrize("fill", [full_osds, full_quota])
def test_a_full_pool_holds_writes_and_lets_discards_through(loads, name, cluster, fill):
    spec = f"{name}-trimmed"
    rbd("create", spec, "--size", "64M")
    with Server(spec, "--id", "user", "--cache-size", "4M") as server:
        client, other = server.connect(), server.connect()
        client.pwrite(block(1) * 3072, 0, libnbd.CMD_FLAG_FUA)
        with fill(cluster):
            wait_for(is_full, 90)
            # More than the cache takes, so that it is still waiting for room when the discards come.
            cookie = other.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(2) * 2048)), 32 * MIB)
            wait_for(lambda: other.poll(100) >= 0 and "the pool is full" in server.log())
            client.trim(6 * MIB, 2 * MIB)
            client.trim(MIB, 9 * MIB)
            assert len(stored_objects(spec)) == 2 and client.pread(4 * KIB, 0) == block(1)
            assert not other.aio_command_completed(cookie)
        while not other.aio_command_completed(cookie):
            other.poll(-1)
        other.flush()
        assert len(stored_objects(spec)) == 4
        wait_for(lambda: "I/O is moving again" in server.log())
    assert_object_map_valid(spec)


@pytest.mark.ceph16
def test_on_a_full_pool_rm_works_and_the_rest_says_why_it_waits(name, cluster, open_image):
    for spec in (name, f"{name}-doomed"):
        rbd("create", spec, "--size", "8M")
        with open_image(spec) as image:
            image.write(block(1), 0)
    with full_osds(cluster):
        wait_for(is_full, 90)
        with Server(name, "--id", "user") as server:
            assert server.connect().pread(4 * KIB, 0) == block(1) and lock_holder(name)
        assert lock_holder(name) is None
        nbd("rm", f"{name}-doomed", "--id", "user", timeout=60)
        with subprocess.Popen([NBD, "create", f"{name}-new", "--size", "1M"], stderr=subprocess.PIPE) as creation:
            try:
                assert b"nbd: I/O is waiting: the pool is full" in creation.stderr.readline()
            finally:
                creation.kill()
    wait_for(lambda: not is_full(), 60)
    assert [listed for listed in nbd("ls").split() if listed.startswith(name)] == [name]


@pytest.mark.parametrize("missing", [["rbd_id.{name}"], ["rbd_id.{name}", "rbd_object_map.{id}", "rbd_header.{id}"]])
def test_rm_removes_what_an_interrupted_create_has_left(name, missing):
    nbd("create", name, "--size", "8M")
    image_id = rbd_json("info", name)["id"]
    run("rados", "-p", "rbd", "rm", *(pattern.format(name=name, id=image_id) for pattern in missing))
    assert name in nbd("ls").split()
    nbd("rm", name)
    assert name not in rbd("ls").split() and image_id not in run("rados", "-p", "rbd", "ls")


def test_a_stalled_header_is_named_in_the_log(name, cluster):
    rbd("create", name, "--size", "8M")
    header = f"rbd_header.{rbd_json('info', name)['id']}"
    osd = f"osd.{json.loads(run('ceph', 'osd', 'map', 'rbd', header, '--format', 'json'))['acting_primary']}"
    with Server(name) as server:
        kill_daemon(cluster, osd)
        try:
            wait_for(lambda: f"the OSDs do not answer for {header}" in server.log())
        finally:
            start_daemon(cluster, osd)
        server.connect().pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)


def test_a_pool_with_the_eio_flag_fails_requests(name):
    run("ceph", "osd", "pool", "create", name, "1")
    rbd("create", f"{name}/disk", "--size", "8M")
    with Server(f"{name}/disk", "--cache", "none") as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        run("ceph", "osd", "pool", "set", name, "eio", "true")
        wait_for(lambda: "`eio` flag" in server.log())
        assert error_of(lambda: client.pread(512, 0)) == error_of(lambda: client.pwrite(block(2), 4 * MIB)) == "EIO"
        # By then the lease has run out, and writes must not wait for it either.
        time.sleep(21)
        assert error_of(lambda: client.pwrite(block(2), 0)) == "EIO"
        run("ceph", "osd", "pool", "set", name, "eio", "false")
        wait_for(lambda: "watched again" in server.log())
        client.pwrite(block(3), 4 * KIB)
        assert client.pread(8 * KIB, 0) == block(1) + block(3)


@pytest.mark.ceph16
def test_a_copy_up_that_never_lands_costs_a_flatten_nothing(name, cluster, open_image):
    rbd("create", name, "--size", "8M")
    with open_image(name) as parent:
        parent.write(block(1) * 2048, 0)
        parent.create_snap("base")
    clone(f"{name}@base", f"{name}-child")
    with Server(f"{name}-child") as server, full_osds(cluster):
        wait_for(is_full, 90)
        client, holder = server.connect(), lock_holder(f"{name}-child")
        # The first read brings the news that the pool is full.
        client.pread(512, 0)
        time.sleep(1)
        client.pwrite(block(2) * 1025, 0)
        wait_for(lambda: "the pool is full" in server.log())
        server.kill()
    wait_for(lambda: not is_full(), 60)
    rbd("lock", "rm", f"{name}-child", holder["id"], holder["locker"])
    rbd("flatten", "--no-progress", f"{name}-child")
    with open_image(f"{name}-child") as image:
        assert image.read(0, 8 * MIB) == block(1) * 2048


def test_a_copy_up_whose_server_dies_leaves_no_object_that_the_map_calls_absent(name, cluster, open_image):
    """The data is in one pool, and the map in another that then stops. The copy must not get ahead of the map."""
    run("ceph", "osd", "pool", "create", name, "1")
    rbd("create", name, "--size", "8M")
    with open_image(name) as parent:
        parent.write(block(1) * 2048, 0)
        parent.create_snap("base")
    clone(f"{name}@base", f"{name}/child", "--data-pool", "rbd")
    with Server(f"{name}/child") as server:
        client, holder = server.connect(), lock_holder(f"{name}/child")
        run("ceph", "osd", "pool", "set", name, "eio", "true")
        wait_for(lambda: "I/O error" in server.log())
        assert error_of(lambda: client.pwrite(block(2), 4 * MIB, libnbd.CMD_FLAG_FUA)) == "EIO"
        server.kill()
    run("ceph", "osd", "pool", "set", name, "eio", "false")
    rbd("lock", "rm", f"{name}/child", holder["id"], holder["locker"])
    with open_image(f"{name}/child") as image:
        image.resize(MIB)
        image.resize(8 * MIB)
        image.write(block(3), 5 * MIB)
        assert image.read(4 * MIB, MIB) == bytes(MIB)


@pytest.mark.ceph16
def test_a_lock_broken_without_blocklisting_fences_too(name, open_image):
    rbd("create", name, "--size", "16M")
    with Server(name) as server, open_image(name, conf={"rbd_blocklist_on_break_lock": "false"}) as peer:
        client = server.connect()
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        peer.lock_break(0, next(iter(peer.lock_get_owners()))["owner"])
        peer.write(block(2), 0)
        wait_for(lambda: "lock was taken from us" in server.log())
        assert error_of(lambda: client.pread(512, 0)) == error_of(lambda: client.pwrite(block(3), 0)) == "EIO"


def test_a_dead_connections_backlog_does_not_land_on_its_replacements_writes(name):
    rbd("create", name, "--size", "8M")
    with Server(name, "--listen", "127.0.0.1:0") as server:
        dead = server.connect()
        with paused_cluster(server):
            for number in range(300):
                dead.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(512)), 5 * MIB + number * 512, flags=1)
            dead.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(1))), 0)
            while dead.poll(200):
                pass
            del dead
            replacement = server.connect()
            replacement.pwrite(block(2), 0)
        replacement.flush()
        wait_for(lambda: "a client that has gone" in server.log())
        assert replacement.pread(4 * KIB, 0) == block(2)


def test_a_dead_owners_lock_is_broken_after_blocklisting_it(name, open_image):
    rbd("create", name, "--size", "8M")
    with Server(name) as server:
        server.connect().pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        dead = lock_holder(name)
        server.kill()
    with Server(name, "--id", "user") as server:
        client = server.connect()
        client.pwrite(block(2), 4 * MIB)
        assert client.pread(4 * KIB, 0) == block(1)
        assert dead["address"] in run("ceph", "osd", "blocklist", "ls")
    assert_object_map_valid(name)


@pytest.mark.ceph16
def test_a_fenced_server_fails_everything_and_writes_nothing(name, open_image):
    rbd("create", name, "--size", "8M")
    with Server(name, status=1) as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        with server.stopped():
            holder = lock_holder(name)
            rbd("lock", "rm", name, holder["id"], holder["locker"])
            with open_image(name) as peer:
                peer.write(block(2), 0)
        assert error_of(client.flush) == "EIO"
        run("ceph", "osd", "blocklist", "rm", holder["address"])
        for request in (client.flush, lambda: client.pread(512, 0), lambda: client.pwrite(block(3), 0)):
            assert error_of(request) == "EIO"
    assert "4 KiB of writes did not reach the store: " in server.last_log and "blocklisted" in server.last_log
    with open_image(name) as image:
        assert image.read(0, 4 * KIB) == block(2)
