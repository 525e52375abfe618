"""Every kind of image under the byte model, judged by stock rbd before and after a flatten, and through its diffs."""

import random
import subprocess

import pytest

from model import Model, assert_exported, exercise
from support import KIB, MIB, Server, allocation, assert_object_map_valid, block, clone, nbd, rbd, rbd_json

SIZE = 19 * MIB + 512
STRIPED = "--object-size 1M --stripe-unit 64K --stripe-count 3"
NO_LOCK = "--image-feature layering"
NO_DEEP_FLATTEN = "--image-feature layering,exclusive-lock,object-map"

# Each is a chain of (pool, flags), oldest ancestor first, and then what happens before we open the last one.
LAYOUTS = {
    "4K-objects": ([("rbd", "--object-size 4K")], ""),
    "32M-objects": ([("rbd", "--object-size 32M")], ""),
    "striped": ([("rbd", STRIPED)], ""),
    "namespace-and-data-pool": ([("other/space", "--data-pool rbd")], ""),
    "erasure-coded": ([("rbd", "--data-pool coded")], ""),
    "format-1": ([("rbd", "--image-format 1")], ""),
    "mirrored": ([("other", "")], "mirror"),
    "clone": ([("rbd", ""), ("rbd", "--object-size 512K")], ""),
    "clone-without-snapshots-at-first": ([("rbd", ""), ("rbd", "--object-size 256K")], "late"),
    "clone-without-lock": ([("rbd", NO_LOCK), ("rbd", f"{NO_LOCK} --object-size 1M")], ""),
    "clone-without-deep-flatten": ([("rbd", ""), ("rbd", f"{NO_DEEP_FLATTEN} --object-size 1M")], ""),
    "deep-clone": ([("other/space", STRIPED), ("rbd", "--data-pool coded"), ("other", "--object-size 64K"),
                    ("rbd", "--object-size 512K --stripe-unit 16K --stripe-count 5 --data-pool coded")], ""),
    "trashed-parent": ([("other", ""), ("rbd", "--object-size 1M")], "trash"),
    "shrunk-overlap": ([("rbd", ""), ("rbd", "--object-size 2M")], "shrink"),
}


def build(name, chain, open_image):
    """Makes a chain of clones with librbd. Each has data and holes of its own."""
    model, specs, rng = Model(SIZE), [], random.Random(1)
    for depth, (pool, flags) in enumerate(chain):
        spec = f"{pool}/{name}-{depth}"
        if specs:
            rbd("snap", "create", "--no-progress", f"{specs[-1]}@base")
            clone(f"{specs[-1]}@base", spec, *flags.split())
        else:
            rbd("create", spec, "--size", f"{SIZE}B", *flags.split())
        with open_image(spec) as image:
            first = [(0, 7 * MIB + 5), (13 * MIB, SIZE - 13 * MIB)] if depth == 0 and len(chain) > 1 else []
            for offset, length in first + [(rng.randrange(SIZE - 300 * KIB), 300 * KIB) for _ in range(2)]:
                model.windows[0][offset:offset + length] = data = rng.randbytes(length)
                image.write(data, offset)
        specs.append(spec)
    return specs, model


def assert_diffs_rebuild(spec, revisions, copy):
    rbd("create", copy, "--size", "1M")
    previous = []
    for snapshot in revisions:
        command = ["rbd", "export-diff", "--no-progress", *previous, spec + snapshot, "-"]
        diff = subprocess.run(command, capture_output=True, check=True).stdout
        subprocess.run(["rbd", "import-diff", "--no-progress", "-", copy], input=diff, check=True)
        previous = ["--from-snap", snapshot[1:]]
    for snapshot, model in revisions.items():
        assert_exported(copy + snapshot, model)


@pytest.mark.parametrize("layout", [
    pytest.param(layout, marks=[pytest.mark.ceph16] * (layout in ("format-1", "deep-clone"))) for layout in LAYOUTS])
def test_layout(name, pools, open_image, monkeypatch, layout):
    monkeypatch.setenv("RBD_FORCE_ALLOW_V1", "1")
    chain, event = LAYOUTS[layout]
    (*ancestors, spec), model = build(name, chain, open_image)
    if event == "mirror":
        rbd("mirror", "image", "enable", spec, "snapshot")
    elif event == "trash":
        rbd("snap", "rm", "--no-progress", f"{ancestors[0]}@base")
        rbd("trash", "mv", ancestors[0])
    elif event == "shrink":
        cut = 5 * MIB + 4608
        for size in (cut, SIZE):
            rbd("resize", "--no-progress", "--allow-shrink", spec, "--size", f"{size}B")
        model.windows[0][cut:] = bytes(SIZE - cut)

    revisions = {}
    with Server(spec, "--id", "user", "--cache-size", "2M") as server:
        # Few rounds, so that each snapshot is followed by the first writes to some objects, and others never have any.
        for step, rounds in enumerate([6 if event == "late" else 0, 3, 12]):
            exercise(server, model, f"{layout}{step}", rounds)
            if step < 2:
                rbd("snap", "create", "--no-progress", f"{spec}@{step}")
            revisions[f"@{step}" if step < 2 else ""] = model.copy()
    with Server(f"{spec}@1", "--id", "user") as server:
        client = server.connect()
        assert client.is_read_only()
        for _ in range(2 if ancestors else 1):
            revisions["@1"].assert_same(lambda offset, length: client.pread(length, offset))
            for snapshot, expected in revisions.items():
                assert_exported(spec + snapshot, expected)
            if "parent" in rbd_json("info", spec):
                rbd("flatten", "--no-progress", spec)
    if "object-map" in rbd_json("info", spec).get("features", []):
        assert_object_map_valid(*(spec + snapshot for snapshot in revisions))
    assert_diffs_rebuild(spec, revisions, f"{name}-copy")
    assert spec.split("/")[-1] in nbd("ls", chain[-1][0]).split()


def test_a_discard_hides_the_parent_and_holes_show_through(name, open_image):
    rbd("create", name, "--size", "20M")
    with open_image(name) as parent:
        parent.write(block(1) * 3072, 0)
        parent.create_snap("base")
    clone(f"{name}@base", f"{name}-child")
    with Server(f"{name}-child") as server:
        client = server.connect()
        assert allocation(client, 0, 20 * MIB) == [(0, 12 * MIB, False), (12 * MIB, 8 * MIB, True)]
        client.trim(6 * MIB, 2 * MIB)
        client.trim(MIB, 9 * MIB)
    with open_image(f"{name}-child") as child:
        assert bytes(child.read(number * MIB, 1)[0] for number in range(13)) == bytes([1, 1, *[0] * 6, 1, 0, 1, 1, 0])
    assert "rbd rm" in nbd("rm", f"{name}-child", status=1)


def test_the_parent_may_go_once_the_clone_is_flattened_under_us(name, open_image):
    (parent, child), model = build(name, [("rbd", ""), ("rbd", "")], open_image)
    with Server(child, "--read-only") as reader, Server(child) as writer:
        rbd("flatten", "--no-progress", child)
        rbd("snap", "purge", "--no-progress", parent)
        rbd("rm", "--no-progress", parent)
        model.assert_same(lambda offset, length: reader.connect().pread(length, offset))
        exercise(writer, model, 1, 5)
    assert_exported(child, model)
