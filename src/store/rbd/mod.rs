//! The RBD format, spoken over plain librados: what each object is called, and what each method takes and gives.
//!
//! Nothing here decides when to change what. That is the `image` module's job.

mod catalog;
mod codec;
mod features;
mod format1;
mod header;
mod heir;
mod lock;
mod map;
mod metadata;
mod notify;
mod objects;
mod settings;
mod stall;

pub use catalog::{Catalog, NewImage};
#[cfg(test)]
pub use codec::Decode;
#[cfg(any(test, feature = "internals"))]
pub use codec::Encoder;
pub use features::Features;
pub use header::{HEAD, Header, ParentSpec, Revision, Shape};
pub use lock::owner_of;
pub use map::{MapObject, ObjectState, States};
pub use notify::{Answer, Job, Message, Peer, RequestId};
pub use objects::DataObjects;
pub use settings::{Settings, SettingsSource};
#[cfg(feature = "internals")]
pub use {format1::Format1, notify::Replies};
