"""An NBD client for what polite ones never send."""

import contextlib
import socket
import struct

ACK, UNSUP, INVALID, TLS_REQD, UNKNOWN, TOO_BIG = 1, *(2**31 + code for code in (1, 3, 5, 6, 9))
GO = struct.pack(">IH", 0, 0)


def request(kind, offset=0, length=0, flags=0, cookie=1):
    return struct.pack(">IHHQQI", 0x25609513, flags, kind, cookie, offset, length)


class Raw:
    """A client that sends any bytes."""

    def __init__(self, server, flags=3):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(server.socket))
        self.socket.settimeout(20)
        self.file = self.socket.makefile("rb")
        self.send, self.receive = self.socket.sendall, self.file.read
        assert self.receive(18) == b"NBDMAGICIHAVEOPT\0\3"
        self.send(struct.pack(">I", flags))

    def send_option(self, code, data=b"", length=None):
        self.send(b"IHAVEOPT" + struct.pack(">II", code, len(data) if length is None else length) + data)

    def option(self, code, data=b"", length=None):
        """The type of the option's last reply."""
        self.send_option(code, data, length)
        while True:
            magic, answered, kind, length = struct.unpack(">QIII", self.receive(20))
            assert (magic, answered) == (0x3e889045565a9, code)
            self.receive(length)
            if kind == ACK or kind >> 31:
                return kind

    def transmit(self):
        assert self.option(7, GO) == ACK
        return self

    def reply(self):
        magic, error, cookie = struct.unpack(">IIQ", self.receive(16))
        assert magic == 0x67446698
        return error, cookie

    def hang_up_after(self, requests):
        self.transmit().send(requests)
        self.file.close()
        self.socket.close()

    def is_closed(self):
        with contextlib.suppress(ConnectionResetError):
            return self.receive(1) == b""
        return True
