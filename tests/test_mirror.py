"""A real rbd-mirror copies what we write to a second cluster, and back again after a demotion and a promotion."""

import contextlib
import os
import shutil
import subprocess
import tempfile

import pytest
import rados
import rbd as librbd

from model import Load, Model, exercise
from support import MIB, ROOT, Server, error_of, free_port_pair, nbd, rbd, rbd_json, run, wait_for
from twins import assert_same, describe

SIZE = 8 * MIB
QUICK = ["--rbd-mirror-pool-replayers-refresh-interval=1", "--rbd-mirror-image-state-check-interval=1",
         "--rbd-mirror-journal-poll-age=0.2", "--rbd-mirror-journal-commit-age=0.2"]


class Site:
    """A cluster with its daemon. The pool `by-journal` mirrors every journaled image, and `by-choice` chosen ones."""

    def __init__(self, folder):
        self.folder, self.conf = folder, f"{folder}/ceph.conf"

    def rbd(self, *arguments, **options):
        return rbd("-c", self.conf, *arguments, **options)

    def serve(self, spec, *flags):
        return Server(spec, "-c", self.conf, "--id", "user", *flags)

    def describe(self, spec):
        pool, name = spec.split("/")
        with rados.Rados(conffile=self.conf) as connection, connection.open_ioctx(pool) as context:
            with contextlib.suppress(librbd.Error), librbd.Image(context, name, read_only=True) as image:
                return {key: value for key, value in describe(image).items()
                        if key != "features" and key[-1] not in ("diff", "flags")}

    def promote(self, spec):
        """It is refused until the daemon has seen the other site's demotion."""
        command = ["rbd", "-c", self.conf, "mirror", "image", "promote", spec]
        wait_for(lambda: subprocess.run(command, capture_output=True).returncode == 0, 90)


@pytest.fixture(scope="module")
def sites():
    with contextlib.ExitStack() as stack:
        parent = tempfile.mkdtemp(prefix="nbd-test-")
        stack.callback(shutil.rmtree, parent)
        sites = [Site(f"{parent}/{name}") for name in ("east", "west")]
        for site in sites:
            stack.callback(run, ROOT / "scripts/ceph-up", site.folder, "down")
            small = {**os.environ, "PORT": str(free_port_pair()), "SIZE_GB": "2"}
            run(ROOT / "scripts/ceph-up", site.folder, env=small)
        for pool, mode in [("by-journal", "pool"), ("by-choice", "image")]:
            for site in sites:
                run("ceph", "-c", site.conf, "osd", "pool", "create", pool, "2")
                site.rbd("mirror", "pool", "enable", pool, mode, "--site-name", os.path.basename(site.folder))
            token = sites[0].rbd("mirror", "pool", "peer", "bootstrap", "create", pool)
            sites[1].rbd("mirror", "pool", "peer", "bootstrap", "import", pool, "-", input=token)
        for site in sites:
            # It finds its own cluster's ceph.conf there, and must not apply that to the other.
            environment = {key: value for key, value in os.environ.items() if key != "CEPH_CONF"}
            daemon = subprocess.Popen(["rbd-mirror", "-d", *QUICK], cwd=site.folder, env=environment)
            stack.enter_context(daemon)
            stack.callback(daemon.kill)
        yield sites


@pytest.fixture
def logs():
    with tempfile.TemporaryDirectory(prefix="nbd-test-", dir="/var/tmp") as folder:
        yield folder


def wait_until_same(spec, primary, secondary, model):
    def expected():
        """`None` while the primary is behind or has the snapshot that rbd-mirror takes for its first copy."""
        found = primary.describe(spec)
        # With --commit, a flush leaves writes out of the objects for a while.
        if not found or found[None, "content"] != model.windows[0]:
            return None
        # The copy must not name the primary's log.
        found["metadata"].pop(".rbd_nbd_commit_log", None)
        return None if any(name.startswith(".rbd-mirror.") for name in found["snapshots"]) else found

    def is_same():
        found = secondary.describe(spec)
        return found and found == expected()

    try:
        wait_for(is_same, 90)
    except AssertionError:
        assert_same(secondary.describe(spec) or {}, expected() or {})
        raise


def change_under_load(site, load):
    try:
        wait_for(lambda: load.rounds or load.result.done())
        site.rbd("resize", load.spec, "--size", "12M")
        site.rbd("snap", "create", f"{load.spec}@busy")
    finally:
        load.finished.set()
        load.result.result(60)


@pytest.mark.cluster
@pytest.mark.timeout(400)
@pytest.mark.parametrize("mode", ["journal", "snapshot"])
def test_the_copy_is_identical_in_both_directions(sites, logs, mode):
    (east, west), model = sites, Model(SIZE)
    spec = "by-journal/disk" if mode == "journal" else "by-choice/disk"
    features = "layering,exclusive-lock,object-map" + ",journaling" * (mode == "journal")
    nbd("create", "-c", east.conf, spec, "--size", "8M", "--object-size", "1M", "--image-feature", features,
        "--rbd-journal-order=20")
    if mode == "snapshot":
        east.rbd("mirror", "image", "enable", spec, "snapshot")

    def work(site, server, other, seed):
        for turn, command in enumerate([
            ("snap", "create", f"{spec}@{seed}"), ("resize", spec, "--size", "16M"), ("snap", "create", f"{spec}@x"),
            ("resize", spec, "--size", "8M", "--allow-shrink"), ("snap", "rename", f"{spec}@x", f"{spec}@y"),
            ("snap", "rm", f"{spec}@y"),
            ("sparsify", spec), ("image-meta", "set", spec, "turn", seed), ("snap", "protect", f"{spec}@{seed}"),
        ]):
            exercise(server, model, seed + turn, rounds=1)
            site.rbd(*command)
        exercise(server, model, seed, rounds=2)
        server.connect().flush()
        if mode == "snapshot":
            site.rbd("mirror", "image", "snapshot", spec)
        wait_until_same(spec, site, other, model)

    with east.serve(spec) as first:
        wait_until_same(spec, east, west, model)
        work(east, first, west, 10)
        assert "non-primary" in nbd("serve", "-c", west.conf, spec, "--socket", first.socket.with_name("s"), status=1)
        exercise(first, model, 1, rounds=1)
        east.rbd("mirror", "image", "demote", spec)
        assert error_of(lambda: first.connect().pwrite(b"x" * 512, 0)) == "EPERM"
        west.promote(spec)
        with west.serve(spec, *("--commit", "local", "--commit-dir", logs) * (mode == "journal")) as second:
            if mode == "journal":
                change_under_load(west, Load(spec, second, model))
            work(west, second, east, 20)
        west.rbd("mirror", "image", "demote", spec)
        east.promote(spec)
        # The first server has stayed up all along.
        exercise(first, model, 2, rounds=2)
        if mode == "journal":
            first.connect().flush()
            wait_until_same(spec, east, west, model)
            east.rbd("feature", "disable", spec, "journaling")
            wait_for(lambda: rbd_json("-c", west.conf, "ls", "by-journal") == [], 60)
