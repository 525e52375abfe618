//! A cluster in memory: the traits of `rados`, one OSD with its object classes, and the links between them.
//!
//! A client sends each operation through its `link` to the `osd`, on the world's clock and with the world's faults.
//! There is one pool. This folder knows nothing of the test that runs on it, and `conformance` holds it to librados.

mod client;
mod header;
mod journal_class;
mod link;
mod lock_class;
mod migration_record;
mod osd;
mod rbd_class;
mod watch;

pub use client::connect;
pub use header::{CLONE_CHILD, StoredHeader};
pub use journal_class::StoredJournal;
pub use link::Link;
pub use migration_record::{MigrationRecord, MigrationStage};
pub use osd::{Osd, OwnedOp};
pub use watch::Watches;
