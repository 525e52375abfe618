"""Seeded random `rbd` commands against a busy export. Every snapshot must be a moment in the history of its writes."""

import concurrent.futures
import random
import threading

import pytest

from support import KIB, MIB, Server, assert_object_map_valid, block, clone, rbd, rbd_json, wait_for

BLOCKS = 4096
BUSY_BYTES = BLOCKS * 4 * KIB
PARENT = 2**40
LOCKED = "layering,deep-flatten,exclusive-lock,object-map"


class Writer:
    """Writes and trims, one at a time and never flushed. The model has one number for each block."""

    def __init__(self, server, seed):
        self.client, self.random, self.history = server.connect(), random.Random(seed), []
        self.finished = threading.Event()
        self.result = concurrent.futures.ThreadPoolExecutor().submit(self.work)

    def work(self):
        model = [PARENT] * BLOCKS
        while not self.finished.wait(0.002):
            # The part in use widens slowly, so that there are copy-ups for a long time.
            first = self.random.randrange(min(BLOCKS, 256 + len(self.history)))
            count = min(self.random.choice([1, 1, 1, 2, 8, 130]), BLOCKS - first)
            number = self.random.choice([0, *[len(self.history) + 1] * 4])
            model[first:first + count] = [number] * count
            if number:
                self.client.pwrite(block(number) * count, first * 4 * KIB)
            else:
                self.client.trim(count * 4 * KIB, first * 4 * KIB)
            self.history.append((first, count, number))
            probe = self.random.randrange(BLOCKS)
            assert self.client.pread(4 * KIB, probe * 4 * KIB) == block(model[probe])

    def advance(self):
        goal = len(self.history) + 20
        wait_for(lambda: len(self.history) >= goal or (self.result.done() and self.result.result()))

    def assert_was(self, image, least, most):
        """The image holds exactly the first n requests, for some n in these bounds."""
        data = image.read(0, BUSY_BYTES)
        found = [int.from_bytes(data[offset:offset + 8], "little") for offset in range(0, BUSY_BYTES, 4 * KIB)]
        assert data == b"".join(map(block, found))
        model = [PARENT] * BLOCKS
        for done, (first, count, number) in enumerate(self.history[:most], 1):
            model[first:first + count] = [number] * count
            if done >= least and model == found:
                return
        raise AssertionError(f"no moment between requests {least} and {most} matches")


class Operator:
    def __init__(self, spec, server, writer, open_image, seed, exclusive):
        self.spec, self.server, self.writer, self.open_image = spec, server, writer, open_image
        self.random, self.exclusive, self.snapshots = random.Random(seed), exclusive, {}

    def features(self):
        return rbd_json("info", self.spec)["features"]

    def take(self, *command):
        least = len(self.writer.history)
        output = rbd(*command)
        most = len(self.writer.history) + 1
        self.writer.advance()
        return output, (least, most)

    def check(self, snapshot):
        with self.open_image(self.spec, snapshot=snapshot, read_only=True) as image:
            self.writer.assert_was(image, *self.snapshots[snapshot])

    def snap_create(self):
        snapshot = str(len(self.writer.history))
        _, self.snapshots[snapshot] = self.take("snap", "create", "--no-progress", f"{self.spec}@{snapshot}")

    def snap_rm(self):
        self.snap_create()
        snapshot = self.random.choice(list(self.snapshots))
        self.check(snapshot)
        rbd("snap", "rm", "--no-progress", f"{self.spec}@{snapshot}")
        del self.snapshots[snapshot]

    def mirror_snapshot(self):
        output, bounds = self.take("mirror", "image", "snapshot", self.spec)
        with self.open_image(self.spec, read_only=True) as image:
            image.set_snap_by_id(int(output.split()[-1]))
            self.writer.assert_was(image, *bounds)

    def resize(self):
        """Grows, dirties the new end, shrinks, and grows again. The size must be there at once, and the data gone."""
        small, large = (BUSY_BYTES + self.random.randrange(*extra) * 512 for extra in [(0, 4096), (8192, 32768)])
        for size in (large, small, large):
            rbd("resize", "--no-progress", "--allow-shrink", self.spec, "--size", f"{size}B")
            client = self.server.connect()
            assert client.get_size() == size
            if size == large:
                assert client.pread(4 * KIB, size - 4 * KIB) == block(0)
                client.pwrite(block(1), size - 4 * KIB)
        rbd("resize", "--no-progress", "--allow-shrink", self.spec, "--size", f"{BUSY_BYTES}B")

    def flatten(self):
        if "parent" in rbd_json("info", self.spec):
            rbd("flatten", "--no-progress", self.spec)

    def sparsify(self):
        rbd("sparsify", "--no-progress", self.spec)

    def rename(self):
        rbd("rename", self.spec, self.spec + "x")
        self.spec += "x"

    def toggle_map(self):
        if "object-map" in self.features():
            rbd("feature", "disable", self.spec, "object-map")
            self.writer.advance()
            rbd("feature", "enable", self.spec, "object-map", "fast-diff")
            self.writer.advance()
            self.rebuild()

    def rebuild(self):
        rbd("object-map", "rebuild", "--no-progress", self.spec)

    def toggle_lock(self):
        locked = ("exclusive-lock", "object-map", "fast-diff", "journaling")
        features = [feature for feature in self.features() if feature in locked]
        if not self.exclusive:
            for verb in ("disable", "enable") if features else ("enable", "disable"):
                rbd("feature", verb, self.spec, *(features or ["exclusive-lock"]))
                self.writer.advance()
                self.snap_create()
            if features:
                self.rebuild()


@pytest.mark.parametrize("seed, features, flags", [(1, f"{LOCKED},journaling", ""), (2, "layering,deep-flatten", ""),
                                                   (3, LOCKED, "--exclusive")],
                         ids=["journal", "no-lock", "exclusive"])
def test_random_maintenance(name, pools, open_image, seed, features, flags):
    parent, spec = f"other/{name}-parent", f"other/{name}"
    rbd("create", parent, "--size", f"{BUSY_BYTES // MIB}M")
    with open_image(parent) as image:
        image.write(block(PARENT) * BLOCKS, 0)
        image.create_snap("base")
    clone(f"{parent}@base", spec, "--object-size", "256K", "--image-feature", features)
    for mirrored in (parent, spec):
        rbd("mirror", "image", "enable", mirrored, "snapshot")

    with Server(spec, "--id", "user", "--cache-size", "4M", *flags.split()) as server:
        writer = Writer(server, seed)
        operator = Operator(spec, server, writer, open_image, seed, exclusive=bool(flags))
        commands = [operator.snap_create] * 3 + [
            operator.snap_rm, operator.mirror_snapshot, operator.resize, operator.flatten, operator.sparsify,
            operator.rename, operator.toggle_map, operator.toggle_lock]
        operator.random.shuffle(commands)
        try:
            for command in commands + [operator.snap_create]:
                writer.advance()
                print(command.__name__)
                command()
        finally:
            writer.finished.set()
            writer.result.result(60)
    for snapshot in operator.snapshots:
        operator.check(snapshot)
    with open_image(operator.spec) as image:
        writer.assert_was(image, len(writer.history), len(writer.history))
    if LOCKED in features:
        assert_object_map_valid(operator.spec, f"{operator.spec}@{list(operator.snapshots)[-1]}")
