//! Finds this host's mappings. Those of rbd-nbd have no state folder, so their command lines are read.

use std::ffi::OsString;

use super::args::state::StateArgs;
use super::normalize::Normalizer;
use crate::mapping::{Host, Invocation};
use crate::store::Store;
use crate::support::error::Result;
use crate::support::spec::Spec;

/// The mappings of this host. One whose command line names no pool is taken to be in `store`'s default pool.
pub fn host(state: &StateArgs, store: Store) -> Result<Host> {
    let normalizer = Normalizer::new();
    let reader = move |arguments: &[OsString]| {
        let line = normalizer.normalize(arguments.get(1..)?);
        let [command, spec] = &line.operands[..] else { return None };
        let attaches = match command.to_str()? {
            "map" => None,
            "attach" => Some(line.value("device")?.parse().ok()?),
            _ => return None,
        };
        let own = line.settings.iter().rfind(|(option, _)| option == "rbd_default_pool");
        let spec =
            Spec { snap_id: line.value("snap-id").and_then(|id| id.parse().ok()), ..spec.to_str()?.parse().ok()? };
        let spec = spec.in_pool(|| own.map_or_else(|| store.default_pool(), |(_, pool)| Ok(pool.clone())));
        Some(Invocation { spec: spec.ok()?, attaches })
    };
    Ok(Host { state: state.state_dir()?, reader: Box::new(reader) })
}
