"""Builds and runs the programs of a benchmark."""
import contextlib
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path


def build(folder: str, name: str, *libraries: str) -> str:
    source, program = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}"
    subprocess.run(["cc", "-O2", "-o", program, source, *libraries], check=True)
    return program


def build_on_librados(folder: str, name: str) -> str:
    program = build(folder, name, "-lrados")
    if shutil.which("ceph-relink"):
        subprocess.run(["ceph-relink", program], check=True)
    return program


@contextlib.contextmanager
def serving(command: list[str], socket: str) -> Iterator[list[resource.struct_rusage]]:
    """Runs a server for one client. What it has used is in the list afterwards."""
    Path(socket).unlink(missing_ok=True)
    log, usage = Path(f"{socket}.log"), []
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=file)
    try:
        deadline = time.monotonic() + 30
        while not os.path.exists(socket):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"did not start: {' '.join(command)}\n{log.read_text()}")
            time.sleep(0.02)
        yield usage
    finally:
        # rbd-nbd exits by itself; a signal meanwhile would leave its lock behind and stall the next server for 30 s
        if server.returncode is None:
            if "rbd-nbd" not in command or sys.exc_info()[0]:
                os.kill(server.pid, 15)
            usage.append(os.wait4(server.pid, 0)[2])
    if "commits wait for the journal" in log.read_text():
        sys.exit(f"did not keep its local log: {' '.join(command)}\n{log.read_text()}")
