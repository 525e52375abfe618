//! Answers BLOCK_STATUS for each context that the client has selected.

use std::ops::Range;

use crate::disk::{Disk, Run};
use crate::nbd::protocol::{MetaContext, Reply, Session};
use crate::support::error::Result;
use crate::support::limits::{MIB, STATUS_RUNS_MAX};

/// How far the search for a single run looks at first, and by how much that grows.
const FIRST_STEP_BYTES: u64 = 4 * MIB;
const STEP_GROWTH: u64 = 4;

/// With `one`, only the first run is wanted.
pub(super) async fn block_status(disk: &dyn Disk, range: Range<u64>, one: bool, session: Session) -> Result<Reply> {
    let mut contexts = Vec::new();
    for (context, is_selected) in
        [(MetaContext::Changes, session.changes), (MetaContext::Allocation, session.allocation)]
    {
        let query = async |range: Range<u64>| match context {
            MetaContext::Allocation => disk.allocation(range).await,
            MetaContext::Changes => Ok(disk.changes(range).await?.runs()),
        };
        if is_selected {
            let mut runs = if one { vec![first_run(&range, query).await?] } else { query(range.clone()).await? };
            runs.truncate(STATUS_RUNS_MAX);
            contexts.push((context, runs));
        }
    }
    Ok(Reply::Status(contexts))
}

/// QEMU asks about gibibytes for each run, and the store would be asked about many objects in vain.
async fn first_run(range: &Range<u64>, query: impl AsyncFn(Range<u64>) -> Result<Vec<Run>>) -> Result<Run> {
    let (mut runs, mut step) = (Vec::new(), FIRST_STEP_BYTES);
    loop {
        let start = range.start + Run::total_length(&runs);
        let end = range.end.min(start.saturating_add(step));
        query(start..end).await?.into_iter().for_each(|run| run.append_to(&mut runs));
        match runs[..] {
            [only] if range.start + only.length == end && end < range.end => step = step.saturating_mul(STEP_GROWTH),
            _ => return Ok(runs[0]),
        }
    }
}
