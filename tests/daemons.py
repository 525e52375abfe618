"""Stops and starts the daemons of the test cluster, and fills it."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import rados

from support import run, wait_for


def kill_daemon(cluster, daemon):
    pid = int(Path(cluster, f"run/{daemon}.pid").read_text())
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not os.path.exists(f"/proc/{pid}/task") or len(os.listdir(f"/proc/{pid}/task")) == 1)


def start_daemon(cluster, daemon):
    kind, number = daemon.split(".")
    run(f"ceph-{kind}", "-c", f"{cluster}/ceph.conf", "-i", number)


def wait_until_clean(cluster, pools):
    """Until these pools, of four placement groups each, have all their copies. No manager runs, so each is asked."""
    with rados.Rados(conffile=f"{cluster}/ceph.conf") as connection:
        def is_clean(group):
            status, answer, _ = connection.pg_command(group, json.dumps({"prefix": "query", "pgid": group}), b"")
            return status == 0 and json.loads(answer)["state"].startswith("active+clean") or time.sleep(0.5)

        for group in [f"{connection.pool_lookup(pool)}.{number}" for pool in pools for number in range(4)]:
            wait_for(lambda: is_clean(group), 120)


@contextlib.contextmanager
def full_osds(_cluster):
    def set_ratios(*ratios):
        for level, ratio in zip(["nearfull", "backfillfull", "full"], ratios):
            run("ceph", "osd", f"set-{level}-ratio", ratio)

    set_ratios(0.0001, 0.0001, 0.0001)
    try:
        yield
    finally:
        set_ratios(0.85, 0.9, 0.95)


@contextlib.contextmanager
def full_quota(cluster):
    # Only a manager adds up a pool's usage. It needs none of its modules for that, and they would open ports.
    run("ceph", "auth", "get-or-create", "mgr.a", "mon", "allow profile mgr", "osd", "allow *", "-o", f"{cluster}/mgr")
    run("ceph-mgr", "-i", "a", "--keyring", f"{cluster}/mgr", "--pid-file", f"{cluster}/run/mgr.a.pid",
        "--public-addr", "127.0.0.1", "--mgr-module-path", f"{cluster}/run", "--log-file", f"{cluster}/log/mgr.log",
        "-c", f"{cluster}/ceph.conf")
    run("ceph", "osd", "pool", "set-quota", "rbd", "max_objects", "1")
    try:
        yield
    finally:
        run("ceph", "osd", "pool", "set-quota", "rbd", "max_objects", "0")
        wait_for(lambda: not is_full(), 60)
        kill_daemon(cluster, "mgr.a")


def is_full():
    pools = json.loads(run("ceph", "osd", "pool", "ls", "detail", "--format", "json"))
    return any("full" in pool["flags_names"].split(",") for pool in pools if pool["pool_name"] == "rbd")
