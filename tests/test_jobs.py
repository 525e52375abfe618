"""The jobs that other clients ask of us while we own the lock, judged by what librbd does in our place."""

import errno
import random
import struct
import subprocess

import pytest
import rados
import rbd as librbd

from support import (KIB, MIB, Server, assert_object_map_valid, block, clone, evict, lock_holder, rbd, rbd_json, run,
                     stored_objects, wait_for)
from twins import OBJECT, SIZE, Twins, content, diff

DEFAULT, JOURNALED = 61, 125


def create(spec, *flags, size=SIZE, objects=OBJECT):
    rbd("create", spec, "--size", f"{size}B", "--object-size", f"{objects}B", *flags)


def create_parent(spec, open_image, size=SIZE, objects=OBJECT):
    """Its last quarter is empty."""
    create(spec, size=size, objects=objects)
    with open_image(spec) as image:
        image.write(random.Random(0).randbytes(size * 3 // 4), 0)
        image.create_snap("base")


def resize(size):
    return lambda image: image.resize(size)


def snapshot(name):
    return lambda image: image.create_snap(name)


def features(bits, enable):
    return lambda image: image.update_features(bits, enable)


@pytest.mark.ceph16
@pytest.mark.parametrize("bits", [DEFAULT, JOURNALED], ids=["plain", "journaled"])
def test_every_job_leaves_what_librbd_would(name, open_image, bits):
    for spec in (name, f"{name}-twin"):
        create(spec, "--rbd-default-features", bits)
    with Twins(name, f"{name}-twin", open_image) as twins:
        for job in [
            snapshot("a"), resize(SIZE * 2), snapshot("b"), resize(SIZE - 100 * KIB), snapshot("c"), resize(SIZE),
            lambda image: image.remove_snap("b"), lambda image: image.rename_snap("c", "d"),
            lambda image: image.protect_snap("a"), lambda image: image.metadata_set("k", "v"),
            lambda image: image.metadata_set("gone", "v"), lambda image: image.metadata_remove("gone"),
            lambda image: image.rebuild_object_map(), snapshot("e"), lambda image: image.remove_snap("e"),
        ]:
            twins.run(job)
        assert twins.ask(lambda image: image.remove_snap("a")) == errno.EBUSY
        assert twins.ask(features(librbd.RBD_FEATURE_EXCLUSIVE_LOCK, False)) == errno.EINVAL
        twins.run(lambda image: image.unprotect_snap("a"))
        for spec in twins.specs:
            rbd("rename", spec, f"{spec}-new")
        twins.specs = [f"{spec}-new" for spec in twins.specs]
        twins.compare()
        assert twins.server.log().count("acquired") == 1
    twins.assert_maps_valid()
    assert name not in rbd_json("ls")
    run("rados", "-p", "rbd", "stat", f"rbd_id.{name}", status=1)


def test_the_object_map_goes_and_comes_back(name, open_image):
    for spec in (name, f"{name}-twin"):
        create(spec)
    with Twins(name, f"{name}-twin", open_image) as twins:
        for job in [snapshot("a"), features(librbd.RBD_FEATURE_OBJECT_MAP, False)]:
            twins.run(job)
        assert f"rbd_object_map.{twins.askers[0].id()}" not in run("rados", "-p", "rbd", "ls")
        for job in [snapshot("b"), features(librbd.RBD_FEATURE_OBJECT_MAP, True),
                    lambda image: image.rebuild_object_map(), features(librbd.RBD_FEATURE_DEEP_FLATTEN, False)]:
            twins.run(job)
    assert_object_map_valid(name)


def test_a_lost_object_map_is_rebuilt(name):
    create(name)
    run("rados", "-p", "rbd", "rm", f"rbd_object_map.{rbd_json('info', name)['id']}")
    with Server(name, "--exclusive") as server:
        server.connect().pwrite(block(1), MIB)
        rbd("snap", "create", "--no-progress", f"{name}@a")
        server.connect().pwrite(block(2), 0)
        rbd("object-map", "rebuild", "--no-progress", name)
        assert rbd_json("info", name)["flags"] == []
    assert_object_map_valid(name)


@pytest.mark.parametrize("feature, clone_format", [("deep-flatten", 2), ("journaling", 1)])
def test_a_clone_shrinks_and_is_flattened(name, open_image, feature, clone_format):
    parent = f"{name}-parent"
    create_parent(parent, open_image)
    rbd("snap", "protect", f"{parent}@base")
    for spec in (name, f"{name}-twin"):
        rbd("clone", f"{parent}@base", spec, "--rbd-default-clone-format", clone_format,
            "--image-feature", f"layering,exclusive-lock,object-map,{feature}")
    with Twins(name, f"{name}-twin", open_image) as twins:
        for job in [snapshot("a"), resize(SIZE // 2 + 8 * KIB), resize(SIZE), snapshot("b")]:
            twins.run(job)
        twins.run(lambda image: image.flatten())
        assert len(rbd_json("children", f"{parent}@base")) == (0 if feature == "deep-flatten" else 2)
        for taken in "ab":
            twins.run(lambda image: image.remove_snap(taken))
        assert rbd_json("children", f"{parent}@base") == []
    twins.assert_maps_valid()


@pytest.mark.parametrize("parent_has_owner", [False, True])
def test_a_flatten_removes_the_parents_snapshot_from_the_trash(name, open_image, parent_has_owner):
    parent = f"{name}-parent"
    create_parent(parent, open_image)
    clone(f"{parent}@base", name)
    rbd("snap", "rm", "--no-progress", f"{parent}@base")
    with Server(name, "--exclusive", "--id", "user"), open_image(parent) as image:
        if parent_has_owner:
            image.lock_acquire(librbd.RBD_LOCK_MODE_EXCLUSIVE)
        rbd("flatten", "--no-progress", name)
        assert rbd_json("snap", "ls", "--all", parent) == []
        with open_image(name, read_only=True) as flat:
            assert content(flat) == content(image)
    assert_object_map_valid(parent, name)


def test_a_snapshot_with_clones_goes_to_the_trash_and_one_of_the_first_format_stays_protected(name):
    create(name, "--rbd-default-features", JOURNALED)
    with Server(name, "--exclusive", "--id", "user"):
        for taken in ("first", "second"):
            rbd("snap", "create", "--no-progress", f"{name}@{taken}")
        rbd("snap", "protect", f"{name}@first")
        rbd("clone", "--rbd-default-clone-format", "1", f"{name}@first", f"{name}-1")
        clone(f"{name}@second", f"{name}-2")
        rbd("snap", "unprotect", f"{name}@first", status=errno.EBUSY)
        rbd("snap", "rm", "--no-progress", f"{name}@second")
        assert [it["namespace"]["type"] for it in rbd_json("snap", "ls", "--all", name)] == ["user", "trash"]
        for child in "12":
            rbd("rm", "--no-progress", f"{name}-{child}")
        rbd("snap", "unprotect", f"{name}@first")
        assert [(it["name"], it["protected"]) for it in rbd_json("snap", "ls", "--all", name)] == [("first", "false")]


@pytest.mark.parametrize("flags", ["", "--data-pool coded"])
def test_sparsify_frees_zeros(name, pools, open_image, flags):
    for spec in (name, f"{name}-twin"):
        create(spec, *flags.split())
    with Twins(name, f"{name}-twin", open_image) as twins:
        twins.write(0, bytes(2 * OBJECT) + block(1) + bytes(OBJECT - 4 * KIB) + block(2) * 64)
        twins.ask(snapshot("a"))
        twins.run(lambda image: twins.server.connect().flush() or image.sparsify(4 * KIB))
        with open_image(name, read_only=True) as image:
            assert not set(range(2 * 64, 3 * 64)) <= diff(image, None)[True]
    assert_object_map_valid(name)


def test_a_server_without_the_key_leaves_a_shrink_to_the_client_that_has_it(name, tmp_path):
    (passphrase := tmp_path / "passphrase").write_text("secret")
    (header := tmp_path / "header").write_bytes(bytes(32 * MIB))
    run("/sbin/cryptsetup", "luksFormat", "-q", "--type", "luks2", "--pbkdf", "pbkdf2", "--pbkdf-force-iterations",
        "1000", header, passphrase)
    rbd("import", "--no-progress", header, name)
    with Server(name) as server:
        server.connect().pwrite(block(1), 24 * MIB - 4 * KIB)
        rbd("resize", "--no-progress", name, "--size", "8M", "--allow-shrink",
            "--encryption-passphrase-file", passphrase)
        assert server.connect().pread(4 * KIB, 24 * MIB - 4 * KIB) == block(1)
    assert rbd_json("info", name)["size"] == 24 * MIB


def test_the_snapshot_limit_holds_and_leaks_nothing(name):
    create(name)
    rbd("snap", "limit", "set", name, "--limit", "1")
    with Server(name, "--exclusive"):
        rbd("snap", "create", "--no-progress", f"{name}@a")
        rbd("snap", "create", "--no-progress", f"{name}@b", status=errno.EDQUOT)
    assert run("rados", "-p", "rbd", "ls").count(f"rbd_object_map.{rbd_json('info', name)['id']}") == 2


def test_a_repeated_request_is_done_once_and_answered_again(name, cluster):
    create(name)
    body = struct.pack("<II1sBBIIQQQQ", 8, 1, b"a", 1, 1, 4, 0, 77, 1, 1, 0)
    header, heard = f"rbd_header.{rbd_json('info', name)['id']}", []
    with Server(name) as server, rados.Rados(conffile="") as connection, connection.open_ioctx("rbd") as pool:
        complete = struct.pack("<BBIIQQQi", 7, 1, 32, 5, 77, 1, 1, 0)
        with pool.watch(header, lambda *notification: heard.append(notification[-1])):
            for count in (1, 2):
                pool.notify(header, struct.pack("<BBI", 7, 1, len(body)).decode() + body.decode())
                wait_for(lambda: heard.count(complete) == count)
        assert server.log().count("running `snap create") == 1
    assert len(rbd_json("snap", "ls", name)) == 1


@pytest.mark.parametrize("dying", ["asker", "owner", "nobody"])
def test_a_flatten_ends_whoever_dies_or_takes_the_lock(name, open_image, dying):
    parent = f"{name}-parent"
    create_parent(parent, open_image, objects=4 * KIB)
    clone(f"{parent}@base", name)
    command = ["rbd", "flatten", "--no-progress", "--rbd-request-timed-out-seconds", "2", name]
    with Server(name) as server, subprocess.Popen(command) as asker:
        wait_for(lambda: "running `flatten`" in server.log() and stored_objects(name))
        with server.stopped():
            assert "parent" in rbd_json("info", name)
            ours = lock_holder(name)["address"]
            if dying == "asker":
                asker.kill()
                evict(*(it["address"] for it in rbd_json("status", name)["watchers"] if it["address"] != ours))
            elif dying == "owner":
                server.kill()
                evict(ours)
        if dying == "nobody":
            with open_image(name) as other:
                other.lock_acquire(librbd.RBD_LOCK_MODE_EXCLUSIVE)
                assert asker.wait(90) == 0
            wait_for(lambda: "left to the lock's next owner" in server.log())
        assert dying != "owner" or asker.wait(90) == 0
        wait_for(lambda: "parent" not in rbd_json("info", name))
    with open_image(name, read_only=True) as flat, open_image(parent, read_only=True) as original:
        assert content(flat) == content(original)
