//! The RBD format: what each object is called, and what each class method takes and gives.
//!
//! A [`Catalog`] finds an image's [`Header`], through which its metadata, lock, notifications, snapshots, object map, journal and data are
//! reached. Each function is one step that librbd would take in the same way. Nothing here decides when to take it. This
//! folder may use `rados` and the lease, which holds back every change that needs one.

mod catalog;
mod children;
mod codec;
mod commit_log;
mod data;
mod features;
mod format1;
mod header;
mod image_meta;
mod image_name;
mod job;
mod journal;
mod journal_event;
mod lock;
mod lock_takeover;
mod metadata;
mod migration;
mod mirror;
mod notify;
mod object_map;
mod op_options;
mod parent_name;
mod settings;
mod snapshots;

pub use catalog::{Catalog, NewImage};
#[cfg(test)]
pub use codec::Decode;
#[cfg(any(test, feature = "internals"))]
pub use codec::Encoder;
pub use commit_log::{LogMarker, LogPosition};
pub use data::DataObjects;
pub use features::Features;
#[cfg(feature = "internals")]
pub use format1::Format1;
pub use header::{HEAD, Header};
pub use job::{Job, SnapshotFlags};
#[cfg(feature = "internals")]
pub use journal::JournalTag;
pub use journal::{EntryPosition, JournalClient, JournalHeader, JournalObjects, JournalShape};
pub use journal_event::{EntryId, JournalEvent, NextEntry, WRITE_OVERHEAD_BYTES, take_entry};
pub use lock::owner_of;
pub use metadata::{ImmutableMetadata, MutableMetadata, ParentSpec, check_size};
pub use migration::MigrationPlan;
#[cfg(feature = "internals")]
pub use migration::MigrationState;
pub use mirror::{MirrorRecord, MirrorState};
pub use notify::{ANSWER_TIME_MAX, Answer, Message, Peer, Replies, RequestId};
pub use object_map::{MapObject, ObjectState, States};
pub use parent_name::ParentInfo;
pub use settings::{Settings, SettingsSource};
pub use snapshots::{Protection, SnapshotKind, SnapshotName, SnapshotRecord};
