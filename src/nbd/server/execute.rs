//! Runs one request on the disk.

use super::memory_limits::MemoryLimits;
use crate::disk::{Clear, Disk};
use crate::nbd::protocol::{Code, Command, Refusal, Reply, Request};
use crate::support::error::Kind;
use crate::support::limits::MIB;

/// A finished request: its cookie, the bytes that were set aside for it, and its reply.
pub(super) type Finished = (u64, u64, Reply);

/// The memory that a request needs while it runs.
pub(super) fn memory_needed(command: &Command, limits: MemoryLimits) -> u64 {
    let least = limits.private.min(limits.soft_total / 64);
    match command {
        Command::Read(range) => range.end - range.start,
        Command::Write(extent, _) => extent.data.len() as u64,
        // A prefetch reads a mebibyte at a time.
        Command::Prefetch(range) => (range.end - range.start).clamp(least, MIB),
        // These have no payload, but may keep many operations in flight below.
        Command::Clear(..) | Command::Status { .. } => least,
        Command::Flush => 0,
    }
}

pub(super) async fn execute(disk: &dyn Disk, request: Request, limits: MemoryLimits) -> Finished {
    let (cookie, bytes) =
        (request.cookie, request.command.as_ref().map_or(0, |command| memory_needed(command, limits)));
    let result = match request.command {
        Err(refusal) => Ok(Reply::Refused(refusal)),
        Ok(Command::Read(range)) => disk.read(range.clone()).await.map(|data| Reply::Data(range.start, data)),
        Ok(Command::Write(extent, durability)) => disk.write(vec![extent], durability).await.map(|()| Reply::Done),
        Ok(Command::Clear(range, how, durability)) => match disk.clear(range, how, durability).await {
            Err(error) if how == Clear::FastZero && error.kind() == Kind::Unsupported => {
                Ok(Reply::Refused(Refusal { code: Code::NotSupported, text: "zeros are no faster than a write here" }))
            }
            cleared => cleared.map(|()| Reply::Done),
        },
        Ok(Command::Flush) => disk.flush().await.map(|()| Reply::Done),
        Ok(Command::Prefetch(range)) => disk.prefetch(range).await.map(|()| Reply::Done),
        Ok(Command::Status { range, one }) => disk.allocation(range).await.map(|mut runs| {
            runs.truncate(if one { 1 } else { runs.len() });
            Reply::Status(runs)
        }),
    };
    (cookie, bytes, result.unwrap_or_else(|error| Reply::Refused(error.into())))
}
