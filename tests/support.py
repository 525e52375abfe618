"""Runs nbd and the programs that judge it."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import nbd as libnbd
import pytest

ROOT = Path(__file__).resolve().parent.parent
NBD = os.environ.get("NBD", str(ROOT / "target/release/nbd"))
# The same program, with the host's librados 16.
NBD_16 = os.environ.get("NBD_16", NBD)
KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))


def run(*command, status=0, **options):
    """Gives a command's standard output, or its standard error if it is expected to fail."""
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert result.returncode == status, f"{command}\n{result.stdout}{result.stderr}"
    return result.stderr if status else result.stdout


def nbd(*arguments, **options):
    return run(NBD, *arguments, **options)


def rbd(*arguments, **options):
    return run("rbd", *arguments, **options)


def rbd_json(*arguments):
    return json.loads(rbd(*arguments, "--format", "json"))


def release():
    """The number of the Ceph release that the tests run on."""
    return int(re.search(r"version (\d+)", rbd("--version"))[1])


def clone(snapshot, spec, *flags):
    """Unless `flags` say otherwise, the clone does not inherit its parent's stripes, which its objects may not fit."""
    if "--object-size" in flags and "--stripe-unit" not in flags:
        flags += ("--stripe-unit", flags[flags.index("--object-size") + 1], "--stripe-count", "1")
    rbd("clone", "--rbd-default-clone-format", "2", snapshot, spec, *flags)


def free_port_pair():
    """Each of pytest's processes has a cluster, and they look in different ranges."""
    start = 16800 + 100 * (os.getpid() % 100)
    for port in range(start, start + 100, 2):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port
    raise OSError("no free ports for a monitor")


def wait_for(condition, seconds=30):
    """It asks less often as time passes, since many conditions start a program."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "gave up waiting"
        time.sleep(min(0.02 + waited / 10, 0.5))
    return value


def assert_object_map_valid(*specs):
    for spec in specs:
        # The check exits with 0 whatever it finds, and sets a flag.
        check = subprocess.run(["rbd", "object-map", "check", "--no-progress", spec], capture_output=True, check=True)
        assert rbd_json("info", spec)["flags"] == [], (spec, check.stderr)


def block(number):
    return number.to_bytes(8, "little") * 512


def lock_holder(name):
    return next(iter(rbd_json("lock", "ls", name)), None)


def evict(address):
    """Spares the 30 s that a dead client's watch lasts."""
    run("ceph", "osd", "blocklist", "add", address)


def counters(section, counter):
    dumps = [json.loads(run("ceph", "tell", f"osd.{osd}", "perf", "dump", section)) for osd in range(3)]
    return [dump[section][counter] for dump in dumps]


def osd_operations():
    """The counter of reads leaves out those that find no object."""
    return sum(waits["avgcount"] for waits in counters("osd", "op_before_dequeue_op_lat"))


def stored_objects(name):
    prefix = rbd_json("info", name)["block_name_prefix"]
    return [line for line in run("rados", "-p", "rbd", "ls").split() if line.startswith(prefix)]


class Server:
    """`nbd serve` on a socket of its own. Leaving the block sends SIGTERM and expects `status`."""

    def __init__(self, *arguments, status=0, wrapper=()):
        self.folder = tempfile.TemporaryDirectory()
        self.socket, self.log_path = Path(self.folder.name, "socket"), Path(self.folder.name, "log")
        self.uri = f"nbd+unix:///?socket={self.socket}"
        self.status = status
        address = [] if "--listen" in arguments else ["--socket", self.socket]
        with self.log_path.open("w") as log:
            command = [*wrapper, NBD, "serve", *arguments, *address]
            self.process = subprocess.Popen([str(word) for word in command], stderr=log)
        wait_for(lambda: "listening on" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        if not address:
            self.uri = f"nbd://{re.search('listening on (.*)', self.log())[1]}"

    def log(self):
        return self.log_path.read_text()

    def connect(self, structured=True, export=""):
        """A libnbd client that sends whatever it is told to, even if the server has said not to."""
        client = libnbd.NBD()
        client.set_strict_mode(0)
        client.set_request_structured_replies(structured)
        client.add_meta_context("base:allocation")
        client.connect_uri(self.uri.replace("///", f"///{quote(export)}"))
        return client

    def memory(self, kind):
        return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) * KIB

    def peak_memory(self):
        return self.memory("VmHWM")

    def kill(self):
        self.process.kill()
        self.status = self.process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.process.terminate()
                assert self.process.wait(60) == self.status
        finally:
            self.kill()
            self.last_log = self.log()
            print(self.last_log)
            self.folder.cleanup()


@contextlib.contextmanager
def paused_cluster(server, export=""):
    """Clients learn of a pause a little late, so this writes to the image's last bytes until one write hangs."""
    client, zeros = server.connect(export=export), libnbd.Buffer.from_bytearray(bytearray(512))
    run("ceph", "osd", "pause")
    try:
        wait_for(lambda: client.aio_pwrite(zeros, client.get_size() - 512, flags=libnbd.CMD_FLAG_FUA)
                 and not client.poll(1000))
        yield
    finally:
        run("ceph", "osd", "unpause")


def error_of(request):
    """The name of the error that a libnbd request ends with."""
    with pytest.raises(libnbd.Error) as refusal:
        request()
    return refusal.value.errno


def allocation(client, offset, length):
    """(offset, length, is a hole) for all of a range."""
    runs, end = [], offset + length

    def collect(_context, _offset, entries, _error):
        nonlocal offset
        for length, flags in zip(entries[::2], entries[1::2]):
            assert flags in (0, libnbd.STATE_HOLE | libnbd.STATE_ZERO)
            runs.append((offset, length, bool(flags)))
            offset += length

    while offset < end:
        client.block_status(min(end - offset, GIB), offset, collect)
    assert offset == end
    return runs
