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
mod directory;
mod disk;
mod layers;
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
    pub use crate::disk::{Clear, Disk, Durability, Event, EventSender, Extent, Geometry, Run, Sharing};
    pub use crate::layers::cache::{Cache, DirtyFileReader, Mode, Slots, Tuning};
    pub use crate::nbd::protocol::{Command, Decoder, Export, Frame, Handshake, Outcome, Query, Reply, Session};
    pub use crate::nbd::server::{Budget, negotiate, transmit};
    pub use crate::rbd::Layout;
    pub use crate::rbd::format::{Encoder, Format1, Message, MutableMetadata, ObjectState, Replies, States};
    pub use crate::support::error::Result;
    pub use crate::support::spec::{Spec, parse_size};
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    fn text_of(path: &Path) -> String {
        match fs::read_dir(path) {
            Ok(entries) => entries.map(|entry| text_of(&entry.unwrap().path())).collect(),
            Err(_) => fs::read_to_string(path).unwrap(),
        }
    }

    #[test]
    fn a_module_uses_only_those_below_it_in_the_manual() {
        let chart = include_str!("../docs/architecture.md").split("```").nth(1).unwrap();
        let order: Vec<_> = chart.lines().filter_map(|line| line.split_whitespace().next()).collect();
        for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).unwrap() {
            let path = entry.unwrap().path();
            let module = path.file_stem().unwrap().to_str().unwrap();
            if ["lib", "main", "simulation"].contains(&module) {
                continue;
            }
            let place =
                order.iter().position(|name| *name == module).unwrap_or_else(|| panic!("{module} is not listed"));
            let code = text_of(&path);
            for used in code
                .lines()
                .filter(|line| !line.trim().starts_with("//"))
                .flat_map(|line| line.split("crate::").skip(1))
            {
                let names = used.strip_prefix('{').map_or(vec![used], |list| list.split(", ").collect());
                for name in names.iter().filter_map(|path| path.split([':', ';', '}']).next()) {
                    assert!(!order[..place].contains(&name), "{module} reaches up to {name}");
                }
            }
        }
    }
}
