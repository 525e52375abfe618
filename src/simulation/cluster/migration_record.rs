//! What the class `rbd` keeps in the headers of a migration's two images.

use bytes::{Buf, Bytes};

use crate::rbd::format::{Decode, Encoder};
use crate::support::error::Result;

/// Those of a migration that goes well.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MigrationStage {
    Prepared = 2,
    Executing,
    Executed,
}

impl MigrationStage {
    pub fn decode(number: u8) -> Self {
        [Self::Prepared, Self::Executing, Self::Executed][usize::from(number - Self::Prepared as u8)]
    }
}

#[derive(Clone)]
pub struct MigrationRecord {
    pub is_source: bool,
    pub pool: u64,
    /// The other image's id, which is also its name.
    pub other: String,
    /// Each snapshot's id in the source and in the destination, oldest first.
    pub snapshots: Vec<(u64, u64)>,
    /// The source's size in bytes.
    pub overlap: u64,
    pub flattens: bool,
    pub stage: MigrationStage,
}

impl MigrationRecord {
    pub fn decode(mut input: Bytes) -> Result<Self> {
        let mut input = input.take_versioned()?;
        let (is_source, pool, _namespace) = (input.get_u8() == 1, input.get_u64_le(), input.take_bytes()?);
        let (_name, other) = (input.take_bytes()?, input.take_string()?);
        let snapshots = input.take_list(|pair| Ok((pair.get_u64_le(), pair.get_u64_le())))?;
        let (overlap, flattens, _mirrored) = (input.get_u64_le(), input.get_u8() == 1, input.get_u8());
        Ok(Self { is_source, pool, other, snapshots, overlap, flattens, stage: MigrationStage::decode(input.get_u8()) })
    }

    pub fn encode(&self) -> Encoder {
        let other = Encoder::new().u8(if self.is_source { 1 } else { 2 }).u64(self.pool).bytes("");
        let fields = other.bytes(&self.other).bytes(&self.other);
        let fields = fields.list(&self.snapshots, |out, (theirs, ours)| out.u64(*theirs).u64(*ours));
        let fields = fields.u64(self.overlap).u8(self.flattens.into()).u8(0);
        // It has no progress to show, no mirror's mode, and is no import.
        fields.u8(self.stage as u8).bytes("").u8(0).bytes("").versioned(3)
    }
}
