"""Chains of clones with a key and a format for each image. librbd writes the ancestors, and judges what we write."""

import contextlib
import random
from typing import NamedTuple

import nbd as libnbd
import pytest
import rbd as librbd

from luks import QUICK_PBKDF2, luks_format
from model import Model, exercise
from support import KIB, MIB, Server, allocation, assert_object_map_valid, lock_holder, nbd, rbd, wait_for

SIZE = 14 * MIB
# Offsets in the plain text. The oldest image has stored zeros at the first, and has no object at the second.
ZEROS, HOLE = MIB, 6 * MIB


class Luks(NamedTuple):
    version: int
    header_bytes: int
    sector_bytes: int
    passphrase: str


ONE, TWO, SMALL_SECTORS = Luks(1, 2 * MIB, 512, "one"), Luks(2, 4 * MIB, 4096, "two"), Luks(2, 3 * MIB, 512, "three")
# An image that is never formatted is plain if it is the oldest, and otherwise shows its parent's header.
UNFORMATTED = None


class Chain:
    """Images with objects of 1 MiB, of which each is a clone of the one before. `plain` is what the last one holds."""

    def __init__(self, name, folder, open_image, layers, size=SIZE):
        self.folder, self.open_image, self.random = folder, open_image, random.Random(name)
        self.names, self.headers, self.plain = [], [], bytearray()
        for layer in layers:
            self.add(f"{name}-{len(self.names)}", layer, size)

    @property
    def name(self):
        return self.names[-1]

    def add(self, name, layer, size):
        if self.names:
            with self.open_image(self.name) as parent:
                parent.create_snap("base")
                parent.protect_snap("base")
            rbd("clone", f"{self.name}@base", name)
        else:
            rbd("create", name, "--size", f"{size}B", "--object-size", "1M")
        if layer:
            with self.open_image(name) as image:
                image.write(self.header(layer, is_clone=bool(self.names)), 0)
        self.names.append(name)
        if layer or self.headers:
            self.headers.insert(0, layer or self.headers[0])
        with self.librbd() as image:
            self.plain = self.plain[:image.size()].ljust(image.size(), b"\0")
            if len(self.names) == 1:
                writes = [(0, self.random.randbytes(HOLE)), (ZEROS, bytes(MIB)),
                          (HOLE + MIB, self.random.randbytes(image.size() - HOLE - MIB))]
            else:
                writes = [((1 + len(self.names)) * MIB + 512, self.random.randbytes(5000))]
            for offset, data in writes:
                image.write(data, offset)
                self.plain[offset:offset + len(data)] = data

    def header(self, layer, is_clone):
        """`rbd encryption format` would spend seconds on the key slot, and so would every client."""
        flags = f"--type luks{layer.version} --key-size 256 --offset {layer.header_bytes // 512} {QUICK_PBKDF2}"
        flags += f" --sector-size {layer.sector_bytes}"
        path = luks_format(self.folder / "header", SIZE, flags, self.file(layer.passphrase))
        header = path.read_bytes()[:layer.header_bytes]
        if is_clone:
            header = header.replace(b"LUKS\xba\xbe", b"RBDL\xba\xbe").replace(b"SKUL\xba\xbe", b"LDBR\xba\xbe")
        return header

    def file(self, passphrase):
        (path := self.folder / f"passphrase-{passphrase}").write_text(passphrase)
        return path

    def flags(self, passphrases=None, formats=()):
        files = [self.file(text) for text in passphrases or [header.passphrase for header in self.headers]]
        return [f"--encryption-passphrase-file={file}" for file in files] + [
            f"--encryption-format={name}" for name in formats]

    @contextlib.contextmanager
    def librbd(self, passphrases=None, formats=(), **options):
        passphrases = passphrases or [header.passphrase for header in self.headers]
        numbers = [getattr(librbd, f"RBD_ENCRYPTION_FORMAT_{name.upper()}")
                   for name in formats or ["luks"] * len(passphrases)]
        with self.open_image(self.name, **options) as image:
            if passphrases:
                # Given text, the binding frees each passphrase's bytes before it has used them.
                image.encryption_load2([(number, text.encode()) for number, text in zip(numbers, passphrases)])
            yield image

    def assert_read(self, read):
        """In short reads, in which librbd turns every hole inside an object into noise."""
        for offset in range(0, len(self.plain), 32 * KIB):
            expected = self.plain[offset:offset + 32 * KIB]
            assert read(offset, len(expected)) == expected, f"at {offset}"

    def write(self, client, offset, length):
        self.plain[offset:offset + length] = data = self.random.randbytes(length)
        client.pwrite(data, offset, libnbd.CMD_FLAG_FUA)


@pytest.fixture
def chain_of(name, tmp_path, open_image):
    return lambda *layers, **options: Chain(name, tmp_path, open_image, layers, **options)


@pytest.mark.parametrize("layers", [(UNFORMATTED, ONE, TWO), (TWO, SMALL_SECTORS, UNFORMATTED, ONE)],
                         ids=["plain-luks1-luks2", "luks2-luks2-inherited-luks1"])
def test_we_and_librbd_read_each_other_before_and_after_we_flatten(chain_of, layers):
    chain = chain_of(*layers)
    flags = chain.flags(formats=[f"luks{header.version}" for header in chain.headers])
    with Server(chain.name, *flags) as server:
        client = server.connect()
        assert client.get_size() == len(chain.plain)
        chain.assert_read(lambda offset, length: client.pread(length, offset))
        assert (HOLE, MIB, True) in allocation(client, 0, client.get_size())
        for offset, length in [(700, 100), (ZEROS + 8 * KIB + 512, 512), (4 * MIB - 1000, 3000)]:
            chain.write(client, offset, length)
        with chain.librbd(read_only=True) as image:
            chain.assert_read(image.read)

        owner = lock_holder(chain.name)
        rbd("flatten", "--no-progress", chain.name, *flags)
        assert lock_holder(chain.name) == owner
        chain.write(client, 5 * MIB + 100, 100)
        chain.assert_read(lambda offset, length: client.pread(length, offset))
    with chain.librbd([chain.headers[0].passphrase]) as image:
        chain.assert_read(image.read)
        extents = []
        image.diff_iterate(HOLE, MIB, None, lambda *extent: extents.append(extent))
        assert extents == [], "the flatten has filled a hole"
    with chain.open_image(chain.name) as image:
        header = image.read(0, 32 * KIB)
    assert header.startswith(b"LUKS") and (chain.headers[0].version == 1 or header[16 * KIB:].startswith(b"SKUL"))
    assert_object_map_valid(chain.name)


def test_the_byte_model_over_a_plain_parent_and_a_snapshot_that_is_copied_up_into(chain_of):
    chain = chain_of(UNFORMATTED, TWO)
    rbd("snap", "create", "--no-progress", f"{chain.name}@before")
    model = Model(len(chain.plain))
    model.windows[0][:] = chain.plain
    with Server(chain.name, *chain.flags(), "--cache-size", "2M") as server:
        exercise(server, model, seed=1, rounds=30, fast_zero=False)
    with chain.librbd(snapshot="before") as image:
        chain.assert_read(image.read)
    with Server(f"{chain.name}@before", *chain.flags()) as server:
        assert server.connect().pread(len(chain.plain), 0) == chain.plain


def test_an_overlap_that_ends_inside_a_sector(chain_of):
    chain = chain_of(UNFORMATTED, TWO, size=SIZE + 1024)
    end = len(chain.plain)
    with chain.librbd() as image:
        image.resize(end - 1024 + 4 * KIB)
    chain.plain += bytes(3 * KIB)
    with Server(chain.name, *chain.flags()) as server:
        client = server.connect()
        assert client.pread(4 * KIB, end - 1024) == chain.plain[-4 * KIB:]
        chain.write(client, end + 512, 512)
    with chain.librbd() as image:
        assert image.read(end - 1024, 4 * KIB) == chain.plain[-4 * KIB:]


def test_passphrases_are_dealt_out_as_by_librbd(chain_of, tmp_path):
    chain = chain_of(UNFORMATTED, ONE, SMALL_SECTORS._replace(passphrase="one"), TWO)
    for passphrases, formats, why in [
        (["two", "one"], [], None),
        (["two", "one", "one"], ["luks2", "luks", "luks1"], None),
        (["two"], [], "its parent: the passphrase is wrong"),
        (["one", "two"], [], "cannot decrypt it: the passphrase is wrong"),
        (["two", "one", "two"], [], "its parent's parent: the passphrase is wrong"),
        (["two", "one"], ["luks2", "luks2"], "its parent's parent: it is LUKS1"),
        (["two", "one", "one", "one"], [], "its ancestor 3 levels up is not encrypted"),
        (["two", "one", "one", "one", "one"], [], "5 passphrases are given"),
    ]:
        flags = chain.flags(passphrases, formats)
        with pytest.raises(librbd.Error) if why else contextlib.nullcontext(), chain.librbd(passphrases, formats):
            pass
        if why:
            assert why in nbd("serve", chain.name, "--socket", tmp_path / "socket", *flags, status=1, timeout=60)
        else:
            with Server(chain.name, *flags) as server:
                assert server.connect().pread(len(chain.plain), 0) == chain.plain
    flags = chain.flags(["two", "one"], ["luks2"])
    assert "not for 1 of 2" in nbd("serve", chain.name, "--socket", tmp_path / "socket", *flags, status=1, timeout=60)


def test_a_journal_is_refused_and_so_is_a_clone_that_was_flattened_without_keys(chain_of, tmp_path):
    chain = chain_of(UNFORMATTED, ONE)
    serve = ["serve", chain.name, "--socket", tmp_path / "socket", *chain.flags()]
    rbd("feature", "enable", chain.name, "journaling")
    assert "would replay its journal" in nbd(*serve, status=1, timeout=60)
    rbd("feature", "disable", chain.name, "journaling")
    rbd("flatten", "--no-progress", chain.name)
    assert "flattened or copied without its passphrases" in nbd(*serve, status=1, timeout=60)


def test_a_server_without_keys_leaves_a_flatten_to_the_client_that_has_them(chain_of):
    chain = chain_of(UNFORMATTED, ONE)
    with Server(chain.name):
        wait_for(lambda: lock_holder(chain.name))
        rbd("flatten", "--no-progress", chain.name, *chain.flags(), timeout=60)
    with chain.librbd() as image:
        assert image.read(0, len(chain.plain)) == chain.plain
