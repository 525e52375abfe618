"""The images that `compare` works on."""
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

SIZE, PARENT_SIZE, CHAIN_DEPTH = 2 << 30, 1 << 30, 14
QUIET = "--no-progress"
FLUSHES_SEEN = "--rbd_cache_writethrough_until_flush=false"  # fio sends no first flush; a filesystem does


def rbd(*arguments: str) -> str:
    return subprocess.run(["rbd", *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout


def try_rbd(*arguments: str) -> bool:
    return subprocess.run(["rbd", *arguments], capture_output=True).returncode == 0


def data_objects(image: str) -> list[str]:
    """Their pool and prefix, and the image's size."""
    info = json.loads(rbd("info", "--format", "json", image))
    return [info.get("data_pool", "rbd"), info["block_name_prefix"], str(info["size"])]


def qemu_source(image: str, keyring: str) -> str:
    """QEMU's librbd may be too old for all but one of the keys that `ceph-up` makes, so that one goes to `keyring`."""
    parts = [f"rbd:{image}", f"conf={os.environ['CEPH_CONF']}", FLUSHES_SEEN[2:]]
    source = Path(os.environ["CEPH_CONF"]).with_name("keyring")
    if source.exists() and (entry := re.search(r"\[client.legacy\]\n.*\n", source.read_text())):
        Path(keyring).write_text(entry[0])
        parts += ["id=legacy", f"keyring={keyring}"]
    return ":".join(parts)


class Images:
    """Those of one set-up. The ones that take long to make are kept for the next run."""

    def __init__(self, layering_only: bool, data_pool: str | None, luks_header: Path | None) -> None:
        parts = ["rbd/compare", layering_only and "layering", data_pool, luks_header and "luks"]
        self.name = "-".join(filter(None, parts))
        self.flags = ["--image-feature", "layering"] * layering_only + ["--data-pool", data_pool] * bool(data_pool)
        self.front = luks_header.read_bytes()[:16 << 20] if luks_header else b""
        if luks_header:
            try_rbd("rm", QUIET, self.name)

    def fill(self, name: str, size: int) -> None:
        with subprocess.Popen(["rbd", "import", QUIET, *self.flags, "-", name], stdin=subprocess.PIPE) as importer:
            importer.stdin.write(self.front)
            importer.stdin.flush()
            subprocess.run(["head", "-c", str(size), "/dev/urandom"], stdout=importer.stdin, check=True)
        if importer.returncode:
            sys.exit(f"cannot make {name}")

    def full(self) -> str:
        if not try_rbd("info", self.name):
            self.fill(self.name, SIZE)
        return self.name

    def thin(self) -> str:
        """A new one of 64 GiB, which is empty."""
        name = f"{self.name}-thin"
        try_rbd("rm", QUIET, name)
        self.fill(name, 4 << 20)
        rbd("resize", QUIET, name, "--size", "64G")
        return name

    def ancestor(self, level: int) -> str:
        """A snapshot that is so many clones away from a full image. Each clone has four objects of its own."""
        name = f"{self.name}-ancestor-{level}"
        if not try_rbd("info", f"{name}@parent"):
            try_rbd("rm", QUIET, name)
            if level == 0:
                self.fill(name, PARENT_SIZE)
            else:
                rbd("clone", "--rbd-default-clone-format=2", *self.flags, self.ancestor(level - 1), name)
                rbd("bench", name, "--io-type", "write", "--io-pattern", "rand", "--io-size", "4K", "--io-total", "16K")
            rbd("snap", "create", QUIET, f"{name}@parent")
        return f"{name}@parent"

    def clone(self, depth: int) -> str:
        """A new one with so many ancestors."""
        name = f"{self.name}-clone"
        try_rbd("rm", QUIET, name)
        rbd("clone", "--rbd-default-clone-format=2", *self.flags, self.ancestor(depth - 1), name)
        return name

    def prepare(self, job: str, journal_flags: list[str] | None) -> str:
        """The image for one run of a job. It has an empty journal, or none."""
        makers = {"thin-wide": self.thin, "clone-read": lambda: self.clone(CHAIN_DEPTH),
                  "clone-first-write": lambda: self.clone(1)}
        name = makers.get(job, self.full)()
        while "watcher=" in rbd("status", name):
            print(f"waiting for another client to let go of {name}", file=sys.stderr)
            time.sleep(5)
        try_rbd("feature", "disable", name, "journaling")
        if journal_flags is not None:
            rbd("feature", "enable", name, "journaling", *journal_flags)
        return name
