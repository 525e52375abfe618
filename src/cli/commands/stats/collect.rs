//! Finds the mappings and exports that the user has asked about, and takes a sample of each.

use std::io;
use std::thread::{self, Builder};

use crate::cli::args::state::StateArgs;
use crate::cli::args::values::device_named;
use crate::cli::host::host;
use crate::layers::stats::Exports;
use crate::mapping::{Health, Host, Mapping};
use crate::nbd::kernel::{Device, unused_devices};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::spec::Spec;

/// One mapping or export at one time.
pub struct ServerSample {
    pub device: Option<Device>,
    pub health: Health,
    /// Whether anything has the device mounted or open.
    pub is_in_use: Option<bool>,
}

enum Filter {
    All,
    Device(Device),
    Image(String),
}

pub struct Collector {
    host: Host,
    exports: Exports,
    filter: Filter,
}

impl Collector {
    pub fn new(store: Store, state: StateArgs, target: Option<&str>) -> Result<Self> {
        let filter = match target {
            None => Filter::All,
            Some(path) if path.starts_with("/dev/") => Filter::Device(device_named(path)?),
            Some(spec) => Filter::Image(spec.parse::<Spec>()?.in_pool(|| store.default_pool())?.to_string()),
        };
        Ok(Self { exports: state.exports()?, host: host(&state, store)?, filter })
    }

    /// Takes the first samples, and tells `note` of each server that cannot be sampled. It fails if that is true of
    /// all, or if the named device or image is not found.
    pub fn first(&self, note: &dyn Fn(&str)) -> Result<Vec<ServerSample>> {
        let (found, skipped) = self.collect()?;
        let name = match &self.filter {
            _ if found.is_empty() && !skipped.is_empty() => bail!(NotFound, "{}", skipped.join("; ")),
            Filter::Device(device) if found.is_empty() => device.to_string(),
            Filter::Image(image) if found.is_empty() => image.clone(),
            _ => {
                skipped.iter().for_each(|reason| note(reason));
                return Ok(found);
            }
        };
        bail!(NotFound, "{name} is neither mapped nor served by nbd; `nbd stats` alone shows all that are")
    }

    pub fn next(&self) -> Result<Vec<ServerSample>> {
        Ok(self.collect()?.0)
    }

    fn matches(&self, device: Option<Device>, image: &str) -> bool {
        match &self.filter {
            Filter::All => true,
            Filter::Device(wanted) => device == Some(*wanted),
            Filter::Image(wanted) => image == wanted,
        }
    }

    /// Returns the samples, and a reason for each server that could not be sampled.
    fn collect(&self) -> Result<(Vec<ServerSample>, Vec<String>)> {
        let (mut mappings, exports) = (self.host.mappings()?, &self.exports);
        mappings.retain(|it| {
            it.subject.as_ref().is_some_and(|subject| self.matches(Some(it.device), &subject.spec.to_string()))
        });
        let names = if let Filter::Device(_) = self.filter { Vec::new() } else { exports.names()? };
        let unused = unused_devices(&mappings.iter().map(|it| (it.device, it.server())).collect::<Vec<_>>());
        let of_mapping = |mapping: &Mapping| match mapping.health() {
            Some(health) => {
                let is_in_use = Some(!unused.contains(&mapping.device));
                Ok(Some(ServerSample { device: Some(mapping.device), health, is_in_use }))
            }
            None => bail!(
                NotFound,
                "{} is rbd-nbd's, or its state is out of reach: run this as root, with the mapping's NBD_STATE_DIR",
                mapping.device
            ),
        };
        let of_export =
            |sample| ServerSample { device: None, health: Health { sample, ..Health::default() }, is_in_use: None };
        // The servers are asked in parallel, since each one that is stopped costs a timeout.
        let results = thread::scope(|scope| -> Result<Vec<Result<Option<ServerSample>>>> {
            let devices = mappings.iter().map(|mapping| Builder::new().spawn_scoped(scope, || of_mapping(mapping)));
            let ask = |name| Builder::new().spawn_scoped(scope, move || Ok(exports.sample(name)?.map(of_export)));
            // At a pod's limit of processes, `spawn` would panic, and so end the daemon.
            let threads: io::Result<Vec<_>> = devices.chain(names.iter().map(String::as_str).map(ask)).collect();
            let threads = threads.context(|| "cannot start a thread")?.into_iter();
            Ok(threads.map(|handle| handle.join().expect("a panic ends the process")).collect())
        })?;
        let skipped = results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())).collect();
        let mut found: Vec<ServerSample> = results.into_iter().flatten().flatten().collect();
        found.retain(|it| self.matches(it.device, &it.health.sample.image));
        found.sort_by_key(|ServerSample { device, health: Health { sample, .. }, .. }| {
            (device.is_none(), *device, sample.server == 0, sample.image.clone(), sample.address.clone())
        });
        Ok((found, skipped))
    }
}
