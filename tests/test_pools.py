"""Each kind of pool under the byte model, on three OSDs that are killed in turn."""

import contextlib
import os
import random

import nbd as libnbd
import pytest

from daemons import kill_daemon, start_daemon, wait_until_clean
from model import Load, Model, assert_exported
from support import KIB, MIB, Server, assert_object_map_valid, clone, rbd

POOLS = ["replicated", "erasure", "optimized"]
SEEDS = range(*map(int, os.environ.get("SEEDS", "0..1").split("..")))


@pytest.mark.parametrize("mode", ["auto", "writethrough", "none"])
def test_two_writes_in_one_new_page_of_an_optimized_pool(name, redundant_pools, mode):
    rbd("create", name, "--size", "4M", "--data-pool", "optimized")
    model = Model(4 * MIB)
    with Server(name, "--cache", mode) as server:
        client = server.connect()
        for offset in (32768, 34304):
            model.windows[0][offset:offset + 512] = data = b"x" * 512
            client.aio_pwrite(data, offset)
        while client.aio_in_flight():
            client.poll(-1)
        client.flush()
    assert_exported(name, model)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("pool", POOLS)
def test_every_shape_of_operation(name, redundant_pools, open_image, pool, seed):
    """Many small objects each get a few changes between flushes, so that one operation has several extents: in new
    objects, past the end of old ones, over a parent and over a snapshot."""
    rng, object_bytes, count = random.Random(seed), 64 * KIB, 96
    model, snapshots = Model(count * object_bytes), {}
    content = model.windows[0]

    def pick(number):
        unit = rng.choice([1, 512, 512, 512, 4096])
        start = rng.randrange(rng.choice([8, 24, 64]) * KIB) // unit * unit
        end = start + unit * -(-rng.randint(1, rng.choice([512, 512, 5000, 20000, object_bytes])) // unit)
        return slice(number * object_bytes + start, number * object_bytes + min(end, object_bytes))

    rbd("create", f"{name}-parent", "--size", f"{count // 3 * object_bytes}B", "--object-size", "64K")
    with open_image(f"{name}-parent") as parent:
        for part in map(pick, [*range(count // 3)] * 2):
            content[part] = rng.randbytes(part.stop - part.start)
            parent.write(bytes(content[part]), part.start)
        parent.create_snap("base")
    clone(f"{name}-parent@base", name, "--data-pool", pool)
    rbd("resize", "--no-progress", name, "--size", f"{model.size}B")
    with Server(name) as server:
        client = server.connect()
        for step in range(4):
            for part in map(pick, [number for number in range(count) for _ in range(rng.choice([0, 1, 3, 6]))]):
                length, kind = part.stop - part.start, rng.random()
                content[part] = rng.randbytes(length) if kind < 0.85 else bytes(length)
                if kind < 0.85:
                    client.pwrite(content[part], part.start)
                else:
                    client.zero(length, part.start, rng.choice([0, libnbd.CMD_FLAG_NO_HOLE]))
            client.flush()
            assert_exported(name, model)
            if step % 2:
                rbd("snap", "create", "--no-progress", f"{name}@{step}")
                snapshots[f"{name}@{step}"] = model.copy()
    for spec, expected in snapshots.items():
        assert_exported(spec, expected)


@pytest.mark.timeout(400)
def test_random_requests_and_snapshots_while_osds_are_killed(name, redundant_pools, cluster):
    snapshots = {}
    with contextlib.ExitStack() as stack:
        loads = []
        for pool in POOLS:
            spec = f"replicated/{name}-{pool}"
            rbd("create", spec, "--size", "24M", "--data-pool", pool)
            loads.append(Load(spec, stack.enter_context(Server(spec, "--id", "user", "--cache-size", "4M"))))
            stack.callback(loads[-1].finished.set)
        for osd in range(3):
            kill_daemon(cluster, f"osd.{osd}")
            try:
                for load in loads:
                    load.advance()
                    with load.turn:
                        rbd("snap", "create", "--no-progress", f"{load.spec}@{osd}")
                        snapshots[f"{load.spec}@{osd}"] = load.model.copy()
            finally:
                start_daemon(cluster, f"osd.{osd}")
            wait_until_clean(cluster, POOLS)
        for load in loads:
            load.advance()
            load.finished.set()
            load.result.result(60)
            snapshots[load.spec] = load.model
    for spec, expected in snapshots.items():
        assert_exported(spec, expected)
    assert_object_map_valid(*(load.spec for load in loads))
