"""nbd stats and the log. What a client has done is the judge of the counts, and promtool that of the metrics."""

import fcntl
import json
import os
import pty
import re
import signal
import socket
import struct
import subprocess
import tempfile
import termios

import nbd as libnbd
import pytest

from links import Reset
from support import KIB, MIB, NBD, ROOT, Server, block, clone, error_of, nbd, paused_cluster, rbd, run, wait_for

pytestmark = pytest.mark.usefixtures("state")


def stats(*arguments):
    [report] = json.loads(nbd("stats", "--format", "json", "--interval", "0", *arguments))
    return report


def cause():
    return (stats()["waiting"] or {}).get("cause")


def send_write(client):
    client.aio_pwrite(libnbd.Buffer.from_bytearray(bytearray(block(1))), 0, flags=libnbd.CMD_FLAG_FUA)


@pytest.mark.ceph16
def test_the_counts_are_what_the_client_has_done(name):
    rbd("create", name, "--size", "64M")
    with Server(name, "--rbd-cache-max-dirty-age=600") as server:
        client = server.connect()
        for page in range(0, 20, 2):
            client.pwrite(block(page), page * 4 * KIB)
        cache = stats(name)["cache"]
        assert (cache["mode"], cache["dirty_bytes"]) == ("writeback", 40 * KIB)
        assert 0 < cache["dirty_age_seconds"] < stats()["cache"]["dirty_age_seconds"]
        client.flush()
        for _ in range(4):
            client.pread(8 * KIB, MIB)
        client.trim(MIB, 2 * MIB)
        report = stats(f"rbd/{name}")
        done = {name: (it["total"], it["total_bytes"]) for name, it in report["requests"].items() if it["total"]}
        assert done == {"read": (4, 32 * KIB), "write": (10, 40 * KIB), "flush": (1, 0), "trim": (1, MIB)}
        assert [report["store"][name]["total"] for name in ("read", "write", "clear")] == [1, 1, 1]
        assert report["extents_per_write"] == 10
        assert (report["commit"]["mode"], report["commit"]["lag_bytes"]) == ("data", 0)
        assert (report["cache"]["hit_rate"], report["cache"]["dirty_bytes"]) == (0.75, 0)
        assert (report["state"], report["lock"], report["address"]) == ("serving", "held", str(server.socket))
        assert report["requests"]["flush"]["latency_us"]["max"] >= report["store"]["write"]["latency_us"]["max"] > 0
        assert report["requests"]["write"]["iops"] == pytest.approx(10 / report["uptime_seconds"])

        idle = stats("--interval", "0.1")["requests"]["write"]
        assert (idle["iops"], idle["latency_us"], idle["total"]) == (0, None, 10)
        assert re.search(r"^store write( +[\d.,]+){5} +0 +1 +0$", nbd("stats", "--interval", "0"), re.MULTILINE)
    assert nbd("stats", "--format", "json") == "[]\n"
    assert "neither mapped nor served" in nbd("stats", name, status=1)


def test_promtool_accepts_a_name_with_quotes_and_spaces(directory):
    image = 'my "big" disk\\ {a=1,b} é'
    for each in (image, "other"):
        nbd(*directory, "create", each, "--size", "8M")
    with Server(image, *directory) as server, Server("other", *directory, "--listen", "127.0.0.1:0"):
        server.connect().pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        text = nbd("stats", "--format", "prometheus")
        assert stats(image)["image"] == f"rbd/{image}"
    run(ROOT / "scripts/promtool", "check", "metrics", input=text)
    labels = rf'image="rbd/my \"big\" disk\\ {{a=1,b}} é",address="{server.socket}",command="write"'
    assert f"nbd_request_bytes_total{{{labels}}} 4096\n" in text
    assert f'nbd_request_duration_seconds_bucket{{{labels},le="33.554432"}} 1\n' in text
    documented = (ROOT / "docs/monitoring.md").read_text()
    assert all(f"`{metric}`" in documented for metric in re.findall(r"^# TYPE (\w+)", text, re.MULTILINE))


def test_commits_show_their_mode_lag_and_latency(name):
    rbd("create", name, "--size", "4M", "--image-feature", "exclusive-lock,journaling")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as logs, Reset() as link:
        with Server(name, "--commit", "local", "--commit-dir", logs, wrapper=link.wrapper) as server:
            client = server.connect()
            link.cut()
            for page in range(3):
                client.pwrite(block(page + 1), page * 4 * KIB)
                client.flush()
            report, text = stats()["commit"], nbd("stats", "--format", "prometheus")
            table = nbd("stats", "--interval", "0")
            link.heal()
            wait_for(lambda: (it := stats()["commit"])["lag_bytes"] == it["lag_seconds"] == 0)
    assert report["mode"] == "local" and re.search("^commit +local", table, re.MULTILINE)
    assert 12 * KIB <= report["lag_bytes"] < 16 * KIB and report["lag_seconds"] > 0 < report["latency_us"]["max"]
    run(ROOT / "scripts/promtool", "check", "metrics", input=text)
    values = {metric: float(value) for metric, value in re.findall(r"(?m)^nbd_commit_(\w+){.*} (\S+)$", text)}
    assert (values["lag_bytes"], values["duration_seconds_count"]) == (report["lag_bytes"], 3)
    assert values["lag_seconds"] >= report["lag_seconds"] and re.search(r'nbd_commit_info{.*mode="local".*} 1', text)


@pytest.mark.parametrize("features, flags, mode, reason, lock", [
    ("exclusive-lock", "--exclusive", "writeback", "nobody else", "exclusive"),
    ("exclusive-lock", "--read-only", "none", "takes no lock", "released"),
    ("exclusive-lock", "--cache writethrough", "writethrough", "--cache", "held"),
    ("exclusive-lock", "--rbd_cache=false", "none", "rbd_cache is false", "held"),
    ("layering", "", "writearound", "no exclusive-lock feature", "none"),
])
def test_the_cache_mode_comes_with_its_reason(name, features, flags, mode, reason, lock):
    rbd("create", name, "--size", "4M", "--image-feature", features)
    with Server(name, *flags.split()):
        wait_for(lambda: stats()["cache"]["mode"] == mode)
        assert reason in stats()["cache"]["reason"] and stats()["lock"] == lock


def test_it_says_why_requests_wait(name, open_image):
    rbd("create", name, "--size", "4M")
    with Server(name) as server:
        client = server.connect()
        with paused_cluster(server):
            wait_for(lambda: cause() == "store")
            assert "the OSDs do not answer" in nbd("stats", "--interval", "0")
            assert stats()["requests"]["write"]["in_flight"] == 1
        wait_for(lambda: cause() is None)

        rbd("config", "image", "set", name, "rbd_qos_write_bps_limit", "1")
        wait_for(lambda: "QoS limits" in server.log())
        send_write(client)
        wait_for(lambda: cause() == "qos")


def test_it_says_why_requests_fail_and_the_log_says_it_once(name, open_image):
    rbd("create", name, "--size", "4M")
    with Server(name) as server:
        client = server.connect()
        with open_image(name) as image:
            image.lock_acquire(0)
            assert {error_of(lambda: client.pwrite(block(1), 0)) for _ in range(20)} == {"EPERM"}
            report = stats()
            assert (report["state"], report["lock"]) == ("failed", "released")
            assert "has the image exclusively" in report["failed"] and report["last_error"] == report["failed"]
            assert report["requests"]["write"]["total_errors"] == 20
            assert server.log().count("has the image exclusively") == 1
        client.pwrite(block(1), 0, libnbd.CMD_FLAG_FUA)
        wait_for(lambda: stats()["state"] == "serving")

        run("ceph", "osd", "blocklist", "add", json.loads(rbd("lock", "ls", name, "--format", "json"))[0]["address"])
        wait_for(lambda: stats()["lock"] == "lost" and stats()["state"] == "failed")
        assert "blocklisted" in stats()["failed"]


def test_a_stopped_or_killed_server_and_a_silent_client_hold_nobody_up(directory, state):
    for image in ("first", "second"):
        nbd(*directory, "create", image, "--size", "4M")
    with Server("first", *directory) as first:
        [path] = state.iterdir()
        with socket.socket(socket.AF_UNIX) as silent, Server("second", *directory) as second, second.stopped():
            silent.connect(str(path))
            result = subprocess.run([NBD, "stats", "--interval", "0"], capture_output=True, text=True, check=True)
            assert "rbd/first" in result.stdout and "does not answer" in result.stderr
        first.kill()
    assert nbd("stats") == "Nothing is mapped or served.\n"
    with Server("first", *directory):
        assert not path.exists()
    assert not list(state.iterdir())


def test_watch_draws_graphs_on_a_terminal_and_gives_lines_to_a_pipe(directory):
    nbd(*directory, "create", "disk", "--size", "4M")
    terminal, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    watch = [NBD, "stats", "--watch", "--interval", "0.1"]
    with Server("disk", *directory) as server:
        client, screen = server.connect(), b""
        with subprocess.Popen(watch, stdout=device) as watcher:
            try:
                while screen.count(b"\x1b[H") < 2 or not re.search("IOPS +│.*█".encode(), screen):
                    client.pread(512, 0)
                    screen += os.read(terminal, 65536)
            finally:
                watcher.terminate()
        with subprocess.Popen([*watch, "--format", "json"], stdout=subprocess.PIPE) as watcher:
            assert [json.loads(watcher.stdout.readline())[0]["image"] for _ in range(2)] == ["rbd/disk"] * 2
            watcher.stdout.close()
        assert watcher.returncode == 0
    assert "--watch needs" in nbd("stats", "--watch", "--format", "prometheus", status=1)


def test_sighup_after_a_rotation_loses_neither_lines_nor_writes(directory, tmp_path):
    nbd(*directory, "create", "disk", "--size", "4M")
    log, path = tmp_path / "log", tmp_path / "socket"
    with subprocess.Popen([NBD, "serve", "disk", *directory, "--socket", path, "--log-file", log]) as server:
        try:
            wait_for(lambda: log.exists() and "listening" in log.read_text())
            (client := libnbd.NBD()).connect_unix(str(path))
            client.pwrite(block(7), 0)
            log.rename(tmp_path / "log.1")
            server.send_signal(signal.SIGHUP)
            with socket.socket(socket.AF_UNIX) as rude:
                rude.connect(str(path))
                rude.sendall(b"\xff" * 100)
                wait_for(lambda: log.exists() and "image=rbd/disk}: dropping a client" in log.read_text())
        finally:
            server.terminate()
    assert server.returncode == 0 and next(directory[1].glob("rbd/disk/rbd_data.*")).read_bytes() == block(7)


@pytest.mark.parametrize("is_clone", [False, True])
def test_a_full_object_goes_in_one_operation_even_over_a_parent(name, open_image, is_clone):
    features, data = ["--image-feature", "layering,exclusive-lock"], b"".join(map(block, range(1024)))
    rbd("create", name, "--size", "8M", *features)
    if is_clone:
        rbd("snap", "create", "--no-progress", f"{name}@base")
        clone(f"{name}@base", name := f"{name}-child", *features)
    with Server(name, "--rbd-cache-max-dirty-age=600") as server:
        client = server.connect()
        client.pwrite(data, 4 * MIB)
        client.flush()
        assert stats()["store"]["write"]["total"] == 1
    with open_image(name) as image:
        assert image.read(0, 8 * MIB) == bytes(4 * MIB) + data
