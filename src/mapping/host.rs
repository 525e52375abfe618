//! Finds the mappings on this host: ours by their folders and labels, and rbd-nbd's by its command lines.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::state::{Label, MappingDir, MappingRecord, StateDir, Subject};
use crate::nbd::kernel::{Device, process};
use crate::support::error::{Result, bail};
use crate::support::spec::Spec;
use crate::support::system::caller;

/// The programs whose command lines we can read.
const PROGRAMS: [&str; 3] = ["rbd-nbd", "rbd-nbd.stock", "nbd"];

/// What a `map` or `attach` command line says.
pub struct Invocation {
    /// With its pool filled in.
    pub spec: Spec,
    /// The device, if the command is `attach`.
    pub attaches: Option<Device>,
}

/// Reads another process's command line, if that is a `map` or an `attach`.
pub type Reader = Box<dyn Fn(&[OsString]) -> Option<Invocation>>;

/// Where to look for mappings.
pub struct Host {
    /// Our state folder.
    pub state: StateDir,
    /// For the mappings that are not in it.
    pub reader: Reader,
}

/// Which mapping is meant.
pub enum Target {
    /// The one on this device, whoever made it.
    Device(Device),
    /// The one of this image.
    Image {
        /// With its pool filled in.
        spec: Spec,
        /// Picks the image's mappings from this directory store, if one was named.
        store: Option<PathBuf>,
        /// Picks among several mappings.
        device: Option<Device>,
    },
}

/// A device that is connected, or a mapping of ours that has lost its device and has something left to do or report.
pub struct Mapping {
    /// The device.
    pub device: Device,
    /// `None` for a device that some other kind of server has.
    pub subject: Option<Subject>,
    /// The device's `pid` in sysfs, which tells this mapping from a later one.
    pub(super) pid: u32,
    pub(super) served_by: ServedBy,
}

/// Who serves a mapping.
pub(super) enum ServedBy {
    /// It is in our state folder.
    Ours(MappingDir, Box<MappingRecord>),
    /// A live rbd-nbd, or an `nbd` that has another state folder.
    Process(u32),
    Unknown,
}

impl Mapping {
    pub(super) fn ours(folder: MappingDir, record: MappingRecord) -> Self {
        let (device, pid, subject) = (record.device, record.pid, Some(record.subject.clone()));
        Self { device, pid, subject, served_by: ServedBy::Ours(folder, record.into()) }
    }

    /// Whether the device is still this mapping's.
    pub(super) fn is_connected(&self) -> bool {
        match &self.served_by {
            ServedBy::Ours(_, record) => record.is_connected(),
            _ => self.device.pid() == Some(self.pid),
        }
    }

    /// The process that stands for its server, if there is one.
    pub fn server(&self) -> Option<u32> {
        match &self.served_by {
            ServedBy::Ours(folder, record) => {
                (record.is_connected() && folder.has_process()).then_some(record.supervisor_pid)
            }
            ServedBy::Process(pid) => Some(*pid),
            ServedBy::Unknown => None,
        }
    }

    /// Whether any of its processes is left.
    pub(super) fn has_process(&self) -> bool {
        match &self.served_by {
            ServedBy::Ours(folder, _) => folder.has_process(),
            ServedBy::Process(pid) => process::is_alive(*pid),
            ServedBy::Unknown => false,
        }
    }

    /// Those of its processes that have the device's socket, as our pid namespace numbers them.
    pub(super) fn processes(&self) -> Vec<u32> {
        match &self.served_by {
            ServedBy::Ours(folder, record) => {
                // In another pid namespace the supervisor's numbers are somebody else's.
                let is_supervisor = |pid| [record.supervisor_pid, record.pid].contains(&pid) && folder.is_open_in(pid);
                let all = process::all().unwrap_or_default();
                all.into_iter().filter(|pid| folder.is_worker(*pid) || is_supervisor(*pid)).collect()
            }
            ServedBy::Process(pid) => vec![*pid],
            ServedBy::Unknown => Vec::new(),
        }
    }

    /// The process that does its I/O.
    pub fn worker(&self) -> Result<Pid> {
        let pid = match &self.served_by {
            // The record may be newer by now.
            ServedBy::Ours(folder, _) => match folder.record()?.filter(|record| folder.is_worker(record.worker_pid)) {
                Some(record) => record.worker_pid,
                None => bail!(NotFound, "the worker of {} is not running, or is in another pid namespace", self.device),
            },
            ServedBy::Process(pid) => *pid,
            ServedBy::Unknown => bail!(NotFound, "{} has no server", self.device),
        };
        Ok(Pid::from_raw(pid as i32))
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.worker()?, signal)?)
    }
}

impl Host {
    fn invocation(&self, pid: u32) -> Option<Invocation> {
        let words = process::command_line(pid);
        let program = Path::new(words.first()?).file_name()?;
        (PROGRAMS.iter().any(|name| program == *name) && pid != caller::pid()).then(|| (self.reader)(&words))?
    }

    /// The process that serves a device. Sysfs names the first for ever, so one that has attached must be looked for.
    fn server(&self, device: Device, first: u32) -> Result<Option<(u32, Spec)>> {
        if let Some(Invocation { spec, attaches: None }) = self.invocation(first) {
            return Ok(Some((first, spec)));
        }
        let mut found = process::all()?.into_iter().filter_map(|pid| Some((pid, self.invocation(pid)?)));
        Ok(found.find(|(_, found)| found.attaches == Some(device)).map(|(pid, found)| (pid, found.spec)))
    }

    /// All mappings, by device.
    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let ours = self.state.mappings()?.into_iter().map(|(folder, record)| Mapping::ours(folder, record));
        let mut mappings: Vec<Mapping> = ours.collect();
        for device in Device::all()? {
            let Some(first) = device.pid() else { continue };
            let is_ours = |mapping: &Mapping| mapping.device == device && mapping.is_connected();
            if mappings.iter().any(|mapping| is_ours(mapping) && mapping.has_process()) {
                continue;
            }
            let labelled = Label::read(device).map(|label| label.subject);
            if let Some((pid, spec)) = self.server(device, first)? {
                mappings.retain(|mapping| !is_ours(mapping));
                let subject = labelled.filter(|subject| subject.spec == spec);
                let named = Subject {
                    spec,
                    store: None,
                    identity: None,
                    key_fingerprint: None,
                    read_only: None,
                    exclusive: false,
                };
                let subject = subject.or(Some(named));
                mappings.push(Mapping { device, subject, pid: first, served_by: ServedBy::Process(pid) });
            } else if !mappings.iter().any(is_ours) {
                mappings.push(Mapping { device, subject: labelled, pid: first, served_by: ServedBy::Unknown });
            }
        }
        mappings.sort_by_key(|mapping| mapping.device);
        Ok(mappings)
    }

    /// The one mapping that is meant.
    pub fn find(&self, target: &Target) -> Result<Mapping> {
        let mut found = self.mappings()?;
        found.retain(|mapping| match target {
            Target::Device(device) => mapping.device == *device,
            Target::Image { spec, store, device } => {
                let is_it = |subject: &Subject| subject.spec == *spec && (store.is_none() || subject.store == *store);
                mapping.subject.as_ref().is_some_and(is_it) && device.is_none_or(|device| device == mapping.device)
            }
        });
        // Only those that `list-mapped` shows can be ambiguous. The others come one after another once those are gone.
        if found.iter().any(|mapping| mapping.server().is_some()) {
            found.retain(|mapping| mapping.server().is_some());
        } else {
            found.sort_by_key(|mapping| !mapping.is_connected());
            found.truncate(1);
        }
        let name = match target {
            Target::Device(device) => device.to_string(),
            Target::Image { spec, .. } => spec.to_string(),
        };
        found.dedup_by_key(|mapping| mapping.device);
        if found.len() > 1 {
            let devices: Vec<String> = found.iter().map(|mapping| mapping.device.to_string()).collect();
            bail!(Invalid, "{name} is mapped on {}; name one of them", devices.join(" and "));
        }
        found.pop().map_or_else(|| bail!(NotFound, "{name} is not mapped; see `nbd list-mapped`"), Ok)
    }
}
