//! The bytes of a log: a header, and frames of records.

use std::ops::Range;

use bytes::{Buf, BufMut, Bytes};
use twox_hash::XxHash3_64;
use uuid::Uuid;

use crate::disk::Extent;
use crate::support::error::{Result, bail};

/// The header has one block, and each frame begins with a new one. So no write can tear an earlier one.
pub const BLOCK_BYTES: u64 = 4096;
const MAGIC: &[u8] = b"NBDCMLOG";
const VERSION: u64 = 1;
const NAME_BYTES_MAX: usize = 1024;
const FRAME_MAGIC: &[u8] = b"NBDFRAME";
pub const FRAME_HEADER_BYTES: usize = 64;
const RECORD_HEADER_BYTES: usize = 24;

const NOTHING: u64 = 0;
const WRITE: u64 = 1;
const DISCARD: u64 = 2;

/// What a log begins with. It never changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogHeader {
    /// No other log has the same.
    pub id: Uuid,
    /// Whose changes it holds.
    pub image: Uuid,
    /// That image's name, for people.
    pub name: String,
    /// The file's length.
    pub bytes: u64,
}

impl LogHeader {
    /// The first block.
    pub fn encode(&self) -> Vec<u8> {
        let (mut out, name) = (MAGIC.to_vec(), &self.name.as_bytes()[..self.name.len().min(NAME_BYTES_MAX)]);
        out.put_u64_le(VERSION);
        [self.id, self.image].iter().for_each(|id| out.put_slice(id.as_bytes()));
        [self.bytes, name.len() as u64].into_iter().for_each(|field| out.put_u64_le(field));
        out.put_slice(name);
        out.put_u64_le(XxHash3_64::oneshot(&out));
        out.resize(BLOCK_BYTES as usize, 0);
        out
    }

    /// Reads the start of a file.
    pub fn decode(data: &[u8]) -> Result<Self> {
        let Some(mut fields) = data.get(..BLOCK_BYTES as usize).and_then(|block| block.strip_prefix(MAGIC)) else {
            bail!(Invalid, "it does not begin as a commit log")
        };
        let version = fields.get_u64_le();
        if version != VERSION {
            bail!(Unsupported, "it has version {version}, and this release knows only {VERSION}");
        }
        let [id, image] = [(); 2].map(|()| Uuid::from_u128(fields.get_u128()));
        let (bytes, name_bytes) = (fields.get_u64_le(), fields.get_u64_le().min(NAME_BYTES_MAX as u64) as usize);
        let (name, mut rest) = fields.split_at(name_bytes);
        if XxHash3_64::oneshot(&data[..BLOCK_BYTES as usize - rest.len()]) != rest.get_u64_le() {
            bail!(Invalid, "its header fails its check");
        }
        Ok(Self { id, image, name: String::from_utf8_lossy(name).into(), bytes })
    }
}

/// One position in the order of changes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// A write.
    Write(Extent),
    /// A range reads as zeros.
    Discard(Range<u64>),
    /// Something that needs no replay.
    Nothing,
}

impl Record {
    /// The data that it holds.
    pub fn data(&self) -> &[u8] {
        if let Self::Write(extent) = self { &extent.data } else { &[] }
    }

    /// What it takes in a frame.
    pub(super) fn bytes(&self) -> usize {
        RECORD_HEADER_BYTES + self.data().len()
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let (kind, range) = match self {
            Self::Write(extent) => (WRITE, extent.range()),
            Self::Discard(range) => (DISCARD, range.clone()),
            Self::Nothing => (NOTHING, 0..0),
        };
        [kind, range.start, range.end - range.start].into_iter().for_each(|field| out.put_u64_le(field));
        out.put_slice(self.data());
    }

    fn decode(data: &mut Bytes) -> Option<Self> {
        let [kind, offset, length] = [(); 3].map(|()| data.try_get_u64_le().ok());
        let range = offset?..offset?.checked_add(length?)?;
        match kind? {
            WRITE if length? <= data.len() as u64 => {
                Some(Self::Write(Extent { offset: range.start, data: data.split_to(length? as usize) }))
            }
            DISCARD => Some(Self::Discard(range)),
            NOTHING => Some(Self::Nothing),
            _ => None,
        }
    }
}

/// What one sync has written, apart from the records.
pub struct FrameHeader {
    /// From 0 in each log.
    pub number: u64,
    /// Those of its records.
    pub positions: Range<u64>,
    /// The records below this position were safe elsewhere when it was written.
    pub safe_before: u64,
}

/// A frame whose header is intact.
pub struct StoredFrame {
    pub header: FrameHeader,
    /// `None` if they fail their check.
    pub records: Option<Vec<Record>>,
}

/// The checksum of a frame's header covers the log's id, so that no data in a record can pass for a frame.
fn header_checksum(log: Uuid, fields: &[u8]) -> u64 {
    XxHash3_64::oneshot(&[log.as_bytes(), fields].concat())
}

/// The length of a frame whose records take this much.
pub fn frame_bytes(record_bytes: usize) -> u64 {
    ((FRAME_HEADER_BYTES + record_bytes) as u64).next_multiple_of(BLOCK_BYTES)
}

impl FrameHeader {
    /// The whole frame.
    pub fn encode<'a>(&self, log: Uuid, records: impl Iterator<Item = &'a Record> + Clone) -> Vec<u8> {
        let length = frame_bytes(records.clone().map(Record::bytes).sum()) as usize;
        let mut out = Vec::with_capacity(length);
        out.resize(FRAME_HEADER_BYTES, 0);
        records.for_each(|record| record.encode(&mut out));
        let (Range { start, end }, body) = (&self.positions, &out[FRAME_HEADER_BYTES..]);
        let fields = [self.number, *start, *end, self.safe_before, body.len() as u64, XxHash3_64::oneshot(body)];
        let mut header = FRAME_MAGIC.to_vec();
        fields.into_iter().for_each(|field| header.put_u64_le(field));
        header.put_u64_le(header_checksum(log, &header));
        out[..FRAME_HEADER_BYTES].copy_from_slice(&header);
        out.resize(length, 0);
        out
    }
}

impl StoredFrame {
    /// The frame that `data` begins with, if any.
    pub fn decode(log: Uuid, data: &Bytes) -> Option<Self> {
        let mut fields = data.get(..FRAME_HEADER_BYTES)?.strip_prefix(FRAME_MAGIC)?;
        let [number, start, end, safe_before, body_bytes, body_checksum, checksum] =
            [(); 7].map(|()| fields.get_u64_le());
        if checksum != header_checksum(log, &data[..FRAME_HEADER_BYTES - 8]) || start > end {
            return None;
        }
        let records = || {
            let body = data[FRAME_HEADER_BYTES..].get(..usize::try_from(body_bytes).ok()?)?;
            let mut body = (XxHash3_64::oneshot(body) == body_checksum).then(|| data.slice_ref(body))?;
            (start..end).map(|_| Record::decode(&mut body)).collect()
        };
        Some(Self { header: FrameHeader { number, positions: start..end, safe_before }, records: records() })
    }
}
