//! `umount`: undoes the stages of `mount`, however far they have got.

use std::fs;
use std::path::Path;

use super::mount_record::{MountRecord, RecordFile};
use super::mount_table::{MountInfo, is_mounted, unmount};
use super::{Node, replay};
use crate::nbd::kernel;
use crate::support::error::{Error, Result, bail};

/// Unmounts `dir`, and after the last user the device. If `unmap` is set, that is then unmapped.
pub(super) fn release(
    node: &Node,
    record_file: &RecordFile,
    mut entry: MountRecord,
    dir: &Path,
    unmap: bool,
) -> Result<()> {
    let attachment = &entry.attachment;
    if is_mounted(attachment, dir)? {
        unmount(dir)?;
    }
    entry.dirs.retain(|listed| listed != dir);
    for other in &entry.dirs {
        if is_mounted(attachment, other)? {
            return record_file.write(Some(&entry));
        }
    }
    let mut loss = None;
    if is_mounted(attachment, &record_file.global)? {
        // Unmounting reports no failed write.
        let sync = |root| Ok(nix::unistd::syncfs(root)?);
        loss = fs::File::open(&record_file.global)
            .map_err(Into::into)
            .and_then(sync)
            .err()
            .map(|error: Error| error.to_string());
        unmount(&record_file.global)?;
    }
    let _ = fs::remove_dir(&record_file.global);
    if attachment.is_mapped() {
        replay::release(&attachment.path());
    }
    match unmap && attachment.is_mapped() {
        true if attachment.is_in_use() => {
            (node.note)(&format!("{} stays mapped, since another program is using it", attachment.path().display()));
        }
        true => loss = attachment.unmap(node)?.or(loss),
        false => {}
    }
    record_file.write(None)?;
    loss.map_or(Ok(()), |loss| bail!(Io, "{} is unmounted, but its latest writes may be lost: {loss}", dir.display()))
}

/// Undoes `mount`, or what is left of it. Doing it again changes nothing.
pub fn umount(node: &Node, dir: &Path) -> Result<()> {
    kernel::require_privilege()?;
    let dir = dir.canonicalize().or_else(|_| std::path::absolute(dir))?;
    let names = RecordFile::listing(&node.host.state, &dir)?;
    for name in &names {
        if let (record_file, Some(entry)) = RecordFile::open(&node.host.state, name)? {
            release(node, &record_file, entry, &dir, true)?;
        }
    }
    match MountInfo::at(&dir)? {
        Some(other) => {
            bail!(
                Invalid,
                "{} was mounted at {} by another program, or with another NBD_STATE_DIR than {}, and stays",
                other.source.display(),
                dir.display(),
                node.host.state.0.display()
            )
        }
        None if names.is_empty() => (node.note)(&format!("nothing is mounted at {}", dir.display())),
        None => {}
    }
    Ok(())
}
