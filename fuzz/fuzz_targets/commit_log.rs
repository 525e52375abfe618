//! Feeds what a failing disk could have left of a commit log to its reader.

#![no_main]

use bytes::Bytes;
use rados_nbd::internals::{LogContent, Record};
use rados_nbd_fuzz::commit_log::expand;

/// How much of the file a record needs at least.
fn stored_bytes(record: &Record) -> usize {
    let range = match record {
        Record::Write(extent) => extent.range(),
        Record::Discard(range) => range.clone(),
        Record::Nothing => 0..0,
    };
    assert!(range.start <= range.end);
    24 + record.data().len()
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let file = Bytes::from(expand(data));
    let Ok(content) = LogContent::parse(&file) else { return };
    assert_eq!(content.header.bytes, file.len() as u64);
    for position in [0, 1, 2, 5, content.safe_before(), u64::MAX] {
        let unsent = content.unsent(position);
        assert!(unsent.records.iter().map(stored_bytes).sum::<usize>() <= file.len() * (file.len() / 4096));
        assert!(!unsent.is_empty() || (unsent.bytes() == 0 && !unsent.is_damaged));
        // A replay that is cut short goes on with the rest.
        if unsent.records.len() > 1 {
            let rest = content.unsent(position + 1);
            assert!(rest.is_damaged || rest.records.len() + 1 >= unsent.records.len());
        }
    }
});
