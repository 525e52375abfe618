//! The local commit log: a ring in a file, which holds the flushed changes that an image's journal does not have yet.
//!
//! A [`Record`]'s *position* is its place in the order of all changes. The [`LogWriter`] is given every record, and is
//! told which ones have become safe elsewhere. It writes the others only when a flush asks for that, so writes that
//! nobody flushes cost it nothing. After a crash, [`LogContent`] gives the records from any position on.
//!
//! This folder may use `disk` and `support`, and knows nothing of RBD. `docs/formats.md` describes the file.

mod format;
mod options;
mod reader;
mod storage;
#[cfg(test)]
mod tests;
mod writer;

pub use format::{LogHeader, Record};
pub use options::{CommitMode, CommitOptions, CommitStatus};
pub use reader::{LogContent, Unsent};
pub use storage::{LogFile, LogFiles, LogStorage, in_time};
pub use writer::{LogWriter, remove_log};
