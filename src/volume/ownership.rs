//! Kubernetes' `fsGroup`: gives every file of a volume to a group.

use std::ffi::CStr;
use std::fs::{self, File, Metadata, Permissions};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use nix::dir::Dir;
use nix::fcntl::{AtFlags, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, fchownat};

use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::FOLDER_DEPTH_MAX;

const FILE_BITS: u32 = 0o660;
/// With set-group-id, so that new files belong to the group too.
const FOLDER_BITS: u32 = 0o2770;

/// Lets `group` read and write all that is in the file system at `root`. Links are never followed, not even one that a
/// user of the volume puts in a file's place meanwhile.
pub fn give_to_group(root: &Path, group: u32) -> Result<()> {
    let give = || {
        let root = File::open(root)?;
        visit(&root, c".", &root.metadata()?, group, 0)
    };
    give().context(|| format!("cannot give {} to the group {group}", root.display()))
}

fn visit(parent: impl AsFd, name: &CStr, root: &Metadata, group: u32, depth: usize) -> Result<()> {
    let opened = openat(parent, name, OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty());
    let Some(file) = opened.unless(Kind::NotFound)?.map(File::from) else { return Ok(()) };
    let found = file.metadata()?;
    if found.dev() != root.dev() {
        return Ok(());
    }
    if found.gid() != group {
        fchownat(&file, "", None, Some(Gid::from_raw(group)), AtFlags::AT_EMPTY_PATH)
            .context(|| format!("{name:?}"))?;
    }
    // A change of group clears the set-id bits, and as in Kubernetes they are put back.
    let mode = found.mode() | if found.is_dir() { FOLDER_BITS } else { FILE_BITS };
    if !found.is_symlink() && (mode != found.mode() || found.gid() != group) {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        fs::set_permissions(path, Permissions::from_mode(mode)).context(|| format!("{name:?}"))?;
    }
    if found.is_dir() {
        if depth == FOLDER_DEPTH_MAX {
            bail!(Unsupported, "folders are nested more than {FOLDER_DEPTH_MAX} deep");
        }
        for entry in Dir::openat(&file, ".", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?.iter() {
            let entry = entry?;
            if ![c".", c".."].contains(&entry.file_name()) {
                visit(&file, entry.file_name(), root, group, depth + 1)?;
            }
        }
    }
    Ok(())
}
