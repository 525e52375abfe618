"""What Ceph's other clients see and do while we have an image open."""

import collections
import concurrent.futures
import contextlib
import re
import struct
import threading
import time

import nbd as libnbd
import pytest
import rados
import rbd as librbd

from support import (KIB, MIB, Server, assert_object_map_valid, block, error_of, lock_holder, nbd, paused_cluster,
                     rbd, rbd_json, run, stored_objects, wait_for)

ACQUIRED_LOCK, RELEASED_LOCK, REQUEST_LOCK = range(3)
FEATURES = {"default": [], "none": ["--image-feature", "layering"]}


@pytest.mark.ceph16
@pytest.mark.parametrize("features, mode", [("default", "auto"), ("none", "writeback")])
def test_a_snapshot_takes_in_dirty_data(name, open_image, features, mode):
    rbd("create", name, "--size", "64M", *FEATURES[features])
    rbd("config", "image", "set", name, "rbd_cache_max_dirty_age", "600")
    with Server(name, "--cache", mode) as server, open_image(name, read_only=True) as reader:
        client = server.connect()
        for number in range(16):
            client.pwrite(block(1), number * 4 * MIB)
        assert reader.read(0, 4 * KIB) == block(0), "the writes were meant to be dirty still"
        rbd("snap", "create", "--no-progress", f"{name}@s")
        for number in range(16):
            client.pwrite(block(2), number * 4 * MIB)
    for snapshot, expected in [("s", block(1)), (None, block(2))]:
        with open_image(name, snapshot=snapshot, read_only=True) as image:
            assert all(image.read(number * 4 * MIB, 4 * KIB) == expected for number in range(16))


@pytest.mark.parametrize("features, mode", [("default", "auto"), ("none", "auto"), ("none", "writeback")])
def test_snapshots_cut_a_stream_of_writes_cleanly(name, open_image, features, mode):
    """Write n goes to slot n mod 509, and none is flushed. A snapshot must hold exactly the writes up to some n:
    no fewer than were answered before the command began, and none that was sent after it ended."""
    slots, stride = 509, 64 * KIB
    rbd("create", name, "--size", "32M", *FEATURES[features])
    answered, bounds, finished = 0, [], threading.Event()
    with Server(name, "--cache", mode) as server:
        client = server.connect()

        def write():
            nonlocal answered
            while not finished.is_set():
                client.pwrite(block(answered + 1), (answered + 1) % slots * stride)
                answered += 1

        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        for number in range(4):
            goal = answered + 2 * slots
            wait_for(lambda: answered > goal)
            before = answered
            rbd("snap", "create", "--no-progress", f"{name}@{number}")
            bounds.append((before, answered + 1))
        goal = answered + 2 * slots
        wait_for(lambda: answered > goal)
        finished.set()
        writer.join()
    for number, (least, most) in enumerate(bounds):
        with open_image(name, snapshot=str(number), read_only=True) as image:
            found = sorted(int.from_bytes(image.read(slot * stride, 8), "little") for slot in range(slots))
        assert least <= found[-1] <= most
        assert found == list(range(found[-1] - slots + 1, found[-1] + 1))
    if features == "default":
        assert_object_map_valid(name, *(f"{name}@{number}" for number in range(4)))


@pytest.mark.ceph16
def test_fast_diff_sees_exactly_the_changed_objects(name):
    rbd("create", name, "--size", "40M")
    with Server(name) as server:
        client = server.connect()
        for number in range(6):
            client.pwrite(block(1) * 4, number * 4 * MIB)
        rbd("snap", "create", "--no-progress", f"{name}@a")
        client.pwrite(block(2), 4 * MIB)
        client.zero(4 * KIB, 12 * MIB)
        client.trim(4 * MIB, 20 * MIB)
        client.trim(4 * MIB, 28 * MIB)
        client.pwrite(block(2), 36 * MIB)
        rbd("snap", "create", "--no-progress", f"{name}@b")
    changes = rbd_json("diff", "--whole-object", "--from-snap", "a", f"{name}@b")
    assert [(change["offset"] // MIB, change["exists"]) for change in changes] == [
        (4, "true"), (12, "true"), (20, "false"), (36, "true")]


def test_zeroing_what_was_never_written_keeps_the_map_valid(name):
    rbd("create", name, "--size", "8M")
    with Server(name) as server:
        client = server.connect()
        client.pwrite(block(1) * 2, 4 * MIB - 4 * KIB)
        rbd("snap", "create", "--no-progress", f"{name}@s")
        client.zero(4 * KIB, 5 * MIB)
        client.trim(4 * MIB - 4 * KIB, 4 * MIB + 4 * KIB)
    assert_object_map_valid(name)


def test_the_lock_is_taken_when_free_and_never_asked_for_to_read(name, open_image):
    rbd("create", name, "--size", "8M")
    with Server(name, "--read-only"):
        assert lock_holder(name) is None
    with open_image(name) as peer:
        peer.write(block(1), 0)
        with Server(name) as server:
            assert server.connect().pread(4 * KIB, 0) == block(1)
            assert peer.is_exclusive_lock_owner()
            peers = lock_holder(name)
            peer.close()
            wait_for(lambda: lock_holder(name) not in (None, peers))
    assert lock_holder(name) is None
    assert rbd_json("status", name)["watchers"] == []


@pytest.mark.ceph16
@pytest.mark.parametrize("features", FEATURES)
def test_librbd_and_we_take_turns(name, open_image, features):
    rbd("create", name, "--size", "8M", *FEATURES[features])
    with Server(name) as server, open_image(name) as peer:
        client = server.connect()
        for turn in range(1, 20, 2):
            client.pwrite(block(turn), 0)
            client.flush()
            assert peer.read(0, 4 * KIB) == client.pread(4 * KIB, 0) == block(turn)
            peer.write(block(turn + 1), 0)
            peer.flush()
            assert client.pread(4 * KIB, 0) == block(turn + 1)


def test_without_a_lock_a_second_watcher_means_write_through(name, open_image):
    rbd("create", name, "--size", "8M", *FEATURES["none"])
    with Server(name) as server:
        client = server.connect()

        def is_answered_early():
            time.sleep(3)
            with paused_cluster(server):
                cookie = client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(1))), 0)
                client.poll(1000)
                return client.aio_command_completed(cookie)

        assert is_answered_early()
        with open_image(name):
            assert not is_answered_early()


def test_locks_that_are_not_handed_over_refuse_writes(name, open_image):
    rbd("create", name, "--size", "8M")

    def assert_refused(reason):
        with Server(name) as server, pytest.raises(libnbd.Error) as refusal:
            server.connect().pwrite(block(1), 0)
        assert refusal.value.errno == "EPERM" and reason in server.last_log

    with open_image(name) as peer:
        peer.lock_acquire(0)
        assert_refused("has the image exclusively")
    rbd("lock", "add", name, "mine")
    assert_refused("locked the image by hand")
    assert lock_holder(name)["id"] == "mine" and stored_objects(name) == []


def test_a_missing_object_map_is_flagged_and_not_believed(name, open_image):
    rbd("create", name, "--size", "8M")
    with open_image(name) as image:
        image.write(block(1), 0)
        run("rados", "-p", "rbd", "rm", f"rbd_object_map.{image.id()}")
    with Server(name) as server:
        client = server.connect()
        client.pwrite(block(2), 4 * MIB)
        assert client.pread(4 * KIB, 0) == block(1)
    assert rbd_json("info", name)["flags"] == ["object map invalid", "fast diff invalid"]


def test_trim_removes_objects_and_no_hole_keeps_them(name):
    rbd("create", name, "--size", "10M")
    with Server(name) as server:
        client = server.connect()
        client.zero(10 * MIB, 0, libnbd.CMD_FLAG_NO_HOLE)
        assert len(stored_objects(name)) == 3
        client.trim(9 * MIB, MIB)
        assert len(stored_objects(name)) == 1
    assert_object_map_valid(name)


@pytest.mark.parametrize("features", FEATURES)
def test_two_of_us_take_turns(name, features):
    rbd("create", name, "--size", "8M", *FEATURES[features])
    with Server(name) as one, Server(name) as other:
        clients = [one.connect(), other.connect()]
        for turn in range(1, 20):
            clients[turn % 2].pwrite(block(turn), 0)
            clients[turn % 2].flush()
            assert [client.pread(4 * KIB, 0) for client in clients] == [block(turn)] * 2


@pytest.mark.parametrize("peer", ["nbd", "librbd"])
@pytest.mark.timeout(500)
def test_two_busy_writers_both_get_turns_over_failing_sockets(name, open_image, peer):
    rbd("create", name, "--size", "8M")
    flaky, counts, finished = ["--ms_inject_socket_failures", "40"], [0, 0], threading.Event()
    with contextlib.ExitStack() as stack:
        servers = []

        def ours():
            servers.append(stack.enter_context(Server(name, *flaky)))
            client = servers[-1].connect()
            return lambda data, offset: client.pwrite(data, offset, libnbd.CMD_FLAG_FUA)

        def keep_writing(index, write):
            while not finished.is_set():
                write(block(counts[index] + 1), index * 4 * MIB)
                counts[index] += 1

        writers = [ours(), ours() if peer == "nbd" else stack.enter_context(open_image(name)).write]
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        # A write that is starved would keep its thread for ever.
        stack.push(lambda failure, *_: bool(failure) and any(server.kill() for server in servers))
        stack.callback(finished.set)
        results = [threads.submit(keep_writing, *writer) for writer in enumerate(writers)]
        # Most attempts to connect fail, so a turn takes seconds even when it is fair.
        for index in [0, 1] * 5:
            before = counts[index]
            wait_for(lambda: counts[index] > before or (results[index].done() and results[index].result()), 100)
        finished.set()
        for result in results:
            result.result()
    with open_image(name) as image:
        assert [image.read(offset, 4 * KIB) for offset in (0, 4 * MIB)] == [block(count) for count in counts]


@pytest.mark.ceph16
def test_only_taking_the_lock_changes_the_headers_version_among_the_things_that_peers_do(name, cluster, open_image):
    rbd("create", name, "--size", "8M")
    with rados.Rados(conffile=f"{cluster}/ceph.conf") as connection, connection.open_ioctx("rbd") as pool:
        header = f"rbd_header.{rbd_json('info', name)['id']}"

        def version():
            pool.stat(header)
            return pool.get_last_version()

        before = version()
        with open_image(name) as peer:
            pool.notify(header)
            assert version() == before
            peer.lock_acquire(0)
            assert version() > before


def test_lock_notifications_that_a_dead_watcher_leaves_unfinished_do_not_pile_up(name, cluster):
    rbd("create", name, "--size", "8M")
    header, heard = f"rbd_header.{rbd_json('info', name)['id']}", collections.defaultdict(list)

    def note(_id, sender, _handle, message):
        code = struct.unpack_from("<I", message, 6)[0]
        heard[sender, code == REQUEST_LOCK].append((time.monotonic(), code))

    began = time.monotonic()
    with (rados.Rados(conffile=f"{cluster}/ceph.conf") as connection, Server(name) as one, Server(name) as other,
          Server(name, "--read-only") as reader, reader.stopped(), connection.open_ioctx("rbd").watch(header, note)):
        clients = [one.connect(), other.connect()]
        for turn in range(10):
            clients[turn % 2].pwrite(block(turn), 0, libnbd.CMD_FLAG_FUA)
        owner = int(lock_holder(name)["locker"].removeprefix("client."))
        wait_for(lambda: {(sender == owner, sent[-1][1]) for (sender, is_request), sent in list(heard.items())
                          if not is_request} == {(True, ACQUIRED_LOCK), (False, RELEASED_LOCK)})
    assert len(heard) == 4
    # Each lasts until its timeout of a second.
    for sent in heard.values():
        assert len(sent) <= 1 + sent[-1][0] - began, sent


@pytest.mark.ceph16
def test_an_owner_that_late_notifications_have_confused_still_gives_up_the_lock(name, cluster, open_image):
    rbd("create", name, "--size", "8M")
    with Server(name) as server, open_image(name) as peer, rados.Rados(conffile=f"{cluster}/ceph.conf") as connection:
        client = server.connect()
        peer.write(block(1), 0)
        # Those of an earlier owner, as librados sends them again after a reset.
        for code in (ACQUIRED_LOCK, RELEASED_LOCK):
            message = struct.pack("<BBIIQQ", 2, 1, 20, code, 1, 1).decode()
            connection.open_ioctx("rbd").notify(f"rbd_header.{peer.id()}", message)
        cookie = client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(2))), 0, flags=libnbd.CMD_FLAG_FUA)
        wait_for(lambda: client.poll(100) >= 0 and client.aio_command_completed(cookie))
        assert peer.read(0, 4 * KIB) == block(2)


def test_the_log_has_a_line_for_each_snapshot_and_each_change_of_the_lock(name):
    rbd("create", name, "--size", "8M")
    with Server(name) as server:
        client = server.connect()
        rbd("snap", "create", "--no-progress", f"{name}@s")
        number = rbd_json("snap", "ls", name)[0]["id"]
        client.pwrite(block(1), 0)
        rbd("snap", "rm", "--no-progress", f"{name}@s")
        client.pwrite(block(2), 0)
    assert re.findall(r"(\w+) the image's lock", server.last_log) == ["acquired", "released"]
    assert re.findall(rf"the snapshot with the id {number} was (\w+)", server.last_log) == ["created", "removed"]


@pytest.mark.ceph16
def test_exclusive_keeps_other_writers_out(name, open_image, tmp_path):
    rbd("create", name, "--size", "8M")
    with Server(name) as yielding, Server(name, "--exclusive") as server, open_image(name) as peer:
        assert "exclusively" in nbd("serve", name, "--exclusive", "--socket", tmp_path / "socket", status=1)
        assert error_of(lambda: yielding.connect().pwrite(block(1), 0)) == "EPERM"
        holder = lock_holder(name)
        peer.create_snap("s")
        assert "Read-only" in rbd("feature", "enable", name, "journaling", status=30)
        assert lock_holder(name) == holder and "released" not in server.log()
        with pytest.raises(librbd.ReadOnlyImage):
            peer.write(block(1), 0)
        assert "Read-only" in rbd("feature", "disable", name, "exclusive-lock", "object-map", status=30)
        server.connect().pwrite(block(2), 0)
    rbd("create", f"{name}-plain", "--size", "8M", *FEATURES["none"])
    assert "needs the exclusive-lock" in nbd("serve", f"{name}-plain", "--exclusive", "--socket", "s", status=1)


def test_features_that_appear_are_refused_by_name_until_they_go(name, pools, cluster, open_image, tmp_path):
    spec = f"other/{name}"
    rbd("create", spec, "--size", "8M")
    rbd("mirror", "image", "enable", spec, "snapshot")
    header = f"rbd_header.{rbd_json('info', spec)['id']}"

    def store_features(bits):
        """No command of this release sets these."""
        with rados.Rados(conffile=f"{cluster}/ceph.conf") as connection, connection.open_ioctx("other") as context:
            with rados.WriteOpCtx() as operation:
                context.set_omap(operation, ("features",), (bits.to_bytes(8, "little"),))
                context.operate_write_op(operation, header)
            context.notify(header)

    def command(*words):
        return lambda: rbd(*words)

    with Server(spec) as server:
        client = server.connect()
        for number, (feature, readable, appear, go) in enumerate([
            ("non-primary", True, command("mirror", "image", "demote", spec),
             lambda: (rbd("mirror", "image", "promote", spec), rbd("mirror", "image", "disable", spec))),
            ("unknown-bit-40", True, lambda: store_features(0x3d | 1 << 40), lambda: store_features(0x3d)),
            ("dirty-cache", False, lambda: store_features(0x83d), lambda: store_features(0x3d)),
            ("migrating", False, lambda: store_features(0x23d), lambda: store_features(0x3d)),
        ]):
            client.pwrite(block(number), 0)
            appear()
            assert error_of(lambda: client.pwrite(block(99), 0)) in ("EPERM", "EIO")
            wait_for(lambda: feature in server.log())
            assert feature in nbd("serve", spec, "--socket", tmp_path / "socket", status=1)
            if readable:
                assert client.pread(4 * KIB, 0) == block(number)
                with Server(spec, "--read-only") as reader:
                    assert reader.connect().pread(4 * KIB, 0) == block(number)
            else:
                assert error_of(lambda: client.pread(512, 0)) == "EIO"
            go()
            assert client.pread(4 * KIB, 0) == block(number)
        client.pwrite(block(7), 0)


@pytest.mark.ceph16
def test_a_format_1_image_is_followed_through_a_rename(name, monkeypatch, open_image):
    monkeypatch.setenv("RBD_FORCE_ALLOW_V1", "1")
    rbd("create", name, "--size", "8M", "--image-format", "1")
    with Server(name, "--cache", "writeback") as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        rbd("rename", name, f"{name}-new")
        wait_for(lambda: "watched again" in server.log())
        client.pwrite(block(2), 4 * KIB)
        rbd("snap", "create", "--no-progress", f"{name}-new@s")
        client.pwrite(block(3) * 2, 0)
    with open_image(f"{name}-new", snapshot="s", read_only=True) as image:
        assert image.read(0, 8 * KIB) == block(1) + block(2)


def test_a_snapshot_by_id_and_its_removal(name, pools):
    spec = f"other/{name}"
    rbd("create", spec, "--size", "8M")
    rbd("mirror", "image", "enable", spec, "snapshot")
    with Server(spec) as server:
        server.connect().pwrite(block(1), 0)
        number = rbd("mirror", "image", "snapshot", spec).split()[-1]
        server.connect().pwrite(block(2), 0)
    assert "no snapshot with the id" in nbd("serve", spec, "--snap-id", "9999", "--socket", "s", status=1)
    with Server(spec, "--snap-id", number) as server:
        client = server.connect()
        assert client.is_read_only() and client.pread(4 * KIB, 0) == block(1)
        rbd("mirror", "image", "disable", spec)
        assert error_of(lambda: client.pread(512, 0)) == "EIO"
    assert "the snapshot was removed" in server.last_log


def test_cache_options_of_the_image_beat_the_pools_which_beat_the_configuration(name, pools, monkeypatch, open_image):
    spec, turns = f"other/space/{name}", iter(range(1, 99))
    rbd("create", spec, "--size", "8M")
    rbd("config", "image", "set", spec, "rbd_cache_max_dirty_age", "600")

    def writes_back(*flags, length=4 * KIB):
        with Server(spec, *flags) as server, open_image(spec, read_only=True) as image:
            data = block(next(turns))
            server.connect().pwrite(data * (length // len(data)), 0)
            time.sleep(1.2)
            return image.read(0, 4 * KIB) != data

    assert writes_back()
    monkeypatch.setenv("CEPH_ARGS", "--rbd_cache=false")
    assert not writes_back() and writes_back("--cache", "writeback")
    rbd("config", "pool", "set", "other", "rbd_cache", "true")
    try:
        assert writes_back(length=2 * MIB)
        for option, value in [("", "false"), ("_policy", "writethrough"), ("_max_dirty", "0"), ("_max_dirty", "1M"),
                              ("_size", "1048576")]:
            rbd("config", "image", "set", spec, f"rbd_cache{option}", value)
            assert not writes_back(length=2 * MIB), option
            rbd("config", "image", "remove", spec, f"rbd_cache{option}")
    finally:
        rbd("config", "pool", "remove", "other", "rbd_cache")
