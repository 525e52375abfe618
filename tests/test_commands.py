"""create, info, ls and rm; logging in; and what a mistake is answered with."""

import json
import os
import pty
import re
import socket
import subprocess
from pathlib import Path

import pytest

from support import GIB, NBD, NBD_16, ROOT, Server, assert_object_map_valid, block, clone, nbd, rbd, rbd_json, run


@pytest.mark.ceph16
def test_an_images_life(store, name):
    name += " <\"é\">"
    nbd(*store, "create", name, "--size", "10Gi")
    assert "exists already" in nbd(*store, "create", name, "--size", "1M", status=1)
    assert name in nbd(*store, "ls").splitlines()
    info = json.loads(nbd(*store, "info", name, "--format", "json"))
    assert (info["name"], info["size"], info["objects"]) == (name, 10 * GIB, 2560)
    assert "10 GiB" in nbd(*store, "info", f"rbd/{name}")
    with Server(name, *store) as server:
        server.connect().pwrite(b"data", 5 * GIB)
        refusal = nbd(*store, "rm", name, status=1)
        assert "has it open" in refusal or "is using it" in refusal
    nbd(*store, "rm", name)
    assert name not in nbd(*store, "ls", "rbd").splitlines()
    assert "no such image" in nbd(*store, "info", name, status=1)
    left = run("rados", "-p", "rbd", "ls") if "--id" in store else run("find", store[1])
    assert info["id"] not in left and name not in left


@pytest.mark.ceph16
def test_stock_rbd_takes_our_image_for_its_own(name):
    nbd("create", name, "--size", "9537", "--id", "user")
    rbd("create", f"{name}-stock", "--size", "9537")
    ours, stock = rbd_json("info", name), rbd_json("info", f"{name}-stock")
    for key in ("size", "objects", "order", "format", "features", "flags"):
        assert ours[key] == stock[key]
    assert json.loads(nbd("info", name, "--format", "json")).items() <= ours.items()
    rbd("bench", name, "--io-type", "write", "--io-total", "64K", "--io-pattern", "rand")
    assert_object_map_valid(name)
    rbd("snap", "create", "--no-progress", f"{name}@s")
    assert "has snapshots" in nbd("rm", name, status=1)
    rbd("snap", "purge", "--no-progress", name)
    rbd("rm", "--no-progress", name)
    nbd("rm", f"{name}-stock")
    assert sorted(rbd_json("ls")) == nbd("ls").splitlines()


def info_lines(*arguments):
    """The plain output of `nbd info`, by label."""
    return dict(line.split(maxsplit=1) for line in nbd("info", *arguments).splitlines())


def info_json(*arguments):
    return json.loads(nbd("info", *arguments, "--format", "json"))


def test_info_shows_no_parent_and_no_encryption_for_a_plain_image(store, name):
    nbd(*store, "create", name, "--size", "8M")
    assert list(info_lines(name, *store)) == ["name", "id", "size", "objects", "prefix", "features", "snapshots"]
    assert not {"parent", "encryption"} & set(info_json(name, *store))


@pytest.mark.ceph16
@pytest.mark.parametrize("location", ["rbd", "other/space"])
def test_info_shows_a_clones_parent_as_stock_rbd_does(name, pools, location):
    def check(spec, shown, overlap):
        assert info_json(spec, "--id", "user")["parent"] == rbd_json("info", spec)["parent"]
        lines = info_lines(spec)
        assert (lines["parent"], lines["overlap"]) == (shown, overlap)

    parent = f"{location}/{name}-parent"
    rbd("create", parent, "--size", "8M")
    rbd("snap", "create", "--no-progress", f"{parent}@base")
    clone(f"{parent}@base", name)
    check(name, f"{parent}@base", "8 MiB")
    rbd("snap", "create", "--no-progress", f"{name}@early")
    rbd("resize", "--no-progress", "--allow-shrink", "--size", "4M", name)
    check(name, f"{parent}@base", "4 MiB")
    check(f"{name}@early", f"{parent}@base", "8 MiB")
    rbd("trash", "mv", parent)
    check(name, f"{parent}@base (in the trash)", "4 MiB")
    rbd("flatten", "--no-progress", name)
    assert "parent" not in info_json(name) and "parent" not in info_lines(name)


@pytest.mark.ceph16
@pytest.mark.parametrize("version", ["luks1", "luks2"])
def test_info_shows_encryption(name, tmp_path, version):
    (passphrase := tmp_path / "passphrase").write_text("secret")
    rbd("create", name, "--size", "64M")
    rbd("snap", "create", "--no-progress", f"{name}@plain")
    rbd("encryption", "format", name, version, passphrase)
    rbd("snap", "create", "--no-progress", f"{name}@encrypted")
    clone(f"{name}@encrypted", f"{name}-clone")
    for spec in (name, f"{name}@encrypted", f"{name}-clone"):
        assert info_lines(spec)["encryption"] == version
        ours = info_json(spec)
        assert ours.pop("encryption") == version
        assert ours.items() <= rbd_json("info", spec).items()
    assert "encryption" not in info_json(f"{name}@plain")


@pytest.mark.parametrize("flags", [
    "--object-size 4K",
    "--order 25 --image-feature layering --image-feature exclusive-lock,object-map",
    "--object-size 1M --stripe-unit 64K --stripe-count 3",
    "--stripe-unit 4M --stripe-count 1 --image-shared",
    "--data-pool coded",
    "--image-format 2 --data-pool other --image-feature layering",
])
def test_create_takes_rbds_flags(name, pools, flags):
    nbd("create", name, "--size", "9M", "--id", "user", *flags.split())
    rbd("create", f"{name}-stock", "--size", "9M", *flags.split())
    ours, stock = rbd_json("info", name), rbd_json("info", f"{name}-stock")
    for key in ("objects", "order", "features", "flags", "stripe_unit", "stripe_count", "data_pool"):
        assert ours.get(key) == stock.get(key)
    assert ours["block_name_prefix"].removesuffix(ours["id"]) == stock["block_name_prefix"].removesuffix(stock["id"])
    rbd("bench", name, "--io-type", "write", "--io-total", "256K", "--io-pattern", "rand")
    if "object-map" in ours["features"]:
        assert_object_map_valid(name)
    nbd("rm", name)
    assert ours["id"] not in run("rados", "-p", ours.get("data_pool", "rbd"), "ls")


def test_create_follows_the_defaults_and_refuses_nonsense(name, pools):
    defaults = "--rbd_default_features 5 --rbd_default_order 20"
    nbd("create", name, "--size", "9M", env={**os.environ, "CEPH_ARGS": defaults})
    assert (rbd_json("info", name)["features"], rbd_json("info", name)["order"]) == (["layering", "exclusive-lock"], 20)
    run("ceph", "osd", "pool", "create", "append-only", "1", "1", "erasure", "small")
    for flags, cause in [
        ("--object-size 3M", "power of two"),
        ("--object-size 64M", "from 4 KiB to 32 MiB"),
        ("--stripe-unit 3K --stripe-count 2", "must divide"),
        ("--stripe-unit 0 --stripe-count 2", "must divide"),
        ("--image-feature object-map", "needs exclusive-lock"),
        ("--image-feature journaling", "journaling needs exclusive-lock"),
        ("--image-feature layers", "is not one of"),
        ("--data-pool absent", "no pool named"),
        ("--data-pool append-only", "allow_ec_overwrites"),
    ]:
        assert cause in nbd("create", f"{name}-bad", "--size", "1G", *flags.split(), status=1)
    assert f"{name}-bad" not in nbd("ls")


def test_rm_shows_progress_on_a_terminal_only(store, name):
    for image in (name, f"{name}-piped"):
        nbd(*store, "create", image, "--size", "4M", "--object-size", "64K")
    terminal, device = pty.openpty()
    subprocess.run([NBD, *store, "rm", name], stderr=device, check=True, env={**os.environ, "TERM": "xterm"})
    assert b"removing" in os.read(terminal, 65536)
    assert subprocess.run([NBD, *store, "rm", f"{name}-piped"], capture_output=True, check=True).stderr == b""


def test_the_directory_store_guards_itself(directory):
    for spec, reason in [("../disk", "cannot be empty, start with '.'"), ("a/b/c", "no namespaces"), ("a@b", "snap")]:
        assert reason in nbd(*directory, "create", spec, "--size", "1M", status=1)
    nbd(*directory, "create", "disk", "--size", "1M")
    with Server("disk", *directory) as server:
        assert "is using it" in nbd(*directory, "serve", "disk", "--socket", f"{server.socket}2", status=1)
    header = directory[1] / "rbd/disk/header.json"
    for text, reason in [('{"format": 2}', "has format 2"), ('{"format": 1', "is damaged")]:
        header.write_text(text)
        assert reason in nbd(*directory, "info", "disk", status=1)


def test_format_1_of_the_directory_store_opens(directory):
    folder = directory[1] / "rbd/disk"
    folder.mkdir(parents=True)
    (folder / "header.json").write_text('{"format": 1, "id": "abc", "size": 67108864, "order": 22}')
    (folder / "rbd_data.abc.000000000000000a").write_bytes(b"stored")
    with Server("disk", *directory) as server:
        assert server.connect().pread(8, (40 << 20) - 1) == b"\0stored\0"


@pytest.fixture
def login(cluster, name, monkeypatch):
    """With no ceph.conf: an image, the monitors' addresses, and client.user's key."""
    rbd("create", name, "--size", "1M")
    monitors = run("ceph-conf", "--lookup", "mon_host").strip()
    key = run("ceph", "auth", "get-key", "client.user")
    monkeypatch.setenv("CEPH_CONF", "/dev/null")
    return name, monitors, key


@pytest.mark.ceph16
def test_every_way_to_log_in(login, cluster, tmp_path):
    name, monitors, key = login
    (tmp_path / "key").write_text(f"{key}\r\n")
    (tmp_path / "keyring").write_text(f"[client.user]\r\n\tkey = {key}\r\n")
    for arguments, environment in [
        (["--id", "user", "-m", monitors, f"--key={key}"], {}),
        (["--user", "user", "--mon-host", monitors, "--keyfile", tmp_path / "key"], {}),
        (["-n", "client.user", "-m", monitors, "-K", "-"], {}),
        (["--id", "user", "-m", monitors, "-k", tmp_path / "keyring"], {}),
        (["--id", "user", "-m", monitors], {"CEPH_KEYRING": str(tmp_path / "keyring")}),
        (["-c", f"{cluster}/ceph.conf"], {}),
        ([], {"CEPH_ARGS": f"--id user -m {monitors} --keyring={tmp_path}/keyring"}),
    ]:
        assert name in nbd("ls", *arguments, env={**os.environ, **environment}, input=key + "\n").split()


def test_a_key_that_librados_is_too_old_for_is_named_with_the_ways_out(login, cluster, tmp_path):
    name, monitors, key = login
    (tmp_path / "keyring").write_text(f"[client.user]\n\tkey = {key}\n")
    assert key.startswith("Ag")
    for flags in (["--key", key], ["--keyring", tmp_path / "keyring"]):
        message = run(NBD_16, "ls", "--id", "user", "-m", monitors, *flags, status=1)
        assert re.search("type aes256k.* librados 16.*install the librados.*--key-type aes", message)
        assert key[:20] not in message
    legacy = run("ceph", "-c", f"{cluster}/ceph.conf", "auth", "get-key", "client.legacy")
    assert name in run(NBD_16, "ls", "--id", "legacy", "-m", monitors, "--key", legacy).split()
    assert re.fullmatch(r"nbd [\d.]+\nlibrados 16\.[\d.]+, .* but not aes256k\n", run(NBD_16, "--version"))
    assert re.fullmatch(r"nbd [\d.]+\nlibrados 20\.[\d.]+, .* and aes256k\n", nbd("--version"))


@pytest.mark.parametrize("form", ["--key {}", "--key={}"])
def test_the_key_leaves_the_command_line(login, form):
    name, monitors, key = login
    with Server(name, "--id", "user", "-m", monitors, *form.format(key).split()) as server:
        command_line = Path(f"/proc/{server.process.pid}/cmdline").read_text()
        assert form.format("x" * len(key)).replace(" ", "\0") + "\0--socket" in command_line


@pytest.mark.ceph16
def test_mistakes_name_their_cause_and_never_the_key(login, tmp_path):
    name, monitors, key = login
    good, wrong = ["--id", "user", "-m", monitors], run("ceph-authtool", "--gen-print-key").strip()
    (tmp_path / "keyring").write_text(f"[client.user]\nkey = {key}")
    (tmp_path / "broken").write_text("[global\n")
    (tmp_path / "marked").write_text(f"\ufeff[client.user]\nkey = {key}\n")
    (tmp_path / "bare").write_text(f"{key}\n")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        nobody = ["-m", f"127.0.0.1:{silent.getsockname()[1]}", "--connect-timeout", "1"]
        for arguments, cause in [
            (["info", f"nopool/{name}", *good, "--key", key], 'no pool named "nopool"; `ceph osd lspools`'),
            (["info", f"rbd/nospace/{name}", *good, "--key", key], 'named "nospace"; `rbd namespace ls`'),
            (["info", "noimage", *good, "--key", key], "no such image; `nbd ls POOL`"),
            (["info", f"{name}@nosnap", *good, "--key", key], 'no snapshot named "nosnap"; `rbd snap ls`'),
            (["ls", *good, "--key", wrong], "refused the key of client.user"),
            (["ls", *good, "--key", key[:-7]], "key's form"),
            (["ls", *good], "no key for client.user"),
            (["ls", *good, "--keyfile", tmp_path / "keyring"], "give a keyring with --keyring"),
            (["ls", *good, "--keyring", tmp_path / "keyring"], "last line must end in a newline"),
            (["ls", *good, "--keyring", tmp_path / "marked"], "without a byte order mark"),
            (["ls", *good, "--keyring", tmp_path / "bare"], "give it with --keyfile"),
            (["ls", "-c", tmp_path / "marked"], "no byte order mark"),
            (["ls", *good, "--keyring", tmp_path / "absent"], "absent: No such file"),
            (["ls", "-c", tmp_path / "absent"], "absent: No such file"),
            (["ls", "-c", tmp_path / "broken"], "cannot parse"),
            (["ls", "--id", "client.user"], "give --id user"),
            (["ls", *nobody, "--key", key], "no answer from the monitors at 127.0.0.1"),
            (["create", "disk", "--size", "10X"], "is not a size"),
            (["serve", name, "--socket", "s", "--cache-size", "128"], "not between 1 MiB and 64 GiB"),
        ]:
            message = nbd(*arguments, status=1, timeout=8)
            assert cause in message and key[:20] not in message


@pytest.mark.parametrize("flag", ["--conf", "--keyring", "--keyfile"])
def test_a_file_that_may_not_be_read_is_named(cluster, tmp_path, flag):
    (barred := tmp_path / "barred").touch(mode=0)
    as_a_user = ["setpriv", "--bounding-set=-all"] if os.geteuid() == 0 else []
    message = run(*as_a_user, NBD, "ls", flag, barred, status=1)
    assert re.search(f"may not read {barred}; use sudo|{barred}: Permission denied", message)


def test_a_pipe_in_place_of_ceph_conf_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "from the pipe" in nbd("ls", "--conf", tmp_path / "pipe", status=1, timeout=8)


def test_a_lack_of_rights_names_the_right_that_is_missing(name):
    rbd("create", name, "--size", "1M")
    key = run("ceph", "auth", "get-or-create-key", f"client.{name}", "mon", "profile rbd",
              "osd", "profile rbd-read-only").strip()
    message = nbd("create", f"{name}-new", "--size", "1M", "--id", name, "--key", key, status=1)
    assert f"client.{name} needs `profile rbd`" in message


@pytest.mark.ceph16
def test_a_read_only_user_serves_a_snapshot_and_the_head(name, open_image):
    rbd("create", name, "--size", "8M")
    key = run("ceph", "auth", "get-or-create-key", f"client.{name}", "mon", "profile rbd",
              "osd", "profile rbd-read-only").strip()
    with open_image(name) as image:
        image.write(block(1), 0)
        image.create_snap("s")
        image.write(block(2), 0)
        for target, expected in [([f"{name}@s"], block(1)), ([name, "--read-only"], block(2))]:
            with Server(*target, "--id", name, "--key", key) as server:
                assert server.connect().pread(4096, 0) == expected
            assert "WARN" not in server.last_log
    assert "needs `profile rbd`" in nbd("serve", name, "--id", name, "--key", key, "--socket", "s", status=1)


def test_a_bad_socket_names_the_next_step(directory, tmp_path):
    nbd(*directory, "create", "disk", "--size", "1M")
    serve = [*directory, "serve", "disk", "--read-only"]
    assert "make its folder first" in nbd(*serve, "--socket", tmp_path / "absent/socket", status=1)
    with Server("disk", *directory, "--read-only") as server:
        assert "another server is using it; choose another" in nbd(*serve, "--socket", server.socket, status=1)


def test_any_ceph_option_is_a_flag(name):
    def order(*flags):
        nbd(*flags[:1], "create", *flags[1:], name, "--size=1M")
        info = rbd_json("info", name)
        nbd("rm", name)
        return info["order"]

    assert order("--no-rbd-cache", "--rbd_default_order", "20") == 20
    assert order("--debug-ms=0,rbd-default-order=19") == 19
    assert order("--rbd_default_order=many") == 22
    assert "nbd: unknown args: --pool;" in nbd("info", name, "--pool", "rbd", status=1)
    assert "nbd: unknown args: more;" in nbd("info", name, "more", status=1)
    assert "does not change its user" in nbd("--setuser", "ceph", "info", name, status=1)
    assert "needs --encryption-passphrase-file" in nbd("map", name, "--encryption-format", "luks2", status=1)


def test_every_command_has_an_example_a_page_and_completions(tmp_path):
    commands = set(re.findall(r"^  ([a-z-]+)  ", nbd("--help").split("Options:")[0], re.MULTILINE)) - {"help"}
    assert {"map", "stats"} < commands
    nbd("man-pages", tmp_path)
    assert {page.name for page in tmp_path.iterdir()} == {"nbd.8"} | {f"nbd-{command}.8" for command in commands}
    for command in commands:
        assert re.search(f"Examples?:\n.*nbd {command} ", nbd(command, "--help"))
        assert f"`nbd {command}" in (ROOT / "docs/usage.md").read_text()
    complete = 'source "$1"; COMP_WORDS=(nbd ""); COMP_CWORD=1; _nbd nbd "" nbd; echo "${COMPREPLY[@]}"'
    (script := tmp_path / "completions").write_text(nbd("completions", "bash"))
    offered = run("bash", "-c", complete, "bash", script).split()
    assert {word for word in offered if not word.startswith("-")} == commands | {"help"}
