//! What is mounted where.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Deserialize;

use super::attach::Attachment;
use super::replay;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::tool;

/// The topmost mount at a place.
#[derive(Deserialize)]
pub struct MountInfo {
    /// The device, or for a snapshot of `replay`'s the one below it.
    pub source: PathBuf,
    pub fstype: String,
    options: String,
}

impl MountInfo {
    pub fn at(place: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct FindmntOutput {
            filesystems: Vec<MountInfo>,
        }
        let mut findmnt = Command::new("findmnt");
        findmnt.args(["--json", "--nofsroot", "--output=SOURCE,FSTYPE,OPTIONS", "--mountpoint"]).arg(place);
        let found = tool::run(&mut findmnt, "", &[0, 1])?;
        let top = if found.status == 0 {
            serde_json::from_str::<FindmntOutput>(&found.output)?.filesystems.pop()
        } else {
            None
        };
        Ok(top.map(|top| Self { source: replay::origin(&top.source).unwrap_or(top.source), ..top }))
    }

    pub fn is_read_only(&self) -> bool {
        self.options.split(',').any(|option| option == "ro")
    }
}

pub fn is_mounted(attachment: &Attachment, place: &Path) -> Result<bool> {
    Ok(attachment.is_mapped() && MountInfo::at(place)?.is_some_and(|mount| mount.source == attachment.path()))
}

pub fn unmount(place: &Path) -> Result<()> {
    match nix::mount::umount(place).context(|| format!("cannot unmount {}", place.display())) {
        Err(error) if error.kind() == Kind::Busy => bail!(Busy, "{error}; `fuser -vm` shows what is using it"),
        result => result,
    }
}
