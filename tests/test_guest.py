"""Everything about /dev/nbdN, under real kernels. Each file in guest/ is one boot, and each `test_` function a case."""

import functools
import os
import re
import tempfile
from pathlib import Path

import pytest

from support import NBD, ROOT, run

KERNELS = {"linux-6.12.sh": "linux-image-6.12-amd64", "changes.sh": "linux-image-6.12-amd64",
           "linux-6.1.sh": "linux-image-amd64"}
CASES = [(file, case) for file in KERNELS
         for case in re.findall(r"^(test_\w+)\(\)", (ROOT / "tests/guest" / file).read_text(), re.MULTILINE)]


@functools.cache
def boot(file, cases):
    """Each case's log, which ends in a line that says whether it passed."""
    with tempfile.TemporaryDirectory() as out:
        environment = {**os.environ, "KERNEL": KERNELS[file], "OUT": out, "LIMIT": "840"}
        environment["PATH"] = f"{Path(NBD).parent}:/usr/sbin:/usr/bin:/sbin:/bin"
        try:
            run(ROOT / "scripts/guest", f"tests/guest/run {file} {' '.join(cases)}", env=environment, cwd=ROOT)
        except AssertionError as failure:
            print(failure)
        return {path.name: path.read_text(errors="replace") for path in Path(out).iterdir()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("file, case", CASES)
def test_in_guest(cluster, request, file, case):
    selected = [item.callspec.params for item in request.session.items if item.originalname == "test_in_guest"]
    log = boot(file, tuple(other["case"] for other in selected if other["file"] == file)).get(case, "did not run")
    print(log)
    assert log.endswith("\npassed\n")
