"""`--since` and `base:allocation`, judged by the snapshots' content and by librbd's diff."""

import json
import os
import random
import re
import time

import nbd as libnbd
import pytest
import rbd as librbd

from luks import QUICK_PBKDF2, luks_format
from support import (GIB, KIB, MIB, TIB, Server, allocation, clone, error_of, nbd, osd_operations, rbd, rbd_json, run,
                     wait_for)

OBJECT = 64 * KIB
SIZE = 24 * OBJECT
SMALL = ["--object-size", "64K"]
KINDS = {
    "fast-diff": SMALL,
    "no-map": [*SMALL, "--image-feature", "layering"],
    "striped": [*SMALL, "--stripe-unit", "16K", "--stripe-count", "3"],
    "erasure-coded": [*SMALL, "--data-pool", "coded"],
    "format-1": [*SMALL, "--image-format", "1"],
    "clone": SMALL,
    "clone-without-deep-flatten": [*SMALL, "--image-feature", "layering,exclusive-lock,object-map,fast-diff"],
    "striped-clone": [*SMALL, "--stripe-unit", "16K", "--stripe-count", "3"],
}


def connect(server, since, export=""):
    client = libnbd.NBD()
    client.add_meta_context(f"qemu:dirty-bitmap:{since}")
    client.set_export_name(export)
    client.connect_unix(str(server.socket))
    return client


def dirty(client, step=GIB, flags=0):
    """The (offset, length) of what has changed, asked for in requests of `step` bytes."""
    parts, offset, size = [], 0, client.get_size()

    def collect(_context, _offset, entries, _error):
        nonlocal offset
        for length, state in zip(entries[::2], entries[1::2]):
            assert state in (0, 1)
            if state and parts and sum(parts[-1]) == offset:
                parts[-1] = (parts[-1][0], parts[-1][1] + length)
            elif state:
                parts.append((offset, length))
            offset += length

    while offset < size:
        client.block_status(min(step, size - offset), offset, collect, flags)
    assert offset == size
    return parts


def mask(parts, size):
    """A number with a byte of 0xff for each byte of the parts."""
    return sum(((1 << 8 * (end - start)) - 1) << 8 * start for start, end in merged(parts, size))


def merged(parts, size):
    result = []
    for start, end in sorted((offset, min(offset + length, size)) for offset, length in parts if offset < size):
        if result and start <= result[-1][1]:
            result[-1][1] = max(result[-1][1], end)
        else:
            result.append([start, end])
    return result


def ranges_of(number):
    found = re.finditer(b"[^\0]+", number.to_bytes(number.bit_length() // 8 + 1, "little"))
    return [(match.start(), len(match[0])) for match in found][:8]


def librbd_diff(image, since, only_data=False):
    parts = []
    image.diff_iterate(0, image.size(), since,
                       lambda offset, length, exists: parts.append((offset, length)) if exists or not only_data else 0)
    return parts


class History:
    """Random changes to one image, by librbd and by us, with snapshots between them."""

    def __init__(self, name, kind, seed, open_image):
        self.name, self.kind, self.random, self.open = name, kind, random.Random(f"{kind}-{seed}"), open_image
        self.snapshots, self.steps, self.has_parent = {}, [], "clone" in kind
        if self.has_parent:
            rbd("create", f"{name}-parent", "--size", f"{SIZE}B", "--object-size", "32K")
            with open_image(f"{name}-parent") as image:
                for _ in range(12):
                    self.write(image)
                image.create_snap("base")
            clone(f"{name}-parent@base", name, *KINDS[kind])
        else:
            rbd("create", name, "--size", f"{SIZE}B", *KINDS[kind], env={**os.environ, "RBD_FORCE_ALLOW_V1": "1"})

    def range(self, size):
        unit = self.random.choice([1, 512, 4 * KIB, OBJECT])
        offset = self.random.randrange(size) // unit * unit
        length = self.random.randint(1, self.random.choice([5000, 5000, OBJECT, 3 * OBJECT]))
        return offset, min(-(-length // unit) * unit, size - offset)

    def write(self, image):
        offset, length = self.range(image.size())
        image.write(self.random.randbytes(length), offset)

    def discard(self, image):
        image.discard(*self.range(image.size()))

    def zero(self, image):
        image.write_zeroes(*self.range(image.size()))

    def resize(self, image):
        image.resize(self.random.randint(SIZE // 1024, SIZE // 400) * 512)

    def serve(self, image):
        with Server(self.name) as server:
            client = server.connect()
            for _ in range(4):
                offset, length = self.range(image.size())
                client.pwrite(self.random.randbytes(length), offset)
                self.random.choice([client.trim, client.zero])(*self.range(image.size())[::-1])

    def remove_snapshot(self, image):
        if len(self.snapshots) > 1:
            image.remove_snap(name := self.random.choice(list(self.snapshots)))
            del self.snapshots[name]

    def roll_back(self, image):
        if self.snapshots:
            image.rollback_to_snap(self.random.choice(list(self.snapshots)))

    def flatten(self, image):
        if self.has_parent:
            image.flatten()
        self.has_parent = False

    def sparsify(self, image):
        if self.kind != "format-1":
            image.sparsify(4 * KIB)

    def invalidate_maps(self, image):
        """The maps miss the write, and are flagged as invalid afterwards."""
        features = image.features() & (librbd.RBD_FEATURE_OBJECT_MAP | librbd.RBD_FEATURE_FAST_DIFF)
        if features:
            image.update_features(features, False)
            self.write(image)
            image.update_features(features, True)

    def rebuild_maps(self, image):
        if image.features() & librbd.RBD_FEATURE_OBJECT_MAP:
            image.rebuild_object_map()
            for name in self.snapshots:
                with self.open(self.name, snapshot=name) as snapshot:
                    snapshot.rebuild_object_map()

    def run(self, weights, count):
        with self.open(self.name, conf={"rbd_skip_partial_discard": "false"}) as image:
            for number in range(count):
                for step in self.random.choices(list(weights), list(weights.values()), k=self.random.randint(0, 5)):
                    self.steps.append(step)
                    getattr(self, step)(image)
                image.create_snap(name := f"s{number}")
                self.steps.append(name)
                self.snapshots[name] = None
        for name in self.snapshots:
            with self.open(self.name, snapshot=name, read_only=True) as image:
                self.snapshots[name] = image.read(0, image.size())
        print(*self.steps)

    def differences(self):
        """For each pair of snapshots: their names, the later one's size, and what we call changed."""
        names = list(self.snapshots)
        for index, earlier in enumerate(names):
            with Server("--pool", "rbd", "--since", earlier) as server:
                for later in names[index:]:
                    client, size = connect(server, earlier, f"{self.name}@{later}"), len(self.snapshots[later])
                    parts = dirty(client)
                    assert parts == dirty(client, *self.random.choice([(300_001,), (GIB, libnbd.CMD_FLAG_REQ_ONE)]))
                    contents = (self.snapshots[earlier][:size], self.snapshots[later])
                    old, new = (int.from_bytes(content, "little") for content in contents)
                    assert not ranges_of((old ^ new) & ~mask(parts, size)), f"missed between {earlier} and {later}"
                    yield earlier, later, size, parts


WRITES = {"write": 10, "discard": 4, "zero": 1, "serve": 1, "remove_snapshot": 1}
EVERYTHING = {**WRITES, "resize": 3, "roll_back": 1, "flatten": 0.5, "sparsify": 0.5, "invalidate_maps": 0.7,
              "rebuild_maps": 1}
SEEDS = range(*map(int, os.environ.get("SEEDS", "0..1").split("..")))
KIND_CASES = [pytest.param(kind, marks=[pytest.mark.ceph16] * (kind in ("fast-diff", "clone"))) for kind in KINDS]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KIND_CASES)
def test_no_change_is_missed(name, pools, open_image, kind, seed):
    history = History(name, kind, seed, open_image)
    history.run(EVERYTHING, 9)
    assert any([parts for *_, parts in history.differences()])
    with Server("--pool", "rbd") as server:
        for snapshot, content in history.snapshots.items():
            runs = allocation(server.connect(export=f"{name}@{snapshot}"), 0, len(content))
            assert not any(any(content[offset:offset + length]) for offset, length, is_hole in runs if is_hole)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", [case for case in KIND_CASES if "without" not in case.values[0]])
def test_changes_and_holes_are_as_exact_as_librbd_has_them(name, pools, open_image, kind, seed):
    history = History(name, kind, seed, open_image)
    history.run(WRITES, 5)
    # librbd takes a new object to mean that the parent had only zeros there. We mark them if the parent stores them.
    stored_zeros = 0
    if history.has_parent:
        with open_image(f"{name}-parent", snapshot="base", read_only=True) as parent:
            zeros = [(found.start(), len(found[0])) for found in re.finditer(b"\0{512,}", parent.read(0, SIZE))]
            stored_zeros = mask(librbd_diff(parent, None), SIZE) & mask(zeros, SIZE)
    for earlier, later, size, parts in history.differences():
        with open_image(name, snapshot=later, read_only=True) as image:
            allowed = mask(librbd_diff(image, earlier), size) | stored_zeros
            assert not ranges_of(mask(parts, size) & ~allowed), (earlier, later)
    with Server("--pool", "rbd") as server:
        for snapshot in [*history.snapshots, None]:
            runs = allocation(server.connect(export=f"{name}@{snapshot}" if snapshot else name), 0, SIZE)
            data = mask([(offset, length) for offset, length, is_hole in runs if not is_hole], SIZE)
            with open_image(name, snapshot=snapshot, read_only=True) as image:
                assert not ranges_of(data & ~mask(librbd_diff(image, None, only_data=True), SIZE)), snapshot


@pytest.fixture
def two_snapshots(name, open_image):
    rbd("create", name, "--size", "64M")
    with open_image(name) as image:
        image.write(os.urandom(9 * MIB), 0)
        image.create_snap("a")
        image.write(b"x" * 1000, 5 * MIB + 77)
        image.create_snap("b")
    return name


def test_nbdinfo_and_qemu_read_the_bitmap(two_snapshots):
    with Server(f"{two_snapshots}@b", "--since", "a") as server:
        [export] = json.loads(run("nbdinfo", "--json", server.uri))["exports"]
        assert export["contexts"] == ["base:allocation", "qemu:dirty-bitmap:a"]
        runs = json.loads(run("nbdinfo", "--json", "--map=qemu:dirty-bitmap:a", server.uri))
        assert [(it["offset"], it["length"]) for it in runs if it["description"] == "dirty"] == [(5 * MIB + 77, 1000)]
        # QEMU shows what is dirty as having no data.
        options = f"driver=nbd,server.type=unix,server.path={server.socket},x-dirty-bitmap=qemu:dirty-bitmap:a"
        runs = json.loads(run("qemu-img", "map", "--output=json", "--image-opts", options))
        assert [(it["start"], it["length"]) for it in runs if not it["data"]] == [(5 * MIB + 77, 1000)]


def test_what_cannot_be_compared_is_refused(two_snapshots, tmp_path):
    def refusal(spec, since):
        return nbd("serve", spec, "--since", since, "--socket", tmp_path / "socket", status=1)

    assert f"serve rbd/{two_snapshots}@SNAP" in refusal(f"rbd/{two_snapshots}", "a")
    assert "the later of the two" in refusal(f"{two_snapshots}@a", "b")
    assert "no snapshot" in refusal(f"{two_snapshots}@b", "typo")
    assert 'such as "a"' in refusal(f"{two_snapshots}@b", f"{two_snapshots}@a")
    with Server("--pool", "rbd", "--since", "b") as server:
        offers = [connect(server, "b", two_snapshots + end).can_meta_context("qemu:dirty-bitmap:b")
                  for end in ("", "@a", "@b")]
        wait_for(lambda: "cannot tell" in server.log() and "the later of the two" in server.log())
        assert offers == [False, False, True] and server.log().count("cannot tell") == 1


@pytest.mark.parametrize("removed", ["a", "b"])
def test_a_snapshot_that_is_removed_meanwhile_gives_an_error(two_snapshots, removed):
    with Server(f"{two_snapshots}@b", "--since", "a") as server:
        client = connect(server, "a")
        rbd("snap", "rm", "--no-progress", f"{two_snapshots}@{removed}")
        assert error_of(lambda: dirty(client)) == "EIO"


def test_a_rollback_is_a_change_although_fast_diff_denies_it(two_snapshots, open_image):
    with open_image(two_snapshots) as image:
        image.create_snap("c")
        image.write(b"y" * 512, 0)
        image.create_snap("d")
        image.rollback_to_snap("c")
        image.create_snap("e")
    with Server(f"{two_snapshots}@e", "--since", "d") as server:
        assert mask(dirty(connect(server, "d")), 512) == mask([(0, 512)], 512)


def test_changes_of_an_encrypted_image_are_whole_sectors_of_its_plain_text(name, tmp_path):
    (tmp_path / "key").write_text("secret")
    flags = ["--encryption-format", "luks2", "--encryption-passphrase-file", tmp_path / "key"]
    header = luks_format(tmp_path / "image", 48 * MIB, f"--sector-size 4096 {QUICK_PBKDF2}", tmp_path / "key")
    rbd("import", "--no-progress", header, name)
    for snapshot, offset, length in [("a", 0, 8 * MIB), ("b", 5 * MIB + 77, 5000)]:
        with Server(name, *flags) as server:
            server.connect().pwrite(snapshot.encode() * length, offset)
        rbd("snap", "create", "--no-progress", f"{name}@{snapshot}")
    with Server(f"{name}@b", "--since", "a", *flags) as server:
        assert dirty(connect(server, "a")) == [(5 * MIB, 8 * KIB)]


@pytest.mark.ceph16
def test_the_cost_follows_the_changes_and_not_the_size(name, open_image):
    rbd("create", name, "--size", "10T")
    places = [index * (TIB // 20) // MIB * MIB for index in range(200)]
    with open_image(name) as image:
        for offset in places:
            image.write(b"old", offset)
        # Objects from the snapshot's own second are looked at, to rule out a rollback.
        time.sleep(1)
        image.create_snap("a")
        for offset in places[::40]:
            image.write(b"new", offset + 1)
        image.create_snap("b")
    assert rbd_json("info", f"{name}@b")["flags"] == []
    before = osd_operations()
    with Server(f"{name}@b", "--since", "a") as server:
        assert dirty(connect(server, "a")) == [(offset + 1, 3) for offset in places[::40]]
    assert osd_operations() - before < 150
