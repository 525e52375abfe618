"""Seeded random requests over two connections, through a cache small enough to evict, against a byte model."""

import json

import pytest

from model import Model, assert_exported, exercise
from support import GIB, MIB, TIB, Server, assert_object_map_valid, nbd, rbd

SMALL_CACHE = ["--cache-size", "2M"]
# Neither is a multiple of the object size, and the first is not even one of 512.
SMALL, HUGE = 21 * MIB + 12345, 2 * TIB + 101 * MIB + 512


def new_model(size):
    return Model(size, around=[4 * GIB, 2 * TIB])


@pytest.mark.parametrize("size, mode", [(SMALL, "auto"), (HUGE, "auto"), (SMALL, "writethrough"), (SMALL, "none")])
def test_directory_store(directory, size, mode):
    nbd(*directory, "create", "disk", "--size", f"{size}B")
    model = new_model(size)
    with Server("disk", *directory, *SMALL_CACHE, "--cache", mode) as server:
        exercise(server, model, seed=size, rounds=400)

    # The files themselves are the judge, read as docs/formats.md describes them.
    folder = directory[1] / "rbd/disk"
    header = json.loads((folder / "header.json").read_text())

    def read(offset, length):
        data, object_size = b"", 1 << header["order"]
        for number in range(offset // object_size, (offset + length - 1) // object_size + 1):
            path = folder / f"rbd_data.{header['id']}.{number:016x}"
            data += (path.read_bytes() if path.exists() else b"").ljust(object_size, b"\0")
        return data[offset % object_size:][:length]

    model.assert_same(read)


@pytest.mark.parametrize("size, mode, flags", [
    (SMALL, "auto", ""),
    (HUGE, "auto", ""),
    (HUGE, "auto", "--object-size 32M"),
    (SMALL, "writethrough", ""),
    (SMALL, "none", ""),
    (SMALL, "auto", "--image-feature layering"),
    (SMALL, "writeback", "--image-feature layering"),
    (SMALL, "auto", "--image-feature exclusive-lock"),
])
def test_ceph(name, size, mode, flags):
    rbd("create", name, "--size", f"{size}B", *flags.split())
    model, snapshots = new_model(size), {}
    with Server(name, "--id", "user", *SMALL_CACHE, "--cache", mode) as server:
        # The second half writes over a snapshot, which must not change.
        for half in (1, 2):
            exercise(server, model, seed=f"{size}{mode}{flags}{half}", rounds=120)
            rbd("snap", "create", "--no-progress", f"{name}@{half}")
            snapshots[f"{name}@{half}"] = model.copy()
    for spec, expected in snapshots.items():
        assert_exported(spec, expected)
    if size == SMALL and "--image-feature" not in flags:
        assert_object_map_valid(name, *snapshots)
    elif "32M" in flags:
        # The check asks for every object, so it takes minutes on terabytes of smaller ones. The diff that was
        # exported above relies on the map too.
        assert_object_map_valid(name)
    with Server(f"{name}@1", "--id", "user", *SMALL_CACHE) as server:
        client = server.connect()
        assert client.is_read_only()
        snapshots[f"{name}@1"].assert_same(lambda offset, length: client.pread(length, offset))
