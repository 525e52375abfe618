//! Runs one request on the disk.

use std::ops::Range;

use super::block_status::block_status;
use super::memory_limits::MemoryLimits;
use crate::disk::{Clear, Disk, Durability, split};
use crate::nbd::protocol::{Code, Command, Refusal, Reply, ReplyTo, Request, Session};
use crate::support::error::{Kind, Result};
use crate::support::limits::MIB;

const CLEAR_BYTES_MAX: u64 = 4096 * MIB;

/// A finished request: what its reply repeats, the bytes that were set aside for it, and its reply.
pub(super) type Finished = (ReplyTo, u64, Reply);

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

pub(super) async fn execute(disk: &dyn Disk, request: Request, session: Session, limits: MemoryLimits) -> Finished {
    let Request { reply_to, may_fragment, command } = request;
    let bytes = command.as_ref().map_or(0, |command| memory_needed(command, limits));
    let result = match command {
        Err(refusal) => Ok(Reply::Refused(refusal)),
        Ok(Command::Read(range)) => disk.read(range.clone()).await.map(|data| match may_fragment {
            true => Reply::Chunks { offset: range.start, data, is_last: true },
            false => Reply::Data { offset: range.start, data, rest: 0 },
        }),
        Ok(Command::Write(extent, durability)) => disk.write(vec![extent], durability).await.map(|()| Reply::Done),
        Ok(Command::Clear(range, how, durability)) => match clear(disk, range, how, durability).await {
            Err(error) if how == Clear::FastZero && error.kind() == Kind::Unsupported => {
                Ok(Reply::Refused(Refusal { code: Code::NotSupported, text: "zeros are no faster than a write here" }))
            }
            cleared => cleared.map(|()| Reply::Done),
        },
        Ok(Command::Flush) => disk.flush().await.map(|()| Reply::Done),
        Ok(Command::Prefetch(range)) => disk.prefetch(range).await.map(|()| Reply::Done),
        // Its state is large, and other requests do not need it.
        Ok(Command::Status { range, one }) => Box::pin(block_status(disk, range, one, session)).await,
    };
    (reply_to, bytes, result.unwrap_or_else(|error| Reply::Refused(error.into())))
}

/// A snapshot or a hand-over of the lock waits for a clear, so those that only extended headers allow go in steps.
async fn clear(disk: &dyn Disk, range: Range<u64>, how: Clear, durability: Durability) -> Result<()> {
    let step = if range.end - range.start > CLEAR_BYTES_MAX { CLEAR_BYTES_MAX } else { u64::MAX };
    for (_, part) in split(&range, step) {
        disk.clear(part, how, durability).await?;
    }
    Ok(())
}
