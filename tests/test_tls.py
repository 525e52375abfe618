"""`--tls-certificates`, judged by GnuTLS in libnbd and QEMU."""

import contextlib
import json
import os
import shutil
import struct

import nbd as libnbd
import pytest

from certificates import gather, issue, make_authority, revoke_client
from raw_client import ACK, GO, TLS_REQD, Raw
from support import MIB, Server, nbd, run, wait_for


@pytest.fixture
def pki(tmp_path, directory):
    nbd(*directory, "create", "secret-name", "--size", "40M")
    return make_authority(tmp_path / "pki")


def serve(directory, pki, *flags):
    return Server("secret-name", *directory, "--tls-certificates", pki, *flags)


def connect(server, certificates):
    client = libnbd.NBD()
    client.set_tls(libnbd.TLS_REQUIRE)
    client.set_tls_certificates(str(certificates))
    client.connect_tcp("localhost", server.uri.rsplit(":", 1)[1])
    return client


def test_libnbd_and_qemu_copy_through_tls(directory, pki, tmp_path):
    (source := tmp_path / "source").write_bytes(os.urandom(33 * MIB) + bytes(6 * MIB) + os.urandom(MIB))
    with serve(directory, pki, "--listen", "127.0.0.1:0", "--cache-size", "8M") as server:
        port = server.uri.rsplit(":", 1)[1]
        uri = f"nbds://localhost:{port}/?tls-certificates={pki}"
        assert json.loads(run("nbdinfo", "--json", "--list", uri))["TLS"] is True
        run("nbdcopy", "--flush", source, uri)
        assert connect(server, pki).pread(32 * MIB, 7) == source.read_bytes()[7:32 * MIB + 7]
        run("qemu-img", "convert", "--object", f"tls-creds-x509,id=tls,endpoint=client,dir={pki}", "--image-opts",
            f"driver=nbd,server.type=inet,server.host=localhost,server.port={port},tls-creds=tls", tmp_path / "copy")
        run("cmp", source, tmp_path / "copy")
        assert "dropping" not in server.log()


def test_nothing_is_told_before_the_handshake(directory, pki):
    with serve(directory, pki) as server:
        client = Raw(server)
        options = {3: b"", 6: struct.pack(">I5sH", 5, b"other", 0), 7: GO, 8: b"", 9: bytes(8), 10: bytes(8), 11: b""}
        assert {client.option(code, data) for code, data in options.items()} == {TLS_REQD}
        client.send_option(1)
        assert client.is_closed()
        # Somebody on the way adds an option, which must not count as sent within TLS.
        client = Raw(server)
        client.send(b"IHAVEOPT" + struct.pack(">II", 5, 0) + b"IHAVEOPT" + struct.pack(">II", 3, 0))
        assert client.is_closed()
        client = Raw(server)
        assert client.option(5) == ACK
        client.send_option(3)
        with contextlib.suppress(ConnectionResetError):
            assert b"secret-name" not in client.receive()
        wait_for(lambda: "TLS has failed" in server.log())
        assert "secret-name" not in run("nbdinfo", "--list", server.uri, status=1)


@pytest.mark.parametrize("fault, reason", [
    ("none", "did not return a certificate"), ("foreign", "certificate"), ("revoked", "revoked"),
    ("of a server", "purpose"),
])
def test_a_client_needs_a_valid_certificate(directory, pki, tmp_path, fault, reason):
    if fault == "of a server":
        issue(pki, "client", usage="server")
    source = make_authority(tmp_path / "foreign") if fault == "foreign" else pki
    theirs = gather(tmp_path / "theirs", pki / "ca-cert.pem", *source.glob("client-*" if fault != "none" else "none"))
    if fault == "revoked":
        revoke_client(pki)
    with serve(directory, pki, "--listen", "127.0.0.1:0") as server:
        with pytest.raises(libnbd.Error):
            connect(server, theirs)
        wait_for(lambda: reason in server.log().partition("dropping a client")[2], 5)
        issue(pki, "client")
        assert connect(server, pki).get_size() == 40 * MIB


def test_tls_for_any_client_is_no_login(directory, pki, tmp_path):
    with serve(directory, pki, "--listen", "127.0.0.1:0", "--tls-any-client") as server:
        assert connect(server, gather(tmp_path / "theirs", pki / "ca-cert.pem")).get_tls_negotiated()
    flags = ["--tls-certificates", pki, "--tls-any-client", "--listen", "0.0.0.0:0"]
    assert "--allow-remote" in nbd(*directory, "serve", "secret-name", *flags, status=1)


def test_files_from_windows_work(directory, pki):
    for path in pki.glob("*.pem"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    with serve(directory, pki, "--listen", "127.0.0.1:0") as server:
        assert connect(server, pki).get_size() == 40 * MIB


@pytest.mark.parametrize("file, replacement, reason", [
    ("ca-cert.pem", None, "No such file"), ("server-cert.pem", "server-key.pem", "no certificate"),
    ("server-key.pem", "client-key.pem", "not the key of"), ("server-key.pem", "ca-cert.pem", "private key in PEM"),
    ("ca-crl.pem", "ca-cert.pem", ""),
])
def test_a_bad_file_is_named(directory, pki, tmp_path, file, replacement, reason):
    key = (pki / "server-key.pem").read_text().splitlines()[1]
    shutil.copy(pki / replacement, pki / file) if replacement else (pki / file).unlink()
    message = nbd(*directory, "serve", "secret-name", "--tls-certificates", pki, "--socket", tmp_path / "s", status=1)
    assert str(pki / file) in message and reason in message and key not in message
