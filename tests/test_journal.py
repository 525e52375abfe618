"""Journaled images: librbd replays our entries and we replay its, and the journal is trimmed."""

import contextlib
import random
import struct

import nbd as libnbd
import pytest
import rados
import rbd as librbd

from model import Load, Model, assert_exported, exercise
from support import (KIB, MIB, Server, assert_object_map_valid, block, error_of, evict, lock_holder, nbd, rbd, rbd_json,
                     run, wait_for)
from twins import OBJECT, SIZE, assert_same, describe

JOURNALED = ("--image-feature", "layering,exclusive-lock,object-map,deep-flatten,journaling")
SMALL_SETS = ("--journal-object-size", "64K", "--journal-splay-width", "3")


def create(spec, *flags, size=SIZE):
    rbd("create", spec, "--size", f"{size}B", "--object-size", f"{OBJECT}B", *JOURNALED, *flags)


def journal_objects(name):
    identity = rbd_json("info", name)["id"]
    return [line for line in run("rados", "-p", "rbd", "ls").split() if line.startswith("journal") and identity in line]


def register_reader(name):
    """A client that never reads, like a mirror that is down. The journal keeps every entry for it."""
    with rados.Rados(conffile="") as connection, connection.open_ioctx("rbd") as pool:
        header, data = f"journal.{rbd_json('info', name)['id']}", struct.pack("<BBII", 2, 1, 4, 2)
        pool.execute(header, "journal", "client_register", struct.pack("<I1sI", 1, b"r", len(data)) + data)


def copy_journal(source, target):
    """The target's next owner replays all that was done to the source. `rbd journal import` can hang."""
    old, new = (rbd_json("info", spec)["id"] for spec in (source, target))
    with rados.Rados(conffile="") as connection, connection.open_ioctx("rbd") as pool:
        for name in journal_objects(source):
            if name.startswith("journal_data."):
                pool.write_full(name.replace(old, new), pool.read(name, pool.stat(name)[0]))
        with rados.ReadOpCtx() as read, rados.WriteOpCtx() as write:
            entries, _ = pool.get_omap_vals(read, "", "", 1000)
            pool.operate_read_op(read, f"journal.{old}")
            pool.set_omap(write, *zip(*(entry for entry in entries if not entry[0].startswith("client_"))))
            pool.operate_write_op(write, f"journal.{new}")


@contextlib.contextmanager
def failing(pool):
    run("ceph", "osd", "pool", "set", pool, "eio", "true")
    try:
        yield
    finally:
        run("ceph", "osd", "pool", "set", pool, "eio", "false")


@pytest.fixture
def data_pool(name):
    run("ceph", "osd", "pool", "create", name, "1")
    yield name
    run("ceph", "osd", "pool", "rm", name, name, "--yes-i-really-really-mean-it")


def fails(server):
    """Clients learn of a pool's flag a little late."""
    with contextlib.suppress(libnbd.Error):
        return not server.connect().pread(512, 64 * KIB)
    return True


@pytest.mark.ceph16
def test_librbd_replays_our_writes_and_jobs_on_an_empty_image(name, open_image):
    for spec in (name, f"{name}-copy"):
        create(spec, *SMALL_SETS)
    register_reader(name)
    with Server(name, "--exclusive", "--id", "user") as server, open_image(name) as asker:
        model = Model(SIZE // 2)
        for seed, job in enumerate([
            lambda: asker.create_snap("a"), lambda: asker.resize(SIZE // 2 + 5000), lambda: asker.create_snap("b"),
            lambda: asker.resize(SIZE), lambda: asker.protect_snap("a"),
            lambda: asker.metadata_set("k", "v"), lambda: asker.create_snap("d"), lambda: asker.remove_snap("b"),
        ]):
            exercise(server, model, seed, rounds=1)
            job()
    copy_journal(name, f"{name}-copy")
    with open_image(f"{name}-copy") as copy:
        copy.read(0, 1)
    with open_image(name, read_only=True) as ours, open_image(f"{name}-copy", read_only=True) as copy:
        found, expected = describe(copy), describe(ours)
    assert_same(*({key: value for key, value in it.items() if "diff" not in key} for it in (found, expected)))
    assert found["snapshots"] == ["a", "d"]


@pytest.mark.ceph16
def test_we_replay_all_that_librbd_records(name, open_image):
    for spec in (name, f"{name}-copy"):
        create(spec, *SMALL_SETS)
    register_reader(name)
    noise = random.Random(1)
    for jobs in [
        [lambda: image.create_snap("a"), lambda: image.resize(SIZE * 2), lambda: image.create_snap("b"),
         lambda: image.discard(100 * KIB, 700 * KIB), lambda: image.write_zeroes(1000, 5000)],
        [lambda: image.rollback_to_snap("a"), lambda: image.protect_snap("a"),
         lambda: image.write_zeroes(MIB, 8 * KIB, librbd.RBD_WRITE_ZEROES_FLAG_THICK_PROVISION),
         lambda: image.metadata_set("k", "v"), lambda: image.set_snap_limit(5), lambda: image.resize(SIZE - 5000),
         lambda: image.create_snap("d"), lambda: image.remove_snap("b")],
    ]:
        with open_image(name, conf={"rbd_discard_on_zeroed_write_same": "false"}) as image:
            for job in jobs:
                image.write(noise.randbytes(MIB + 100), noise.randrange(200 * KIB))
                job()
    copy_journal(name, f"{name}-copy")
    with Server(f"{name}-copy", "--id", "user") as server:
        assert server.connect().get_size() == SIZE - 5000
    with open_image(name, read_only=True) as theirs, open_image(f"{name}-copy", read_only=True) as copy:
        found, expected = describe(copy), describe(theirs)
        assert copy.get_snap_limit() == 5
    assert_same(*({key: value for key, value in it.items() if "diff" not in key} for it in (found, expected)))
    assert_object_map_valid(f"{name}-copy")


@pytest.mark.parametrize("successor", ["librbd", "nbd"])
def test_entries_that_never_reached_their_objects_are_replayed_after_a_kill(name, data_pool, open_image, successor):
    create(name, "--data-pool", data_pool)
    with Server(name, "--cache", "none") as server:
        client, address = server.connect(), lock_holder(name)["address"]
        client.pwrite(block(1), 0)
        with failing(data_pool):
            wait_for(lambda: fails(server))
            assert error_of(lambda: client.pwrite(block(2) * 7, 4 * KIB)) == "EIO"
            server.kill()
    evict(address)
    with open_image(name, read_only=True) as image:
        assert image.read(0, 32 * KIB) == block(1) + block(0) * 7
    # A read is enough.
    if successor == "librbd":
        with open_image(name) as image:
            assert image.read(0, 32 * KIB) == block(1) + block(2) * 7
    else:
        with Server(name) as server:
            assert server.connect().pread(32 * KIB, 0) == block(1) + block(2) * 7


def test_a_write_that_fails_after_its_entry_still_reaches_the_image_as_it_does_a_mirror(name, data_pool, open_image):
    create(name, "--data-pool", data_pool)
    with Server(name, "--cache", "none") as server:
        client = server.connect()
        client.pwrite(block(1), 0)
        with failing(data_pool):
            wait_for(lambda: fails(server))
            assert error_of(lambda: client.pwrite(block(2) * 2, 0)) == "EIO"
        wait_for(lambda: not fails(server))
        assert client.pread(8 * KIB, 0) == block(2) * 2
        client.pwrite(block(3), 0)
    with open_image(name, read_only=True) as image:
        assert image.read(0, 8 * KIB) == block(3) + block(2)


def test_the_journal_is_trimmed_but_not_under_a_mirror_until_that_lags_too_far(name):
    create(name, *SMALL_SETS)
    with Server(name, "--cache", "none", "--id", "user") as server:
        client = server.connect()
        client.pwrite(block(1) * 512, 0)
        wait_for(lambda: len(journal_objects(name)) <= 1 + 2 * 3)
        register_reader(name)
        client.pwrite(block(2) * 512, 0)
        rbd("config", "image", "set", name, "rbd_journal_max_concurrent_object_sets", "12")
        assert len(journal_objects(name)) > 25
        client.pwrite(block(3) * 512, 0)
        wait_for(lambda: len(journal_objects(name)) <= 1 + 2 * 3)
    assert "disconnected" in rbd("journal", "status", "--image", name)
    assert "0 errors" in rbd("journal", "inspect", "--image", name)


def test_a_damaged_journal_is_refused_by_name(name, open_image, tmp_path):
    for spec in (name, f"{name}-copy"):
        create(spec)
    register_reader(name)
    with open_image(name) as image:
        image.write(block(1), 0)
    copy_journal(name, f"{name}-copy")
    [first] = [it for it in journal_objects(f"{name}-copy") if it.endswith(".0")]
    with rados.Rados(conffile="") as connection, connection.open_ioctx("rbd") as pool:
        pool.write(first, b"x", 1000)
    refusal = nbd("serve", f"{name}-copy", "--socket", tmp_path / "socket", status=1)
    assert first in refusal and "checksum" in refusal
    rbd("feature", "disable", f"{name}-copy", "journaling")
    with Server(f"{name}-copy") as server:
        server.connect().pwrite(block(2), 0)


def test_damage_that_shows_after_a_takeover_fails_requests_until_the_journal_is_given_up(name):
    create(name)
    with Server(name) as dying, Server(name) as server:
        address = lock_holder(name)["address"]
        with rados.Rados(conffile="") as connection, connection.open_ioctx("rbd") as pool:
            pool.write_full(f"journal_data.{pool.get_pool_id()}.{rbd_json('info', name)['id']}.0", b"x" * 100)
        dying.kill()
        evict(address)
        assert error_of(lambda: server.connect().pread(512, 0)) == "EIO"
        wait_for(lambda: "is damaged" in server.log() and "rbd feature disable" in server.log())
        rbd("feature", "disable", name, "journaling")
        server.connect().pwrite(block(1), 0)


@pytest.mark.ceph16
def test_journaling_comes_and_goes_under_load_and_librbd_takes_turns(name, open_image):
    rbd("create", name, "--size", "32M")
    with Server(name, "--id", "user") as server:
        load = Load(name, server)
        try:
            for verb in ("enable", "disable", "enable"):
                load.advance()
                rbd("feature", verb, name, "journaling", *SMALL_SETS * (verb == "enable"))
                assert bool(journal_objects(name)) == (verb == "enable")
            with open_image(name) as peer:
                for number in (1, 2):
                    load.advance()
                    peer.write(block(number), 24 * MIB)
                    assert server.connect().pread(4 * KIB, 24 * MIB) == block(number)
        finally:
            load.finished.set()
            load.result.result(60)
    rbd("resize", "--no-progress", "--allow-shrink", name, "--size", "24M")
    assert_exported(name, load.model)
    assert_object_map_valid(name)


def test_nbd_creates_and_removes_a_journaled_image(name, open_image):
    nbd("create", name, "--size", "8M", *JOURNALED)
    create(f"{name}-stock")
    ours, stock = (rbd_json("journal", "info", "--image", spec) for spec in (name, f"{name}-stock"))
    assert [ours[key] for key in ("order", "splay_width")] == [stock[key] for key in ("order", "splay_width")]
    assert rbd_json("journal", "status", "--image", name) == rbd_json("journal", "status", "--image", f"{name}-stock")
    with open_image(name) as image:
        image.write(block(1), 0)
    left = set(journal_objects(name))
    nbd("rm", name)
    assert len(left) > 1 and not left & set(run("rados", "-p", "rbd", "ls").split())
