//! Finds the commits that a crash has left in a migration's source. `rbd migration prepare` replays no journal, and the
//! copies see only the objects.

use tracing::warn;

use super::{CommitPlan, JournalReader};
use crate::rbd::format::{Features, HEAD, Header, MigrationPlan};
use crate::support::error::{Context, Error, Kind, Result};

/// Whether its last owner has answered flushes from the journal or from a log, and has not closed them.
async fn has_commits_to_replay(source: &Header) -> Result<bool> {
    if !source.mutable_metadata(HEAD).await?.features.has(Features::JOURNALING) {
        return Ok(false);
    }
    let mut reader = JournalReader::open(source).await?;
    let Some(first) = reader.header.tags().await?.pop().and_then(|newest| newest.source) else { return Ok(false) };
    Ok(source.log_marker().await?.is_some_and(|marker| marker.log == first.log) || reader.next().await?.is_some())
}

impl CommitPlan {
    /// Refuses the destination of a migration that would go on without them.
    pub async fn check_migration(&self, header: &Header, plan: &MigrationPlan) -> Result<()> {
        const REASON: &str = "the source of its migration has crashed, and has commits that the migration leaves out";
        let find = async {
            let (source, snapshot) = header.migration_source(plan).await?;
            Ok::<_, Error>(snapshot == HEAD && has_commits_to_replay(&source).await?)
        };
        // A source that cannot be opened at all is reported later. Its journal alone is no reason to refuse.
        match find.await.unless(Kind::NotFound).unless(Kind::Denied).unless(Kind::Unsupported)? {
            Some(Some(Some(true))) if self.options.may_discard => warn!("{REASON}; they are given up"),
            Some(Some(Some(true))) => {
                let error = Error::new(Kind::Invalid, format!("{REASON}; --discard-commits gives them up"));
                return Err(error.advise("to keep them, run `rbd migration abort`, and map the source once"));
            }
            _ => {}
        }
        Ok(())
    }
}
