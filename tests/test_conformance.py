"""The suite that the simulated cluster passes, on librados and a real cluster."""

import json
import shutil

import pytest

from support import ROOT, release, run


@pytest.mark.ceph16
@pytest.mark.timeout(1500)
def test_librados_conforms(cluster, tmp_path):
    built = run("cargo", "test", "--locked", "--lib", "--features", "cluster-tests", "--no-run",
                "--message-format", "json", cwd=ROOT)
    (program,) = filter(None, (json.loads(line).get("executable") for line in built.splitlines()))
    if release() >= 20:
        run("ceph-relink", "--output", tmp_path / "tests", program)
    else:
        shutil.copy(program, tmp_path / "tests")
    assert "librados: Ok" in run(tmp_path / "tests", "--nocapture", "librados_conforms")
