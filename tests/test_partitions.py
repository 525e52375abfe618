"""A server is cut off from the cluster with writes in flight, for longer than its watch lasts."""

import concurrent.futures
import contextlib
import itertools
import os
import re
import socket
import tempfile
import time
from pathlib import Path

import nbd as libnbd
import pytest

from links import Reset, Silence
from support import KIB, MIB, Server, block, error_of, lock_holder, rbd, rbd_json, run, wait_for

SIZE = 16 * MIB
# TCP doubles its pauses, and tries again 51 s after a cut.
RETRANSMITTED_AFTER = 58


def fill(number):
    return block(number) * (SIZE // (4 * KIB))


def runs(data):
    """Each number and how often it repeats. pytest would take hours to show how two such blobs differ."""
    return [(number, len(list(same))) for number, same in itertools.groupby(memoryview(data).cast("Q"))]


class Victim:
    """A server that has stored fill(1), and is cut off while it sends fill(2)."""

    def __init__(self, stack, name, link, features, *flags, status, before_cut=lambda: None):
        rbd("create", name, "--size", "32M", "--rbd-default-features", features)
        self.name, self.link = name, stack.enter_context(link())
        self.server = stack.enter_context(Server(name, "--id", "user", *flags, status=status,
                                                 wrapper=self.link.wrapper))
        self.client = self.server.connect()
        self.client.pwrite(fill(1), 0, libnbd.CMD_FLAG_FUA)
        before_cut()
        self.holder = lock_holder(name)
        self.link.cut()
        self.cut_at = time.monotonic()
        self.client.pwrite(block(2), SIZE)
        self.writer = self.server.connect()
        self.writes = [self.send(self.writer, fill(2)[:size], offset, libnbd.CMD_FLAG_FUA)
                       for offset, size in [(0, 4 * KIB), *((offset, MIB) for offset in range(MIB, SIZE, MIB))]]

    @staticmethod
    def send(client, data, offset, flags=0):
        cookie = client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(data)), offset, flags=flags)
        while client.poll(100):
            pass
        return cookie

    def wait_until(self, seconds):
        time.sleep(max(0, self.cut_at + seconds - time.monotonic()))

    def expire(self):
        self.wait_until(20)
        assert len(rbd_json("status", self.name)["watchers"]) == 1, "the watch has the cluster's timeout, not ours"
        wait_for(lambda: time.sleep(2) or rbd_json("status", self.name)["watchers"] == [], 60)

    def assert_fenced(self, reason):
        self.link.heal()
        wait_for(lambda: reason in self.server.log(), 90)
        assert error_of(self.client.flush) == error_of(lambda: self.client.pwrite(block(4), 0)) == "EIO"
        self.wait_until(RETRANSMITTED_AFTER)


def evicted_by_librbd(stack, name, link, open_image, *flags):
    victim = Victim(stack, name, link, "61", *flags, status=1)
    victim.expire()
    with open_image(name) as successor:
        successor.write(fill(3), 0)
    run("ceph", "osd", "blocklist", "rm", victim.holder["address"])
    victim.assert_fenced("lock was taken from us")
    with open_image(name) as image:
        assert runs(image.read(0, SIZE)) == runs(fill(3))


def evicted_after_its_writes_timed_out(stack, name, link, open_image):
    evicted_by_librbd(stack, name, link, open_image, "--rados-osd-op-timeout", "8")


def replaced_without_a_lock(stack, name, link, open_image):
    victim = Victim(stack, name, link, "1", status=1)
    victim.expire()
    late = victim.server.connect()
    cookie = victim.send(late, block(2), 20 * MIB)
    with open_image(name) as successor:
        successor.write(fill(3), 0)
        assert not late.poll(1000) and not late.aio_command_completed(cookie)
        victim.assert_fenced("has opened the image since")
        assert runs(successor.read(0, 24 * MIB)) == runs(fill(3) + bytes(8 * MIB))


def replaced_by_a_client_that_has_gone_again(stack, name, link, open_image):
    victim = Victim(stack, name, link, "1", status=1)
    victim.expire()
    with open_image(name) as successor:
        successor.write(fill(3), 0)
    victim.assert_fenced("has used the image since")
    with open_image(name) as image:
        assert runs(image.read(0, SIZE)) == runs(fill(3))


def left_alone(stack, name, link, open_image, features="61", *flags, **options):
    victim = Victim(stack, name, link, features, *flags, status=0, **options)
    victim.expire()
    victim.link.heal()
    while victim.writer.aio_in_flight():
        victim.writer.poll(-1)
    assert all(victim.writer.aio_command_completed(cookie) for cookie in victim.writes)
    victim.client.pwrite(block(3), 0, libnbd.CMD_FLAG_FUA)
    victim.wait_until(RETRANSMITTED_AFTER)
    with open_image(name, read_only=True) as image:
        expected = block(3) + fill(1)[4 * KIB:MIB] + fill(2)[MIB:] + block(2)
        assert runs(image.read(0, len(expected))) == runs(expected)
    wait_for(lambda: len(rbd_json("status", name)["watchers"]) == 1 and "watched again" in victim.server.log())


def left_alone_without_a_lock(stack, name, link, open_image):
    left_alone(stack, name, link, open_image, "1")


def left_alone_after_the_monitors_have_moved(stack, name, link, open_image):
    conf = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ceph.conf")
    conf.write_text(text := Path(os.environ["CEPH_CONF"]).read_text())
    silent = stack.enter_context(socket.socket())
    silent.bind(("127.0.0.1", 0))

    def move():
        time.sleep(4)
        conf.write_text(re.sub("mon host = .*", f"mon host = 127.0.0.1:{silent.getsockname()[1]}", text))

    left_alone(stack, name, link, open_image, "61", "--conf", conf, before_cut=move)


def left_alone_after_it_has_gained_the_lock(stack, name, link, open_image):
    def gain():
        rbd("feature", "enable", name, "exclusive-lock")
        wait_for(lambda: lock_holder(name))
        time.sleep(12)
        rbd("resize", "--no-progress", name, "--size", "40M")

    left_alone(stack, name, link, open_image, "1", before_cut=gain)


STORIES = [
    pytest.param(evicted_by_librbd, Reset, marks=pytest.mark.ceph16),
    pytest.param(evicted_by_librbd, Silence, marks=pytest.mark.ceph16),
    (evicted_after_its_writes_timed_out, Reset),
    (evicted_after_its_writes_timed_out, Silence),
    pytest.param(replaced_without_a_lock, Reset, marks=pytest.mark.ceph16),
    (replaced_without_a_lock, Silence),
    pytest.param(replaced_by_a_client_that_has_gone_again, Reset, marks=pytest.mark.ceph16),
    pytest.param(left_alone, Reset, marks=pytest.mark.ceph16),
    (left_alone, Silence),
    pytest.param(left_alone_without_a_lock, Reset, marks=pytest.mark.ceph16),
    (left_alone_without_a_lock, Silence),
    pytest.param(left_alone_after_the_monitors_have_moved, Reset, marks=pytest.mark.ceph16),
    (left_alone_after_it_has_gained_the_lock, Reset),
]


@pytest.fixture(scope="module")
def outcomes(request, cluster, open_image):
    """The stories spend their time waiting, so all that were selected run side by side."""
    def tell(story, link):
        with contextlib.ExitStack() as stack:
            story(stack, f"{story.__name__}-{link.__name__}", link, open_image)

    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    run("ceph", "config", "set", "osd", "osd_client_watch_timeout", "12")
    with concurrent.futures.ThreadPoolExecutor(len(selected)) as threads:
        yield {(each["story"], each["link"]): threads.submit(tell, **each) for each in selected}
    run("ceph", "config", "rm", "osd", "osd_client_watch_timeout")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("story, link", STORIES)
def test_a_server_that_is(outcomes, story, link):
    outcomes[story, link].result()
