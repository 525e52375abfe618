//! All of RBD: its format, its I/O, its lock and its jobs, spoken over plain RADOS. librbd is not linked.
//!
//! `open` gives an [`Image`], which is a [`Disk`](crate::disk::Disk), and starts the task that coordinates it with its
//! other clients. Each part uses only those below it:
//!
//! ```text
//! open, remove, inspect   what `store` calls
//! coordinator             the task that follows the header, the lock and the peers
//! jobs                    create, remove, and what the lock's owner does for peers: resize, snapshots, flatten and more
//! lock                    the watch, the lock's state machine, takeover
//! io                      striping, the object map, parents
//! journal                 appending to a journal, reading it, committing and trimming
//! format                  object names, encodings, class calls
//! lease                   whether a change may be sent now
//! ```
//!
//! This folder may use `commit_log`, `rados`, `disk` and `support`. Only `store`, `stack` and the simulation may use it.

mod coordinator;
pub mod format;
mod inspect;
mod io;
mod jobs;
mod journal;
mod lease;
mod lock;
mod open;
mod remove;

pub use coordinator::Access;
pub use inspect::{Usage, usage};
pub use io::{Image, Layout, Unshared, open_unwatched};
pub use jobs::{CreateOptions, create, create_like};
#[cfg(test)]
pub use journal::JournalReader;
pub use open::{Opened, find, open};
pub use remove::{TrashPolicy, remove};

/// How long to wait before a step that has failed is tried again.
const RETRY_AFTER: std::time::Duration = std::time::Duration::from_secs(1);
