//! What must hold before a device that has lost its server gets a new one.

use std::fs::File;

use crate::disk::ClientId;
use crate::mapping::host::{Host, Target};
use crate::mapping::messages::OpenedImage;
use crate::mapping::state::{Label, MappingDir, MappingRecord, Subject};
use crate::nbd::kernel::{BLOCK_BYTES, Device};
use crate::stack::Config;
use crate::store::Lookup;
use crate::support::error::{Result, bail};
use crate::support::spec::{Spec, human_size};

/// Refuses a device that has a server, or another cookie. Callers of rbd-nbd match these messages.
pub fn check_attachable(host: &Host, device: Device, cookie: Option<&str>) -> Result<()> {
    let mapping = host.find(&Target::Device(device))?;
    match (device.cookie().filter(|cookie| !cookie.is_empty()), cookie) {
        (Some(_), None) => bail!(Invalid, "must specify cookie to attach; `cat {}` shows it", device.cookie_path()),
        (Some(stored), Some(given)) if stored != given => {
            bail!(Invalid, "cookie mismatch; `cat {}` shows the device's", device.cookie_path())
        }
        (None, Some(_)) => bail!(Invalid, "kernel does not have cookie support, or {device} was mapped without one"),
        _ => {}
    }
    mapping.server().map_or(Ok(()), |pid| bail!(Busy, "{device} has process {pid} connected; `nbd detach` it first"))
}

/// A device that we may attach to, if the image turns out to be its own.
pub struct AttachTarget {
    pub device: Device,
    /// The mapping's folder, and the supervisor's lock on it, if it is still there.
    pub folder: Option<(MappingDir, File)>,
    /// Its last servers, if their folder is gone.
    pub clients: Vec<ClientId>,
    /// How to be sure of the image.
    pub lookup: Lookup,
    /// Of the key that it was decrypted with, if we have mapped it.
    key_fingerprint: Option<String>,
    /// Whether it was mapped read-only, and so stays that whatever the caller says.
    pub read_only: bool,
    /// The same for `--exclusive`, unless the caller forces it.
    pub exclusive: bool,
    pub force: bool,
}

impl AttachTarget {
    /// Refuses another image and, unless `force` is given, a device whose answered writes cannot all be accounted for.
    /// `found` are the mappings of the state folder.
    pub fn acquire(
        mut found: Vec<(MappingDir, MappingRecord)>,
        config: &Config,
        device: Device,
        force: bool,
    ) -> Result<Self> {
        let label = Label::read(device);
        found.retain(|(_, record)| record.device == device && record.is_connected());
        // A forced attach from another state folder leaves a stale one behind.
        let needed = label.as_ref().and_then(|label| label.needs.as_ref()?.file_name());
        found.sort_by_key(|(folder, _)| folder.0.file_name() == needed);
        let (folder, record) = found.pop().unzip();
        let lock = folder.as_ref().map(MappingDir::lock_as_supervisor).transpose()?;

        let needs = label.as_ref().and_then(|label| label.needs.as_ref());
        let risk = match (&folder, needs) {
            (_, Some(needed)) if folder.as_ref().is_none_or(|ours| ours.0.file_name() != needed.file_name()) => {
                Some(format!("it may have held writes, or been fenced, and its state in {} is gone", needed.display()))
            }
            (Some(folder), _) => folder.fatal_error(),
            // rbd-nbd never offers FUA.
            (None, _) if label.is_none() && device.has_fua() => {
                Some("it may have held writes, and neither its state nor its label is here".into())
            }
            (None, _) => None,
        };
        if let Some(risk) = risk.filter(|_| !force) {
            bail!(Io, "{device} cannot go on safely: {risk}; unmount and unmap it, or give --force and lose them");
        }
        if folder.is_none() && label.is_none() {
            tracing::warn!(
                "nothing records how the last server of {device} ended; if it was killed, its cache is lost"
            );
        }
        let spec = &config.spec;
        if config.read_only && !spec.is_snapshot() && !device.is_read_only() {
            bail!(Invalid, "{device} is writable; attach it without --read-only");
        }
        let clients = label.as_ref().map(|label| label.clients.clone()).unwrap_or_default();
        let subject = record.map(|record| record.subject).or(label.map(|label| label.subject));
        let key_fingerprint = subject.as_ref().and_then(|subject| subject.key_fingerprint.clone());
        // `blockdev --setro` makes a writable mapping look read-only too.
        let looks_read_only = || {
            let is_clean = folder.as_ref().is_none_or(|folder| matches!(folder.dirty_bytes(), Ok(0)));
            device.is_read_only() && is_clean && !device.has_fua()
        };
        let read_only = subject.as_ref().and_then(|subject| subject.read_only).unwrap_or_else(looks_read_only);
        let exclusive = !force && subject.as_ref().is_some_and(|subject| subject.exclusive);
        let lookup = match subject {
            Some(Subject { identity: Some(identity), spec: shown, .. }) => Lookup::Expecting(identity, shown.into()),
            Some(Subject { spec: shown, .. }) if shown != *spec => {
                bail!(Invalid, "{device} belongs to {shown}, not to {spec}")
            }
            _ => Lookup::ByName,
        };
        Ok(Self { device, folder: folder.zip(lock), clients, lookup, key_fingerprint, read_only, exclusive, force })
    }

    /// Refuses to turn decryption on or off. This comes before a worker is started: its recovery would copy up a
    /// parent's data under the wrong key.
    pub fn check_decryption(&self, spec: &Spec, decrypts: bool) -> Result<()> {
        let device = self.device;
        match (self.key_fingerprint.is_some(), decrypts) {
            (true, false) => bail!(Invalid, "{device} shows {spec} decrypted; give --encryption-passphrase-file"),
            (false, true) if self.is_known() => {
                bail!(Invalid, "{device} shows {spec} as it is stored; attach it without the encryption flags")
            }
            _ => Ok(()),
        }
    }

    /// Refuses a device that has changed hands or is being unmapped, since the daemon has looked at it.
    pub fn check_resumable(&self) -> Result<()> {
        match &self.folder {
            Some((folder, _)) if folder.record()?.is_some_and(|record| folder.may_resume(&record)) => Ok(()),
            _ => bail!(Busy, "{} no longer waits for the daemon", self.device),
        }
    }

    fn is_known(&self) -> bool {
        !matches!(self.lookup, Lookup::ByName)
    }

    /// Refuses an image that has another key. If nothing better shows that it is the device's own, its size must.
    pub fn check(&self, spec: &Spec, ready: &OpenedImage) -> Result<()> {
        let (device, size) = (self.device, ready.size);
        if self.key_fingerprint.as_ref().zip(ready.key.as_ref()).is_some_and(|(old, new)| *old != new.fingerprint) {
            bail!(Invalid, "{spec} has got another key since {device} was mapped");
        }
        if self.is_known() || device.blocks() == Some(size / BLOCK_BYTES) {
            return Ok(());
        }
        let [ours, its] = [size, device.blocks().unwrap_or(0) * BLOCK_BYTES].map(human_size);
        if ready.is_luks {
            // Plain text would be written over the header, so nothing forces this.
            bail!(
                Invalid,
                "{device} has {its} and {spec} has {ours}, so only one of them is decrypted; give the encryption flags that it was mapped with"
            );
        }
        if !self.force {
            bail!(
                Invalid,
                "{device} has {its} and {spec} has {ours}, so it is another image; if it has only been resized, give --force"
            );
        }
        Ok(())
    }
}
