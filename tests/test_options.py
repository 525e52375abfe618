"""Ceph's options that steer single operations. The OSDs and the monitors say what has arrived."""

import contextlib
import datetime
import re

import nbd as libnbd
import pytest

from support import MIB, Server, block, clone, counters, lock_holder, nbd, rbd, rbd_json, run, wait_for


def settle_replicas(name):
    """A replica sends readers of an object to the primary until a later write has told it that all have that object."""
    rbd("create", f"replicated/{name}-later", "--size", "1M", "--object-size", "4K", "--image-feature", "layering")
    rbd("bench", f"replicated/{name}-later", "--io-type", "write", "--io-total", "256K", "--io-threads", "1")


def test_the_compression_hint_reaches_the_osd(name):
    run("ceph", "osd", "pool", "create", name, "1")
    run("ceph", "osd", "pool", "set", name, "compression_mode", "passive")
    for hint in ("none", "compressible"):
        rbd("create", f"{name}/{hint}", "--size", "4M")
        rbd("config", "image", "set", f"{name}/{hint}", "rbd_compression_hint", hint)
        before = sum(counters("bluestore", "compress_success_count"))
        with Server(f"{name}/{hint}") as server:
            server.connect().pwrite(block(1) * 256, 0)
        assert (sum(counters("bluestore", "compress_success_count")) > before) == (hint == "compressible")


@pytest.mark.parametrize("target, option, osds", [
    ("disk", "--rbd_read_from_replica_policy=default", 1),
    ("disk", "--rbd_read_from_replica_policy=balance", 3),
    ("disk", "--rados_replica_read_policy=balance", 3),
    ("disk@s", "--rbd_balance_snap_reads=true", 3),
    ("child", "--rbd_balance_parent_reads=true", 3),
])
def test_reads_go_to_replicas_if_asked(name, redundant_pools, open_image, target, option, osds):
    spec = f"replicated/{name}-"
    rbd("create", f"{spec}disk", "--size", "4M")
    with open_image(f"{spec}disk") as image:
        image.write(block(1) * 256, 0)
        image.create_snap("s")
    clone(f"{spec}disk@s", f"{spec}child")
    with Server(spec + target, "--cache", "none", option) as server:
        settle_replicas(name)
        client, before = server.connect(), counters("osd", "op_r_out_bytes")
        for _ in range(60):
            assert client.pread(MIB, 0) == block(1) * 256
        assert sum(now - then >= MIB for now, then in zip(counters("osd", "op_r_out_bytes"), before)) == osds


@pytest.mark.parametrize("source", ["flag", "monitors"])
def test_notifications_are_answered_although_reads_go_to_replicas(name, redundant_pools, source):
    rbd("create", f"replicated/{name}", "--size", "4M")
    header = f"rbd_header.{rbd_json('info', f'replicated/{name}')['id']}"
    with contextlib.ExitStack() as stack:
        if source == "monitors":
            run("ceph", "config", "set", "client.user", "rados_replica_read_policy", "balance")
            stack.callback(run, "ceph", "config", "rm", "client.user", "rados_replica_read_policy")
        flags = ["--rados_replica_read_policy=balance"] * (source == "flag")
        stack.enter_context(Server(f"replicated/{name}", "--id", "user", *flags))
        settle_replicas(name)
        for _ in range(8):
            assert run("rados", "-p", "replicated", "notify", header, "").startswith("reply client.")


def test_a_dead_owner_is_blocklisted_as_the_options_say(name):
    options = {"default": [], "brief": ["--rbd_blocklist_expire_seconds=300"],
               "never": ["--rbd_blocklist_on_break_lock=false"]}
    addresses = {}
    for case in options:
        rbd("create", f"{name}-{case}", "--size", "4M")
        with Server(f"{name}-{case}") as server:
            addresses[case] = lock_holder(f"{name}-{case}")["address"]
            server.kill()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Server(f"{name}-{case}", "--id", "user", *flags)).connect()
                   for case, flags in options.items()]
        wait_for(lambda: all(len(rbd_json("status", f"{name}-{case}")["watchers"]) == 1 for case in options), 60)
        for client in clients:
            client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
    listing = run("ceph", "osd", "blocklist", "ls")

    def minutes_left(case):
        until = datetime.datetime.fromisoformat(re.search(rf"{addresses[case]} (\S+)", listing)[1])
        return (until - datetime.datetime.now(datetime.timezone.utc)).total_seconds() / 60

    assert minutes_left("brief") < 5 < 50 < minutes_left("default") and addresses["never"] not in listing


def test_rm_destroys_nothing_that_is_meant_for_the_trash(name):
    rbd("create", name, "--size", "4M")
    assert "only `rbd rm` can move it" in nbd("rm", name, "--rbd_move_to_trash_on_remove=true", status=1)
    assert name in rbd("ls").split()
