//! Finds the mappings and exports that are meant, and takes a sample of each.

use std::thread;

use crate::cli::state::StateArgs;
use crate::cli::values::device_named;
use crate::layers::stats::{Exports, Sample};
use crate::mapping::{Host, Restarts};
use crate::nbd::kernel::Device;
use crate::store::Store;
use crate::support::error::{Result, bail};
use crate::support::spec::Spec;

/// One mapping or export at one time.
pub struct Sighting {
    pub device: Option<Device>,
    pub sample: Sample,
    pub restarts: Restarts,
}

enum Wanted {
    All,
    Device(Device),
    Image(String),
}

pub struct Survey {
    host: Host,
    exports: Exports,
    wanted: Wanted,
}

impl Survey {
    pub fn new(store: Store, state: StateArgs, target: Option<&str>) -> Result<Self> {
        let wanted = match target {
            None => Wanted::All,
            Some(path) if path.starts_with("/dev/") => Wanted::Device(device_named(path)?),
            Some(spec) => Wanted::Image(spec.parse::<Spec>()?.in_pool(|| store.default_pool())?.to_string()),
        };
        Ok(Self { exports: state.exports()?, host: state.host(store)?, wanted })
    }

    /// Says what is left out, and fails if that is all there is, or if what was named is not found.
    pub fn first(&self, note: &dyn Fn(&str)) -> Result<Vec<Sighting>> {
        let (found, left_out) = self.look()?;
        let name = match &self.wanted {
            _ if found.is_empty() && !left_out.is_empty() => bail!(NotFound, "{}", left_out.join("; ")),
            Wanted::Device(device) if found.is_empty() => device.to_string(),
            Wanted::Image(image) if found.is_empty() => image.clone(),
            _ => {
                left_out.iter().for_each(|reason| note(reason));
                return Ok(found);
            }
        };
        bail!(NotFound, "{name} is neither mapped nor served by nbd; `nbd stats` alone shows all that are")
    }

    pub fn again(&self) -> Result<Vec<Sighting>> {
        Ok(self.look()?.0)
    }

    fn wants(&self, device: Option<Device>, image: &str) -> bool {
        match &self.wanted {
            Wanted::All => true,
            Wanted::Device(wanted) => device == Some(*wanted),
            Wanted::Image(wanted) => image == wanted,
        }
    }

    /// Also gives why any could not be seen.
    fn look(&self) -> Result<(Vec<Sighting>, Vec<String>)> {
        let (mut mappings, exports) = (self.host.mappings()?, &self.exports);
        mappings.retain(|it| {
            it.subject.as_ref().is_some_and(|subject| self.wants(Some(it.device), &subject.spec.to_string()))
        });
        let names = if let Wanted::Device(_) = self.wanted { Vec::new() } else { exports.names()? };
        // Each server that is stopped takes a timeout.
        let results: Vec<Result<Option<Sighting>>> = thread::scope(|scope| {
            let devices = mappings.iter().map(|mapping| {
                scope.spawn(|| match mapping.health() {
                    Some((sample, restarts)) => Ok(Some(Sighting { device: Some(mapping.device), sample, restarts })),
                    None => bail!(
                        NotFound,
                        "{} is rbd-nbd's, or its state is out of reach: run this as root, with the mapping's NBD_STATE_DIR",
                        mapping.device
                    ),
                })
            });
            let sighting = |sample| Sighting { device: None, sample, restarts: Restarts::default() };
            let served = names.iter().map(|name| scope.spawn(move || Ok(exports.sample(name)?.map(sighting))));
            let asking: Vec<_> = devices.chain(served).collect();
            asking.into_iter().map(|asked| asked.join().expect("a panic ends the process")).collect()
        });
        let left_out = results.iter().filter_map(|result| Some(result.as_ref().err()?.to_string())).collect();
        let mut found: Vec<Sighting> = results.into_iter().flatten().flatten().collect();
        found.retain(|it| self.wants(it.device, &it.sample.image));
        found.sort_by_key(|it| {
            (it.device.is_none(), it.device, it.sample.server == 0, it.sample.image.clone(), it.sample.address.clone())
        });
        Ok((found, left_out))
    }
}
