//! The framing does not depend on how input is cut. `tests/test_protocol.py` checks the bytes against real clients.

use bytes::{BufMut, BytesMut};

use super::*;
use crate::disk::{Clear, Durability, Extent};

const EXPORT: Export = Export { size: 1 << 40, read_only: false };
const FULL: Session = Session { structured: true, extended: false, allocation: true, changes: false };

fn option(code: u32, data: &[u8]) -> Vec<u8> {
    [b"IHAVEOPT", &code.to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), data].concat()
}

fn request(flags: u16, kind: u16, offset: u64, length: u32) -> Vec<u8> {
    let mut bytes = vec![0x25, 0x60, 0x95, 0x13];
    bytes.put_u16(flags);
    bytes.put_u16(kind);
    bytes.put_u64(7);
    bytes.put_u64(offset);
    bytes.put_u32(length);
    bytes
}

/// Every name is an export, which has the bitmap `b`.
fn run_handshake(script: &[u8], step: usize) -> (Result<Option<Outcome>, Violation>, BytesMut) {
    let (mut input, mut output) = (BytesMut::new(), BytesMut::new());
    let mut handshake = Handshake::new(false, &mut output);
    let mut results = script.chunks(step).map(|piece| {
        input.extend_from_slice(piece);
        loop {
            let name = match handshake.advance(&mut input, &mut output) {
                Ok(Some(Outcome::Find(name))) => name,
                result => return result,
            };
            handshake
                .offer(name.clone(), Ok(Offer { name, export: EXPORT, bitmap: Some("b".into()), multi_conn: true }));
        }
    });
    (results.find(|result| *result != Ok(None)).unwrap_or(Ok(None)), output)
}

fn commands(script: &[u8], step: usize, export: Export) -> Vec<Result<Command, Code>> {
    let (mut decoder, mut input, mut found) = (Decoder::new(FULL), BytesMut::new(), Vec::new());
    for piece in script.chunks(step) {
        input.extend_from_slice(piece);
        while let Some(Frame::Request(request)) = decoder.decode(&mut input, export).unwrap() {
            found.push(request.command.map_err(|refusal| refusal.code));
        }
    }
    found
}

#[test]
fn a_handshake_may_be_cut_anywhere() {
    let select = b"\0\0\0\0\0\0\0\x01\0\0\0\x0fbase:allocation";
    let script = [vec![0, 0, 0, 3], option(99, b"x"), option(8, b""), option(10, select), option(7, &[0; 6])].concat();
    let whole = run_handshake(&script, script.len());
    assert_eq!(whole.0, Ok(Some(Outcome::Transmit(FULL))));
    for step in 1..script.len() {
        assert_eq!(run_handshake(&script, step), whole, "in pieces of {step}");
    }
}

#[test]
fn a_failed_selection_drops_the_one_before() {
    let select = b"\0\0\0\0\0\0\0\x01\0\0\0\x0fbase:allocation";
    let script = [vec![0, 0, 0, 3], option(8, b""), option(10, select), option(10, b"?"), option(1, b"")].concat();
    let session = Session { allocation: false, ..FULL };
    assert_eq!(run_handshake(&script, 1).0, Ok(Some(Outcome::Transmit(session))));
}

#[test]
fn contexts_hold_only_for_the_export_that_they_were_selected_for() {
    let select = b"\0\0\0\x01a\0\0\0\x01\0\0\0\x13qemu:dirty-bitmap:b";
    for (name, changes) in [(b"a", true), (b"c", false)] {
        let script = [vec![0, 0, 0, 3], option(11, b""), option(10, select), option(1, name)].concat();
        let session = Session { structured: true, extended: true, allocation: false, changes };
        assert_eq!(run_handshake(&script, 1).0, Ok(Some(Outcome::Transmit(session))));
    }
}

#[test]
fn requests_may_be_cut_anywhere_and_refused_payloads_are_skipped() {
    let script = [
        request(1, 1, 5, 3),
        b"abc".to_vec(),
        request(0, 1, u64::MAX, 40),
        vec![0x25; 40],
        request(2, 6, 0, u32::MAX),
        request(0, 3, 0, 0),
    ]
    .concat();
    let expected = [
        Ok(Command::Write(Extent { offset: 5, data: "abc".into() }, Durability::Now)),
        Err(Code::NoSpace),
        Ok(Command::Clear(0..u32::MAX.into(), Clear::Provision, Durability::OnFlush)),
        Ok(Command::Flush),
    ];
    for step in 1..=script.len() {
        assert_eq!(commands(&script, step, EXPORT), expected, "in pieces of {step}");
    }
}

#[test]
fn accepted_ranges_are_inside_the_export() {
    let mut random = fastrand::Rng::with_seed(1);
    let edges = [0, 1, 511, 1 << 25, (1 << 25) + 1, EXPORT.size - 1, EXPORT.size, u64::MAX - 1, u64::MAX];
    let mut accepted = 0;
    for _ in 0..20_000 {
        let export = Export { read_only: random.bool(), ..EXPORT };
        let (offset, length) = (random.choice(edges).unwrap(), random.choice(edges).unwrap() as u32);
        let script = request(1 << random.u16(0..8) >> 1, random.choice([0, 4, 5, 6, 7, 8]).unwrap(), offset, length);
        let range = match commands(&script, 28, export).pop().unwrap() {
            Ok(Command::Clear(range, ..)) if !export.read_only => range,
            Ok(Command::Read(range) | Command::Prefetch(range) | Command::Status { range, .. }) => range,
            Ok(command) => panic!("accepted {command:?}"),
            Err(_) => continue,
        };
        assert!(!range.is_empty() && range.end <= export.size, "{range:?}");
        accepted += 1;
    }
    assert!(accepted > 500);
}
