//! Operations on a whole image: creating and removing it, and every [`Job`] that peers ask of the lock's owner.
//!
//! A job runs beside the writes. It blocks them below the cache while it changes the header, and a long one holds only
//! the objects that it is working on. Its steps are in an order from which stock Ceph can go on if we die, and each may
//! be taken twice, as it is when a journal is replayed. This folder may use `lock`, `io`, `journal` and `format`.

mod context;
mod create;
mod features;
mod flatten;
mod migrate;
mod parent_snapshot;
mod rebuild_map;
mod record;
mod remove;
mod replay;
mod resize;
mod snapshot_create;
mod snapshot_edit;
mod snapshot_remove;
mod sparsify;

pub use context::{DeviceResized, Hold, JobContext, JobHost, JobQueues};
pub use create::{CreateOptions, create, create_like};
pub use remove::{check_removable, remove_data};
pub use replay::replay_journal;

use super::format::Job;
use crate::support::error::{Result, bail};

impl JobContext {
    /// Does a job, after those that it conflicts with. `ERESTART` means that it must be asked for again.
    pub async fn run(&self, job: &Job) -> Result<()> {
        let is_long = matches!(job, Job::Flatten | Job::Sparsify(_) | Job::RebuildMap | Job::Migrate);
        // A long job relies on the features staying as they are.
        let _long = match is_long || matches!(job, Job::SetFeatures { .. }) {
            true => Some(self.queues.long.lock().await),
            false => None,
        };
        self.header().check_op_features().await?;
        match job {
            Job::Flatten => self.flatten().await,
            Job::Sparsify(run_bytes) => self.sparsify(*run_bytes).await,
            Job::RebuildMap => self.rebuild_map().await,
            Job::Migrate => self.migrate().await,
            _ => self.with_header(self.change_header(job)).await,
        }
    }

    async fn change_header(&self, job: &Job) -> Result<()> {
        let header = self.header();
        match job {
            Job::Resize { size, may_shrink } => self.resize(*size, *may_shrink).await,
            Job::CreateSnapshot(name, flags) => self.create_snapshot(name, *flags).await,
            Job::RemoveSnapshot(name) => self.remove_snapshot(name).await,
            Job::RenameSnapshot { id, name, .. } => self.rename_snapshot(*id, name).await,
            Job::Protect(name) => self.protect(name).await,
            Job::Unprotect(name) => self.unprotect(name).await,
            Job::RollBack(name) => self.roll_back(name).await,
            Job::SetFeatures { features, enable } => self.set_features(*features, *enable).await,
            Job::LimitSnapshots(count) => self.recorded(job, async || header.set_snapshot_limit(*count).await).await,
            Job::SetMetadata(key, value) => {
                self.recorded(job, async || header.update_metadata(key, value.as_deref()).await).await
            }
            Job::Rename(new) => {
                let old = header.name().await?;
                if old == new {
                    bail!(Exists, "the image has that name already");
                }
                header.check_name_free(new).await?;
                self.recorded(job, async || header.rename(&old, new).await).await
            }
            Job::Flatten | Job::Sparsify(_) | Job::RebuildMap | Job::Migrate => unreachable!("it is a long job"),
        }
    }
}
