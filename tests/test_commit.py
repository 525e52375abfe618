"""--commit journal and local. A server that is cut off from the cluster has commits that only its log holds."""

import fcntl
import json
import os
import random
import shutil
import socket
import tempfile
import time
from pathlib import Path

import nbd as libnbd
import pytest
import rbd as librbd

from links import AS_ROOT, Reset
from luks import QUICK_PBKDF2, luks_format
from model import Load, Model, assert_exported, exercise
from support import KIB, MIB, Server, assert_object_map_valid, block, clone, evict, lock_holder, nbd, rbd, run, wait_for

pytestmark = pytest.mark.usefixtures("state")

SIZE, PAGE = 4 * MIB, 4 * KIB
SHAPE = ("--object-size", "256K", "--image-feature", "layering,exclusive-lock,object-map,deep-flatten,journaling")
KEEP_DIRTY = "--rbd-cache-max-dirty-age=600"
METADATA = ".rbd_nbd_commit_log"
# After `Node.crash`, the cluster has the commits up to SENT, and the log those up to LAST.
SENT, LAST = 5, 10


def place(number):
    """Commits go to different objects, and the eighth overwrites the first."""
    return number % 7 * 300 * KIB


def after(last):
    """The image once it has the commits from 1 to `last`."""
    content = bytearray(SIZE)
    for number in range(1, last + 1):
        content[place(number):place(number) + PAGE] = block(number)
    return content


def commits_in(content):
    """The number of the newest commit. All before it must be there, and nothing else."""
    last = max(memoryview(content).cast("Q")[::PAGE // 8])
    is_prefix = last < 1 << 20 and content == after(last)
    assert is_prefix, f"not the first {last} commits"
    return last


def commit(client, first, last):
    """Every other one uses FUA."""
    for number in range(first, last + 1):
        client.pwrite(block(number), place(number), libnbd.CMD_FLAG_FUA * (number % 2))
        if number % 2 == 0:
            client.flush()


def is_answered(client, cookie, seconds=0.5):
    deadline = time.monotonic() + seconds
    while not (done := client.aio_command_completed(cookie)) and time.monotonic() < deadline:
        client.poll(20)
    return bool(done)


def try_commit(client, data, offset, seconds=0.5):
    buffer = libnbd.Buffer.from_bytearray(bytearray(data))
    return is_answered(client, client.aio_pwrite(buffer, offset, flags=libnbd.CMD_FLAG_FUA), seconds)


def commit_stats(server):
    reports = json.loads(nbd("stats", "--format", "json", "--interval", "0"))
    return next(report["commit"] for report in reports if report["address"] == str(server.socket))


def wait_until_sent(server):
    wait_for(lambda: commit_stats(server)["lag_bytes"] == 0)


class Node:
    """An image, and a host that has a folder for logs and a link to the cluster."""

    def __init__(self, name, folder, link, open_image):
        self.name, self.folder, self.link, self.open_image = name, folder, link, open_image

    def create(self, size=SIZE):
        rbd("create", self.name, "--size", f"{size}B", *SHAPE)
        return self

    def beside(self):
        """Another image on the same host."""
        return Node(f"{self.name}-other", self.folder, self.link, self.open_image).create()

    def arguments(self, mode, *flags):
        chosen = {None: [], "local": ["--commit", mode, "--commit-dir", self.folder]}.get(mode, ["--commit", mode])
        return [self.name, "--id", "user", *chosen, *flags]

    def serve(self, mode, *flags):
        return Server(*self.arguments(mode, *flags), wrapper=self.link.wrapper)

    def refusal(self, mode, *flags):
        return nbd("serve", *self.arguments(mode, *flags), "--socket", self.link.file.with_name("socket"),
                   status=1, timeout=60)

    def kill(self, server):
        """Also breaks its lock, which spares the next server a wait."""
        server.kill()
        self.link.file.unlink(missing_ok=True)
        with self.open_image(self.name) as image:
            [(client, cookie, _)] = image.list_lockers()["lockers"]
            image.break_lock(client, cookie)

    def cut_off(self, server):
        """Gives a client whose commits up to SENT have reached the cluster. No later one will."""
        commit(client := server.connect(), 1, SENT)
        wait_until_sent(server)
        self.link.cut()
        return client

    def crash(self, *flags):
        """Gives the log."""
        before = set(self.logs())
        with self.serve("local", *flags) as server:
            commit(self.cut_off(server), SENT + 1, LAST)
            self.kill(server)
        [log] = set(self.logs()) - before
        return log

    def logs(self):
        return list(self.folder.glob("*.log"))

    def metadata(self):
        with self.open_image(self.name, read_only=True) as image:
            return json.loads(dict(image.metadata_list()).get(METADATA, "null"))

    def content(self, read_only=False):
        """What librbd reads. It replays the journal first, unless it is read-only."""
        with self.open_image(self.name, read_only=read_only) as image:
            return image.read(0, image.size())

    def recover(self, mode, *flags):
        """The newest commit that a new server has. librbd must agree, and the image must name no log."""
        with self.serve(mode, *flags) as server:
            last = commits_in(server.connect().pread(SIZE, 0))
        assert commits_in(self.content(read_only=True)) == last
        assert self.metadata() is None
        self.last_log = server.last_log
        return last


@pytest.fixture(scope="module")
def link():
    with Reset() as reset:
        yield reset


@pytest.fixture
def host(name, link, open_image, monkeypatch):
    """A node whose image is yet to be made. /tmp may be a tmpfs."""
    monkeypatch.setenv("NBD_COMMIT_LOG_SIZE", "1M")
    with tempfile.TemporaryDirectory(prefix="nbd-test-", dir="/var/tmp") as folder:
        yield Node(name, Path(folder, "logs"), link, open_image)
    link.file.unlink(missing_ok=True)


@pytest.fixture
def node(host):
    return host.create()


class Disk:
    """A small ext4 on a loop device, for a node's logs."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder.with_name("disk")
        folder.mkdir()
        run("/sbin/mkfs.ext4", "-q", "-b", "4096", "-E", f"root_owner={os.getuid()}:{os.getgid()}", self.file, "16M")
        self.mount()

    def mount(self):
        run(*AS_ROOT, "mount", "-o", "loop", self.file, self.folder)

    def unmount(self):
        run(*AS_ROOT, "umount", self.folder)

    def fail(self):
        """Whatever was not synced is lost, and all further I/O fails."""
        run(*AS_ROOT, "/sbin/xfs_io", "-x", "-c", "shutdown", self.folder)

    def reboot(self):
        self.unmount()
        self.mount()


@pytest.fixture
def disk(node):
    yield (mounted := Disk(node.folder))
    mounted.unmount()


def assert_commits_wait_for_the_journal(node, server, client, last):
    """It then kills the server, whose last answered commit was `last`."""
    node.link.cut()
    assert not try_commit(client, block(last + 1), place(last + 1))
    node.kill(server)


@pytest.mark.ceph16
def test_librbd_replays_commits_that_only_the_journal_has(node):
    with node.serve("journal", KEEP_DIRTY) as server:
        commit(client := server.connect(), 1, LAST)
        assert_commits_wait_for_the_journal(node, server, client, LAST)
    assert commits_in(node.content(read_only=True)) == 0
    assert commits_in(node.content()) == LAST
    assert_object_map_valid(node.name)


@pytest.mark.parametrize("mode", [pytest.param("local", marks=pytest.mark.ceph16), None])
def test_we_replay_commits_that_only_the_log_has(node, mode):
    log = node.crash()
    assert (node.metadata()["host"], node.metadata()["path"]) == (socket.gethostname(), str(log))
    # A client that only replays the journal and reads changes nothing.
    assert commits_in(node.content(read_only=mode == "local")) <= SENT
    assert node.recover(mode) == LAST
    assert "recovered" in node.last_log and node.logs() == []
    assert_object_map_valid(node.name)


def test_a_moved_log_is_found_and_a_second_death_loses_nothing(node):
    node.crash()
    node.folder = node.folder.rename(node.folder.with_name("moved"))
    with node.serve("local") as server:
        node.kill(server)
    with node.serve("local") as server:
        node.link.cut()
        commit(server.connect(), LAST + 1, LAST + 3)
        node.kill(server)
    with node.serve("journal") as server:
        node.kill(server)
    assert node.logs() == [] and commits_in(node.content()) == LAST + 3


def test_the_log_has_every_commit_after_its_disk_loses_power(node, disk):
    with node.serve("local") as server:
        commit(node.cut_off(server), SENT + 1, LAST)
        disk.fail()
        node.kill(server)
    disk.reboot()
    assert node.recover("local") == LAST


@pytest.mark.parametrize("mode, cache", [("journal", "writethrough"), ("local", "writethrough"), ("local", "none")])
def test_without_write_back_every_write_is_a_commit(node, mode, cache):
    with node.serve(mode, "--cache", cache) as server:
        client = node.cut_off(server) if mode == "local" else server.connect()
        for number in range(SENT + 1 if mode == "local" else 1, LAST + 1):
            client.pwrite(block(number), place(number))
        node.kill(server)
    assert (node.recover(mode) if mode == "local" else commits_in(node.content())) == LAST


def test_a_lost_node_leaves_the_commits_that_it_had_sent(node):
    log = node.crash()
    log.unlink()
    for mode in ("local", None):
        refusal = node.refusal(mode)
        for words in ("may have commits that the image lacks", socket.gethostname(), str(log), "--discard-commits"):
            assert words in refusal
    assert node.recover(None, "--discard-commits") == SENT


def test_a_node_that_is_lost_at_full_speed_leaves_librbd_a_prefix(node):
    with node.serve("local", "--rbd-cache-max-dirty-age=0.05") as server:
        commit(client := server.connect(), 1, SENT)
        wait_until_sent(server)
        commit(client, SENT + 1, 300)
        node.kill(server)
    shutil.rmtree(node.folder)
    assert SENT <= (last := commits_in(node.content())) <= 300
    assert node.recover(None, "--discard-commits") == last


def test_the_lag_is_bounded_in_seconds(node):
    with node.serve("local") as server:
        client, last = node.cut_off(server), SENT + 1
        commit(client, last, last)
        began = time.monotonic()
        while try_commit(client, block(last + 1), place(last + 1), 5.6 - (age := time.monotonic() - began)):
            assert age <= 5.1
            last += 1
            time.sleep(0.1)
        lag = commit_stats(server)
        assert lag["lag_seconds"] > 5 and last > SENT + 1 and lag["lag_bytes"] >= (last - SENT) * PAGE
        node.kill(server)
    assert node.recover("local") in (last, last + 1)


@pytest.mark.parametrize("log_size, limit", [("32M", 8 * MIB), ("1M", MIB)])
def test_the_lag_is_bounded_in_bytes_and_commits_go_on_once_it_is_sent(node, log_size, limit):
    with node.serve("local", "--commit-log-size", log_size) as server:
        client, length = node.cut_off(server), limit // 8
        commit(client, SENT + 1, SENT + 1)
        answered = next(count for count in range(20) if not try_commit(client, block(count) * (length // PAGE), 0))
        assert answered <= 8 and 0 < commit_stats(server)["lag_bytes"] <= limit + length
        node.link.heal()
        client.flush()
        wait_until_sent(server)
        assert commit_stats(server)["mode"] == "local"
        node.kill(server)
    assert set(memoryview(node.content()[:length]).cast("Q")) == {answered}


@pytest.mark.parametrize("event", ["librbd writes", "nbd writes elsewhere", "the journal is made anew"])
def test_nothing_is_replayed_over_a_later_history(node, event):
    log = node.crash(KEEP_DIRTY)
    saved = log.read_bytes()
    if event == "librbd writes":
        with node.open_image(node.name) as image:
            image.write(block(99), place(LAST))
    elif event == "nbd writes elsewhere":
        log.unlink()
        with node.serve(None, "--discard-commits") as server:
            server.connect().pwrite(block(99), place(LAST))
        log.write_bytes(saved)
    else:
        for verb in ("disable", "enable"):
            rbd("feature", verb, node.name, "journaling")
    expected = node.content(read_only=True)
    assert block(LAST) not in expected
    refusal = node.refusal("local")
    assert all(words in refusal for words in ("another client has", "holds", "of commits", "--discard-commits"))
    is_kept = log.read_bytes() == saved
    with node.serve("local", "--discard-commits"):
        pass
    is_untouched = node.content(read_only=True) == expected
    assert (is_kept, is_untouched, node.logs(), node.metadata()) == (True, True, [], None)


def test_an_idle_log_stands_in_nobodys_way(node):
    with node.serve("local") as server:
        commit(server.connect(), 1, SENT)
        # The newest frame then has a header of 64 bytes, and no records.
        wait_for(lambda: not node.logs()[0].read_bytes().rpartition(b"NBDFRAME")[2][56:].strip(b"\0"), 10)
        node.kill(server)
    with node.open_image(node.name) as image:
        image.write(block(SENT + 1), place(SENT + 1))
    assert node.recover(None) == SENT + 1 and node.logs() == []


def overwrite(log, offset, data):
    with log.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def test_a_torn_newest_frame_is_left_out(node):
    log = node.crash()
    overwrite(log, log.read_bytes().index(block(LAST)) + 2048, bytes(2048))
    assert node.recover("local") == LAST - 1


def test_damage_is_refused_and_can_be_given_up(node):
    log = node.crash()
    saved = log.read_bytes()
    data = saved.index(block(LAST - 2))
    frame = saved.rindex(b"NBDFRAME", 0, data)
    for damaged in [saved[:20] + bytes([saved[20] ^ 1]) + saved[21:], saved[:data], b"",
                    saved[:frame] + bytes(2 * PAGE) + saved[frame + 2 * PAGE:],
                    saved[:data] + b"x" + saved[data + 1:]]:
        log.write_bytes(damaged)
        refusal = node.refusal("local")
        is_kept = log.read_bytes() == damaged
        assert "is damaged" in refusal and "--discard-commits" in refusal and is_kept
    assert node.recover("local", "--discard-commits") == LAST - 3 and node.logs() == []


def test_a_log_without_a_header_can_be_given_up_through_a_link_to_its_folder(node, tmp_path):
    node.crash().write_bytes(b"")
    (link := tmp_path / "logs").symlink_to(node.folder)
    assert node.recover(None, "--commit-dir", link, "--discard-commits") == SENT and node.logs() == []


def test_a_log_in_use_is_not_given_up_with_a_damaged_one_in_another_folder(node, tmp_path):
    log = node.crash()
    (other := tmp_path / "other").mkdir()
    (other / log.name).write_bytes(b"")
    with log.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "in use" in node.refusal(None, "--commit-dir", other, "--discard-commits")
    assert node.recover("local") == LAST


@pytest.mark.parametrize("mode", ["data", "journal", "local"])
def test_a_migration_that_would_leave_out_commits_is_refused(node, mode):
    with node.serve(mode) as server:
        commit(server.connect(), 1, LAST)
        node.kill(server)
    wait_for(lambda: "Watchers: none" in rbd("status", node.name))
    rbd("migration", "prepare", node.name)
    if mode != "data":
        assert "rbd migration abort" in node.refusal(None)
        rbd("migration", "abort", node.name)
        assert node.recover(mode) == LAST
        rbd("migration", "prepare", node.name)
    assert node.recover(None) == LAST


def test_two_images_share_a_folder_and_neither_takes_the_others_log(node):
    other = node.beside()
    with node.serve("local") as first, other.serve("local") as second:
        logs = [Path(each.metadata()["path"]) for each in (node, other)]
        commit(second.connect(), 1, SENT)
        wait_until_sent(second)
        commit(node.cut_off(first), SENT + 1, LAST)
        commit(second.connect(), SENT + 1, LAST + 1)
        second.kill()
        node.kill(first)
        other.kill(second)
    assert sorted(node.logs()) == sorted(logs)
    aside = logs[0].rename(node.folder / "aside")
    shutil.copy(logs[1], logs[0])
    assert "another image" in node.refusal("local")
    aside.replace(logs[0])
    with logs[0].open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "in use" in node.refusal("local")
    assert node.recover("local") == LAST and node.logs() == logs[1:]
    assert other.recover("local") == LAST + 1


def test_two_servers_and_librbd_take_turns(node):
    with node.serve("local") as first, node.serve("local") as second:
        for turn, server in enumerate([first, second, first]):
            assert commits_in((client := server.connect()).pread(SIZE, 0)) == 3 * turn
            commit(client, 3 * turn + 1, 3 * turn + 3)
            assert commit_stats(server)["mode"] == "local" and len(node.logs()) == 1
        assert commits_in(node.content()) == 9
        assert (node.logs(), node.metadata()) == ([], None)
        commit(client := second.connect(), 10, 10)
        wait_until_sent(second)
        node.link.cut()
        commit(client, 11, 12)
        second.kill()
        node.link.heal()
        evict(lock_holder(node.name)["address"])
        # The survivor finds the log when it next takes the lock.
        assert commits_in(first.connect().pread(SIZE, 0)) == 12
    assert commits_in(node.content(read_only=True)) == 12


def test_a_ring_that_has_wrapped_replays_nothing_old(node):
    model = Model(SIZE)
    with node.serve("local") as server:
        commit(client := server.connect(), 1, 400)
        [log] = node.logs()
        assert log.stat().st_size == MIB and block(2) not in log.read_bytes()
        model.windows[0][:] = after(400)
        exercise(server, model, seed=1, rounds=5)
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        client.trim(256 * KIB, 0)
        client.flush()
        wait_until_sent(server)
        node.link.cut()
        client.pwrite(block(2), PAGE, libnbd.CMD_FLAG_FUA)
        model.windows[0][:256 * KIB] = (block(0) + block(2)).ljust(256 * KIB, b"\0")
        node.kill(server)
    with node.serve("local") as server:
        wait_for(lambda: "recovered" in server.log())
    assert_exported(node.name, model)


def test_a_full_disk_makes_commits_wait_for_the_journal(node, disk):
    with node.serve("local", "--commit-log-size", "32M") as server:
        commit(client := server.connect(), 1, LAST)
        report = commit_stats(server)
        assert report["mode"] == "journal" and "space" in report["reason"]
        wait_for(lambda: "commits wait for the journal" in server.log())
        assert node.logs() == []
        assert_commits_wait_for_the_journal(node, server, client, LAST)
    assert node.recover(None) == LAST


def test_a_failing_disk_makes_commits_wait_for_the_journal(node, disk):
    with node.serve("local") as server:
        commit(client := node.cut_off(server), SENT + 1, LAST - 1)
        disk.fail()
        assert not try_commit(client, block(LAST), place(LAST))
        node.link.heal()
        client.flush()
        commit(client, LAST + 1, 2 * LAST)
        report = commit_stats(server)
        assert report["mode"] == "journal" and report["reason"]
        wait_for(lambda: "commits wait for the journal" in server.log())
        assert_commits_wait_for_the_journal(node, server, client, 2 * LAST)
    # The disk returns with a log that is out of date.
    disk.reboot()
    assert node.recover("local") == 2 * LAST


def test_a_log_that_is_removed_answers_no_more_commits(node):
    with node.serve("local") as server:
        commit(client := node.cut_off(server), SENT + 1, LAST - 1)
        shutil.rmtree(node.folder)
        assert not try_commit(client, block(LAST), place(LAST))
        node.link.heal()
    assert (commits_in(node.content(read_only=True)), node.metadata()) == (LAST, None)


@pytest.mark.parametrize("mode", ["journal", "local"])
def test_jobs_under_load(host, open_image, mode):
    name, parent, model = host.name, f"{host.name}-parent", Model(SIZE // 2)
    model.windows[0][:] = random.Random(1).randbytes(model.size)
    rbd("create", parent, "--size", f"{SIZE}B")
    with open_image(parent) as image:
        image.write(bytes(model.windows[0]), 0)
        image.create_snap("base")
    clone(f"{parent}@base", name, *SHAPE)
    with host.serve(mode, KEEP_DIRTY, "--commit-log-size", "8M") as server, open_image(name) as asker:
        load, client = Load(name, server, model), server.connect()
        try:
            load.advance()
            with load.turn:
                asker.create_snap("a")
                taken = model.copy()
            # This must not come back when the image grows again.
            client.pwrite(block(1), SIZE - PAGE, libnbd.CMD_FLAG_FUA)
            asker.resize(model.size)
            asker.resize(SIZE)
            asker.flatten()
            wait_for(lambda: server.log().count("is done") == 4)
            for verb, expected in [("disable", "data"), ("enable", mode)]:
                rbd("feature", verb, name, "journaling")
                load.advance()
                assert (commit_stats(server)["mode"], len(host.logs())) == (expected, expected == "local")
        finally:
            load.finished.set()
            load.result.result(60)
        asker.close()
        client.flush()
        if mode == "local":
            wait_until_sent(server)
            host.link.cut()
        client.pwrite(block(2), 0, libnbd.CMD_FLAG_FUA)
        model.windows[0][:PAGE] = block(2)
        host.kill(server)
    if mode == "local":
        with host.serve(mode):
            pass
    found = host.content()
    model.assert_same(lambda offset, length: found[offset:offset + length])
    assert not any(found[model.size:])
    with open_image(name, snapshot="a", read_only=True) as image:
        taken.assert_same(image.read)
    assert_object_map_valid(name, f"{name}@a")


def test_the_log_of_an_encrypted_image_has_no_plain_text(host, open_image, tmp_path):
    (passphrase := tmp_path / "passphrase").write_text("secret")
    header = luks_format(tmp_path / "header", 4 * MIB + SIZE, f"--type luks1 --offset 8192 {QUICK_PBKDF2}", passphrase)
    rbd("import", "--no-progress", header, host.name, *SHAPE)
    unlock = ("--encryption-passphrase-file", passphrase)
    saved = host.crash(*unlock).read_bytes()
    assert saved.count(b"NBDFRAME") >= LAST - SENT
    assert not [number for number in range(1, LAST + 1) if block(number)[:32] in saved]
    with host.serve("journal", *unlock) as server:
        commit(server.connect(), LAST + 1, LAST + 1)
        host.kill(server)
    host.content()
    # librbd replays cipher text, but decrypts no image that has a journal.
    rbd("feature", "disable", host.name, "journaling")
    with open_image(host.name, read_only=True) as image:
        image.encryption_load(librbd.RBD_ENCRYPTION_FORMAT_LUKS1, "secret")
        newest = range(LAST - 5, LAST + 2)
        assert [number for number in newest if image.read(place(number), PAGE) == block(number)] == list(newest)


def test_refusals(host, directory):
    rbd("create", host.name, "--size", "4M")
    for mode in ("journal", "local"):
        assert "rbd feature enable" in host.refusal(mode)
        with host.serve(mode, "--read-only") as server:
            assert commit_stats(server)["mode"] == "data" and host.logs() == []
    rbd("feature", "enable", host.name, "journaling")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as volatile:
        assert "does not outlast" in host.refusal(None, "--commit", "local", "--commit-dir", volatile)
    nbd(*directory, "create", "disk", "--size", "4M")
    assert "--commit" in nbd("serve", "disk", *directory, "--socket", directory[1].with_name("socket"),
                             "--commit", "journal", status=1, timeout=60)
    assert "--commit-dir" in host.refusal(None, "--commit", "local")
    for size in ("512K", "257M"):
        assert "--commit-log-size" in host.refusal("local", "--commit-log-size", size)
    assert host.metadata() is None


def test_the_environment_can_ask_for_a_log_which_is_private_and_allocated(node, monkeypatch):
    monkeypatch.setenv("NBD_COMMIT", "local")
    monkeypatch.setenv("NBD_COMMIT_DIR", str(node.folder))
    monkeypatch.delenv("NBD_COMMIT_LOG_SIZE")
    with node.serve(None):
        [log] = node.logs()
        assert log.stat().st_size == 32 * MIB <= log.stat().st_blocks * 512
        assert log.stat().st_mode & 0o077 == 0
    assert (node.logs(), node.metadata()) == ([], None)
