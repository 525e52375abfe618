//! Reads a log that another process has left. Nothing in it is taken on trust.
//!
//! A frame is written only once the one before it is synced. So the newest may be torn, and no flush has then been
//! answered with it. A fault in any other that is still needed is damage.

use bytes::Bytes;

use super::format::{BLOCK_BYTES, LogHeader, Record, StoredFrame};
use crate::support::error::{Result, bail};

/// All that can be read of a log.
pub struct LogContent {
    /// Which log it is.
    pub header: LogHeader,
    /// Oldest first.
    frames: Vec<StoredFrame>,
}

/// The records from some position on.
pub struct Unsent {
    /// In order, with none missing.
    pub records: Vec<Record>,
    /// Whether later ones were committed, and cannot be read or do not follow these.
    pub is_damaged: bool,
}

impl Unsent {
    /// Whether nothing is lost without the log.
    pub fn is_empty(&self) -> bool {
        !self.is_damaged && self.records.iter().all(|record| *record == Record::Nothing)
    }

    /// How much the records write.
    pub fn bytes(&self) -> u64 {
        self.records.iter().map(|record| record.data().len() as u64).sum()
    }
}

impl LogContent {
    /// Reads a whole file.
    pub fn parse(data: &Bytes) -> Result<Self> {
        let header = LogHeader::decode(data)?;
        if header.bytes != data.len() as u64 {
            bail!(Invalid, "it has {} bytes, and should have {}", data.len(), header.bytes);
        }
        let starts = (0..data.len()).step_by(BLOCK_BYTES as usize).skip(1);
        let mut frames: Vec<_> =
            starts.filter_map(|start| StoredFrame::decode(header.id, &data.slice(start..))).collect();
        frames.sort_by_key(|frame| frame.header.number);
        Ok(Self { header, frames })
    }

    /// The records below this position are known to have been safe elsewhere.
    pub fn safe_before(&self) -> u64 {
        self.frames.last().map_or(0, |newest| newest.header.safe_before)
    }

    /// The committed records from `position` on.
    pub fn unsent(&self, mut position: u64) -> Unsent {
        let mut unsent = Unsent { records: Vec::new(), is_damaged: false };
        for (index, StoredFrame { header, records }) in self.frames.iter().enumerate() {
            match (position.checked_sub(header.positions.start), records) {
                _ if header.positions.end <= position => {}
                (Some(skipped), Some(records)) => {
                    unsent.records.extend_from_slice(&records[skipped as usize..]);
                    position = header.positions.end;
                }
                (skipped, _) => {
                    unsent.is_damaged = skipped.is_none() || index + 1 < self.frames.len();
                    break;
                }
            }
        }
        unsent
    }
}
