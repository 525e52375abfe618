"""Everything about /dev/nbdN, under real kernels. A boot runs one file in guest/, whose `test_` functions are cases."""

import contextlib
import functools
import os
import re
import shlex
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

import pytest

from support import NBD, NBD_16, ROOT, rbd, rbd_json, run

KERNELS = {"6.12": "linux-image-6.12-amd64", "6.1": "linux-image-amd64", "newest": "linux-image-amd64/forky"}
BOOTS = [("survival.sh", "6.12"), ("callers.sh", "6.12"), ("changes.sh", "6.12"), ("volumes.sh", "6.12"),
         ("linux-6.12.sh", "6.12"), ("linux-6.1.sh", "6.1"), ("encryption.sh", "6.12"), ("takeover.sh", "6.12"),
         ("linux-newest.sh", "newest"), ("daemon.sh", "6.12"), ("kubelet-1.30.sh", "6.12"), ("kubelet-1.34.sh", "6.12")]
ON_CEPH_16 = "test_a_file_system_and_random_writes_on_three_replicas"
PREFIX = "test"
# These do not fit in CI's time.
if os.environ.get("THOROUGH"):
    BOOTS += [("callers.sh", "6.1"), ("volumes.sh", "6.1"), ("linux-newest.sh", "6.12"),
              ("upgrade.sh", "6.12"), ("commits.sh", "6.12")]
    PREFIX = "(?:test|thorough)"
CASES = [pytest.param(file, kernel, case,
                      marks=[pytest.mark.xdist_group(f"{file}-{kernel}")] + [pytest.mark.ceph16] * (case == ON_CEPH_16))
         for file, kernel in BOOTS
         for case in re.findall(rf"(?m)^({PREFIX}_\w+)\(\)", (ROOT / "tests/guest" / file).read_text())]


@contextlib.contextmanager
def control_plane(out, version):
    """Kubernetes in $OUT/kube. From 1.31 on, its node also gets our image."""
    folder, port = f"{out}/kube", 27000 + 10 * (os.getpid() % 500)
    try:
        run(ROOT / "scripts/kube-up", folder, env={**os.environ, "VERSION": version, "PORT": str(port)})
        if version > "1.30":
            run(ROOT / "scripts/image", f"{folder}/images/nbd.tar", env={**os.environ, "NBD": NBD_16})
        yield
    finally:
        run(ROOT / "scripts/kube-up", folder, "down")


def guest(command, prepare=lambda out: None, kubernetes=None, **settings):
    """The files that a command in the guest has left in $OUT."""
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        prepare(out)
        if kubernetes:
            stack.enter_context(control_plane(out, kubernetes))
        path = f"{Path(NBD).parent}:{Path(shutil.which('rbd')).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        try:
            run(ROOT / "scripts/guest", command, cwd=ROOT,
                env={**os.environ, "PATH": path, "OUT": out, "LIMIT": "840", "CPUS": "1", **settings})
        except AssertionError as failure:
            print(failure)
        finally:
            # A case that has stopped them may not have come to its end.
            for file in Path(os.environ["CEPH_CONF"]).parent.glob("run/osd.*.pid"):
                os.kill(int(file.read_text()), signal.SIGCONT)
        return {path.name: path.read_text(errors="replace") for path in Path(out).iterdir() if path.is_file()}


@functools.cache
def boot(file, kernel, cases):
    """Each case's log, which ends in a line that says whether it passed."""
    memory = "340M" if file == "survival.sh" else "2G"
    thorough = "1" if os.environ.get("THOROUGH") else ""
    variables = f"BOOT={uuid.uuid4().hex[:6]} THOROUGH={thorough} NBD_16={shlex.quote(NBD_16)}"
    if file == "upgrade.sh":
        variables += f" NBD_OLD={shlex.quote(run(ROOT / 'scripts/old-release').strip())}"
    if file == "daemon.sh":
        variables += f" SHIM={shlex.quote(run(ROOT / 'scripts/shim').strip())}"
    kubernetes = file.removeprefix("kubelet-").removesuffix(".sh") if file.startswith("kubelet-") else None
    if kubernetes:
        variables += " CASE_LIMIT=700"
    command = f"{variables} tests/guest/run {file} {' '.join(cases)}"
    with tempfile.TemporaryDirectory() as folder:
        disk = f"{folder}/disk" if file in ("survival.sh", "commits.sh") else ""
        return guest(command, kubernetes=kubernetes, KERNEL=KERNELS[kernel], MEM=memory, DISK=disk)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("file, kernel, case", CASES)
def test_in_guest(cluster, request, file, kernel, case):
    selected = [item.callspec.params for item in request.session.items if item.originalname == "test_in_guest"]
    cases = tuple(other["case"] for other in selected if (other["file"], other["kernel"]) == (file, kernel))
    log = boot(file, kernel, cases).get(case, "did not run")
    print(log)
    assert log.endswith("\npassed\n")


@pytest.mark.timeout(500)
@pytest.mark.xdist_group("power-cuts")
def test_local_commits_outlast_power_cuts(cluster):
    report = run(ROOT / "scripts/power-cuts", 2)
    print(report)
    assert "2 cuts, 2 with the network down, 2 recoveries from the log" in report


@pytest.mark.timeout(500)
@pytest.mark.xdist_group("systemd")
def test_the_package_maps_at_boot_and_mappings_outlast_their_mounts(cluster, tmp_path):
    suffix, image = uuid.uuid4().hex[:6], tmp_path / "image"
    rbd("create", f"systemd{suffix}", "--size", "32M")
    run("/sbin/mkfs.ext4", "-q", image, "32M")
    rbd("import", "--no-progress", image, f"fs-tab {suffix}")
    files = guest(f"BOOT={suffix} tests/guest/run systemd.sh prepare", INIT="/lib/systemd/systemd", LIMIT="400",
                  prepare=lambda out: run(ROOT / "scripts/deb", out, env={**os.environ, "NBD": NBD_16}))
    print(*files.values())
    assert files["prepare"].endswith("\npassed\n")
    assert re.search(r"/system.slice/nbd-mapping-.*\.scope", files["cgroup"])
    assert "mapped on" in files["unit-log"], "the unit did not read its options"
    assert files["daemons"] and files["stats"].count("1 planned, 0 unplanned") == 2
    assert files["mapped"].count("fs-tab") == 1
    assert rbd_json("lock", "ls", f"fs-tab {suffix}") == [], "it was not unmapped"
    for name in (f"systemd{suffix}", f"fs-tab {suffix}"):
        image.unlink()
        rbd("export", "--no-progress", name, image)
        assert "needs_recovery" not in run("/sbin/dumpe2fs", "-h", image)
        assert run("/sbin/debugfs", "-R", "cat file", image) == "unsynced\n"
