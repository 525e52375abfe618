//! Feeds a client's bytes to the handshake and then to the request decoder.
//!
//! Nothing may panic, what is accepted must lie inside the export, and the result must not depend on where the input
//! is cut.

#![no_main]

use bytes::BytesMut;
use rados_nbd::internals::{Command, Decoder, Export, Frame, Handshake, Outcome};

const EXPORT: Export = Export { size: (1 << 32) + 1, read_only: false };

/// What the server sends in the handshake, and the frames that it then sees.
fn converse(client: &[u8], step: usize) -> (BytesMut, Vec<Frame>) {
    let (mut input, mut output, mut frames) = (BytesMut::new(), BytesMut::new(), Vec::new());
    let mut handshake = Handshake::new("disk", EXPORT, &mut output);
    let mut decoder: Option<Decoder> = None;
    'connection: for piece in client.chunks(step) {
        input.extend_from_slice(piece);
        let decoder = match &mut decoder {
            Some(decoder) => decoder,
            None => match handshake.advance(&mut input, &mut output) {
                Ok(None) => continue,
                Ok(Some(Outcome::Transmit(session))) => decoder.insert(Decoder::new(session)),
                Ok(Some(Outcome::Abort)) | Err(_) => break,
            },
        };
        loop {
            match decoder.decode(&mut input, EXPORT) {
                Ok(None) => break,
                Ok(Some(Frame::Disconnect)) | Err(_) => break 'connection,
                Ok(Some(frame)) => frames.push(frame),
            }
        }
    }
    (output, frames)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((step, client)) = data.split_first() else { return };
    let whole = converse(client, usize::MAX);
    assert_eq!(whole, converse(client, usize::from(*step) + 1));
    for frame in whole.1 {
        let Frame::Request(request) = frame else { continue };
        let range = match request.command {
            Ok(Command::Write(extent, _)) => extent.range(),
            Ok(Command::Read(range) | Command::Clear(range, ..) | Command::Prefetch(range)) => range,
            Ok(Command::Status { range, .. }) => range,
            Ok(Command::Flush) | Err(_) => continue,
        };
        assert!(!range.is_empty() && range.end <= EXPORT.size);
    }
});
