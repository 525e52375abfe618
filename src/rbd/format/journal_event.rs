//! What a journal's objects hold: numbered, checksummed entries, each with one event.

use std::ops::Range;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};

use super::codec::{Decode, Encoder};
use super::{Answer, Features, Job, SnapshotFlags, SnapshotName};
use crate::disk::Extent;
use crate::support::error::{Result, bail};

const PREAMBLE: u64 = 0x3141_5926_5358_9793;
/// The preamble, a version, the entry's number, its tag, and the event's length.
const ENTRY_HEADER_BYTES: usize = 29;
const CHECKSUM_BYTES: usize = 4;
/// What an entry takes beside its event.
pub const ENTRY_OVERHEAD_BYTES: u64 = (ENTRY_HEADER_BYTES + CHECKSUM_BYTES) as u64;
/// What the event of a write takes beside its data.
pub const WRITE_OVERHEAD_BYTES: u64 = 44;
const EVENT_VERSION: u8 = 5;

const DISCARD: u32 = 0;
const WRITE: u32 = 1;
const FLUSH: u32 = 2;
const OP_FINISH: u32 = 3;
const SNAP_CREATE: u32 = 4;
const SNAP_REMOVE: u32 = 5;
const SNAP_RENAME: u32 = 6;
const SNAP_PROTECT: u32 = 7;
const SNAP_UNPROTECT: u32 = 8;
const SNAP_ROLLBACK: u32 = 9;
const RENAME: u32 = 10;
const RESIZE: u32 = 11;
const FLATTEN: u32 = 12;
const DEMOTE_PROMOTE: u32 = 13;
const SNAP_LIMIT: u32 = 14;
const UPDATE_FEATURES: u32 = 15;
const METADATA_SET: u32 = 16;
const METADATA_REMOVE: u32 = 17;
const WRITE_SAME: u32 = 18;
const COMPARE_AND_WRITE: u32 = 19;

/// An entry's place in the order of the journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    /// Each owner of the lock has its own.
    pub tag: u64,
    /// From 0 in each tag.
    pub number: u64,
}

/// Something that was done to the image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JournalEvent {
    /// A write.
    Write(Extent),
    /// A range that repeats a pattern.
    WriteSame(Range<u64>, Bytes),
    /// A write that takes place only if these bytes are there.
    CompareAndWrite(Extent, Bytes),
    /// A range reads as zeros. In each object, only whole units of this many bytes do, unless that is 0.
    Discard(Range<u64>, u32),
    /// A flush, or another event that changes nothing.
    Flush,
    /// A job has begun, under this number.
    Begin(u64, Job),
    /// It has ended.
    End(u64, Answer),
}

fn take_range(body: &mut Bytes) -> Result<Range<u64>> {
    let (offset, length) = (body.try_get_u64_le()?, body.try_get_u64_le()?);
    Ok(offset..offset.saturating_add(length))
}

fn take_extent(range: Range<u64>, body: &mut Bytes) -> Result<Extent> {
    match body.take_bytes()? {
        data if data.len() as u64 == range.end - range.start => Ok(Extent { offset: range.start, data }),
        _ => bail!(Invalid, "a write's data does not have its length"),
    }
}

fn decode_job(kind: u32, body: &mut Bytes) -> Result<Job> {
    Ok(match kind {
        SNAP_CREATE => Job::CreateSnapshot(SnapshotName::decode(body)?, SnapshotFlags::default()),
        SNAP_REMOVE => Job::RemoveSnapshot(SnapshotName::decode(body)?),
        SNAP_PROTECT => Job::Protect(SnapshotName::decode(body)?),
        SNAP_UNPROTECT => Job::Unprotect(SnapshotName::decode(body)?),
        SNAP_ROLLBACK => Job::RollBack(SnapshotName::decode(body)?),
        SNAP_RENAME => {
            Job::RenameSnapshot { name: body.take_bytes()?, id: body.try_get_u64_le()?, old_name: body.take_bytes()? }
        }
        SNAP_LIMIT => Job::LimitSnapshots(body.try_get_u64_le()?),
        RENAME => Job::Rename(body.take_bytes()?),
        RESIZE => Job::Resize { size: body.try_get_u64_le()?, may_shrink: true },
        FLATTEN => Job::Flatten,
        UPDATE_FEATURES => {
            Job::SetFeatures { features: Features(body.try_get_u64_le()?), enable: body.try_get_u8()? != 0 }
        }
        METADATA_SET => Job::SetMetadata(body.take_bytes()?, Some(body.take_bytes()?)),
        METADATA_REMOVE => Job::SetMetadata(body.take_bytes()?, None),
        _ => bail!(Unsupported, "it has an event of the unknown type {kind}; use a newer nbd, or rbd-nbd"),
    })
}

fn encode_job(number: u64, job: &Job) -> Encoder {
    let begin = |kind: u32| Encoder::new().u32(kind).u64(number);
    match job {
        Job::CreateSnapshot(name, _) => name.encode(begin(SNAP_CREATE)),
        Job::RemoveSnapshot(name) => name.encode(begin(SNAP_REMOVE)),
        Job::Protect(name) => name.encode(begin(SNAP_PROTECT)),
        Job::Unprotect(name) => name.encode(begin(SNAP_UNPROTECT)),
        Job::RollBack(name) => name.encode(begin(SNAP_ROLLBACK)),
        Job::RenameSnapshot { id, name, old_name } => begin(SNAP_RENAME).bytes(name).u64(*id).bytes(old_name),
        Job::LimitSnapshots(count) => begin(SNAP_LIMIT).u64(*count),
        Job::Rename(name) => begin(RENAME).bytes(name),
        Job::Resize { size, .. } => begin(RESIZE).u64(*size),
        Job::Flatten => begin(FLATTEN),
        Job::SetFeatures { features, enable } => begin(UPDATE_FEATURES).u64(features.0).u8((*enable).into()),
        Job::SetMetadata(key, Some(value)) => begin(METADATA_SET).bytes(key).bytes(value),
        Job::SetMetadata(key, None) => begin(METADATA_REMOVE).bytes(key),
        Job::Sparsify(_) | Job::RebuildMap | Job::Migrate => unreachable!("a job that changes no content has no event"),
    }
}

impl JournalEvent {
    /// Reads an entry's event.
    pub fn decode(mut data: Bytes) -> Result<Self> {
        let body = &mut data.take_versioned()?;
        Ok(match body.try_get_u32_le()? {
            WRITE => Self::Write(take_extent(take_range(body)?, body)?),
            WRITE_SAME => Self::WriteSame(take_range(body)?, body.take_bytes()?),
            COMPARE_AND_WRITE => {
                let (range, expected) = (take_range(body)?, body.take_bytes()?);
                // Both of librbd's buffers may be longer than the range.
                let data = body.take_bytes()?;
                match usize::try_from(range.end - range.start) {
                    Ok(length) if length <= data.len().min(expected.len()) => Self::CompareAndWrite(
                        Extent { offset: range.start, data: data.slice(..length) },
                        expected.slice(..length),
                    ),
                    _ => bail!(Invalid, "a write's data does not have its length"),
                }
            }
            DISCARD => {
                let (range, _has_unit) = (take_range(body)?, body.try_get_u8()?);
                Self::Discard(range, body.try_get_u32_le()?)
            }
            FLUSH | DEMOTE_PROMOTE => Self::Flush,
            OP_FINISH => {
                let (number, _again) = (body.try_get_u64_le()?, body.try_get_u64_le()?);
                Self::End(number, Answer::of_code(body.try_get_i32_le()?))
            }
            kind => Self::Begin(body.try_get_u64_le().unwrap_or_default(), decode_job(kind, body)?),
        })
    }

    /// The encoding, in two parts, so that a write's data is copied only once.
    fn encode(&self) -> (Encoder, &[u8]) {
        let ranged =
            |kind: u32, range: &Range<u64>| Encoder::new().u32(kind).u64(range.start).u64(range.end - range.start);
        match self {
            Self::Write(extent) => (ranged(WRITE, &extent.range()).u32(extent.data.len() as u32), &extent.data),
            Self::WriteSame(range, pattern) => (ranged(WRITE_SAME, range).bytes(pattern), &[]),
            Self::CompareAndWrite(extent, expected) => {
                (ranged(COMPARE_AND_WRITE, &extent.range()).bytes(expected).bytes(&extent.data), &[])
            }
            Self::Discard(range, unit) => (ranged(DISCARD, range).u8((*unit > 0).into()).u32(*unit), &[]),
            Self::Flush => (Encoder::new().u32(FLUSH), &[]),
            Self::Begin(number, job) => (encode_job(*number, job), &[]),
            Self::End(number, answer) => {
                (Encoder::new().u32(OP_FINISH).u64(*number).u64(*number).u32(answer.code()), &[])
            }
        }
    }

    /// Appends its entry to `out`. `time` is since 1970.
    pub fn put_entry(&self, out: &mut Vec<u8>, id: EntryId, time: Duration) {
        let ((fields, data), start) = (self.encode(), out.len());
        let body_bytes = (fields.0.len() + data.len()) as u32;
        let metadata = Encoder::new().u32(time.as_secs() as u32).u32(time.subsec_nanos()).versioned(1).0;
        out.put_u64_le(PREAMBLE);
        out.put_u8(1);
        out.put_u64_le(id.number);
        out.put_u64_le(id.tag);
        out.put_u32_le(6 + body_bytes + metadata.len() as u32);
        out.put_slice(&[EVENT_VERSION, 1]);
        out.put_u32_le(body_bytes);
        [&fields.0, data, &metadata].into_iter().for_each(|part| out.put_slice(part));
        out.put_u32_le(checksum(&out[start..]));
    }
}

/// Ceph's CRC-32C inverts neither the seed nor the result.
fn checksum(data: &[u8]) -> u32 {
    !crc32c::crc32c_append(!0, data)
}

/// What the unread part of an object begins with.
#[derive(Debug, PartialEq, Eq)]
pub enum NextEntry {
    /// An entry, and its event, which is still encoded.
    Entry(EntryId, Bytes),
    /// Nothing but padding.
    Nothing,
    /// The start of an entry of at least this many bytes.
    Partial(usize),
}

/// Takes the next entry from the front of `data`, with the zeros that librbd may have put before it.
pub fn take_entry(data: &mut Bytes) -> Result<NextEntry> {
    data.advance(data.iter().position(|byte| *byte != 0).unwrap_or(data.len()));
    let Some(mut header) = data.get(..ENTRY_HEADER_BYTES) else {
        return Ok(if data.is_empty() { NextEntry::Nothing } else { NextEntry::Partial(ENTRY_HEADER_BYTES) });
    };
    if header.get_u64_le() != PREAMBLE || header.get_u8() != 1 {
        bail!(Invalid, "an entry does not begin as it should");
    }
    let (number, tag, end) =
        (header.get_u64_le(), header.get_u64_le(), ENTRY_HEADER_BYTES + header.get_u32_le() as usize);
    if data.len() < end + CHECKSUM_BYTES {
        return Ok(NextEntry::Partial(end + CHECKSUM_BYTES));
    }
    let entry = data.split_to(end);
    if data.get_u32_le() != checksum(&entry) {
        bail!(Invalid, "an entry has a wrong checksum");
    }
    Ok(NextEntry::Entry(EntryId { tag, number }, entry.slice(ENTRY_HEADER_BYTES..)))
}
