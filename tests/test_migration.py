"""Live migration, judged by a twin image that librbd takes through the same history, and by a byte model."""

import contextlib
import itertools
import json
import random
import signal
import subprocess
import time

import nbd as libnbd
import pytest
import rados
import rbd as librbd

from model import Load, Model
from support import KIB, MIB, Server, block, lock_holder, nbd, rbd, rbd_json, wait_for
from test_encrypted_clones import TWO, UNFORMATTED, Chain

SIZE, OBJECT, PAGE = 2 * MIB, 256 * KIB, 4 * KIB
SMALL = ["--object-size", "64K", "--stripe-unit", "64K", "--stripe-count", "1"]
LARGE = ["--object-size", "1M", "--stripe-unit", "1M", "--stripe-count", "1"]
STRIPED = ["--object-size", "128K", "--stripe-unit", "16K", "--stripe-count", "3"]


@pytest.fixture(scope="module")
def pool(cluster):
    """One client of librbd for all that does not test its loss, since a connection takes longer than most steps."""
    settings = {"rbd_cache": "false", "rbd_default_clone_format": "2", "rbd_skip_partial_discard": "false"}
    # With two threads, librbd 20.2.4 aborts once in some thousand opens, and these tests make the most. With one, it
    # hangs in `unprotect_snap`, which they do not call.
    settings["librados_thread_count"] = "1"
    with rados.Rados(conffile=f"{cluster}/ceph.conf", conf=settings) as connection:
        with connection.open_ioctx("rbd") as context:
            yield context


def assert_same(read, content):
    """pytest would take a minute to show how they differ."""
    model = Model(len(content))
    model.windows[0] = content
    model.assert_same(read)


class History:
    """An image, and what its head (`None`) and each of its snapshots must hold. A seed decides the writes."""

    def __init__(self, pool, name, parent=None, flags=()):
        self.pool, self.name, self.random = pool, name, random.Random(1)
        self.contents = {None: bytearray(parent.contents["base"] if parent else SIZE)}
        if parent:
            librbd.RBD().clone(pool, parent.name, "base", pool, name)
        else:
            rbd("create", name, "--size", f"{SIZE}B", "--object-size", OBJECT, *flags)

    def open(self, snapshot=None, **options):
        return librbd.Image(self.pool, self.name, snapshot, **options)

    def write(self, writer, *offsets, length=2 * PAGE, fill=None):
        for offset in offsets:
            self.contents[None][offset:offset + length] = data = (fill or self.random.randbytes)(length)
            writer.write(data, offset) if isinstance(writer, librbd.Image) else writer.pwrite(data, offset)

    def discard(self, writer, offset, length):
        self.contents[None][offset:offset + length] = bytes(length)
        writer.discard(offset, length) if isinstance(writer, librbd.Image) else writer.trim(length, offset)

    def snapshot(self, image, name):
        image.create_snap(name)
        self.contents[name] = bytes(self.contents[None])

    def remove_snapshot(self, image, name):
        image.remove_snap(name)
        del self.contents[name]

    def resize(self, image, size):
        image.resize(size)
        self.contents[None] = self.contents[None][:size].ljust(size, b"\0")

    def make_past(self):
        """Objects come, change, lose parts, hold zeros and go. One snapshot is larger than the head."""
        with self.open() as image:
            self.write(image, 0, OBJECT + 8 * PAGE, 3 * OBJECT - PAGE, 4 * OBJECT)
            self.write(image, 5 * OBJECT, length=OBJECT)
            self.snapshot(image, "first")
            self.resize(image, SIZE + OBJECT)
            self.write(image, PAGE, 5 * OBJECT + 4 * PAGE, SIZE + PAGE)
            self.discard(image, 4 * OBJECT, OBJECT)
            self.write(image, 7 * OBJECT + 4 * PAGE, fill=bytes)
            self.snapshot(image, "second")
            self.resize(image, SIZE)
            self.write(image, 16 * PAGE, 6 * OBJECT)
            self.discard(image, 5 * OBJECT + OBJECT // 2, OBJECT // 2)
        return self

    def prepare(self, *flags):
        rbd("migration", "prepare", "--rbd-default-clone-format", "2", self.name, *flags)

    def finish(self):
        librbd.RBD().migration_execute(self.pool, self.name)
        librbd.RBD().migration_commit(self.pool, self.name)

    def assert_served(self, client, snapshot=None):
        assert_same(lambda offset, length: client.pread(length, offset), self.contents[snapshot])

    def assert_stored(self):
        """librbd reads what it must, and the object maps agree with the objects."""
        for snapshot, content in self.contents.items():
            with self.open(snapshot, read_only=True) as image:
                assert image.size() == len(content)
                assert_same(image.read, content)
                is_mapped = image.features() & librbd.RBD_FEATURE_OBJECT_MAP
                assert image.flags() == 0, snapshot
            if is_mapped:
                spec = f"{self.name}@{snapshot}" if snapshot else self.name
                assert subprocess.run(["rbd", "object-map", "check", "--no-progress", spec], capture_output=True,
                                      check=True).stderr == b"", snapshot

    def diffs(self):
        """What `rbd diff` says of each snapshot and of the head, since the one before and since the start."""
        found = {}
        for before, snapshot in itertools.pairwise([None, *filter(None, self.contents), None]):
            with self.open(snapshot, read_only=True) as image:
                for since in {before, None}:
                    runs = found[since, snapshot] = []
                    image.diff_iterate(0, image.size(), since, lambda *run: runs.append(run))
        return found


def make_parent(pool, name):
    parent = History(pool, f"{name}-parent")
    parent.random.seed(2)
    with parent.open() as image:
        parent.write(image, 0, length=SIZE)
        parent.snapshot(image, "base")
    return parent


def go_on(history, writer, image):
    history.write(writer, 2 * PAGE, 7 * OBJECT)
    history.snapshot(image, "third")
    history.write(writer, OBJECT, 7 * OBJECT + PAGE)
    history.discard(writer, 2 * OBJECT + OBJECT // 2, OBJECT // 2)


def assert_migrates(history):
    """Takes a prepared image through writes, a snapshot, the execution and the commit, while we serve it."""
    with Server(history.name, "--cache", "none") as server, history.open() as peer:
        client = server.connect()
        history.assert_served(client)
        go_on(history, client, peer)
        history.assert_served(client)
        history.finish()
        wait_for(lambda: "`migration execute` is done" in server.log())
        history.assert_served(client)
    history.assert_stored()


@pytest.mark.parametrize("is_clone, flags", [
    pytest.param(False, [], marks=pytest.mark.ceph16, id="plain"),
    pytest.param(True, LARGE, id="clone"),
    pytest.param(True, ["--flatten"], id="flattened"),
])
def test_a_migration_ends_as_under_librbd(name, pool, is_clone, flags):
    """The twin is no judge of the object maps: librbd's fail their check after a snapshot during the migration."""
    parent = make_parent(pool, name) if is_clone else None
    ours, twin = (History(pool, spec, parent).make_past() for spec in (name, f"{name}-twin"))
    twin.prepare(*flags)
    with twin.open() as image:
        go_on(twin, image, image)
    twin.finish()
    ours.prepare(*flags)
    assert_migrates(ours)
    assert ours.diffs() == twin.diffs()


@pytest.mark.parametrize("flags", [
    pytest.param(SMALL + ["--data-pool", "coded"], id="small-coded"),
    pytest.param(STRIPED + ["--image-feature", "layering,exclusive-lock,object-map,journaling"], id="journaled"),
])
def test_objects_are_cut_into_another_layout(name, pool, pools, flags):
    """librbd's diffs differ here, since it stores the holes within a short read as zeros."""
    history = History(pool, name).make_past()
    history.prepare(*flags)
    assert_migrates(history)


@pytest.mark.ceph16
def test_readers_and_clones_outlast_the_source(name, pool):
    """A clone is not told of its parent's commit, and its own parent is replaced by the prepare."""
    history = History(pool, name).make_past()
    with history.open() as image:
        history.snapshot(image, "base")
    child = History(pool, f"{name}-child", history)
    with contextlib.ExitStack() as stack:
        def serve(*arguments):
            return stack.enter_context(Server(*arguments, "--cache", "none")).connect()

        writer = serve(child.name)
        history.prepare(*SMALL)
        with history.open() as image:
            go_on(history, image, image)
        readers = {snapshot: serve(f"{name}@{snapshot}") for snapshot in ("second", "third")}
        readers[None] = serve(name, "--read-only")
        for offset, step in enumerate([lambda: None, history.finish]):
            step()
            child.write(writer, offset * 5 * OBJECT)
            child.assert_served(writer)
            for snapshot, client in readers.items():
                history.assert_served(client, snapshot)
    child.assert_stored()


def test_jobs_during_a_migration(name, pool):
    history = History(pool, name, make_parent(pool, name)).make_past()
    history.prepare()
    with Server(name, "--cache", "none") as server, history.open() as peer:
        client = server.connect()
        history.write(client, 0)
        history.remove_snapshot(peer, "second")
        history.discard(client, 3 * OBJECT, OBJECT)
        peer.sparsify(PAGE)
        history.resize(peer, 5 * OBJECT + PAGE)
        history.resize(peer, SIZE)
        history.assert_served(client)
        history.snapshot(peer, "third")
        history.write(client, 6 * OBJECT + PAGE)
        peer.flatten()
        history.assert_served(client)
        history.finish()
    history.assert_stored()


def test_a_shrink_after_a_new_snapshot_removes_what_it_has_copied_for_that(name, pool):
    history = History(pool, name).make_past()
    history.prepare()
    with Server(name, "--cache", "none"), history.open() as peer:
        history.snapshot(peer, "third")
        history.resize(peer, OBJECT)
        history.finish()
        history.resize(peer, SIZE)
    history.assert_stored()


@pytest.mark.ceph16
def test_a_snapshot_keeps_what_librbd_has_cut_off_after_it(name, pool):
    """It has no object map, since librbd's own copies would fail that one's check."""
    history = History(pool, name, flags=["--image-feature", "layering,exclusive-lock"]).make_past()
    history.prepare()
    with history.open() as image:
        history.snapshot(image, "third")
        history.resize(image, 5 * OBJECT + 2 * PAGE)
    with Server(name, "--cache", "none") as server, history.open() as peer:
        history.write(server.connect(), 0)
        history.finish()
        wait_for(lambda: "`migration execute` is done" in server.log())
        history.resize(peer, SIZE)
    history.assert_stored()


def test_a_discard_hides_the_source_where_an_interrupted_shrink_has_removed_an_object(name, pool):
    history = History(pool, name).make_past()
    history.prepare()
    with Server(name, "--cache", "none") as server:
        client = server.connect()
        history.write(client, 6 * OBJECT)
        pool.remove_object(f"{rbd_json('info', name)['block_name_prefix']}.{6:016x}")
        history.discard(client, 6 * OBJECT, OBJECT)
        history.assert_served(client)
        history.finish()
    history.assert_stored()


def test_an_object_that_only_a_removed_snapshot_had_stays_away(name, pool):
    """An OSD remembers which snapshots a trimmed object has seen, and would refuse the last step of a second copy."""
    history = History(pool, name).make_past()
    history.prepare()
    with Server(name, "--cache", "none") as server, history.open() as peer:
        history.discard(server.connect(), 4 * OBJECT, PAGE)
        history.remove_snapshot(peer, "first")
        command = ["rados", "-p", "rbd", "listsnaps", f"{peer.block_name_prefix()}.{4:016x}"]
        wait_for(lambda: subprocess.run(command, capture_output=True).returncode)
        history.finish()
    history.assert_stored()


def test_execute_runs_beside_writes(name, pool):
    model = Model(8 * MIB)
    rbd("create", name, "--size", "8M", "--object-size", "128K")
    with librbd.Image(pool, name) as image:
        image.write(old := random.randbytes(model.size), 0)
        image.create_snap("old")
        model.windows[0][:] = old[:MIB] + random.randbytes(model.size - MIB)
        image.write(bytes(model.windows[0][MIB:]), MIB)
    rbd("migration", "prepare", name, f"{name}-new", *STRIPED)
    with Server(f"{name}-new") as server:
        holder, load = lock_holder(f"{name}-new"), Load(f"{name}-new", server, model)
        rbd("migration", "execute", f"{name}-new")
        rbd("migration", "commit", f"{name}-new")
        assert lock_holder(f"{name}-new") == holder and load.rounds
        load.finished.set()
        load.result.result()
    with librbd.Image(pool, f"{name}-new") as image:
        model.assert_same(image.read)
        image.set_snap("old")
        assert_same(image.read, old)


def kill_in_mid_copy(server, history, prefix, revisions):
    """Each revision adds a page to every object. The server runs in short turns while a write makes it copy."""
    def length(number):
        with contextlib.suppress(rados.ObjectNotFound):
            return history.pool.stat(f"{prefix}.{number:016x}")[0]

    client = server.connect()
    for number in range(SIZE // OBJECT):
        same = libnbd.Buffer.from_bytearray(history.contents[None][number * OBJECT:][:PAGE])
        with server.stopped():
            client.aio_pwrite(same, number * OBJECT)
            while not length(number):
                server.process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
                server.process.send_signal(signal.SIGSTOP)
            # One more step may be on its way.
            if length(number) < (revisions - 1) * PAGE:
                return server.kill()
    raise AssertionError("every copy was too quick")


@pytest.mark.ceph16
@pytest.mark.parametrize("successor", ["nbd", "librbd"])
def test_a_copy_that_was_cut_short_is_not_read_and_is_finished(name, pool, successor):
    history, starts = History(pool, name), range(0, SIZE, OBJECT)
    with history.open() as image:
        for number in range(5):
            if number:
                history.snapshot(image, f"s{number}")
            history.write(image, *(start + number * PAGE for start in starts), length=PAGE)
    history.prepare()
    with Server(name, "--cache", "none") as server:
        holder = lock_holder(name)
        kill_in_mid_copy(server, history, rbd_json("info", name)["block_name_prefix"], revisions=5)
    rbd("lock", "rm", name, holder["id"], holder["locker"])
    with Server(name, "--cache", "none", "--read-only") as reader:
        history.assert_served(reader.connect())
    if successor == "librbd":
        history.finish()
    else:
        with Server(name, "--cache", "none") as server, history.open() as peer:
            client = server.connect()
            history.write(client, SIZE - PAGE, length=PAGE)
            history.remove_snapshot(peer, "s1")
            history.write(client, *starts, length=512)
            history.finish()
    history.assert_stored()


@pytest.mark.ceph16
def test_an_abort_waits_for_us_and_takes_our_writes_back(name, pool):
    """Without the lock, too. The source is refused meanwhile, and so is a removal."""
    history = History(pool, name, flags=["--image-feature", "layering"]).make_past()
    history.prepare(*SMALL)
    assert "migrating" in json.loads(nbd("info", name, "--format", "json"))["features"]
    assert "being migrated" in nbd("rm", name, status=1)
    with Server(name) as server:
        client = server.connect()
        history.write(client, 3 * PAGE, 7 * OBJECT)
        with pytest.raises(librbd.ImageBusy):
            librbd.RBD().migration_abort(pool, name)
        history.discard(client, OBJECT + 8 * PAGE, PAGE)
        history.assert_served(client)
    rbd("migration", "abort", name)
    history.assert_stored()


@pytest.mark.ceph16
def test_a_format_1_source(name, pool, monkeypatch, tmp_path):
    monkeypatch.setenv("RBD_FORCE_ALLOW_V1", "1")
    history = History(pool, name, flags=["--image-format", "1"]).make_past()
    history.prepare(f"{name}-new", "--image-feature", "exclusive-lock")
    assert "source of a migration" in nbd("serve", name, "--read-only", "--socket", tmp_path / "socket", status=1)
    history.name = f"{name}-new"
    assert_migrates(history)


@pytest.mark.ceph16
def test_an_import_of_a_snapshot_in_the_same_cluster(name, pool):
    history = History(pool, f"{name}-source").make_past()
    with history.open() as image:
        history.snapshot(image, "last")
    source = {"type": "native", "pool_name": "rbd", "image_name": history.name, "snap_name": "last"}
    history.name = name
    history.prepare("--import-only", "--source-spec", json.dumps(source))
    assert_migrates(history)


def test_an_encrypted_clone_is_flattened_only_with_its_key(name, tmp_path, open_image):
    chain = Chain(name, tmp_path, open_image, (UNFORMATTED, TWO))
    rbd("migration", "prepare", chain.name, "--flatten")
    with Server(chain.name) as server:
        rbd("migration", "execute", chain.name, status=22)
        wait_for(lambda: "we have no key" in server.log())
    with Server(chain.name, *chain.flags()) as server:
        chain.write(server.connect(), 700, 100)
        rbd("migration", "execute", chain.name)
    rbd("migration", "commit", chain.name)
    with chain.librbd() as image:
        assert_same(image.read, chain.plain)


@pytest.mark.ceph16
def test_an_import_from_a_file_is_refused_until_it_is_executed(name, tmp_path):
    (file := tmp_path / "raw").write_bytes(block(7) * 4)
    source = {"type": "raw", "stream": {"type": "file", "file_path": str(file)}}
    rbd("migration", "prepare", "--import-only", "--source-spec", json.dumps(source), name)
    assert "imported from a file" in nbd("serve", name, "--socket", tmp_path / "socket", status=1)
    rbd("migration", "execute", name)
    with Server(name) as server:
        assert server.connect().pread(4 * PAGE, 0) == block(7) * 4
