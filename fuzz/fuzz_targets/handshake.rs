//! Feeds a client's bytes to the handshake. The result must not depend on where they are cut, and what the server sends
//! must be whole replies. A server that requires TLS must look up nothing and refuse everything until that has begun.

#![no_main]

use bytes::{Buf, BytesMut};
use rados_nbd::internals::{Export, Handshake, Offer, Outcome};

const GREETING_BYTES: usize = 18;
const REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const ABORT: u32 = 2;
const STARTTLS: u32 = 5;
const ACK: u32 = 1;

fn offer(name: &str) -> Result<Offer, String> {
    let (export, bitmap) = (Export { size: 1 << 32, read_only: false }, name.is_empty().then(|| "monday".into()));
    if name.len() > 4 { Err(name.repeat(2)) } else { Ok(Offer { name: name.into(), export, bitmap, multi_conn: true }) }
}

/// What the server sends, and whether it goes on to transmission. The client waits for it after each of its `flights`.
fn converse(flights: [&[u8]; 2], step: usize, requires_tls: bool) -> (BytesMut, bool) {
    let (mut input, mut output, mut may_tell) = (BytesMut::new(), BytesMut::new(), !requires_tls);
    let mut handshake = Handshake::new(requires_tls, &mut output);
    for piece in flights.into_iter().flat_map(|flight| flight.chunks(step)) {
        input.extend_from_slice(piece);
        loop {
            let outcome = handshake.advance(&mut input, &mut output);
            assert!(may_tell || matches!(outcome, Err(_) | Ok(None | Some(Outcome::StartTls | Outcome::Abort))));
            match outcome {
                Ok(None) => break,
                Ok(Some(Outcome::List)) => handshake.list(Ok(vec!["disk".into(), String::new()])),
                Ok(Some(Outcome::Find(name))) => handshake.offer(name.clone(), offer(&name)),
                Ok(Some(Outcome::StartTls)) => assert!(input.is_empty() && !std::mem::replace(&mut may_tell, true)),
                outcome => return (output, matches!(outcome, Ok(Some(Outcome::Transmit(_))))),
            }
        }
    }
    (output, false)
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let [step, first_flight, client @ ..] = data else { return };
    let (step, requires_tls) = (usize::from(*step) + 1, *first_flight > 0);
    let flights = client.split_at(client.len().min((*first_flight).into())).into();
    let (output, transmits) = converse(flights, step, requires_tls);
    // Bytes that arrive together with STARTTLS end the connection, so there the cuts do matter.
    assert!(requires_tls || (output.clone(), transmits) == converse(flights, usize::MAX, false));
    let (mut replies, mut may_tell) = (&output[GREETING_BYTES..], !requires_tls);
    while replies.starts_with(&REPLY_MAGIC.to_be_bytes()) {
        replies.advance(8);
        let (option, kind, length) = (replies.get_u32(), replies.get_u32(), replies.get_u32());
        may_tell |= (option, kind) == (STARTTLS, ACK);
        assert!(may_tell || kind >> 31 == 1 || (option, kind) == (ABORT, ACK));
        replies.advance(length as usize);
    }
    // The answer to EXPORT_NAME is no reply of that kind.
    assert!(replies.is_empty() || (transmits && may_tell && [10, 134].contains(&replies.len())));
});
