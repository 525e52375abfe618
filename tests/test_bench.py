"""`nbd bench`: what it reports, and that it leaves the user's data alone. Nothing here judges speed."""

import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from support import MIB, NBD, Server, assert_object_map_valid, nbd, rbd, rbd_json

QUICK = ["--duration", "0.1", "--depth", "4"]
PATHS = ["store", "image", "cache", "socket"]


def content(name, store):
    with Server(name, "--read-only", *store) as server:
        return server.connect().pread(8 * MIB, 0)


@pytest.fixture
def filled(name, store):
    data = os.urandom(8 * MIB)
    nbd("create", name, "--size", "8M", *store)
    with Server(name, *store) as server:
        server.connect().pwrite(data, 0)
    return data


def scratch_images(store):
    return [line for line in nbd("ls", *store).split() if line.startswith("nbd-bench-")]


@pytest.mark.ceph16
def test_every_path_is_measured_and_the_image_is_left_alone(name, store, filled):
    for pattern in (["read"], ["write", "--sequential", "--block-size", "192K"], ["mixed", "--flush-every", "3"]):
        report = json.loads(nbd("bench", name, *store, *QUICK, "--format", "json", "--pattern", *pattern))
        assert (report["scratch"], report["size"]) == (pattern != ["read"], 8 * MIB)
        assert [row["path"] for row in report["paths"]] == PATHS
        for row in report["paths"]:
            latencies = list(row["latency_us"].values())
            assert row["requests"] > 0 and row["seconds"] >= 0.1 and row["cpu_us_per_request"] > 0
            assert row["bytes_per_second"] * row["seconds"] == pytest.approx(row["requests"] * report["block_size"])
            assert latencies == sorted(latencies) and 0 < latencies[-1] <= row["seconds"] * 1.01e6
    assert content(name, store) == filled and not scratch_images(store)


def test_overwriting_must_be_asked_for_and_stays_in_its_area(name, store, filled):
    overwrite = ["bench", name, *store, *QUICK, "--pattern", "write", "--overwrite", "--size", "1M"]
    assert "only to a scratch image" in nbd(*overwrite, "--paths", "store,cache", status=1)
    assert [line.split()[0] for line in nbd(*overwrite).splitlines()[2:]] == ["path", "cache", "socket"]
    after = content(name, store)
    assert after[:MIB] != filled[:MIB] and after[MIB:] == filled[MIB:]
    if "--store" not in store:
        assert_object_map_valid(name)
        with Server(name, "--read-only"):
            assert "another client has" in nbd(*overwrite, status=1)


def test_the_scratch_image_is_like_the_model_and_goes_after_an_interrupt(name, pools):
    rbd("create", name, "--size", "8M", "--object-size", "1M", "--stripe-unit", "64K", "--stripe-count", "2",
        "--data-pool", "coded", "--image-feature", "exclusive-lock")
    command = [NBD, "bench", name, "--pattern", "write", "--duration", "600"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as bench:
        scratch = bench.stderr.readline().split()[-4].rstrip(",")
        shapes = [[rbd_json("info", spec)[key] for key in ("size", "order", "stripe_count", "data_pool", "features")]
                  for spec in (name, scratch)]
        bench.send_signal(signal.SIGINT)
        assert "interrupted" in bench.stderr.read() and bench.wait() == 1
    assert shapes[0] == shapes[1] and not scratch_images([])


def test_the_plot_has_a_line_for_each_path_and_keeps_names_as_text(directory, tmp_path):
    nbd("create", 'a <b> & "c"', "--size", "1M", *directory)
    nbd("bench", 'a <b> & "c"', *directory, *QUICK, "--plot", tmp_path / "plot.svg")
    picture = ElementTree.parse(tmp_path / "plot.svg")
    texts = [element.text.strip() for element in picture.iterfind(".//{*}text")]
    assert texts[0].startswith('rbd/a <b> & "c": random 4 KiB reads') and texts[-4:] == PATHS
    assert sum(len(line.get("points").split()) > 100 for line in picture.iterfind(".//{*}polyline")) == 4


@pytest.mark.parametrize("flags, message", [
    (["--block-size", "1000"], "multiple of 512"),
    (["--block-size", "2M"], "no block of 2 MiB"),
    (["--block-size", "32M", "--depth", "9"], "at most 256 MiB"),
    (["--depth", "0"], "1..=256"),
    (["--duration", "nan"], "number of seconds"),
    (["--size", "2M"], "has only 1 MiB"),
    (["--flush-every", "1"], "needs a pattern with writes"),
    (["--plot", "/dev/null/plot.svg"], "cannot write /dev/null/plot.svg"),
])
def test_a_bad_request_is_refused_before_anything_runs(directory, flags, message):
    nbd("create", "disk", "--size", "1M", *directory)
    assert message in nbd("bench", "disk", *directory, *flags, status=1)
