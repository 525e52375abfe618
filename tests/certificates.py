"""Certificates from openssl, in the folders that QEMU and libnbd read."""

import shutil

from support import run

NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split()


def make_authority(folder):
    """The folder gets an authority, and its certificates for a server on loopback and for a client."""
    folder.mkdir()
    run("openssl", "req", "-x509", *NEW_KEY, "-subj", f"/CN={folder.name}", "-keyout", "ca-key.pem", "-out",
        "ca-cert.pem", "-addext", "keyUsage=critical,keyCertSign,cRLSign", cwd=folder)
    issue(folder, "server", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1")
    issue(folder, "client")
    return folder


def issue(folder, role, *flags, usage=None):
    run("openssl", "req", "-x509", *NEW_KEY, "-subj", f"/CN={role}", "-CA", "ca-cert.pem", "-CAkey", "ca-key.pem",
        "-addext", "basicConstraints=CA:FALSE", "-addext", f"extendedKeyUsage={usage or role}Auth", *flags,
        "-keyout", f"{role}-key.pem", "-out", f"{role}-cert.pem", cwd=folder)


def revoke_client(folder):
    (folder / "index").touch()
    (folder / "ca.conf").write_text("[ca]\ndefault_ca=ours\n[ours]\ndatabase=index\ndefault_md=sha256\n")
    command = "openssl ca -config ca.conf -cert ca-cert.pem -keyfile ca-key.pem".split()
    run(*command, "-revoke", "client-cert.pem", cwd=folder)
    run(*command, "-gencrl", "-crldays", "1", "-out", "ca-crl.pem", cwd=folder)


def gather(folder, *files):
    folder.mkdir()
    for file in files:
        shutil.copy(file, folder)
    return folder
