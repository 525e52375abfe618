//! Small files in a mapping's folder, by which one process tells a later one what has happened.

use std::fs::{self, File};
use std::path::PathBuf;

use super::{MappingDir, MappingRecord};
use crate::nbd::kernel::Interface;
use crate::support::error::{Context, Error, Kind, Result};

const ENDING_FILE: &str = "ending";
const FENCED_FILE: &str = "fenced";
const FAILED_FILE: &str = "failed";
const FROZEN_FILE: &str = "frozen";

impl MappingDir {
    /// Exists while the quiesce hook may have something frozen.
    pub fn frozen_mark(&self) -> PathBuf {
        self.0.join(FROZEN_FILE)
    }

    /// Why no new worker may go on where the last one ended, if there is a reason.
    pub fn fatal_error(&self) -> Option<String> {
        self.mark(FENCED_FILE).or_else(|| self.failure())
    }

    pub fn is_fenced(&self) -> bool {
        self.mark(FENCED_FILE).is_some()
    }

    pub fn clear_fatal_errors(&self) -> Result<()> {
        [FAILED_FILE, FENCED_FILE]
            .iter()
            .try_for_each(|name| fs::remove_file(self.0.join(name)).unless(Kind::NotFound).map(drop))
    }

    /// Tells the supervisor whether the device is being unmapped, and needs no new worker.
    pub fn mark_ending(&self, is_ending: bool) -> Result<()> {
        let path = self.0.join(ENDING_FILE);
        if is_ending { File::create(path).map(drop) } else { fs::remove_file(path) }.unless(Kind::NotFound).map(drop)
    }

    pub fn is_ending(&self) -> bool {
        self.0.join(ENDING_FILE).exists()
    }

    /// Whether the device would take a new socket, and is not being unmapped.
    pub fn may_have_server(&self, record: &MappingRecord) -> bool {
        record.interface == Interface::Netlink && record.is_connected() && !self.is_ending()
    }

    /// Records for `unmap` that the worker could not store everything.
    pub fn mark_failed(&self, error: &Error) -> Result<()> {
        Ok(fs::write(self.0.join(FAILED_FILE), format!("{error}\n"))?)
    }

    /// Records for `attach` that the image is no longer this device's.
    pub fn mark_fenced(&self, error: &Error) -> Result<()> {
        Ok(fs::write(self.0.join(FENCED_FILE), format!("{error}\n"))?)
    }

    pub fn failure(&self) -> Option<String> {
        self.mark(FAILED_FILE)
    }

    fn mark(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name))
            .ok()
            .map(|text| if text.is_empty() { name.into() } else { text.trim_end().into() })
    }
}
