//! Feeds a client's bytes to the handshake. The result must not depend on where they are cut, and what the server sends
//! must be whole replies.

#![no_main]

use bytes::{Buf, BytesMut};
use rados_nbd::internals::{Export, Handshake, Outcome};

const GREETING_BYTES: usize = 18;
const REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;

/// What the server sends, and whether it goes on to transmission.
fn converse(client: &[u8], step: usize) -> (BytesMut, bool) {
    let (mut input, mut output) = (BytesMut::new(), BytesMut::new());
    let mut handshake = Handshake::new("disk", Export { size: 1 << 32, read_only: false }, &mut output);
    for piece in client.chunks(step) {
        input.extend_from_slice(piece);
        match handshake.advance(&mut input, &mut output) {
            Ok(None) => {}
            outcome => return (output, matches!(outcome, Ok(Some(Outcome::Transmit(_))))),
        }
    }
    (output, false)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((step, client)) = data.split_first() else { return };
    let (output, transmits) = converse(client, usize::MAX);
    assert_eq!((output.clone(), transmits), converse(client, usize::from(*step) + 1));
    let mut replies = &output[GREETING_BYTES..];
    while replies.starts_with(&REPLY_MAGIC.to_be_bytes()) {
        replies.advance(16);
        let length = replies.get_u32() as usize;
        replies.advance(length);
    }
    // The answer to EXPORT_NAME is no reply of that kind.
    assert!(replies.is_empty() || (transmits && [10, 134].contains(&replies.len())));
});
