"""One test for each known way in which a client of plain librados can destroy an RBD image."""

import random

import nbd as libnbd
import pytest

from support import (KIB, MIB, Server, assert_object_map_valid, block, clone, error_of, lock_holder, rbd, rbd_json,
                     run)

OBJECT = 4 * MIB
NO_LOCK = ["--image-feature", "layering"]

pytestmark = pytest.mark.ceph16


@pytest.fixture
def child(name, open_image):
    """Makes a clone of a parent that has four objects full of block 1."""
    def make(*flags):
        rbd("create", name, "--size", "16M")
        with open_image(name) as parent:
            parent.write(block(1) * 4096, 0)
            parent.create_snap("base")
        clone(f"{name}@base", f"{name}-child", *flags)
        return f"{name}-child"
    return make


@pytest.fixture
def blocks(open_image):
    """The numbers of the blocks at these offsets. For a snapshot, librbd believes the object map."""
    def read(spec, snapshot, *offsets):
        with open_image(spec, snapshot=snapshot, read_only=True) as image:
            return [int.from_bytes(image.read(offset, 8), "little") for offset in offsets]
    return read


@pytest.mark.parametrize("features", [[], NO_LOCK], ids=["lock", "no-lock"])
@pytest.mark.parametrize("quiesce", [[], ["--skip-quiesce"]], ids=["quiesce", "skip-quiesce"])
def test_writes_use_the_newest_snapshot_context(name, blocks, features, quiesce):
    rbd("create", name, "--size", "8M", *features)
    with Server(name) as server:
        client = server.connect()
        for number in (1, 2, 3):
            client.pwrite(block(number), 0, libnbd.CMD_FLAG_FUA)
            rbd("snap", "create", "--no-progress", f"{name}@{number}", *quiesce)
    assert [blocks(name, snapshot, 0) for snapshot in "123"] == [[1], [2], [3]]


def copy_up_under_snapshots(spec):
    for snapshot in "ab":
        rbd("snap", "create", "--no-progress", f"{spec}@{snapshot}")
    with Server(spec) as server:
        client = server.connect()
        client.pwrite(block(2), 0)
        client.pwrite(block(2) * 1024, OBJECT)
        client.trim(OBJECT, 2 * OBJECT)
    rbd("flatten", "--no-progress", spec)


def test_a_copy_up_reaches_the_clones_snapshots(child, blocks):
    spec = child("--image-feature", "layering,deep-flatten")
    copy_up_under_snapshots(spec)
    assert blocks(spec, "a", 0, OBJECT, 2 * OBJECT) == blocks(spec, "b", 0, OBJECT, 2 * OBJECT) == [1, 1, 1]
    assert blocks(spec, None, 0, 4 * KIB, OBJECT, 2 * OBJECT) == [2, 1, 2, 0]


def test_a_copy_up_marks_the_snapshots_maps(child, blocks):
    spec = child()
    copy_up_under_snapshots(spec)
    assert blocks(spec, "a", 0, OBJECT, 2 * OBJECT) == blocks(spec, "b", 0, OBJECT, 2 * OBJECT) == [1, 1, 1]
    assert_object_map_valid(spec, f"{spec}@a", f"{spec}@b")


def test_no_object_of_a_clone_is_marked_without_being_created(child, blocks):
    spec = child()
    with Server(spec) as server:
        client = server.connect()
        # These leave together, so their updates to the map could be joined across the objects in between.
        client.pwrite(block(2) * 1024, 0)
        client.pwrite(block(2), 3 * OBJECT)
        client.cache(2 * OBJECT, OBJECT)
    rbd("flatten", "--no-progress", spec)
    assert blocks(spec, None, 0, OBJECT, 2 * OBJECT, 3 * OBJECT) == [2, 1, 1, 2]


def test_map_updates_that_leave_together_all_count(name, blocks):
    rbd("create", name, "--size", "400M")
    offsets = [number * OBJECT for number in range(100) if number % 7 in (0, 1, 4)]
    with Server(name) as server:
        client = server.connect()
        for offset in offsets:
            client.pwrite(block(1), offset)
    rbd("snap", "create", "--no-progress", f"{name}@s")
    assert blocks(name, "s", *offsets) == [1] * len(offsets)
    assert rbd_json("du", f"{name}@s")["images"][0]["used_size"] == len(offsets) * OBJECT


def test_every_kind_of_write_updates_the_map(name, blocks):
    rbd("create", name, "--size", "16M")
    with Server(name) as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        client.pwrite(b"\2", OBJECT)
        client.pwrite(block(9), 2 * OBJECT, libnbd.CMD_FLAG_FUA)
        client.trim(OBJECT, 2 * OBJECT)
        client.pwrite(block(3), 2 * OBJECT)
        client.zero(4 * KIB, 3 * OBJECT, libnbd.CMD_FLAG_NO_HOLE)
    rbd("snap", "create", "--no-progress", f"{name}@s")
    assert blocks(name, "s", 0, OBJECT, 2 * OBJECT) == [1, 2, 3]
    assert_object_map_valid(name, f"{name}@s")


def test_no_hint_creates_an_object_ahead_of_the_guard(child, blocks):
    spec = child(*NO_LOCK)
    with Server(spec) as server:
        client = server.connect()
        client.zero(4 * KIB, 0)
        client.trim(OBJECT - 4 * KIB, OBJECT + 4 * KIB)
        client.pwrite(block(2), 2 * OBJECT)
    assert blocks(spec, None, 0, 4 * KIB, OBJECT, OBJECT + 4 * KIB, 2 * OBJECT + 4 * KIB) == [0, 1, 1, 0, 1]


def test_the_locks_cookie_names_our_watch(name):
    rbd("create", name, "--size", "8M")
    with Server(name):
        [watcher] = rbd_json("status", name)["watchers"]
        assert lock_holder(name)["id"] == f"auto {watcher['cookie']}"
        rbd("snap", "create", "--no-progress", f"{name}@s")
        assert watcher["address"].split(":", 1)[1] not in run("ceph", "osd", "blocklist", "ls")


def test_no_read_of_length_zero_reaches_librados(child):
    """It would return the whole object, past the buffer's end. An overlap's edge is where one could arise."""
    spec = child()
    for size in ("4M", "16M"):
        rbd("resize", "--no-progress", "--allow-shrink", spec, "--size", size)
    with Server(spec, "--cache", "none") as server:
        client = server.connect()
        assert error_of(lambda: client.pread(0, 0)) == "EINVAL"
        assert client.pread(16, OBJECT - 8) == block(1)[:8] + bytes(8) and client.pread(8, OBJECT) == bytes(8)


def test_a_map_that_is_stored_whole_marks_only_what_was_written_and_survives_growth(name, open_image):
    rbd("create", name, "--size", "64M", "--object-size", "16K")
    rbd("snap", "create", "--no-progress", f"{name}@empty")
    objects = random.Random(1).sample(range(4096), 900)
    with Server(name) as server, open_image(name) as peer:
        client = server.connect()
        for step in range(3):
            for number in objects[step::3]:
                client.pwrite(block(number + 1), number * 16 * KIB)
            # The writes are still dirty, so they are marked right after the map has been lengthened.
            peer.resize((65 + step) * MIB)
    rbd("snap", "create", "--no-progress", f"{name}@end")
    assert_object_map_valid(name, f"{name}@end")
    changed = rbd_json("diff", "--whole-object", "--from-snap", "empty", f"{name}@end")
    assert [part["offset"] // (16 * KIB) + index for part in changed
            for index in range(part["length"] // (16 * KIB))] == sorted(objects)
    with open_image(name, snapshot="end", read_only=True) as image:
        assert all(image.read(number * 16 * KIB, 4 * KIB) == block(number + 1) for number in objects)
