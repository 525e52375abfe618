//! Maps Ceph RBD images to `/dev/nbdN`, or serves them over NBD, through a write-back cache.
//!
//! The product is the `nbd` command, which is [`main`]. As a library, the crate can [`serve`] a [`Disk`] of your own
//! through the same cache and server. `docs/architecture.md` explains the modules.
//!
//! This is `examples/memory.rs`:
//!
//! ```no_run
#![doc = include_str!("../examples/memory.rs")]
//! ```

mod bench;
mod cli;
mod commit_log;
mod directory;
mod disk;
mod layers;
#[cfg(test)]
mod layout_tests;
mod mapping;
mod nbd;
mod rados;
mod rbd;
#[cfg(test)]
mod simulation;
mod stack;
mod store;
mod support;
mod volume;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use cli::main;
pub use disk::{Clear, Disk, Durability, Extent, Geometry, Run};
pub use stack::serve;
pub use support::error::{Error, Kind, Result};

/// What this project's benchmarks and fuzz targets reach into. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::bench::{Client, Requester, pair, serve};
    pub use crate::commit_log::{LogContent, LogFile, LogHeader, LogWriter, Record};
    pub use crate::disk::{Clear, Disk, Durability, Event, EventSender, Extent, Geometry, Run, Sharing};
    pub use crate::layers::cache::{Cache, DirtyFileReader, Mode, SlotIndex, Slots, Tuning};
    pub use crate::nbd::protocol::{
        Command, Decoder, Export, Frame, Handshake, Offer, Outcome, Query, Reply, ReplyTo, Session,
    };
    pub use crate::nbd::server::{Budget, ServedDisk, Service, transmit};
    pub use crate::rbd::Layout;
    pub use crate::rbd::format::{
        Answer, Encoder, EntryId, Features, Format1, Job, JournalClient, JournalEvent, JournalTag, Message,
        MigrationState, MutableMetadata, NextEntry, ObjectState, Replies, RequestId, SnapshotFlags, SnapshotKind,
        SnapshotName, SnapshotRecord, States, take_entry,
    };
    pub use crate::support::error::Result;
    pub use crate::support::spec::{Spec, parse_size};
}
