//! `mount`: the stages *Attach*, *MountDevice* and *SetUp*.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::attach::{Attach, Attachment, backoff, wait_until_unused};
use super::mount_record::{MountRecord, RecordFile};
use super::mount_table::{MountInfo, is_mounted};
use super::umount::release;
use super::{Node, Volume, file_system, ownership, replay};
use crate::mapping::advise;
use crate::nbd::kernel;
use crate::stack::event_loop;
use crate::store::FoundImage;
use crate::support::error::{Context, Result, bail};
use crate::support::system::tool;

const WITHOUT_REPLAY: &str = "`-o norecovery` mounts it without the changes in the journal";

/// Mounts a volume at `dir`, and gives its device. Doing it again changes nothing.
pub fn mount(node: &Node, volume: &Volume, dir: &Path, group: Option<u32>, how: &Attach) -> Result<PathBuf> {
    kernel::require_privilege()?;
    let image = event_loop(FoundImage::of(&volume.store, &volume.spec))?;
    if let Some(wanted) = volume.fsid.as_ref().filter(|wanted| **wanted != image.identity.cluster) {
        bail!(
            Invalid,
            "the volume's clusterID is {wanted}, and this is the cluster {}; give ceph-csi's ConfigMap, or -m",
            image.identity.cluster
        );
    }
    let is_new = !dir.exists();
    let made = fs::create_dir_all(dir).and_then(|()| dir.canonicalize());
    let dir = made.context(|| format!("cannot use {} as a directory", dir.display()))?;
    let mounted = RecordFile::of(&node.host.state, &volume.spec).and_then(|(record_file, entry)| {
        let job = MountJob { node, volume, record_file, dir: &dir };
        let (mut entry, is_fresh) = job.attach(&image, entry, how)?;
        let was_there = is_mounted(&entry.attachment, &dir)?;
        entry.dirs.retain(|listed| *listed != dir);
        entry.dirs.push(dir.clone());
        let stages = || {
            job.record_file.write(Some(&entry))?;
            job.mount_device(&image, &entry.attachment, is_fresh)?;
            job.set_up(group)
        };
        let (result, device) = (stages(), entry.attachment.path());
        if result.is_err() && !was_there {
            release(node, &job.record_file, entry, &dir, is_fresh)
                .unwrap_or_else(|error| (node.note)(&error.to_string()));
        }
        result.map(|()| device)
    });
    mounted
        .inspect_err(|_| drop(is_new.then(|| fs::remove_dir(&dir))))
        .context(|| format!("cannot mount {}", volume.spec))
}

/// One run of `mount`, which has the volume's record locked.
struct MountJob<'a> {
    node: &'a Node<'a>,
    volume: &'a Volume,
    record_file: RecordFile,
    dir: &'a Path,
}

impl MountJob<'_> {
    /// *Attach*. Also says whether the mapping is new.
    fn attach(&self, image: &FoundImage, entry: Option<MountRecord>, how: &Attach) -> Result<(MountRecord, bool)> {
        let Self { node, volume: Volume { spec, shared, .. }, .. } = self;
        let entry = entry.filter(|entry| entry.attachment.is_mapped());
        if let Some(other) = MountInfo::at(self.dir)? {
            let is_ours = |entry: &MountRecord| {
                entry.attachment.path() == other.source && entry.dirs.iter().any(|dir| dir == self.dir)
            };
            if !entry.as_ref().is_some_and(is_ours) {
                bail!(Busy, "{} is mounted at {} already", other.source.display(), self.dir.display());
            }
        }
        let mut found = Attachment::find(node, self.volume, image)?;
        // A file system on such a device would be stored as plain text.
        for found in found.iter().filter(|_| how.encryption.is_some()) {
            if !found.is_decrypted(node)? {
                bail!(Busy, "it is mapped without decryption on {}; unmap that first", found.path().display());
            }
        }
        if let Some(entry) = entry {
            if !found.iter().any(|found| found.path() == entry.attachment.path()) {
                bail!(
                    Busy,
                    "another image of that name, on {}, has {}",
                    entry.attachment.path().display(),
                    self.record_file.global.display()
                );
            }
            return Ok((entry, false));
        }
        let own = found.len();
        // Even a read-only mount replays a journal if its device lets it.
        found.retain(|found| !self.volume.is_read_only() || found.is_read_only() || kernel::is_claimed(&found.path()));
        // Two devices under one file system would destroy it, so the one that is mounted comes first.
        found.sort_by_key(|found| (kernel::is_claimed(&found.path()), !found.is_read_only()));
        if let Some(attachment) = found.pop() {
            return Ok((MountRecord::new(attachment), false));
        }
        if !shared {
            wait_until_unused(node, spec, image, own, backoff())?;
        }
        Ok((MountRecord::new(Attachment::create(node, how)?), true))
    }

    /// *MountDevice*.
    fn mount_device(&self, image: &FoundImage, attachment: &Attachment, is_fresh: bool) -> Result<()> {
        let Self { node, volume, record_file: RecordFile { global, .. }, .. } = self;
        let (device, read_only) = (attachment.path(), volume.is_read_only());
        let check_type = |found: &str| match &volume.fs_type {
            Some(wanted) if wanted != found => bail!(Exists, "it holds {found}, not {wanted}, and is left alone"),
            _ => Ok(()),
        };
        if let Some(mount) = MountInfo::at(global)? {
            if mount.source != device {
                bail!(Busy, "{} is mounted at {}", mount.source.display(), global.display());
            }
            if mount.is_read_only() && !read_only {
                bail!(ReadOnly, "it is mounted read-only on this node; unmount that first, or give --read-only");
            }
            return check_type(&mount.fstype);
        }
        if attachment.is_read_only() && !read_only {
            bail!(ReadOnly, "it is mapped read-only on {}; unmap that first, or give --read-only", device.display());
        }
        replay::release(&device);
        let is_claimed = kernel::is_claimed(&device);
        if !read_only && !is_claimed {
            // Another node may have looked at the same moment as we did. Then neither must wait for the other.
            wait_until_unused(node, &volume.spec, image, 1, backoff().filter(|_| !is_fresh))?;
        }
        let kind = match file_system::probe(&device)? {
            None if read_only => bail!(ReadOnly, "it is blank, and a read-only volume is never formatted"),
            None if !is_fresh && attachment.is_in_use() => bail!(Busy, "{} is blank, but in use", device.display()),
            None if matches!(attachment, Attachment::Nbd { certain: false, .. }) => {
                bail!(
                    Busy,
                    "{} is blank, but rbd-nbd does not tell which cluster it is from; unmap it first",
                    device.display()
                )
            }
            None => {
                let kind = volume.fs_type.as_deref().unwrap_or("ext4");
                (node.note)(&format!("{} is blank; making {kind} on it", volume.spec));
                file_system::make(&device, kind, is_fresh).map(|()| kind.to_owned())?
            }
            Some(kind) => {
                check_type(&kind)?;
                if !read_only && !is_claimed && file_system::check(&device)? {
                    (node.note)(&format!("fsck has mended the file system of {}", volume.spec));
                }
                kind
            }
        };
        DirBuilder::new().recursive(true).mode(0o700).create(global).context(|| global.display()).map_err(advise)?;
        // A clone has its parent's UUID. And a bind starts with this mount's flags, but each user gives their own.
        let extra = if kind == "xfs" { "nouuid,exec,suid,dev" } else { "exec,suid,dev" };
        let mount =
            |source: &Path| self.run_mount(Command::new("mount").args(["--types", &kind]), extra, source, global);
        match mount(&device) {
            Err(_) if attachment.is_read_only() && replay::is_needed(&device, &kind, global)? => {
                self.check_unchanging(image, attachment)?;
                replay::with_snapshot(&device, mount)
                    .context(|| format!("its {kind} journal needs replay, which has failed in memory"))
                    .map_err(|error| error.advise(WITHOUT_REPLAY))
            }
            mounted => mounted,
        }
    }

    /// A journal that another node is writing cannot be replayed.
    fn check_unchanging(&self, image: &FoundImage, attachment: &Attachment) -> Result<()> {
        // A read-only mapping of krbd's has no watch.
        let own = usize::from(matches!(attachment, Attachment::Nbd { .. }));
        if !self.volume.spec.is_snapshot() && event_loop(image.watchers())?.len() > own {
            bail!(
                Busy,
                "its journal needs replay, and another client has the image open and may be writing; \
                 mount a snapshot of it; {WITHOUT_REPLAY}"
            );
        }
        Ok(())
    }

    /// *SetUp*.
    fn set_up(&self, group: Option<u32>) -> Result<()> {
        let (global, read_only) = (&self.record_file.global, self.volume.is_read_only());
        let mounted = MountInfo::at(self.dir)?;
        if mounted.as_ref().is_some_and(|mount| mount.is_read_only() != read_only) {
            let access = if read_only { "writable" } else { "read-only" };
            bail!(Busy, "it is mounted at {} already, but {access}", self.dir.display());
        }
        if let Some(group) = group.filter(|_| !read_only) {
            ownership::give_to_group(global, group)?;
        }
        mounted.map_or_else(|| self.run_mount(&mut Command::new("mount"), "bind", global, self.dir), |_| Ok(()))
    }

    fn run_mount(&self, mount: &mut Command, extra: &str, source: &Path, target: &Path) -> Result<()> {
        // With `--read-write`, mount(8) does not settle for less.
        let access = if self.volume.is_read_only() { "--read-only" } else { "--read-write" };
        // With `_netdev`, systemd unmounts it while the network is still up.
        let options =
            self.volume.options.iter().map(|option| &**option).chain([extra, "_netdev"]).collect::<Vec<_>>().join(",");
        tool::run(mount.arg(format!("--options={options}")).arg(access).args([source, target]), "", &[0]).map(drop)
    }
}
