"""A key that librados cannot parse shows nowhere, wherever it comes from and wherever Ceph is told to log."""

import os
import subprocess
from pathlib import Path

import pytest

from support import NBD, NBD_16, nbd, run


@pytest.mark.parametrize("source", ["flag", "keyfile", "keyring", "ceph.conf", "CEPH_ARGS"])
def test_a_key_that_cannot_be_parsed_is_not_shown(cluster, tmp_path, source):
    whole = run("ceph-authtool", "-p", "-n", "client.user", f"{cluster}/keyring").strip()
    logging = "[client]\nlog to stderr = true\nlog file = ceph.log\n"
    # librados 16 does not know the whole key's type.
    for program, key in (NBD_16, whole), (NBD, whole[:-8]), (NBD, f"{whole[:30]}!{whole[31:]}"):
        conf = Path(cluster, "ceph.conf").read_text() + logging + (f"key = {key}\n" if source == "ceph.conf" else "")
        for file, text in {"ceph.conf": conf, "keyfile": key, "keyring": f"[client.user]\nkey = {key}\n"}.items():
            (tmp_path / file).write_text(text)
        flags = {"flag": ["--key", key], "keyfile": ["--keyfile", "keyfile"], "keyring": ["--keyring", "keyring"]}
        result = subprocess.run([program, "ls", "--id", "user", "-c", "ceph.conf", *flags.get(source, [])],
                                env={**os.environ, "CEPH_ARGS": f"--key {key}" if source == "CEPH_ARGS" else ""},
                                cwd=tmp_path, capture_output=True, text=True)
        shown = result.stdout + result.stderr + "".join(log.read_text() for log in tmp_path.glob("ceph.log"))
        assert result.returncode == 1 and shown.startswith("nbd: ") and shown.count("\n") == 1
        assert not any(key[start:start + 8] in shown for start in range(len(key) - 8))


@pytest.mark.ceph16
def test_librados_logs_once_it_has_logged_in(cluster, tmp_path):
    conf = Path(cluster, "ceph.conf").read_text() + "[client]\nlog file = ceph.log\ndebug ms = 1\n"
    (tmp_path / "ceph.conf").write_text(conf)
    nbd("ls", "-c", "ceph.conf", cwd=tmp_path)
    assert "rbd_directory" in (tmp_path / "ceph.log").read_text()
