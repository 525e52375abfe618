"""The small writes before a flush share one callback from librados. Each must still have its own fate."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import nbd as libnbd
import pytest

from support import KIB, MIB, Server, block, error_of, rbd, rbd_json, run, wait_for

pytestmark = pytest.mark.ceph16

OFFSETS = range(0, 96 * MIB, 4 * MIB)


def buffer(number, length=4 * KIB):
    return libnbd.Buffer.from_bytearray(bytearray(block(number) * 32)[:length])


def write_group(server, client, number, offsets=OFFSETS, length=4 * KIB):
    """Has a write to each offset and a flush arrive at once. Gives the flush's cookie."""
    with server.stopped():
        for offset in offsets:
            client.aio_pwrite(buffer(number, length), offset)
        return client.aio_flush()


def is_answered(client, cookie):
    while client.poll(100):
        pass
    return client.aio_command_completed(cookie)


def assert_stored(image, number):
    assert all(image.read(offset, 4 * KIB) == block(number) for offset in OFFSETS)


@contextlib.contextmanager
def stopped_osd(cluster, name):
    """Stops an OSD that has some of the image's objects, but not its header. Gives the offset of one that it lacks."""
    def osd_of(object):
        return json.loads(run("ceph", "osd", "map", "rbd", object, "--format", "json"))["acting_primary"]

    info = rbd_json("info", name)
    offsets = {osd_of(f"{info['block_name_prefix']}.{number:016x}"): offset for number, offset in enumerate(OFFSETS)}
    osd = min(offsets.keys() - {osd_of(f"rbd_header.{info['id']}")})
    pid = int(Path(cluster, f"run/osd.{osd}.pid").read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield offsets[min(offsets.keys() - {osd})]
    finally:
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def written_image(name, *flags):
    """A server that has the lock and its client, once all objects exist."""
    rbd("create", name, "--size", "96M")
    with Server(name) as server:
        client = server.connect()
        for offset in OFFSETS:
            client.pwrite(block(1), offset)
    with Server(name, *flags) as server:
        client = server.connect()
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        yield server, client


def test_librados_calls_back_once_for_the_small_writes_of_a_flush(name):
    rbd("create", name, "--size", "96M", "--object-size", "512K", "--image-feature", "layering,exclusive-lock")
    with Server(name, "--debug-rados=20", "--log-to-stderr=true") as server:
        client = server.connect()
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        # One write, large ones, as many as may be in flight, and a group.
        for count, length in [(1, 512), (2, 68 * KIB), (128, 512), (24, 512)]:
            flush = write_group(server, client, 1, range(0, count * 512 * KIB, 512 * KIB), length)
            wait_for(lambda: is_answered(client, flush))
        # librados logs from a thread of its own, in order. It numbers the writes of each context.
        wait_for(lambda: re.search(r"flush_aio_writes_async (no writes. .|.* waiting on )tid 24\b", server.log()))
        assert len(re.findall(r"flush_aio_writes_async \S+ completion", server.log())) == 1


def test_a_stuck_write_holds_up_the_flush_but_not_the_pages_of_the_others(name, cluster, open_image):
    uncached = {"rbd_cache": "false"}
    with written_image(name) as (server, client), open_image(name, uncached, read_only=True) as image:
        with stopped_osd(cluster, name) as healthy_offset:
            flush = write_group(server, client, 2)
            assert not is_answered(client, flush)
            wait_for(lambda: image.read(healthy_offset, 4 * KIB) == block(2))
            # It cannot be sent before the page's earlier version is known to be stored.
            rewrite = client.aio_pwrite(buffer(2), healthy_offset, flags=libnbd.CMD_FLAG_FUA)
            wait_for(lambda: is_answered(client, rewrite), 10)
            assert not any(is_answered(client, flush) for _ in range(10))
        wait_for(lambda: is_answered(client, flush))
        assert_stored(image, 2)


def test_a_write_that_fails_fails_the_flush_and_is_sent_again(name, cluster, open_image):
    with written_image(name, "--rados-osd-op-timeout", "6") as (server, client):
        with stopped_osd(cluster, name):
            flush = write_group(server, client, 2)
            assert error_of(lambda: wait_for(lambda: is_answered(client, flush))) == "EIO"
            assert "cannot write" in server.log()
        client.flush()
        with open_image(name, read_only=True) as image:
            assert_stored(image, 2)


def test_a_group_preserves_a_new_snapshot(name, open_image):
    with written_image(name) as (server, client):
        rbd("snap", "create", "--no-progress", f"{name}@before")
        flush = write_group(server, client, 2)
        wait_for(lambda: is_answered(client, flush))
        with open_image(name, read_only=True) as head, open_image(name, snapshot="before") as snapshot:
            assert_stored(head, 2)
            assert_stored(snapshot, 1)
