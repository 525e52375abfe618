//! *Attach*: a block device for the image, by krbd or by us.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Node;
use super::krbd::Krbd;
use crate::error::{Context, Result, bail};
use crate::image::{Identity, Sighting};
use crate::kernel::{self, Device, Timeouts};
use crate::log;
use crate::mapping::{self, Place, Request, Target};
use crate::spec::Spec;
use crate::stack::{Config, event_loop};

/// The in-tree plugin's backoff: ten looks, with pauses that start at a second and grow by this factor.
const LOOKS: i32 = 10;
const PAUSE_FACTOR: f64 = 1.4;

/// What maps an image.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Driver {
    /// The kernel's rbd driver if it can, and otherwise nbd
    Auto,
    /// The kernel's rbd driver
    Krbd,
    /// This program
    Nbd,
}

/// How to map an image that is not mapped yet.
pub struct Attach {
    /// By what.
    pub driver: Driver,
    /// The image, and its cache if we map it.
    pub config: Config,
    /// Where we log if we map it.
    pub log: log::Target,
}

/// One mapping of either kind.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Attachment {
    Krbd(Krbd),
    Nbd { device: Device, pid: Option<u32> },
}

/// Whether we map the image. `try_krbd` runs unless we were asked for, and its failure is final only if krbd was.
fn use_nbd_driver(driver: Driver, try_krbd: impl FnOnce() -> Result<()>, note: &dyn Fn(&str)) -> Result<bool> {
    match driver {
        Driver::Nbd => Ok(true),
        Driver::Krbd => try_krbd().map(|()| false).context(|| "krbd cannot map the image (--driver nbd may)"),
        // The image and the key are known to be good, so the kernel lacks the module or one of the image's features.
        Driver::Auto => {
            Ok(try_krbd().inspect_err(|error| note(&format!("using nbd, since krbd cannot: {error}"))).is_err())
        }
    }
}

impl Attachment {
    fn of(device: Device) -> Self {
        Self::Nbd { device, pid: device.pid() }
    }

    /// The mappings that this node has of the image.
    pub fn find(node: &Node, spec: &Spec, identity: &Identity) -> Result<Vec<Self>> {
        let mut found: Vec<Self> = Krbd::find(spec, identity)?.into_iter().map(Self::Krbd).collect();
        for mapping in node.host.mappings()? {
            let Some(subject) = &mapping.subject else { continue };
            if subject.identity.as_ref().map_or(subject.spec == *spec, |its| its == identity) {
                if mapping.server().is_none() {
                    bail!(Busy, "{spec} is on {}, which has no server; attach or unmap that first", mapping.device);
                }
                found.push(Self::of(mapping.device));
            }
        }
        Ok(found)
    }

    pub fn create(node: &Node, how: &Attach) -> Result<Self> {
        let (Attach { config, log, .. }, mut krbd) = (how, None);
        let driver =
            if how.driver == Driver::Auto && config.store.directory().is_some() { Driver::Nbd } else { how.driver };
        let try_krbd = || Krbd::map(&config.store, &config.spec, config.read_only).map(|mapped| krbd = Some(mapped));
        if let (false, Some(krbd)) = (use_nbd_driver(driver, try_krbd, node.note)?, krbd) {
            return Ok(Self::Krbd(krbd));
        }
        kernel::require_driver(None, None)?;
        let request = Request {
            config: config.clone(),
            place: Place::New(None),
            cookie: None,
            timeouts: Timeouts::default(),
            trim: true,
            hook: None,
            state: node.host.state.clone(),
            state_is_fleeting: false,
            log: log.clone(),
        };
        mapping::map(&request, &["nbd".into(), "map".into(), config.spec.to_string().into()]).map(Self::of)
    }

    pub fn path(&self) -> PathBuf {
        match self {
            Self::Krbd(krbd) => krbd.path(),
            Self::Nbd { device, .. } => device.path(),
        }
    }

    pub fn is_read_only(&self) -> bool {
        let flag = PathBuf::from("/sys/block").join(self.path().file_name().unwrap_or_default()).join("ro");
        fs::read(flag).is_ok_and(|flag| flag.starts_with(b"1"))
    }

    /// Whether its device is still this mapping's.
    pub fn is_mapped(&self) -> bool {
        match self {
            Self::Krbd(krbd) => krbd.is_mapped(),
            Self::Nbd { device, pid } => pid.is_some() && device.pid() == *pid,
        }
    }

    pub fn unmap(&self, node: &Node) -> Result<()> {
        match self {
            Self::Krbd(krbd) => krbd.unmap(),
            Self::Nbd { device, .. } => {
                mapping::unmap(&node.host, &Target::Device(*device), false, node.drain_time).map(drop)
            }
        }
    }
}

/// The pauses between the looks at an image's watchers.
pub(super) fn backoff() -> impl Iterator<Item = Duration> {
    (0..LOOKS - 1).map(|look| Duration::from_secs_f64(PAUSE_FACTOR.powi(look)))
}

/// Waits until the image has no more watchers than this node's `own`. They are all that keeps two nodes apart.
pub(super) fn wait_until_unused(
    node: &Node,
    spec: &Spec,
    image: &Sighting,
    own: usize,
    pauses: impl IntoIterator<Item = Duration>,
) -> Result<()> {
    let mut pauses = pauses.into_iter().enumerate();
    loop {
        let watchers = event_loop(image.watchers())?;
        if watchers.len() <= own {
            return Ok(());
        }
        let watchers = watchers.iter().map(|id| format!("client.{id}")).collect::<Vec<_>>().join(", ");
        let Some((round, pause)) = pauses.next() else {
            bail!(Busy, "rbd image {spec} is still being used; `rbd status` tells where its watchers are ({watchers})")
        };
        if round == 0 {
            (node.note)(&format!("waiting up to a minute for the other users of {spec} to leave ({watchers})"));
        }
        std::thread::sleep(pause);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_outlasts_a_dead_clients_watch() {
        assert_eq!((backoff().count(), backoff().sum::<Duration>().as_secs()), (9, 49));
    }
}
