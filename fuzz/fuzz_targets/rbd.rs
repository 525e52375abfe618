//! Feeds what an OSD or another client could send to the decoders of the header, snapshots, notifications and the
//! object map.

#![no_main]

use bytes::Bytes;
use rados_nbd::internals::{
    Format1, Job, Layout, Message, MigrationState, MutableMetadata, ObjectState, Replies, RequestId, SnapshotKind,
    SnapshotRecord, States,
};

/// The outputs of several methods, each behind its length.
fn outputs<const N: usize>(mut rest: Bytes) -> [Bytes; N] {
    [(); N].map(|()| {
        let length = rest.split_to(rest.len().min(1)).first().map_or(0, |length| usize::from(*length));
        rest.split_to(length.min(rest.len()))
    })
}

/// Its name must reach the lock's owner unchanged, whatever its kind.
fn use_snapshot(SnapshotRecord { name, .. }: SnapshotRecord) {
    assert!(name.is_same(&name) && (!name.is_primary_mirror() || name.kind() == SnapshotKind::Mirror));
    let request = Message::Request(RequestId::default(), Job::RemoveSnapshot(name));
    assert_eq!(Message::decode(request.encode().into()).unwrap(), request);
}

fn use_metadata(metadata: MutableMetadata) {
    let _ = (metadata.features.names(), metadata.features.check_writable());
    if let Ok(layout) = Layout::new(metadata.order, None) {
        assert!(u128::from(layout.object_count(metadata.size)) << metadata.order >= metadata.size.into());
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((decoder, rest)) = data.split_first() else { return };
    let rest = Bytes::copy_from_slice(rest);
    match decoder % 7 {
        0 => MutableMetadata::decode(outputs(rest)).into_iter().for_each(use_metadata),
        1 => Format1::decode(rest)
            .and_then(|header| header.mutable_metadata(u64::MAX - 1))
            .into_iter()
            .for_each(use_metadata),
        2 => Message::decode(rest).into_iter().for_each(|message| {
            assert_eq!(Message::decode(message.encode().into()).unwrap(), message);
            if let Message::Request(_, job) = message {
                assert!(!job.to_string().contains('\n'), "a peer can forge a line of the log");
            }
        }),
        5 => SnapshotRecord::decode(outputs(rest)).into_iter().for_each(use_snapshot),
        6 => MigrationState::decode(rest).iter().filter_map(MigrationState::plan).for_each(|plan| {
            assert!(plan.snapshots.keys().all(|id| *id <= plan.last_snapshot() && *id < u64::MAX - 1));
        }),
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
