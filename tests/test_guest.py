"""Everything about /dev/nbdN, under real kernels. A boot runs one file in guest/, whose `test_` functions are cases."""

import functools
import os
import re
import tempfile
import uuid
from pathlib import Path

import pytest

from support import NBD, ROOT, run

KERNELS = {"6.12": "linux-image-6.12-amd64", "6.1": "linux-image-amd64"}
BOOTS = [("linux-6.12.sh", "6.12"), ("changes.sh", "6.12"), ("callers.sh", "6.12"), ("callers.sh", "6.1"),
         ("volumes.sh", "6.12"), ("volumes.sh", "6.1"), ("linux-6.1.sh", "6.1")]
CASES = [pytest.param(file, kernel, case, marks=pytest.mark.xdist_group(f"{file}-{kernel}")) for file, kernel in BOOTS
         for case in re.findall(r"^(test_\w+)\(\)", (ROOT / "tests/guest" / file).read_text(), re.MULTILINE)]


@functools.cache
def boot(file, kernel, cases):
    """Each case's log, which ends in a line that says whether it passed."""
    with tempfile.TemporaryDirectory() as out:
        environment = {**os.environ, "KERNEL": KERNELS[kernel], "OUT": out, "LIMIT": "840"}
        environment["PATH"] = f"{Path(NBD).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        command = f"BOOT={uuid.uuid4().hex[:6]} tests/guest/run {file} {' '.join(cases)}"
        try:
            run(ROOT / "scripts/guest", command, env=environment, cwd=ROOT)
        except AssertionError as failure:
            print(failure)
        return {path.name: path.read_text(errors="replace") for path in Path(out).iterdir()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("file, kernel, case", CASES)
def test_in_guest(cluster, request, file, kernel, case):
    selected = [item.callspec.params for item in request.session.items if item.originalname == "test_in_guest"]
    cases = tuple(other["case"] for other in selected if (other["file"], other["kernel"]) == (file, kernel))
    log = boot(file, kernel, cases).get(case, "did not run")
    print(log)
    assert log.endswith("\npassed\n")
