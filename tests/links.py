"""Two ways to cut one process off from the cluster. `wrapper` goes in front of its command."""

import contextlib
import itertools
import os
import subprocess
import tempfile
from pathlib import Path

from support import ROOT, run, wait_for

AS_ROOT = ["sudo"] if os.geteuid() else []
SERIALS = itertools.count(1)


class Reset:
    """Its connections fail at once, so it is librados that keeps operations and sends them again."""

    def __enter__(self):
        self.folder = tempfile.TemporaryDirectory()
        library, self.file = Path(self.folder.name, "cut.so"), Path(self.folder.name, "cut")
        run("cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", library, ROOT / "scripts/cut.c")
        self.wrapper = ["env", f"LD_PRELOAD={library}", f"CUT_FILE={self.file}"]
        return self

    def cut(self):
        self.file.touch()

    def heal(self):
        self.file.unlink()

    def __exit__(self, *_):
        self.folder.cleanup()


class Silence:
    """Its packets vanish, so the kernel keeps them and sends them again. It has a network namespace of its own, in
    which 127.0.0.1 is at the other end of a veth pair."""

    def __enter__(self):
        self.anchor = subprocess.Popen(["unshare", "--map-current-user", "--net", "cat"], stdin=subprocess.PIPE)
        pid = self.anchor.pid
        wait_for(lambda: Path(f"/proc/{pid}/comm").read_text() == "cat\n")
        self.wrapper = ["nsenter", "--target", pid, "--user", "--net", "--preserve-credentials"]
        # From the range that is set aside for tests.
        self.device, network = f"nbdtest{pid}", f"198.18.{os.getpid() % 256}"
        near, far = (f"{network}.{host}" for serial in [next(SERIALS)] for host in (2 * serial, 2 * serial + 1))
        inside = [*AS_ROOT, "nsenter", "--target", pid, "--net"]
        run(*AS_ROOT, "ip", "link", "add", "name", self.device, "type", "veth", "peer", "name", "eth0", "netns", pid)
        for side, device, address in [(AS_ROOT, self.device, near), (inside, "eth0", far)]:
            run(*side, "sysctl", f"net.ipv4.conf.{device}.route_localnet=1")
            run(*side, "ip", "address", "add", f"{address}/31", "dev", device)
            run(*side, "ip", "link", "set", device, "up")
        run(*inside, "ip", "route", "add", "127.0.0.1", "via", near)
        self.blackhole = [*inside, "ip", "neighbour", "replace", near, "dev", "eth0", "lladdr"]
        return self

    def cut(self):
        run(*self.blackhole, "02:00:00:00:00:01")

    def heal(self):
        run(*self.blackhole, Path(f"/sys/class/net/{self.device}/address").read_text().strip())

    def __exit__(self, *_):
        with contextlib.suppress(AssertionError):
            run(*AS_ROOT, "ip", "link", "delete", self.device)
        self.anchor.communicate()
