//! What must hold before a device that has lost its server gets a new one.

use std::fs::File;

use super::folder::{Folder, StateDir, Subject};
use super::host::{Host, Target};
use super::label::Label;
use super::worker::Ready;
use crate::error::{Result, bail};
use crate::kernel::{BLOCK_BYTES, Device};
use crate::spec::human_size;
use crate::stack::Config;

/// Refuses a device that has a server, or another cookie. Callers of rbd-nbd match these messages.
pub fn check_vacant(host: &Host, device: Device, cookie: Option<&str>) -> Result<()> {
    let mapping = host.find(&Target::Device(device))?;
    match (device.cookie().filter(|cookie| !cookie.is_empty()), cookie) {
        (Some(_), None) => bail!(Invalid, "must specify cookie to attach; `cat {}` shows it", device.cookie_path()),
        (Some(stored), Some(given)) if stored != given => bail!(Invalid, "cookie mismatch"),
        (None, Some(_)) => bail!(Invalid, "kernel does not have cookie support, or {device} was mapped without one"),
        _ => {}
    }
    mapping.server().map_or(Ok(()), |pid| bail!(Busy, "{device} has process {pid} connected"))
}

/// A device that we may attach to, if the image turns out to be its own.
pub(super) struct Vacancy {
    pub device: Device,
    /// The mapping's folder, and the holder's lock on it, if it is still there.
    pub folder: Option<(Folder, File)>,
    subject: Option<Subject>,
    force: bool,
}

impl Vacancy {
    /// Refuses, unless `force` is given, a device whose answered writes may not all be in the store.
    pub fn claim(state: &StateDir, device: Device, force: bool) -> Result<Self> {
        let label = Label::read(device);
        let mut found = state.mappings()?;
        found.retain(|(_, record)| record.device == device && record.is_connected());
        let (folder, record) = found.pop().unzip();
        let lock = folder.as_ref().map(Folder::claim).transpose()?;

        let needs = label.as_ref().and_then(|label| label.needs.as_ref());
        let risk = match (&folder, needs) {
            (_, Some(needed)) if folder.as_ref().is_none_or(|ours| ours.0.file_name() != needed.file_name()) => {
                Some(format!("it may have held writes, or been fenced, and its state in {} is gone", needed.display()))
            }
            (Some(folder), _) => folder.obstacle(),
            // rbd-nbd never offers FUA.
            (None, _) if label.is_none() && device.has_fua() => {
                Some("it may have held writes, and neither its state nor its label is here".into())
            }
            (None, _) => None,
        };
        if let Some(risk) = risk.filter(|_| !force) {
            bail!(Io, "{device} cannot go on safely: {risk}; unmount and unmap it, or give --force and lose them");
        }
        let subject = record.map(|record| record.subject).or(label.map(|label| label.subject));
        Ok(Self { device, folder: folder.zip(lock), subject, force })
    }

    /// Refuses any image but the one that the device has been showing.
    pub fn check(&self, config: &Config, ready: &Ready) -> Result<()> {
        let (device, spec) = (self.device, &config.spec);
        if config.read_only && !spec.is_snapshot() && !device.is_read_only() {
            bail!(Invalid, "{device} is writable; attach it without --read-only");
        }
        match &self.subject {
            Some(Subject { identity: Some(identity), .. }) if *identity == ready.identity => return Ok(()),
            Some(Subject { spec: shown, identity, .. }) if identity.is_some() || shown != spec => {
                let other = if shown == spec { "another image of that name" } else { "not that image" };
                bail!(Invalid, "{device} belongs to {shown}, and {spec} is {other}");
            }
            _ => {}
        }
        // Only a name, or nothing, is known. The size also tells a device that showed an image's decrypted content.
        if !self.force && device.blocks() != Some(ready.size / BLOCK_BYTES) {
            let [ours, its] = [ready.size, device.blocks().unwrap_or(0) * BLOCK_BYTES].map(human_size);
            bail!(
                Invalid,
                "{device} has {its} and {spec} has {ours}, so it is another image or was decrypted; \
                 if it has only been resized, give --force"
            );
        }
        Ok(())
    }
}
