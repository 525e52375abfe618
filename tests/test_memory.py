"""A server's memory stays within its cache's size plus 48 MiB."""

import time
import uuid

import pytest

from support import MIB, Server, clone, nbd, rbd, run

# A long sequential read would not stay in the cache.
FILL_CACHE = "--rw=randread --bs=64k --iodepth=32"
MANY_CLIENTS = "--name=small --rw=randrw --bs=64k --iodepth=64 --numjobs=56 --io_size=2m"


@pytest.mark.parametrize("megabytes", [128, 8])
@pytest.mark.parametrize("load", [
    "--rw=randrw --io_size=192m --bs=32m --iodepth=4",
    "--rw=randrw --io_size=32m --bs=1m --iodepth=8 --numjobs=32",
    "--rw=write --size=32m --offset_increment=32m --bs=32m --numjobs=8 --verify=crc32c --verify_state_save=0",
])
def test_the_cache_shrinks_for_large_requests_and_many_clients(directory, load, megabytes):
    nbd(*directory, "create", "disk", "--size", "256M")
    with Server("disk", *directory, "--cache-size", f"{megabytes}M") as server:
        fio = ["fio", "--name=job", "--ioengine=nbd", f"--uri={server.uri}"]
        run(*fio, *FILL_CACHE.split())
        assert server.peak_memory() > megabytes * MIB * 3 / 4
        run(*fio, "--rw=write", "--bs=1m")
        run(*fio, *load.split())
        assert server.peak_memory() < (megabytes + 48) * MIB


@pytest.fixture(scope="module")
def full_snapshot(cluster):
    rbd("create", name := f"full-{uuid.uuid4().hex[:6]}", "--size", "128M")
    rbd("bench", name, "--io-type", "write", "--io-size", "4M", "--io-total", "128M")
    rbd("snap", "create", "--no-progress", f"{name}@full")
    return f"{name}@full"


def peak_mib(server):
    """The bound allows 26 MiB of shared code. The tests' build is less optimized, and has more."""
    return (server.peak_memory() - server.memory("RssFile")) / MIB + 26


@pytest.mark.parametrize("megabytes", [1, 16, pytest.param(32, marks=pytest.mark.ceph16), 128])
def test_memory_is_bounded_on_a_cluster_and_for_a_clone(full_snapshot, name, megabytes):
    def peak_under(*loads):
        with Server(name, "--cache-size", f"{megabytes}M") as server:
            for load in loads:
                run("fio", "--ioengine=nbd", f"--uri={server.uri}", *load.split())
            return peak_mib(server)

    clone(full_snapshot, name)
    copying_up = "--name=scattered --rw=write:4092k --bs=4k --iodepth=32"
    assert peak_under(f"--name=filling {FILL_CACHE}", copying_up) < megabytes + 48 + 4 * 4
    large = "--name=large --rw=randrw --bs=16m --iodepth=2 --numjobs=4 --io_size=32m"
    assert peak_under(MANY_CLIENTS, large, f"{MANY_CLIENTS} {large}") < megabytes + 48


@pytest.mark.parametrize("size, depth", [("1m", 32), ("8m", 2), ("12m", 1)])
def test_memory_is_bounded_for_requests_within_the_budget(full_snapshot, name, size, depth):
    clone(full_snapshot, name)
    rbd("flatten", "--no-progress", name)
    with Server(name) as server:
        for load in MANY_CLIENTS, f"--name=large --rw=randrw --bs={size} --iodepth={depth} --io_size=256m":
            run("fio", "--ioengine=nbd", f"--uri={server.uri}", *load.split())
        assert peak_mib(server) < 128 + 48


def test_the_heap_is_given_back_before_the_cache_grows_again(full_snapshot, name):
    clone(full_snapshot, name)
    rbd("flatten", "--no-progress", name)
    with Server(name) as server:
        run("fio", "--ioengine=nbd", f"--uri={server.uri}", *MANY_CLIENTS.split())
        time.sleep(11)
        run("fio", "--ioengine=nbd", f"--uri={server.uri}", "--name=filling", *FILL_CACHE.split())
        # That leaves room for the shared code and for the budget.
        assert 96 < server.memory("RssAnon") / MIB < 128 + 48 - 26 - 12


def test_a_full_cache_makes_room_for_the_largest_requests(name):
    rbd("create", name, "--size", "320M")
    rbd("bench", name, "--io-type", "write", "--io-size", "4M", "--io-total", "320M")
    with Server(name) as server:
        fio = ["fio", "--name=job", "--ioengine=nbd", f"--uri={server.uri}"]
        run(*fio, *FILL_CACHE.split())
        assert server.peak_memory() > 96 * MIB
        for size in ("32m", "16m"):
            run(*fio, "--rw=randrw", f"--bs={size}", "--iodepth=2", "--numjobs=4", "--io_size=96m")
        assert server.peak_memory() < (128 + 48) * MIB
    rbd("rm", "--no-progress", name)


def test_idle_clients_keep_no_large_buffers(directory):
    nbd(*directory, "create", "disk", "--size", "4M")
    with Server("disk", *directory, "--cache-size", "1M") as server:
        clients = [server.connect() for _ in range(30)]
        for client in clients:
            client.pwrite(bytes(4 * MIB), 0)
        assert server.peak_memory() < (1 + 48) * MIB
