//! Feeds a client's bytes to the request decoder. It must find the frames that a plain reading of the protocol finds,
//! wherever the input is cut, and accept only ranges inside the export.

#![no_main]

use bytes::{Buf, BytesMut};
use rados_nbd::internals::{Command, Decoder, Export, Frame, ReplyTo, Session};

const SIZE: u64 = (1 << 32) + 1;

/// The cookie, offset and length of each whole request before the first DISC or bad magic.
fn plain_reading(mut client: &[u8], extended: bool) -> Vec<(u64, u64, u64)> {
    let (mut requests, (magic, width)) = (Vec::new(), if extended { (0x21e4_1c71, 8) } else { (0x2560_9513, 4) });
    while client.len() >= 24 + width && client.get_u32() == magic {
        let (flags, kind) = (client.get_u16(), client.get_u16());
        let request = (client.get_u64(), client.get_u64(), client.get_uint(width));
        let payload = if kind == 1 || (extended && flags & 1 << 5 != 0) { request.2 as usize } else { 0 };
        if kind == 2 || payload > client.len() {
            break;
        }
        client.advance(payload);
        requests.push(request);
    }
    requests
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [step, mode, client @ ..] = data else { return };
    let export = Export { size: SIZE, read_only: mode & 4 != 0 };
    let (structured, extended) = (mode & 1 != 0, mode & 17 == 17);
    let mut decoder = Decoder::new(Session { structured, extended, allocation: mode & 3 == 3, changes: false });
    if mode & 8 != 0 {
        decoder = decoder.cutting_above(8);
    }
    let (mut input, mut requests, mut pieces) = (BytesMut::new(), Vec::new(), Vec::new());
    'connection: for piece in client.chunks(usize::from(*step) + 1) {
        input.extend_from_slice(piece);
        loop {
            match decoder.decode(&mut input, export) {
                Ok(None) => break,
                Ok(Some(Frame::Disconnect)) | Err(_) => break 'connection,
                Ok(Some(Frame::Request(request))) => requests.push(vec![request]),
                Ok(Some(Frame::Piece { request, rest, .. })) => {
                    pieces.push(request);
                    requests.extend((rest == 0).then(|| std::mem::take(&mut pieces)));
                }
            }
        }
        assert!(input.is_empty() || decoder.bytes_to_boundary(input.len()) > 0);
    }
    let expected = plain_reading(client, extended);
    assert_eq!(requests.len(), expected.len());
    'requests: for (pieces, (cookie, offset, length)) in requests.into_iter().zip(expected) {
        let mut end = offset;
        for request in pieces {
            assert_eq!(request.reply_to, ReplyTo { cookie, offset });
            let (range, changes) = match request.command {
                Ok(Command::Write(extent, _)) => (extent.range(), true),
                Ok(Command::Clear(range, ..)) => (range, true),
                Ok(Command::Read(range) | Command::Prefetch(range) | Command::Status { range, .. }) => (range, false),
                Ok(Command::Flush) | Err(_) => continue 'requests,
            };
            assert_eq!(std::mem::replace(&mut end, range.end), range.start);
            assert!(!range.is_empty() && range.end <= SIZE && !(changes && export.read_only));
        }
        assert_eq!(end, offset + length);
    }
});
