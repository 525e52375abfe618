//! `nbd bench`: runs one pattern of requests through each layer in turn, so that the cost of each can be seen.
//!
//! `workload` makes and times the requests. They enter inside this process (`layers`), through the NBD server
//! (`socket`) or through the kernel (`device`), and each such entry point is a [`Path`]. Writes go to a scratch image
//! unless the user asks to overwrite. This folder may use `mapping` and everything below it. It prints nothing, and
//! reports through an [`Observer`].

mod device;
mod layers;
mod socket;
mod workload;

use std::time::Duration;

use serde::Serialize;

pub use workload::{Measurement, Observer, Pattern};
#[cfg(feature = "internals")]
pub use {
    socket::{Client, pair, serve},
    workload::Requester,
};

use self::workload::Workload;
use crate::mapping::{self, Host, MapRequest, Mapping, Target};
use crate::nbd::kernel;
use crate::stack::{Config, event_loop};
use crate::store::{self, FoundImage};
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MIB;
use crate::support::log;
use crate::support::spec::{Spec, human_size};

const DEFAULT_AREA_BYTES: u64 = 1024 * MIB;
const UNMAP_TIME_MAX: Duration = Duration::from_secs(60);

/// Where requests enter. Each path includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Path {
    /// The objects alone
    Store,
    /// With striping, parents and, for writes, the lock and the object map
    Image,
    /// With the cache
    Cache,
    /// As an NBD client on a Unix socket
    Socket,
    /// With direct I/O on /dev/nbdN
    Device,
}

impl Path {
    /// The path's name, as the user writes it.
    pub fn name(self) -> &'static str {
        ["store", "image", "cache", "socket", "device"][self as usize]
    }
}

/// What to measure.
pub struct BenchPlan {
    /// The user's image, and the cache to put over it.
    pub config: Config,
    /// The requests to make.
    pub pattern: Pattern,
    /// How many bytes at the start of the image to use, if the user has given that.
    pub area: Option<u64>,
    /// The paths to measure. An empty list means all that apply.
    pub paths: Vec<Path>,
    /// Whether to use a scratch image like the user's, rather than that one.
    pub scratch: bool,
}

impl BenchPlan {
    fn overwrites(&self) -> bool {
        self.pattern.writes() && !self.scratch
    }
}

/// The results of a run.
pub struct BenchReport {
    /// How many bytes the requests fell in.
    pub area: u64,
    /// The measurements, from the lowest layer up.
    pub paths: Vec<(Path, Measurement)>,
}

/// Measures each path with a cold cache.
pub fn run(plan: &BenchPlan, host: &Host, observer: &Observer) -> Result<BenchReport> {
    let Config { store, spec, .. } = &plan.config;
    let image = event_loop(FoundImage::of(store, spec))?;
    let size = image.size;
    let area = plan.area.unwrap_or(size.min(DEFAULT_AREA_BYTES));
    if area > size {
        bail!(Invalid, "--size is {}, and {spec} has only {}", human_size(area), human_size(size));
    }
    if area < plan.pattern.block_size {
        bail!(Invalid, "{} hold no block of {}", human_size(area), human_size(plan.pattern.block_size));
    }
    let mut mappings = host.mappings()?;
    mappings.retain(|mapping| mapping.subject.iter().any(|it| it.identity.as_ref() == Some(&image.identity)));
    if plan.overwrites() {
        check_idle(spec, &image, &mappings)?;
    }

    let mapping = mappings.into_iter().find(|mapping| mapping.server().is_some() && is_plain(mapping));
    let paths = choose_paths(plan, mapping.as_ref(), observer)?;
    let run = BenchRunner { plan, paths, area, host, observer };
    let paths = if plan.scratch { run.on_scratch() } else { run.measure_all(&plan.config, mapping.as_ref()) }?;
    Ok(BenchReport { area, paths })
}

fn is_plain(mapping: &Mapping) -> bool {
    mapping.subject.iter().all(|it| it.key_fingerprint.is_none())
}

/// Checks that the image may be overwritten: only our own `mappings` have it open, and they are served and unused.
fn check_idle(spec: &Spec, image: &FoundImage, mappings: &[Mapping]) -> Result<()> {
    if let Some(mapping) = mappings.iter().find(|mapping| mapping.device.is_claimed() || mapping.server().is_none()) {
        bail!(Busy, "{spec} is mounted, or waits for `attach`, on {}, so it is not overwritten", mapping.device);
    }
    if !mappings.iter().all(is_plain) {
        bail!(Busy, "{spec} is mapped decrypted, and its LUKS header is not overwritten");
    }
    if event_loop(image.watchers())?.len() > mappings.len() {
        bail!(Busy, "another client has {spec} open, so it is not overwritten; see `rbd status`");
    }
    Ok(())
}

fn choose_paths(plan: &BenchPlan, mapping: Option<&Mapping>, observer: &Observer) -> Result<Vec<Path>> {
    let (spec, overwrites) = (&plan.config.spec, plan.overwrites());
    // Below the cache nothing holds writes back for a snapshot, and the store path bypasses the object map.
    let lowest = if overwrites { Path::Cache } else { Path::Store };
    let mut paths = plan.paths.clone();
    if paths.is_empty() && mapping.is_some() && !plan.scratch && plan.config.store.directory().is_some() {
        (observer.note)("measuring only the device, whose server has the directory store's image to itself");
        paths.push(Path::Device);
    } else if paths.is_empty() {
        paths = [Path::Store, Path::Image, Path::Cache, Path::Socket].into();
        paths.retain(|path| *path >= lowest);
        paths.extend(mapping.map(|_| Path::Device));
        if overwrites {
            (observer.note)("leaving out the store and image paths, which write only to a scratch image");
        }
    }
    paths.sort();
    paths.dedup();
    if paths[0] < lowest {
        bail!(Unsupported, "the {} path writes only to a scratch image; leave out --overwrite", paths[0].name());
    }
    match (paths.contains(&Path::Device), mapping) {
        (true, None) if !plan.scratch => {
            bail!(NotFound, "{spec} is not mapped, or is decrypted; map it plain, or give --scratch")
        }
        (true, _) => kernel::require_privilege().context(|| "cannot measure the device path (see --paths)")?,
        (false, _) => {}
    }
    Ok(paths)
}

struct BenchRunner<'a> {
    plan: &'a BenchPlan,
    paths: Vec<Path>,
    area: u64,
    host: &'a Host,
    observer: &'a Observer<'a>,
}

impl BenchRunner<'_> {
    fn on_scratch(&self) -> Result<Vec<(Path, Measurement)>> {
        let Config { store, spec: model, .. } = &self.plan.config;
        let image = format!("nbd-bench-{:08x}", fastrand::u32(..));
        let spec = Spec { image, snap: String::new(), snap_id: None, ..model.clone() };
        event_loop(store::create_like(store, model, &spec, self.area))?;
        (self.observer.note)(&format!("using the scratch image {spec}, of {}", human_size(self.area)));
        let config = Config { spec, read_only: false, ..self.plan.config.clone() };
        // Filling it first means that every path finds objects that exist and are in the object map.
        let filled = layers::measure(Path::Image, &config, &Workload::filling(self.area, self.observer));
        let measured = filled.and_then(|_| self.measure_all(&config, None));
        let removed = event_loop(store::remove_own(store, &config.spec));
        removed.unwrap_or_else(|error| (self.observer.note)(&format!("{error}; remove it with `nbd rm`")));
        measured
    }

    fn measure_all(&self, config: &Config, mapping: Option<&Mapping>) -> Result<Vec<(Path, Measurement)>> {
        let measure = |path: Path| {
            let workload = Workload::timed(path.name(), self.plan.pattern, self.area, self.observer);
            let measured = match (path, mapping) {
                (Path::Device, Some(mapping)) => {
                    (self.observer.note)(&format!(
                        "{} is measured with the cache that it has, warm or not",
                        mapping.device
                    ));
                    device::measure(mapping, &workload)
                }
                (Path::Device, None) => self.measure_mapped(config, &workload),
                _ => layers::measure(path, config, &workload),
            };
            Ok((path, measured.context(|| format!("the {} path", path.name()))?))
        };
        self.paths.iter().copied().map(measure).collect()
    }

    /// Maps the scratch image, measures its device, and unmaps it.
    fn measure_mapped(&self, config: &Config, workload: &Workload) -> Result<Measurement> {
        let request =
            MapRequest::with_defaults(config.clone(), None, self.host.state.clone(), log::Destination::System);
        let target = Target::Device(mapping::map_on_behalf(request)?);
        let measured = self.host.find(&target).and_then(|mapping| device::measure(&mapping, workload));
        mapping::unmap(self.host, &target, true, UNMAP_TIME_MAX).and(measured)
    }
}
