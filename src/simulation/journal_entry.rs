//! Reads a journal's entries as far as the simulation needs them. It shares no code with the product's reader.

use std::ops::Range;

use bytes::{Buf, Bytes};

use super::image::values;
use super::{SECTOR, SECTORS};

/// An entry's tag, and its number in that.
pub type EntryKey = (u64, u64);

/// What a job does. Sizes are in sectors.
#[derive(Clone, Debug)]
pub enum LoggedJob {
    CreateSnapshot(Bytes),
    RemoveSnapshot(Bytes),
    Resize(u64),
    Flatten,
    SetFeatures(u64, bool),
    SetMetadata(Bytes, Option<Bytes>),
}

#[derive(Clone, Debug)]
pub enum LoggedEvent {
    /// The values of the sectors from this one on.
    Change(u64, Vec<u64>),
    Flush,
    Begin(u64, LoggedJob),
    /// With the job's result.
    End(u64, i32),
}

fn counted(data: &mut &[u8]) -> Bytes {
    let length = data.get_u32_le();
    data.copy_to_bytes(length as usize)
}

fn sectors(data: &mut &[u8]) -> u64 {
    let bytes = data.get_u64_le();
    assert!(bytes.is_multiple_of(SECTOR), "an entry ends within a sector, which a crash would tear");
    bytes / SECTOR
}

impl LoggedEvent {
    fn parse(mut data: &[u8]) -> Self {
        let (_versions_and_length, kind, data) = (data.get_uint(6), data.get_u32_le(), &mut data);
        match kind {
            0 => Self::Change(sectors(data), vec![0; sectors(data) as usize]),
            1 => Self::Change((sectors(data), sectors(data)).0, values(&counted(data))),
            2 => Self::Flush,
            3 => Self::End((data.get_u64_le(), data.get_u64_le()).0, data.get_i32_le()),
            _ => Self::Begin(
                data.get_u64_le(),
                match kind {
                    4 => LoggedJob::CreateSnapshot(counted(data)),
                    5 => LoggedJob::RemoveSnapshot(counted(data)),
                    11 => LoggedJob::Resize(sectors(data)),
                    12 => LoggedJob::Flatten,
                    15 => LoggedJob::SetFeatures(data.get_u64_le(), data.get_u8() == 1),
                    16 => LoggedJob::SetMetadata(counted(data), Some(counted(data))),
                    17 => LoggedJob::SetMetadata(counted(data), None),
                    _ => panic!("nobody has asked for an event of type {kind}"),
                },
            ),
        }
    }

    /// The sectors that it sets.
    pub fn sectors(&self) -> Range<u64> {
        match self {
            Self::Change(first, values) => *first..first + values.len() as u64,
            Self::Begin(_, LoggedJob::Resize(end)) => *end..SECTORS,
            _ => 0..0,
        }
    }

    /// What it puts in a sector, if anything.
    pub fn value_in(&self, sector: u64) -> Option<u64> {
        self.sectors().contains(&sector).then(|| match self {
            Self::Change(first, values) => values[(sector - first) as usize],
            _ => 0,
        })
    }
}

/// `data` must be whole entries.
pub fn parse_entries(mut data: &[u8]) -> Vec<(EntryKey, LoggedEvent)> {
    let mut entries = Vec::new();
    while !data.is_empty() {
        assert_eq!((data.get_u64_le(), data.get_u8()), (0x3141_5926_5358_9793, 1), "an entry begins wrongly");
        let (number, tag, event) = (data.get_u64_le(), data.get_u64_le(), counted(&mut data));
        let _checksum = data.get_u32_le();
        entries.push(((tag, number), LoggedEvent::parse(&event)));
    }
    entries
}
