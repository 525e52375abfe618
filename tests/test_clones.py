"""Long chains of clones: what they cost the OSDs, and ancestors that change although nobody tells us."""

import os
import time

import nbd as libnbd
import pytest

from support import (KIB, MIB, Server, allocation, assert_object_map_valid, block, clone, error_of, osd_operations,
                     rbd, run, wait_for)

OBJECT, OBJECTS = 64 * KIB, 64
SIZE = OBJECT * OBJECTS


def make_chain(name, open_image, depth, flags=lambda level: [], protect=False):
    """Gives the images, oldest first, and the content of the last. The first has data in its first 48 objects.
    Each later ancestor has an object of its own, and has discarded another."""
    specs, content = [f"{name}-{level}" for level in range(depth + 1)], bytearray(SIZE)
    for level, spec in enumerate(specs):
        if level == 0:
            rbd("create", spec, "--size", f"{SIZE}B", "--object-size", "64K", *flags(level))
        elif protect:
            rbd("clone", "--rbd-default-clone-format", "1", f"{specs[level - 1]}@base", spec)
        else:
            clone(f"{specs[level - 1]}@base", spec, *flags(level))
        if level < depth:
            with open_image(spec) as image:
                start, length = (level * OBJECT + 512, 4 * KIB) if level else (0, 48 * OBJECT)
                content[start:start + length] = data = os.urandom(length)
                image.write(data, start)
                if level:
                    content[(level + 20) * OBJECT:(level + 21) * OBJECT] = bytes(OBJECT)
                    image.discard((level + 20) * OBJECT, OBJECT)
                image.create_snap("base")
                if protect:
                    image.protect_snap("base")
    return specs, content


def test_a_long_chain_costs_one_operation_for_each_read_and_none_for_holes(name, open_image):
    specs, content = make_chain(name, open_image, 14)
    with Server(specs[-1], "--cache", "none", "--exclusive") as server:
        client, before = server.connect(), osd_operations()
        runs = allocation(client, 0, SIZE)
        for offset in range(0, SIZE, OBJECT):
            assert client.pread(4 * KIB, offset) == content[offset:offset + 4 * KIB]
        # A few are the lease's.
        assert 48 <= osd_operations() - before <= 48 + 10
    assert runs == [(0, 48 * OBJECT, False), (48 * OBJECT, 16 * OBJECT, True)]


def test_without_object_maps_only_the_first_read_of_an_object_asks_every_ancestor(name, open_image):
    specs, content = make_chain(name, open_image, 6, lambda level: ["--image-feature", "layering"])
    with Server(specs[-1]) as server:
        client = server.connect()
        assert client.pread(SIZE, 0) == content
        before = osd_operations()
        for offset in range(30 * OBJECT, 48 * OBJECT, OBJECT):
            assert client.pread(4 * KIB, offset) == content[offset:offset + 4 * KIB]
        # The clone, its parent, and the ancestor that has the object.
        assert 3 * 18 <= osd_operations() - before <= 3 * 18 + 10


@pytest.mark.parametrize("features", ["layering", "layering,exclusive-lock,object-map"])
def test_an_ancestor_is_migrated_while_reads_go_on(name, open_image, features):
    specs, content = make_chain(name, open_image, 3, lambda level: ["--image-feature", features])
    with Server(specs[-1], "--cache", "none") as server:
        rbd("migration", "prepare", specs[0], f"{name}-moved")
        rbd("migration", "execute", "--no-progress", f"{name}-moved")
        rbd("migration", "commit", "--no-progress", "--force", f"{name}-moved")
        client, buffers = server.connect(), {}
        for offset in range(0, SIZE, 4 * KIB):
            buffers[offset] = libnbd.Buffer(4 * KIB)
            client.aio_pread(buffers[offset], offset)
            client.poll(0)
        while client.aio_in_flight():
            client.poll(-1)
        assert b"".join(buffer.to_bytearray() for buffer in buffers.values()) == content


def remove(spec):
    rbd("snap", "purge", "--no-progress", spec)
    rbd("rm", "--no-progress", spec)


@pytest.mark.parametrize("kind", [pytest.param("mapped", marks=pytest.mark.ceph16), "protected",
                                  "base-without-map", "no-maps"])
@pytest.mark.parametrize("flattened, removed", [(1, [0]), (2, [1]), (3, [2]), (3, [2, 1, 0])])
def test_an_ancestor_is_flattened_and_its_own_ancestors_go(name, open_image, flattened, removed, kind):
    def flags(level):
        mapped = kind != "no-maps" and (level or kind != "base-without-map")
        return ["--image-feature", "layering,deep-flatten" + ",exclusive-lock,object-map" * bool(mapped)]

    specs, content = make_chain(name, open_image, 4, flags, protect=kind == "protected")
    with Server(specs[-1], "--cache", "none") as server, Server(specs[-1], "--read-only") as reader:
        # Only one of them learns which objects are missing.
        assert server.connect().pread(SIZE, 0) == content
        rbd("flatten", "--no-progress", specs[flattened])
        for level in removed:
            if kind == "protected":
                rbd("snap", "unprotect", f"{specs[level]}@base")
            remove(specs[level])
        # What the removed image had discarded must not show the data that is behind it.
        for offset in (21 * OBJECT, 22 * OBJECT):
            assert reader.connect().pread(OBJECT, offset) == bytes(OBJECT)
        runs = allocation(reader.connect(), 0, SIZE)
        assert runs[-1] == (48 * OBJECT, 16 * OBJECT, True)
        assert all(content[offset:offset + length] == bytes(length) for offset, length, is_hole in runs if is_hole)
        assert reader.connect().pread(SIZE, 0) == content
        # Each of these copies an object up.
        client = server.connect()
        for offset in range(8 * KIB, SIZE, 2 * OBJECT):
            content[offset:offset + 4 * KIB] = block(offset)
            client.pwrite(block(offset), offset)
        assert client.pread(SIZE, 0) == content
    with open_image(specs[-1]) as image:
        assert image.read(0, SIZE) == content
    if kind != "no-maps":
        assert_object_map_valid(specs[-1])


@pytest.mark.parametrize("features", ["layering,deep-flatten", "layering,deep-flatten,exclusive-lock,object-map"])
def test_a_former_ancestor_is_written_after_its_snapshot_is_removed(name, open_image, features):
    specs, content = make_chain(name, open_image, 2, lambda level: ["--image-feature", features])
    with Server(specs[-1], "--cache", "none") as server:
        client = server.connect()
        assert client.pread(SIZE, 0) == content
        rbd("flatten", "--no-progress", specs[1])
        rbd("snap", "purge", "--no-progress", specs[0])
        # The OSDs now give this to readers of the snapshot. Times of change are told apart by the second.
        time.sleep(1)
        with open_image(specs[0]) as image:
            image.write(block(1), 5 * OBJECT)
        assert client.pread(OBJECT, 5 * OBJECT) == content[5 * OBJECT:6 * OBJECT]


@pytest.mark.parametrize("is_flattened", [True, False])
def test_the_data_pool_of_an_ancestor_is_deleted(name, open_image, is_flattened):
    run("ceph", "osd", "pool", "create", name, "1")
    specs, content = make_chain(name, open_image, 2, lambda level: ["--data-pool", "rbd" if level else name])
    with Server(specs[-1], "--cache", "none") as server:
        if is_flattened:
            rbd("flatten", "--no-progress", specs[1])
        run("ceph", "osd", "pool", "rm", name, name, "--yes-i-really-really-mean-it")
        client = server.connect()

        def read_for_a_while():
            # The OSDs learn of it late, on a busy machine by several seconds.
            for _ in range(30 if is_flattened else 600):
                assert client.pread(SIZE, 0) == content
                time.sleep(0.1)

        if is_flattened:
            read_for_a_while()
        else:
            assert error_of(read_for_a_while) == "EIO"
            wait_for(lambda: "has been deleted" in server.log())


@pytest.mark.parametrize("layout", ["", "--stripe-unit 2M --stripe-count 2", "--stripe-unit 4K --stripe-count 3"])
def test_a_large_object_is_copied_up_whole_into_every_snapshot(name, open_image, layout):
    content = bytearray(13 * MIB + 512)
    rbd("create", name, "--size", f"{len(content)}B")
    with open_image(name) as parent:
        for start, end in [(5, MIB + 7), (2 * MIB - 1, 2 * MIB), (3 * MIB, 9 * MIB), (13 * MIB, len(content))]:
            content[start:end] = data = os.urandom(end - start)
            parent.write(data, start)
        parent.create_snap("base")
    clone(f"{name}@base", f"{name}-child", *layout.split())
    rbd("snap", "create", "--no-progress", f"{name}-child@before")
    before = bytes(content)
    with Server(f"{name}-child") as server:
        client = server.connect()
        for offset in range(0, 13 * MIB, MIB):
            content[offset:offset + 4 * KIB] = block(offset)
            client.pwrite(block(offset), offset)
    for snapshot, expected in [(None, content), ("before", before)]:
        with open_image(f"{name}-child", snapshot=snapshot) as child:
            assert child.read(0, len(content)) == expected
    assert_object_map_valid(f"{name}-child", f"{name}-child@before")
