//! Feeds what another client could have stored in a journal to the decoders of its entries, events, clients and tags.

#![no_main]

use std::time::Duration;

use bytes::Bytes;
use rados_nbd::internals::{EntryId, JournalClient, JournalEvent, JournalTag, NextEntry, take_entry};

/// The entries of an object that is read in these parts, and whether it ends well, which is `None` if it is damaged.
fn entries(parts: [&[u8]; 2]) -> (Vec<(EntryId, Bytes)>, Option<bool>) {
    let (mut found, mut rest, mut is_whole) = (Vec::new(), Bytes::new(), true);
    for part in parts {
        rest = [&rest, part].concat().into();
        is_whole = loop {
            match take_entry(&mut rest) {
                Ok(NextEntry::Entry(id, event)) => found.push((id, event)),
                Ok(NextEntry::Nothing) => break true,
                Ok(NextEntry::Partial(bytes)) => {
                    assert!(bytes > rest.len(), "a reader would ask for nothing more");
                    break false;
                }
                Err(_) => return (found, None),
            }
        };
    }
    (found, Some(is_whole))
}

fn check_round_trip(event: JournalEvent) {
    let (id, mut entry) = (EntryId { tag: 7, number: 9 }, Vec::new());
    event.put_entry(&mut entry, id, Duration::ZERO);
    let (found, ending) = entries([&entry, &[]]);
    assert_eq!((found.len(), found[0].0, ending), (1, id, Some(true)));
    assert_eq!(JournalEvent::decode(found[0].1.clone()).unwrap(), event);
    // Its last bytes are the checksum.
    *entry.last_mut().unwrap() ^= 1;
    assert_eq!(entries([&entry, &[]]), (Vec::new(), None));
}

fn use_client(client: JournalClient, bytes: usize) {
    assert!(client.position.len() <= bytes / 24);
    if let Ok(Some(snapshots)) = client.mirror_snapshots() {
        assert!(snapshots.len() <= bytes / 15 && client.tag_class().is_err());
    }
    assert!(client.tag_class().is_err() || matches!(client.mirror_snapshots(), Ok(None)));
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((decoder, rest)) = data.split_first() else { return };
    match (decoder % 4, rest) {
        (0, [cut, object @ ..]) => {
            let (first, second) = object.split_at(object.len().min((*cut).into()));
            assert_eq!(entries([first, second]), entries([object, &[]]));
        }
        (1, _) => JournalEvent::decode(Bytes::copy_from_slice(rest)).into_iter().for_each(check_round_trip),
        (3, _) => {
            // Only a tag that has these bytes may be taken for a commit log's.
            let source = JournalTag::decode(&mut Bytes::copy_from_slice(rest)).ok().and_then(|tag| tag.source);
            let named = source.map(|it| [b"NBDCMLOG", &it.log.as_bytes()[..], &it.position.to_le_bytes()].concat());
            assert!(named.is_none_or(|named| rest.windows(named.len()).any(|part| part == named)));
        }
        _ => JournalClient::decode(&mut Bytes::copy_from_slice(rest))
            .into_iter()
            .for_each(|client| use_client(client, rest.len())),
    }
});
