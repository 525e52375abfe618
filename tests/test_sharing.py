"""What Ceph's other clients see and do while we have an image open."""

import threading
import time

import nbd as libnbd
import pytest

from support import KIB, MIB, Server, assert_object_map_valid, nbd, rbd, rbd_json, run, wait_for

FEATURES = {"default": [], "none": ["--image-feature", "layering"]}


def block(number):
    return number.to_bytes(8, "little") * 512


def lock_holder(name):
    return next(iter(rbd_json("lock", "ls", name)), None)


def stored_objects(name):
    prefix = rbd_json("info", name)["block_name_prefix"]
    return [line for line in run("rados", "-p", "rbd", "ls").split() if line.startswith(prefix)]


@pytest.mark.parametrize("features, mode", [("default", "auto"), ("none", "writeback")])
def test_a_snapshot_takes_in_dirty_data(name, open_image, features, mode):
    rbd("create", name, "--size", "64M", *FEATURES[features])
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
            run("ceph", "osd", "pause")
            try:
                cookie = client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(1))), 0)
                client.poll(1000)
                return client.aio_command_completed(cookie)
            finally:
                run("ceph", "osd", "unpause")
                client.flush()

        assert is_answered_early()
        with open_image(name):
            assert not is_answered_early()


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
        with pytest.raises(libnbd.Error):
            client.flush()
        run("ceph", "osd", "blocklist", "rm", holder["address"])
        for request in (client.flush, lambda: client.pread(512, 0), lambda: client.pwrite(block(3), 0)):
            with pytest.raises(libnbd.Error) as refusal:
                request()
            assert refusal.value.errno == "EIO"
    assert "4 KiB of writes did not reach the store: " in server.last_log and "blocklisted" in server.last_log
    with open_image(name) as image:
        assert image.read(0, 4 * KIB) == block(2)


def test_a_lost_watch_is_renewed_with_the_lock(name, open_image):
    rbd("create", name, "--size", "8M")
    with Server(name) as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        with server.stopped():
            wait_for(lambda: rbd_json("status", name)["watchers"] == [], 60)
        wait_for(lambda: "watched again" in server.log())
        [watcher] = rbd_json("status", name)["watchers"]
        assert lock_holder(name)["id"] == f"auto {watcher['cookie']}"
        client.pwrite(block(2), 4 * MIB)
        rbd("snap", "create", "--no-progress", f"{name}@s")
    with open_image(name, snapshot="s", read_only=True) as image:
        assert (image.read(0, 4 * KIB), image.read(4 * MIB, 4 * KIB)) == (block(1), block(2))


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


def test_what_is_not_supported_is_refused_by_name(name, monkeypatch, tmp_path):
    def refusal(image, *flags):
        return nbd("serve", image, *flags, "--socket", tmp_path / "socket", status=1)

    rbd("create", name, "--size", "8M")
    rbd("snap", "create", "--no-progress", f"{name}@s")
    rbd("clone", "--rbd-default-clone-format", "2", f"{name}@s", f"{name}-child")
    assert "is a clone" in refusal(f"{name}-child")

    rbd("feature", "enable", name, "journaling")
    assert "journaling feature" in refusal(name)
    with Server(name, "--read-only"):
        pass

    rbd("create", f"{name}-source", "--size", "8M")
    rbd("migration", "prepare", f"{name}-source", f"{name}-target")
    assert "migrating feature" in refusal(f"{name}-target", "--read-only")

    monkeypatch.setenv("RBD_FORCE_ALLOW_V1", "1")
    rbd("create", f"{name}-old", "--size", "8M", "--image-format", "1")
    assert "format 1" in refusal(f"{name}-old")
    assert f"{name}-old" in nbd("ls").split()
