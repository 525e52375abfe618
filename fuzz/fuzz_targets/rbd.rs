//! Feeds what an OSD or another client could send to the decoders of the header, notifications and the object map.

#![no_main]

use bytes::Bytes;
use rados_nbd::internals::{Format1, Layout, Message, MutableMetadata, ObjectState, Replies, States};

fn use_metadata(metadata: MutableMetadata) {
    let _ = (metadata.features.names(), metadata.features.check_writable());
    if let Ok(layout) = Layout::new(metadata.order, None) {
        assert!(u128::from(layout.object_count(metadata.size)) << metadata.order >= metadata.size.into());
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((decoder, rest)) = data.split_first() else { return };
    let mut rest = Bytes::copy_from_slice(rest);
    match decoder % 5 {
        0 => {
            // The outputs of six methods, each behind its length.
            let outputs = [(); 6].map(|()| {
                let length = rest.split_to(rest.len().min(1)).first().map_or(0, |length| usize::from(*length));
                rest.split_to(length.min(rest.len()))
            });
            MutableMetadata::decode(outputs).into_iter().for_each(use_metadata);
        }
        1 => Format1::decode(rest)
            .and_then(|header| header.mutable_metadata(u64::MAX - 1))
            .into_iter()
            .for_each(use_metadata),
        2 => match Message::decode(rest) {
            // We never send a job.
            Err(_) => {}
            Ok(message) => assert_eq!(Message::decode(message.encode().into()).unwrap(), message),
        },
        3 => {
            Replies::decode(rest).into_iter().for_each(|replies| assert!(replies.watchers().count() <= data.len() / 16))
        }
        _ => {
            let Ok(mut states) = States::decode(rest) else { return };
            let count = states.count();
            assert!((0..count).all(|object| states.get(object).is_some()) && states.get(count).is_none());
            let first = states.get(0);
            states.set(1..u64::MAX, ObjectState::Written);
            assert!(
                states.get(0) == first && (1..count).all(|object| states.get(object) == Some(ObjectState::Written))
            );
        }
    }
});
