//! The journal's reader on what no simulated owner leaves behind, such as librbd's padding and damage.

use std::time::Duration;

use super::cluster::{OwnedOp, connect};
use super::journal::{JOURNAL, JOURNAL_PREFIX, call_journal, commit, create_journal};
use crate::disk::Extent;
use crate::rbd::format::{Encoder, EntryId, JournalEvent};
use crate::rbd::{self, JournalReader};
use crate::support::error::Result;

/// Each is given as ten times its tag plus its number, and is a write to that offset.
fn entries_of(ids: &[u64], bytes: usize) -> Vec<u8> {
    let mut all = Vec::new();
    for &id in ids {
        let write = JournalEvent::Write(Extent { offset: id, data: vec![7; bytes].into() });
        write.put_entry(&mut all, EntryId { tag: id / 10, number: id % 10 }, Duration::ZERO);
    }
    all
}

fn entries(ids: &[u64]) -> Vec<u8> {
    entries_of(ids, 3)
}

/// Reads a journal that has these objects in two columns, from the position `committed` on.
fn read(objects: &[Vec<u8>], committed: &[[u64; 3]]) -> Result<Vec<u64>> {
    let (mut offsets, mut result) = (Vec::new(), Ok(()));
    super::in_world(0, async |world| {
        world.calm.set(true);
        world.create_image();
        {
            let osd = &mut *world.osd.borrow_mut();
            osd.write(JOURNAL, 0, 0, &[OwnedOp::Remove]).unwrap_or_default();
            create_journal(osd, 12, 2);
            for (number, data) in objects.iter().enumerate().filter(|(_, data)| !data.is_empty()) {
                osd.write(&format!("{JOURNAL_PREFIX}{number}"), 0, 0, &[OwnedOp::Write(0, data.clone())]).unwrap();
            }
            call_journal(osd, Encoder::new().u64((objects.len() as u64 - 1) / 2), c"set_active_set");
            commit(osd, "", committed);
        }
        let read_all = async {
            let header = rbd::find(connect(world.next_id()), &"rbd/disk".parse()?).await?;
            let mut reader = JournalReader::open(&header).await?;
            while let Some((tag, event)) = reader.next().await? {
                let JournalEvent::Write(Extent { offset, .. }) = event else { panic!("{event:?} was not stored") };
                assert_eq!(tag, offset / 10);
                offsets.push(offset);
            }
            Ok(())
        };
        result = read_all.await;
    });
    result.map(|()| offsets)
}

#[test]
fn entries_come_in_order_from_the_committed_one_on() {
    let objects = [&[10, 12][..], &[11], &[14], &[13, 15], &[30], &[]].map(entries);
    assert_eq!(read(&objects, &[]).unwrap(), [10, 11, 12, 13, 14, 15, 30]);
    assert_eq!(read(&objects, &[[3, 1, 3], [0, 1, 2]]).unwrap(), [14, 15, 30]);
    assert_eq!(read(&objects, &[[4, 3, 0], [3, 1, 5]]).unwrap(), [0; 0]);
}

#[test]
fn a_tag_ends_at_its_first_missing_entry() {
    assert_eq!(read(&[&[10][..], &[11, 13, 15]].map(entries), &[]).unwrap(), [10, 11]);
    assert_eq!(read(&[&[][..], &[11]].map(entries), &[]).unwrap(), [0; 0]);
    // What the dead owners have left lies between the entries of the next.
    let objects = [&[10, 30, 32][..], &[11, 13, 21, 31]].map(entries);
    assert_eq!(read(&objects, &[]).unwrap(), [10, 11, 30, 31, 32]);
    assert_eq!(read(&objects, &[[0, 3, 0], [1, 1, 1]]).unwrap(), [31, 32]);
}

#[test]
fn padding_and_entries_may_be_longer_than_one_read() {
    let (long, padding) = (entries_of(&[12], 1_100_000), vec![0; 1_100_000]);
    let objects = [[entries(&[10]), vec![0; 5], long, vec![0; 40]].concat(), [padding, entries(&[11, 13])].concat()];
    assert_eq!(read(&objects, &[]).unwrap(), [10, 11, 12, 13]);
}

#[test]
fn damage_is_never_taken_for_the_end() {
    let (whole, message) = (entries(&[10, 12]), |first: Vec<u8>| read(&[first, entries(&[11])], &[]).unwrap_err());
    for at in whole.len() / 2..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        assert!(message(flipped).to_string().contains("is damaged"), "byte {at}");
        assert!(at + 1 == whole.len() || message(whole[..=at].into()).to_string().contains("ends within an entry"));
    }
    assert!(message(entries(&[10, 14])).to_string().contains("entry 2 of tag 1 is missing"));
}
