"""Seeded random requests over two connections, through a cache small enough to evict, against a byte model."""

import json
import struct
import subprocess

import pytest

from model import Model, Workload
from support import GIB, MIB, TIB, Server, assert_object_map_valid, nbd, rbd, run

SMALL_CACHE = ["--cache-size", "2M"]
# Neither is a multiple of the object size, and the first is not even one of 512.
SMALL, HUGE = 21 * MIB + 12345, 2 * TIB + 101 * MIB + 512


def new_model(size):
    return Model(size, around=[4 * GIB, 2 * TIB])


def exercise(server, model, seed, rounds):
    clients = [server.connect(), server.connect(structured=False)]
    Workload(model, clients, seed).run(rounds)
    model.assert_same(lambda offset, length: clients[1].pread(length, offset))


def assert_exported(spec, model):
    """Stock rbd's export of an image matches the model. One of terabytes is exported as a diff, which skips holes."""
    if model.size < GIB:
        exported = subprocess.run(["rbd", "export", "--no-progress", spec, "-"], capture_output=True, check=True).stdout
        assert len(exported) == model.size
        return model.assert_same(lambda offset, length: exported[offset:offset + length])
    command = ["rbd", "export-diff", "--no-progress", "--whole-object", spec, "-"]
    diff = memoryview(subprocess.run(command, capture_output=True, check=True).stdout)[len(b"rbd diff v1\n"):]
    rebuilt = new_model(model.size)
    while (record := chr(diff[0])) != "e":
        if record == "t":
            diff = diff[5 + struct.unpack_from("<I", diff, 1)[0]:]
        elif record == "s":
            assert struct.unpack_from("<Q", diff, 1) == (model.size,)
            diff = diff[9:]
        else:
            offset, length = struct.unpack_from("<QQ", diff, 1)
            data = bytearray(diff[17:17 + length] if record == "w" else b"")
            diff = diff[17 + len(data):]
            for start, window in rebuilt.windows.items():
                first, end = max(start, offset), min(start + len(window), offset + len(data))
                if first < end:
                    window[first - start:end - start] = data[first - offset:end - offset]
                    data[first - offset:end - offset] = bytes(end - first)
            assert data.count(0) == len(data), f"data outside the windows, near {offset}"
    model.assert_same(lambda offset, length: rebuilt.windows[offset][:length])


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
    (SMALL, "auto", "--object-size 64K"),
    (SMALL, "auto", "--object-size 1M --stripe-unit 64K --stripe-count 3"),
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


def test_namespace_and_data_pool(name):
    run("ceph", "osd", "pool", "create", "data", "4")
    rbd("namespace", "create", "rbd/space")
    spec, model = f"rbd/space/{name}", new_model(SMALL)
    rbd("create", spec, "--size", f"{SMALL}B", "--data-pool", "data")
    with Server(spec, "--id", "user", *SMALL_CACHE) as server:
        exercise(server, model, seed=1, rounds=100)
    rbd("snap", "create", "--no-progress", f"{spec}@end")
    assert_exported(f"{spec}@end", model)
    assert_object_map_valid(spec)
