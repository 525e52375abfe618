"""Encrypted images. librbd judges what we write, and cryptsetup and `rbd encryption format` make the headers."""

import contextlib
import os
import random
import re
from pathlib import Path

import nbd as libnbd
import pytest
import rbd as librbd

from luks import QUICK_PBKDF2, luks_format
from model import Model, exercise
from support import (KIB, MIB, Server, allocation, assert_object_map_valid, block, clone, error_of, nbd, rbd,
                     rbd_json, release, run, stored_objects, wait_for)

PASSPHRASE = "correct horse"
SIZE = 28 * MIB
QUICK_ARGON2 = "--pbkdf argon2id --pbkdf-force-iterations 4 --pbkdf-memory 64"
# librbd 20 opens an image only if its data begins with an object.
LUKS1, LUKS2 = f"--type luks1 --offset 8192 {QUICK_PBKDF2}", f"--type luks2 --sector-size 4096 {QUICK_PBKDF2}"


@pytest.fixture
def passphrase(tmp_path):
    (path := tmp_path / "passphrase").write_text(PASSPHRASE)
    return path


@pytest.fixture
def unlock(passphrase):
    return ["--encryption-passphrase-file", passphrase]


@pytest.fixture
def header(tmp_path, passphrase):
    """A sparse file that cryptsetup has formatted."""
    return lambda flags=LUKS2: luks_format(tmp_path / "header", SIZE, flags, passphrase)


@pytest.fixture
def encrypted(name, header):
    def make(flags=LUKS2):
        rbd("import", "--no-progress", header(flags), name)
        return name
    return make


@pytest.fixture
def decrypted(open_image):
    @contextlib.contextmanager
    def opener(spec, version, **options):
        with open_image(spec, **options) as image:
            image.encryption_load(getattr(librbd, f"RBD_ENCRYPTION_FORMAT_LUKS{version}"), PASSPHRASE)
            yield image
    return opener


def objects(extents, size):
    """The objects that these parts of a plain text of `size` bytes lie in, but for the header's."""
    places = [SIZE - size + at for offset, length in extents for at in range(offset, offset + length, MIB)]
    return {place // (4 * MIB) for place in places} - {0}


def refusal(spec, tmp_path, *flags):
    return nbd("serve", spec, "--socket", tmp_path / "socket", *flags, status=1, timeout=60)


@pytest.mark.parametrize("maker, version, flags", [
    ("rbd", 1, "--cipher-alg aes-128"),
    ("rbd", 2, ""),
    ("cryptsetup", 1, f"{LUKS1} --key-size 512 --key-slot 7 --hash sha1"),
    ("cryptsetup", 2, f"--type luks2 --key-size 256 --sector-size 512 --key-slot 31 {QUICK_ARGON2}"),
    pytest.param("cryptsetup", 2, f"{LUKS2} --luks2-metadata-size 4M", marks=pytest.mark.ceph16),
])
def test_we_and_librbd_read_each_other(name, passphrase, unlock, encrypted, decrypted, maker, version, flags):
    if maker == "rbd":
        rbd("create", name, "--size", f"{SIZE}B")
        rbd("encryption", "format", name, f"luks{version}", passphrase, *flags.split())
    else:
        encrypted(flags)
    theirs, ours = os.urandom(5 * MIB + 1000), os.urandom(5 * MIB + 77)
    with decrypted(name, version) as image, Server(name, *unlock, "--encryption-format", f"luks{version}") as server:
        image.write(theirs, 300)
        client = server.connect()
        assert client.get_size() == image.size() and client.pread(len(theirs), 300) == theirs
        client.pwrite(ours, image.size() - len(ours), libnbd.CMD_FLAG_FUA)
        assert image.read(image.size() - len(ours), len(ours)) == ours


def test_the_data_may_begin_inside_an_object(name, encrypted, unlock, decrypted):
    data = os.urandom(5 * MIB)
    with Server(encrypted(f"--type luks1 --offset 4096 {QUICK_PBKDF2}"), *unlock) as server:
        server.connect().pwrite(data, 0)
    rbd("cp", "--no-progress", "--object-size", "2M", "--stripe-unit", "2M", "--stripe-count", "1", name, f"{name}-2")
    with decrypted(f"{name}-2", 1) as image:
        assert image.read(0, len(data)) == data


@pytest.mark.parametrize("version, flags", [pytest.param(1, LUKS1, marks=pytest.mark.ceph16), (2, LUKS2)])
def test_edges_behave_as_in_librbd(name, encrypted, unlock, decrypted, version, flags):
    rbd("cp", "--no-progress", encrypted(flags), twin := f"{name}-twin")
    # Each is in an object that has never been written: a part of a sector, and zeroes.
    part, zeroes = 4 * MIB + 700, (8 * MIB + 100, 300 * KIB)
    with decrypted(twin, version) as image:
        assert image.read(8 * MIB, 8 * KIB) == bytes(8 * KIB)
        image.write(b"x" * 100, part)
        image.write_zeroes(*zeroes)
    with Server(name, *unlock) as server:
        client = server.connect()
        assert client.pread(8 * KIB, 8 * MIB) == bytes(8 * KIB)
        client.pwrite(b"x" * 100, part)
        client.zero(*zeroes[::-1])
        assert error_of(lambda: client.zero(MIB, 0, libnbd.CMD_FLAG_FAST_ZERO)) == "ENOTSUP"
        # In an object that exists, librbd reads zeros or noise where nothing was written, by the length of the read.
        assert client.pread(4 * KIB, 4 * MIB + 64 * KIB) == bytes(4 * KIB)
        client.flush()
        runs = allocation(client, 0, client.get_size())
    # With the same key, the same plain text is the same cipher text. So this also compares what is left unwritten.
    assert len({run("sh", "-c", f"rbd export --no-progress {spec} - | md5sum") for spec in (name, twin)}) == 1
    with decrypted(name, version) as image:
        assert image.read(part - 100, 300) == bytes(100) + b"x" * 100 + bytes(100)
        data = []
        image.diff_iterate(0, image.size(), None, lambda *extent: data.append(extent[:2]))
        assert objects(data, image.size()) == objects([part[:2] for part in runs if not part[2]], image.size())
    assert {hole for _, _, hole in runs} == {False, True}


@pytest.mark.parametrize("version, flags, mode", [(2, LUKS2, "auto"), (2, LUKS2, "none"), (1, LUKS1, "writethrough")])
def test_the_byte_model_with_writes_that_share_sectors(name, encrypted, unlock, decrypted, version, flags, mode):
    chance = random.Random(mode)
    with Server(encrypted(flags), *unlock, "--id", "user", "--cache-size", "2M", "--cache", mode) as server:
        clients = [server.connect(), server.connect()]
        model = Model(clients[0].get_size())
        # The first rounds meet sectors that were never written.
        for start in [0, 0, 64 * KIB, 64 * KIB, 4 * MIB - 8 * KIB]:
            cuts = sorted({start + chance.randrange(32 * KIB) // unit * unit for unit in [1, 512] for _ in range(60)})
            cookies = []
            for first, end in chance.sample(list(zip(cuts, cuts[1:])), 80):
                model.windows[0][first:end] = data = bytearray(chance.randbytes(end - first))
                client = chance.choice(clients)
                cookies.append((client, client.aio_pwrite(libnbd.Buffer.from_bytearray(data), first)))
            for client, cookie in cookies:
                while not client.aio_command_completed(cookie):
                    client.poll(10)
        model.assert_same(lambda offset, length: clients[0].pread(length, offset))
        # librbd would read noise where nothing was written.
        clients[0].zero(model.size - 5 * MIB, 5 * MIB)
        clients[0].pwrite(model.windows[0][:5 * MIB], 0)
        exercise(server, model, seed=mode, rounds=80, fast_zero=False)
        # And so it would in an object that a discard has removed, and that was then written in part.
        for zeros in re.finditer(rb"\0{512,}", model.windows[0]):
            clients[0].zero(len(zeros[0]), zeros.start())
    with decrypted(name, version) as image:
        model.assert_same(image.read)
    assert_object_map_valid(name)


@pytest.mark.ceph16
def test_a_clone_shares_its_parents_key(name, encrypted, unlock, decrypted):
    with decrypted(encrypted(), 2) as image:
        image.write(block(1) * 3, 0)
    rbd("snap", "create", "--no-progress", f"{name}@base")
    clone(f"{name}@base", child := f"{name}-child")
    with Server(child, *unlock) as server:
        server.connect().pwrite(block(2)[:512], 4 * KIB)
    with decrypted(child, 2) as image:
        assert image.read(0, 12 * KIB) == block(1) + block(2)[:512] + block(1)[512:] + block(1)
    with Server(f"{name}@base", *unlock) as server:
        assert server.connect().pread(12 * KIB, 0) == block(1) * 3


def test_two_hosts_share_a_sector_that_was_never_written(name, encrypted, unlock):
    with Server(encrypted(), *unlock, "--rbd-cache-max-dirty-age=600") as owner, Server(name, *unlock) as other:
        first, second = owner.connect(), other.connect()
        first.pwrite(b"1" * 512, 0)
        second.pwrite(b"2" * 512, 512, libnbd.CMD_FLAG_FUA)
        assert first.pread(4 * KIB, 0) == second.pread(4 * KIB, 0) == b"1" * 512 + b"2" * 512 + bytes(3 * KIB)


@pytest.mark.ceph16
def test_a_resize_means_what_it_does_when_librbd_owns_the_lock(name, encrypted, unlock, decrypted):
    """From release 18 on, the owner adds the header to the size that a peer asks for."""
    rbd("cp", "--no-progress", encrypted(), twin := f"{name}-twin")
    data = os.urandom(2 * MIB)
    with decrypted(twin, 2) as image, Server(name, *unlock) as server:
        image.write(data, 0)
        server.connect().pwrite(data, 0)
        for size in [SIZE + MIB + 1000, 18 * MIB]:
            for spec in (name, twin):
                rbd("resize", "--no-progress", spec, "--size", f"{size}B", "--allow-shrink")
            stored = [rbd_json("info", spec)["size"] for spec in (name, twin)]
            assert stored == [size + 16 * MIB * (release() >= 18)] * 2
            assert server.connect().get_size() == image.size() // (4 * KIB) * 4 * KIB
        assert server.connect().pread(len(data), 0) == data


def test_a_device_is_empty_once_the_image_ends_inside_its_header(name, encrypted, unlock):
    with Server(encrypted(), *unlock, "--read-only") as server:
        rbd("resize", "--no-progress", name, "--size", "1M", "--allow-shrink")
        wait_for(lambda: server.connect().get_size() == 0)


@pytest.mark.parametrize("layout", [pytest.param("--object-size 1M", marks=pytest.mark.ceph16),
                                    "--object-size 1M --stripe-unit 64K --stripe-count 2"])
def test_a_discard_frees_whole_objects_and_fills_none(name, header, unlock, decrypted, layout):
    rbd("import", "--no-progress", *layout.split(), header(), name)
    of_header, plain = set(stored_objects(name)), bytearray(os.urandom(8 * MIB))
    with Server(name, *unlock) as server:
        client = server.connect()
        client.trim(client.get_size() - 1000, 500, libnbd.CMD_FLAG_FUA)
        assert set(stored_objects(name)) == of_header
        client.pwrite(plain, 0, libnbd.CMD_FLAG_FUA)
        client.pwrite(block(1), 10 * MIB, libnbd.CMD_FLAG_FUA)
        before = set(stored_objects(name))
        # The first covers the objects from 2 to 6 MiB, and the second most of one that was hardly written.
        for start, end in [(2 * MIB - 5000, 6 * MIB + 70_000), (10 * MIB + 512, 11 * MIB - 512)]:
            client.trim(end - start, start, libnbd.CMD_FLAG_FUA)
        plain[2 * MIB - 5000:6 * MIB + 70_000] = bytes(4 * MIB + 75_000)
        assert client.pread(8 * MIB, 0) == plain
    assert set(stored_objects(name)) < before and len(stored_objects(name)) == len(before) - 4
    with decrypted(name, 2) as image:
        # In short reads, librbd would turn a hole inside an object into noise.
        assert b"".join(image.read(offset, 32 * KIB) for offset in range(0, 8 * MIB, 32 * KIB)) == plain
        assert image.read(10 * MIB, 4 * KIB) == block(1)[:512].ljust(4 * KIB, b"\0")
        written = []
        image.diff_iterate(10 * MIB, MIB, None, lambda *extent: written.append(extent[:2]))
        assert written == [(10 * MIB, 4 * KIB)]
    assert_object_map_valid(name)


def test_what_cannot_be_opened_says_why_and_is_left_alone(name, header, passphrase, unlock, open_image, tmp_path):
    rbd("create", name, "--size", f"{SIZE}B")
    assert "has no LUKS header" in refusal(name, tmp_path, *unlock) and not stored_objects(name)

    def check(front, why, *flags):
        with open_image(name) as image:
            image.write(front, 0)
            assert why in refusal(name, tmp_path, *unlock, *flags)
            assert image.read(0, SIZE) == front.ljust(SIZE, b"\0")

    luks1, luks2 = (header(flags).read_bytes()[:MIB] for flags in (LUKS1, LUKS2))
    check(luks1, "it is LUKS1", "--encryption-format", "luks2")
    check(luks1[:108] + b"\xff" * 4 + luks1[112:], "damaged")
    check(luks2[:4200] + bytes(28 * KIB) + luks2[4200 + 28 * KIB:], "damaged")
    check(header(f"{LUKS1} --cipher aes-cbc-essiv:sha256 --key-size 256").read_bytes()[:MIB], "aes-cbc-essiv:sha256")
    for text, why in [("wrong", "passphrase is wrong"), (PASSPHRASE + " ", "also spaces"),
                      (PASSPHRASE + "\n", "only without its last newline"),
                      (PASSPHRASE + "\r\n", "only without its last newline"), ("", "it is empty"),
                      ("x" * 70_000, "longer than 64 KiB")]:
        passphrase.write_bytes(text.encode())
        check(luks2, why)
    passphrase.write_text(PASSPHRASE + "\n")
    with_newline = header().read_bytes()[:MIB]
    passphrase.write_text(PASSPHRASE)
    check(with_newline, "only with a newline at its end")
    passphrase.unlink()
    check(luks2, f"cannot use the passphrase file {passphrase}: No such file")


def test_a_reencryption_under_way_is_refused(name, header, passphrase, unlock, tmp_path):
    run("/sbin/cryptsetup", "reencrypt", "-q", "--init-only", "--force-offline-reencrypt", *QUICK_PBKDF2.split(),
        "--key-file", passphrase, path := header())
    rbd("import", "--no-progress", path, name)
    assert "being re-encrypted" in refusal(name, tmp_path, *unlock)


def test_the_passphrase_is_wiped_and_the_store_has_no_plain_text(directory, header, passphrase, unlock):
    passphrase.write_text(secret := os.urandom(30).hex())
    nbd("create", "disk", "--size", f"{SIZE}B", *directory)
    with Server("disk", *directory) as server:
        server.connect().pwrite(header().read_bytes()[:MIB], 0)
    with Server("disk", *directory, *unlock) as server:
        server.connect().pwrite(b"plain text" * 1000, 5)
        process, memory = Path(f"/proc/{server.process.pid}"), bytearray()
        with (process / "mem").open("rb") as file:
            for start, end in re.findall(r"^(\w+)-(\w+) rw-p", (process / "maps").read_text(), re.MULTILINE):
                for page in range(int(start, 16), int(end, 16), 4 * KIB):
                    # A stack's guard page cannot be read.
                    with contextlib.suppress(OSError):
                        memory += os.pread(file.fileno(), 4 * KIB, page)
    # Freeing memory overwrites only its start.
    assert str(passphrase).encode() in memory and secret[-20:].encode() not in memory
    stored = b"".join(path.read_bytes() for path in directory[1].glob("rbd/disk/rbd_data.*"))
    assert b"LUKS" in stored and b"plain text" not in stored
