import contextlib
import os
import re
import shutil
import tempfile
import uuid

import pytest
import rados
import rbd as librbd

from support import ROOT, free_port_pair, release, run

# Nothing from the developer's own set-up may steer a test towards a real cluster or store.
for variable in [name for name in os.environ if name.startswith(("CEPH_", "NBD_")) and name != "NBD_16"]:
    del os.environ[variable]
os.environ["CEPH_CONF"] = "/dev/null"
SHARED_STATE = tempfile.TemporaryDirectory(prefix="nbd-test-")
os.environ["NBD_STATE_DIR"] = SHARED_STATE.name


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs all of a file, or all of a guest's boot. The boots take longest, and so start first."""
    items.sort(key=lambda item: not item.get_closest_marker("xdist_group"))
    for item in items:
        if "cluster" in item.fixturenames or "ceph" in getattr(getattr(item, "callspec", None), "params", {}).values():
            item.add_marker(pytest.mark.cluster)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture
def state(tmp_path_factory, monkeypatch):
    """A state folder that has only this test's exports."""
    monkeypatch.setenv("NBD_STATE_DIR", str(folder := tmp_path_factory.mktemp("state")))
    return folder


@pytest.fixture(scope="session")
def cluster():
    """A real cluster's folder. Ceph's tools and nbd find it through CEPH_CONF."""
    parent = tempfile.mkdtemp(prefix="nbd-test-")
    folder = f"{parent}/ceph"
    try:
        # Erasure coding needs three OSDs.
        run(ROOT / "scripts/ceph-up", folder, env={**os.environ, "PORT": str(free_port_pair()), "OSDS": "3"})
        os.environ["CEPH_CONF"] = f"{folder}/ceph.conf"
        yield folder
    finally:
        run(ROOT / "scripts/ceph-up", folder, "down")
        shutil.rmtree(parent)


@pytest.fixture(scope="session")
def pools(cluster):
    """Beside `rbd`: `other` with the namespace `space` and with mirroring, and the erasure-coded `coded`."""
    run("ceph", "osd", "erasure-code-profile", "set", "small", "k=2", "m=1", "crush-failure-domain=osd")
    run("ceph", "osd", "pool", "create", "coded", "4", "4", "erasure", "small")
    run("ceph", "osd", "pool", "set", "coded", "allow_ec_overwrites", "true")
    run("ceph", "osd", "pool", "create", "other", "4")
    run("rbd", "namespace", "create", "other/space")
    run("rbd", "mirror", "pool", "enable", "other", "image")
    # Only a record: no rbd-mirror runs, so nothing looks for this peer.
    run("rbd", "mirror", "pool", "peer", "add", "other", "client.user@nowhere")


@pytest.fixture(scope="session")
def redundant_pools(pools):
    """Each goes on with one OSD down: `replicated`, `erasure`, and on Ceph 20 `optimized`."""
    run("ceph", "osd", "pool", "create", "replicated", "4", "--size", "3")
    for pool in ["erasure"] + ["optimized"] * (release() >= 20):
        run("ceph", "osd", "pool", "create", pool, "4", "4", "erasure", "small")
        run("ceph", "osd", "pool", "set", pool, "allow_ec_overwrites", "true")
        run("ceph", "osd", "pool", "set", pool, "min_size", "2")
        if pool == "optimized":
            run("ceph", "osd", "pool", "set", pool, "allow_ec_optimizations", "true")


@pytest.fixture
def name(request, cluster):
    """An unused image name."""
    return f"{re.sub('[^a-z0-9]+', '-', request.node.name)[5:40]}-{uuid.uuid4().hex[:6]}"


@pytest.fixture(scope="session")
def open_image(cluster):
    """Opens an image with librbd, as a client of its own."""
    @contextlib.contextmanager
    def opener(spec, conf={}, **options):
        *location, image = spec.split("/")
        pool, namespace = (location + ["rbd", ""][len(location):])
        with rados.Rados(conffile=f"{cluster}/ceph.conf", conf={"rbd_cache": "false", **conf}) as connection:
            with connection.open_ioctx(pool) as context:
                context.set_namespace(namespace)
                with librbd.Image(context, image, **options) as opened:
                    yield opened
    return opener


@pytest.fixture
def directory(tmp_path):
    """The arguments that choose a new directory store."""
    return ["--store", tmp_path / "store"]


@pytest.fixture(params=["directory", "ceph"])
def store(request):
    """The arguments that choose each store in turn. On Ceph, the user has only `profile rbd`."""
    return request.getfixturevalue("directory") if request.param == "directory" else ["--id", "user"]
