//! *Attach*: a block device for the image, by krbd or by us.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::krbd::Krbd;
use super::{Node, Volume};
use crate::commit_log::CommitMode;
use crate::layers::crypt::Encryption;
use crate::mapping::{self, MapRequest, Target};
use crate::nbd::kernel::{self, BLOCK_BYTES, Device, process};
use crate::stack::{Config, event_loop};
use crate::store::FoundImage;
use crate::support::error::{Context, Result, bail};
use crate::support::log;
use crate::support::spec::Spec;
use crate::support::system::wait_until;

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
    /// If the file system is inside LUKS.
    pub encryption: Option<Encryption>,
    /// Where we log if we map it.
    pub log: log::Destination,
}

/// One mapping of either kind.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Attachment {
    Krbd(Krbd),
    /// It is not `certain` to show the image if it is rbd-nbd's.
    Nbd {
        device: Device,
        pid: Option<u32>,
        certain: bool,
    },
}

/// Whether we map the image. `try_krbd` runs unless we were asked for, and its failure is final only if krbd was.
fn use_nbd_driver(driver: Driver, try_krbd: impl FnOnce() -> Result<()>, note: &dyn Fn(&str)) -> Result<bool> {
    match driver {
        Driver::Nbd => Ok(true),
        Driver::Krbd => try_krbd().map(|()| false).context(|| "krbd cannot map the image (--driver nbd may)"),
        // The image and the key are known to be good, so the fault lies with `rbd` or the kernel.
        Driver::Auto => {
            Ok(try_krbd().inspect_err(|error| note(&format!("using nbd, since krbd cannot: {error}"))).is_err())
        }
    }
}

impl Attachment {
    fn of(device: Device, certain: bool) -> Self {
        Self::Nbd { device, pid: device.pid(), certain }
    }

    /// The mappings that this node has of the image.
    pub fn find(node: &Node, volume: &Volume, image: &FoundImage) -> Result<Vec<Self>> {
        let Volume { spec, store, .. } = volume;
        let mut found: Vec<Self> = Krbd::find(spec, &image.identity)?.into_iter().map(Self::Krbd).collect();
        for mapping in node.host.mappings()? {
            let (device, Some(subject)) = (mapping.device, &mapping.subject) else { continue };
            let is_it = match &subject.identity {
                Some(identity) => *identity == image.identity,
                None if subject.spec != *spec || store.directory().is_some() => false,
                None if mapping.server().is_none() => true,
                // rbd-nbd tells only a name, which another cluster may have too.
                None => device.blocks() == Some(image.size / BLOCK_BYTES) && !event_loop(image.watchers())?.is_empty(),
            };
            if is_it && mapping.server().is_none() {
                bail!(Busy, "{spec} is on {device}, which has no server; attach or unmap that first");
            }
            found.extend(is_it.then(|| Self::of(device, subject.identity.is_some())));
        }
        Ok(found)
    }

    pub fn create(node: &Node, how: &Attach) -> Result<Self> {
        let (Attach { config, encryption, log, .. }, mut krbd) = (how, None);
        let has_log = config.commit.mode != CommitMode::Data && !config.read_only;
        let driver = match how.driver {
            Driver::Krbd if has_log => bail!(Invalid, "krbd has no --commit; leave out --driver krbd"),
            Driver::Auto if encryption.is_some() || has_log || config.store.directory().is_some() => Driver::Nbd,
            Driver::Krbd if encryption.is_some() => bail!(Invalid, "krbd does not decrypt; leave out --driver krbd"),
            driver => driver,
        };
        let try_krbd = || Krbd::map(&config.store, &config.spec, config.read_only).map(|mapped| krbd = Some(mapped));
        if let (false, Some(krbd)) = (use_nbd_driver(driver, try_krbd, node.note)?, krbd) {
            return Ok(Self::Krbd(krbd));
        }
        let request =
            MapRequest::with_defaults(config.clone(), encryption.clone(), node.host.state.clone(), log.clone());
        mapping::map_on_behalf(request).map(|device| Self::of(device, true))
    }

    /// Whether it shows an encrypted image's plain text.
    pub fn is_decrypted(&self, node: &Node) -> Result<bool> {
        let Self::Nbd { device, .. } = self else { return Ok(false) };
        let subject = node.host.find(&Target::Device(*device))?.subject;
        Ok(subject.is_some_and(|subject| subject.key_fingerprint.is_some()))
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
            Self::Nbd { device, pid, .. } => pid.is_some() && device.pid() == *pid,
        }
    }

    /// Whether some program has it mounted or open, for longer than udev takes to look at it.
    pub fn is_in_use(&self) -> bool {
        let server = if let Self::Nbd { pid, .. } = self { *pid } else { None };
        let is_free =
            || !kernel::is_claimed(&self.path()) && process::any_has_open(&self.path(), server).is_ok_and(|open| !open);
        !wait_until(Duration::from_secs(1), is_free)
    }

    /// Gives what the user should know of writes that were lost.
    pub fn unmap(&self, node: &Node) -> Result<Option<String>> {
        match self {
            Self::Krbd(krbd) => krbd.unmap().map(|()| None),
            Self::Nbd { device, .. } => {
                Ok(mapping::unmap(&node.host, &Target::Device(*device), false, node.drain_time)?.loss)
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
    image: &FoundImage,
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
