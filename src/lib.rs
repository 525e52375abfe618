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
mod cache;
mod cli;
mod crypt;
mod disk;
mod embed;
mod error;
mod image;
mod kernel;
mod limits;
mod log;
mod mapping;
mod meter;
mod protocol;
mod qos;
mod server;
#[cfg(test)]
mod simulation;
mod spec;
mod stack;
mod stats;
mod store;
mod turns;
mod volume;

pub use async_trait::async_trait;
pub use bytes::Bytes;
pub use cli::main;
pub use disk::{Clear, Disk, Durability, Extent, Geometry, Run};
pub use embed::serve;
pub use error::{Error, Kind, Result};

/// What this project's benchmarks and fuzz targets reach into. It may change in any release.
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals {
    pub use crate::bench::{Client, Entrance, pair, serve};
    pub use crate::cache::{Cache, Leftovers, Mode, Slots, Tuning};
    pub use crate::disk::{Clear, Disk, Durability, Event, Extent, Geometry, Run, Sharing, Upstream};
    pub use crate::error::Result;
    pub use crate::image::Layout;
    pub use crate::protocol::{Command, Decoder, Export, Frame, Handshake, Outcome, Query, Reply, Session};
    pub use crate::server::{Budget, negotiate, transmit};
    pub use crate::spec::{Spec, parse_size};
    pub use crate::store::rbd::{Encoder, Format1, Message, ObjectState, Replies, Revision, States};
}
