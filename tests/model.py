"""A plain byte model of a disk, and a seeded workload that holds a server to it."""

import concurrent.futures
import random
import struct
import subprocess
import threading

import nbd as libnbd

from support import GIB, KIB, MIB, allocation, wait_for

WINDOW = 10 * MIB


class Model:
    """Only windows of the disk are ever touched, so that it can be terabytes long. The rest reads as zeros."""

    def __init__(self, size, around=()):
        self.size, self.windows = size, {}
        starts = [0, *(offset - WINDOW // 2 for offset in around), size - WINDOW]
        if size <= 3 * WINDOW:
            self.windows[0] = bytearray(size)
        else:
            self.windows = {start: bytearray(WINDOW) for start in starts}

    def copy(self):
        other = Model(self.size)
        other.windows = {start: bytearray(data) for start, data in self.windows.items()}
        return other

    def assert_same(self, read):
        """`read(offset, length)` is the judge."""
        for start, data in self.windows.items():
            for offset in range(0, len(data), WINDOW):
                expected = data[offset:offset + WINDOW]
                found = read(start + offset, len(expected))
                if found != expected:
                    index = next(index for index, byte in enumerate(expected) if found[index] != byte)
                    raise AssertionError(f"first difference at {start + offset + index}")


class Workload:
    """Rounds of requests that do not overlap, all in flight together over the given connections."""

    def __init__(self, model, clients, seed, fast_zero=True):
        self.model, self.clients, self.random = model, clients, random.Random(seed)
        self.last, self.fast_zero = (0, 0), libnbd.CMD_FLAG_FAST_ZERO if fast_zero else 0

    def pick(self):
        """A window and a range in it: tiny, unaligned, whole objects, and often where the last one ended."""
        choice, start = self.random.choice, self.random.choice(list(self.model.windows))
        unit = choice([1, 512, 512, 4 * KIB, 4 * KIB, 4 * KIB, 64 * KIB, choice([64 * KIB, 4 * MIB])])
        offset = start + self.random.randrange(len(self.model.windows[start]))
        if self.random.random() < 0.4:
            start, offset = self.last[0], self.last[1] - choice([0, 0, 5000])
        end = start + len(self.model.windows[start])
        offset = min(max(offset // unit * unit, start), end - 1)
        length = self.random.randint(1, choice([2 * KIB, 16 * KIB, 16 * KIB, 256 * KIB, choice([MIB, 6 * MIB])]))
        self.last = (start, min(offset + -(-length // unit) * unit, end))
        return start, offset, self.last[1] - offset

    def start(self, client, window, offset, length):
        """Sends one request and updates the model. Gives its cookie, and what to check once it is answered."""
        content, part = self.model.windows[window], slice(offset - window, offset - window + length)
        flags = libnbd.CMD_FLAG_FUA if self.random.random() < 0.1 else 0
        [kind] = self.random.choices(["write", "read", "zero", "trim", "flush", "cache"], [45, 35, 7, 7, 4, 2])
        if kind == "read":
            buffer, expected = libnbd.Buffer(length), content[part]
            return client.aio_pread(buffer, offset), lambda: buffer.to_bytearray() == expected
        if kind == "flush":
            return client.aio_flush(), None
        if kind == "cache":
            return client.aio_cache(length, offset), None
        content[part] = self.random.randbytes(length) if kind == "write" else bytes(length)
        if kind == "write":
            return client.aio_pwrite(libnbd.Buffer.from_bytearray(content[part]), offset, flags=flags), None
        if kind == "trim":
            return client.aio_trim(length, offset, flags=flags), None
        flags |= self.random.choice([0, libnbd.CMD_FLAG_NO_HOLE, self.fast_zero])
        return client.aio_zero(length, offset, flags=flags), None

    def run(self, rounds):
        for _ in range(rounds):
            taken, started = [], []
            for window, offset, length in [self.pick() for _ in range(self.random.randint(1, 12))]:
                if all(offset + length <= first or end <= offset for first, end in taken):
                    taken.append((offset, offset + length))
                    client = self.random.choice(self.clients)
                    started.append((client, offset, length, *self.start(client, window, offset, length)))
            for client, offset, length, cookie, check in started:
                while not client.aio_command_completed(cookie):
                    for other in self.clients:
                        if other.aio_in_flight():
                            other.poll(1)
                assert check is None or check(), f"wrong data in {length} bytes at {offset}"
            self.check_holes()

    def check_holes(self):
        window, offset, length = self.pick()
        for offset, length, hole in allocation(self.clients[0], offset, length):
            assert not hole or self.model.windows[window].count(0, offset - window, offset - window + length) == length


def exercise(server, model, seed, rounds, fast_zero=True):
    clients = [server.connect(), server.connect(structured=False)]
    Workload(model, clients, seed, fast_zero).run(rounds)
    model.assert_same(lambda offset, length: clients[1].pread(length, offset))


def assert_exported(spec, model):
    """Stock rbd's export of an image matches the model. One of terabytes is exported as a diff, which skips holes."""
    if model.size < GIB:
        exported = subprocess.run(["rbd", "export", "--no-progress", spec, "-"], capture_output=True, check=True).stdout
        assert len(exported) == model.size
        return model.assert_same(lambda offset, length: exported[offset:offset + length])
    command = ["rbd", "export-diff", "--no-progress", "--whole-object", spec, "-"]
    diff = memoryview(subprocess.run(command, capture_output=True, check=True).stdout)[len(b"rbd diff v1\n"):]
    rebuilt = model.copy()
    for window in rebuilt.windows.values():
        window[:] = bytes(len(window))
    while (record := chr(diff[0])) != "e":
        if record == "t":
            diff = diff[5 + struct.unpack_from("<I", diff, 1)[0]:]
        elif record == "s":
            assert struct.unpack_from("<Q", diff, 1) == (model.size,)
            diff = diff[9:]
        else:
            offset, length = struct.unpack_from("<QQ", diff, 1)
            data = bytearray(diff[17:17 + length] if record == "w" else b"")
            diff = diff[17 + len(data):]
            for start, window in rebuilt.windows.items():
                first, end = max(start, offset), min(start + len(window), offset + len(data))
                if first < end:
                    window[first - start:end - start] = data[first - offset:end - offset]
                    data[first - offset:end - offset] = bytes(end - first)
            assert data.count(0) == len(data), f"data outside the windows, near {offset}"
    model.assert_same(lambda offset, length: rebuilt.windows[offset][:length])


class Load:
    """The byte-model workload in a thread, on an image of its own. Any error or wrong read ends it."""

    def __init__(self, spec, server, model=None):
        self.spec, self.server, self.model, self.rounds = spec, server, model or Model(24 * MIB), 0
        self.turn = threading.Lock()
        self.finished = threading.Event()
        self.result = concurrent.futures.ThreadPoolExecutor().submit(self.work)

    def work(self):
        workload = Workload(self.model, [self.server.connect(), self.server.connect()], seed=1)
        while not self.finished.wait(0.02):
            with self.turn:
                workload.run(1)
            self.rounds += 1

    def advance(self):
        goal = self.rounds + 10
        wait_for(lambda: self.rounds >= goal or (self.result.done() and self.result.result()), 90)
