//! The RBD format, spoken over plain librados: what each object is called, and what each method takes and gives.
//!
//! Nothing here decides when to change what. That is the `image` module's job.

mod catalog;
#[cfg(not(test))]
mod clock;
mod codec;
mod features;
mod format1;
mod header;
mod heir;
mod lease;
mod lock;
mod map;
mod metadata;
mod notify;
mod objects;
mod policy;
mod settings;

#[cfg(test)]
pub use crate::simulation::{now, time_asleep};
pub use catalog::{Catalog, NewImage};
#[cfg(not(test))]
pub use clock::{now, time_asleep};
#[cfg(test)]
pub use codec::Decode;
#[cfg(any(test, feature = "internals"))]
pub use codec::Encoder;
pub use features::Features;
#[cfg(feature = "internals")]
pub use format1::Format1;
pub use header::{HEAD, Header, ImmutableMetadata, MutableMetadata, ParentSpec};
pub use lease::{Lease, ends_waiting};
pub use lock::owner_of;
pub use map::{MapObject, ObjectState, States};
pub use notify::{Answer, Job, Message, Peer, Replies, RequestId};
pub use objects::DataObjects;
pub use settings::{Settings, SettingsSource};
