"""One history on two images: nbd owns the lock of one, and librbd of the other. Stock Ceph must find no difference."""

import contextlib
import random

import rbd as librbd

from support import KIB, MIB, Server, assert_object_map_valid

OBJECT = 256 * KIB
SIZE = 4 * MIB


def content(image):
    return image.read(0, image.size())


def diff(image, since, whole_object=False):
    """The blocks that `rbd diff` names as data, and those that it names as holes."""
    blocks = {True: set(), False: set()}

    def note(offset, length, exists):
        blocks[bool(exists)].update(range(offset // (4 * KIB), -(-(offset + length) // (4 * KIB))))

    image.diff_iterate(0, image.size(), since, note, whole_object=whole_object)
    return blocks


def describe(image):
    """All that stock Ceph shows of an image, apart from its ids."""
    snapshots = [snapshot["name"] for snapshot in image.list_snaps() if snapshot["namespace"] == 0]
    found = {"features": image.features(), "metadata": dict(image.metadata_list()), "snapshots": snapshots,
             "protected": [name for name in snapshots if image.is_protected_snap(name)]}
    for since, name in zip([None, *snapshots], [*snapshots, None]):
        image.set_snap(name)
        found |= {(name, "content"): content(image), (name, "overlap"): image.overlap(), (name, "flags"): image.flags(),
                  (name, "diff"): diff(image, since)}
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    different = [key for key in expected if found[key] != expected[key]]
    assert not different, different


class Twins:
    """Each owner keeps the lock, so a job succeeds only if that owner does it."""

    def __init__(self, ours, theirs, open_image):
        self.specs, self.open_image, self.random = [ours, theirs], open_image, random.Random(1)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.server = stack.enter_context(Server(self.specs[0], "--exclusive", "--id", "user"))
            self.owner = stack.enter_context(self.open_image(self.specs[1]))
            self.owner.lock_acquire(librbd.RBD_LOCK_MODE_EXCLUSIVE)
            self.askers = [stack.enter_context(self.open_image(spec)) for spec in self.specs]
            self.stack = stack.pop_all()
        return self

    def __exit__(self, *failure):
        return self.stack.__exit__(*failure)

    def write(self, offset, data):
        client = self.server.connect()
        client.pwrite(data, offset)
        self.owner.write(data, offset)
        assert client.pread(len(data), offset) == data

    def scribble(self):
        """A few writes. Ours stay in the cache."""
        for _ in range(3):
            blocks = self.random.randint(1, 20)
            offset = self.random.randrange(self.owner.size() // (4 * KIB) - blocks) * 4 * KIB
            self.write(offset, self.random.randbytes(blocks * 4 * KIB))

    def ask(self, job):
        """Gives the error that both have answered with, if any."""
        self.scribble()
        answers = []
        for asker in self.askers:
            try:
                answers.append(job(asker) and None)
            except librbd.Error as error:
                answers.append(error.errno)
        assert answers[0] == answers[1]
        return answers[0]

    def run(self, job):
        assert self.ask(job) is None
        self.compare()

    def compare(self):
        self.server.connect().flush()
        self.owner.flush()
        described = []
        for spec in self.specs:
            with self.open_image(spec, read_only=True) as image:
                described.append(describe(image))
        assert_same(*described)

    def assert_maps_valid(self):
        """Only once the owners have let go."""
        with self.open_image(self.specs[0], read_only=True) as image:
            snapshots = [f"{self.specs[0]}@{snapshot['name']}" for snapshot in image.list_snaps()]
        assert_object_map_valid(self.specs[0], *snapshots)
