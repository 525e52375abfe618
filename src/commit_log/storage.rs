//! Where logs are kept: files, or in the simulation a disk that loses power.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use nix::fcntl::{OFlag, PosixFadviseAdvice, posix_fadvise};
use nix::sys::statfs::{FsType, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC, statfs};
use tokio::time::timeout;

use super::format::{BLOCK_BYTES, LogHeader};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::{COMMIT_LOG_BYTES_MAX, MIB};
use crate::support::system::off_loop;

const RAMFS_MAGIC: FsType = FsType(0x8584_58f6_u32 as _);
/// A disk that takes longer over any step has failed.
const DISK_TIME_MAX: Duration = Duration::from_secs(20);

/// Runs a step on a disk that may hang.
pub async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(DISK_TIME_MAX, step).await.unwrap_or_else(|_| bail!(TimedOut, "its disk does not answer"))
}

/// A place for logs. Each method is durable once it has returned.
#[async_trait(?Send)]
pub trait LogStorage {
    /// Makes a folder if need be, and refuses one whose files would not outlast a power cut.
    async fn prepare(&self, dir: &Path) -> Result<()>;

    /// The logs in a folder, each with its header if that can be read.
    async fn list(&self, dir: &Path) -> Result<Vec<(PathBuf, Option<LogHeader>)>>;

    /// A log and all its bytes. It fails with `Busy` while another process has it open.
    async fn open(&self, path: &Path) -> Result<(Box<dyn LogFile>, Bytes)>;

    /// Makes a log with no frames, in one step and in a folder that is prepared. It replaces any that is at `path`.
    async fn create(&self, path: &Path, header: &LogHeader) -> Result<Box<dyn LogFile>>;
}

/// A log that no other process can open until this is dropped.
#[async_trait(?Send)]
pub trait LogFile {
    /// Writes whole blocks, and syncs them.
    async fn write(&self, offset: u64, data: Vec<u8>) -> Result<()>;

    /// Removes it from its folder.
    async fn remove(&self) -> Result<()>;

    /// Whether another path than its own leads to it too, as through a link.
    async fn is_at(&self, _path: &Path) -> Result<bool> {
        Ok(false)
    }
}

/// This machine's file systems.
pub struct LogFiles;

#[derive(Clone)]
struct LockedFile(Arc<File>, Arc<Path>);

impl LockedFile {
    fn new(file: File, path: &Path) -> Result<Self> {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!(Busy, "it is in use by another process; unmap the image there first")
            }
            locked => locked.map_err(std::io::Error::from)?,
        }
        Ok(Self(file.into(), path.into()))
    }
}

fn sync_folder_of(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| Ok(File::open(folder)?.sync_all()?))
}

fn prepare(dir: &Path) -> Result<()> {
    let missing = dir.ancestors().take_while(|folder| !folder.exists()).count();
    let existing = dir.ancestors().nth(missing).unwrap_or(dir);
    if !existing.is_dir() {
        bail!(Invalid, "{} is not a folder", existing.display());
    }
    if [TMPFS_MAGIC, RAMFS_MAGIC, OVERLAYFS_SUPER_MAGIC].contains(&statfs(existing)?.filesystem_type()) {
        bail!(Invalid, "it is in memory or in a container's own files, so it does not outlast a power cut");
    }
    DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
    dir.ancestors().take(missing).try_for_each(sync_folder_of)?;
    Ok(nix::unistd::access(dir, nix::unistd::AccessFlags::W_OK)?)
}

/// The path may come from an image's metadata, so it may be anything.
fn open_regular(path: &Path, may_write: bool) -> Result<File> {
    if !fs::metadata(path)?.is_file() {
        bail!(Invalid, "it is not a file");
    }
    Ok(File::options().read(true).write(may_write).custom_flags(OFlag::O_NONBLOCK.bits()).open(path)?)
}

fn read_up_to(file: &File, bytes: u64) -> Result<Bytes> {
    let mut data = Vec::with_capacity(file.metadata()?.len().min(bytes) as usize);
    file.take(bytes).read_to_end(&mut data)?;
    Ok(data.into())
}

/// Every block is written once, so that no later sync has to wait for the file system's own journal.
fn fill(file: &File, header: &LogHeader) -> Result<()> {
    let zeros = vec![0; MIB as usize];
    for offset in (0..header.bytes).step_by(zeros.len()) {
        file.write_all_at(&zeros[..(header.bytes - offset).min(MIB) as usize], offset)?;
    }
    file.write_all_at(&header.encode(), 0)?;
    file.sync_all()?;
    // Large writes leave large pages in the kernel's cache, and a sync might write all of one.
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

fn create(path: &Path, header: &LogHeader) -> Result<LockedFile> {
    let draft = path.with_extension("new");
    fs::remove_file(&draft).unless(Kind::NotFound)?;
    let file = LockedFile::new(File::options().write(true).create_new(true).mode(0o600).open(&draft)?, path)?;
    let made = fill(&file.0, header).and_then(|()| Ok(fs::rename(&draft, path)?));
    made.inspect_err(|_| drop(fs::remove_file(&draft)))?;
    sync_folder_of(path).map(|()| file)
}

#[async_trait(?Send)]
impl LogStorage for LogFiles {
    async fn prepare(&self, dir: &Path) -> Result<()> {
        let dir = dir.to_owned();
        off_loop(move || prepare(&dir)).await
    }

    async fn list(&self, dir: &Path) -> Result<Vec<(PathBuf, Option<LogHeader>)>> {
        let dir = dir.to_owned();
        off_loop(move || {
            let paths = fs::read_dir(dir).unless(Kind::NotFound)?.into_iter().flatten().flatten().map(|it| it.path());
            let header = |path: &Path| LogHeader::decode(&read_up_to(&open_regular(path, false)?, BLOCK_BYTES)?);
            let logs = paths.filter(|path| path.extension().is_some_and(|extension| extension == "log"));
            Ok(logs.map(|path| (path.clone(), header(&path).ok())).collect())
        })
        .await
    }

    async fn open(&self, path: &Path) -> Result<(Box<dyn LogFile>, Bytes)> {
        let path = path.to_owned();
        let open = move || {
            // A log on a disk that can only be read can still be replayed.
            let file = LockedFile::new(open_regular(&path, true).or_else(|_| open_regular(&path, false))?, &path)?;
            read_up_to(&file.0, COMMIT_LOG_BYTES_MAX + 1).map(|data| (file, data))
        };
        off_loop(open).await.map(|(file, data)| (Box::new(file) as _, data))
    }

    async fn create(&self, path: &Path, header: &LogHeader) -> Result<Box<dyn LogFile>> {
        let (path, header) = (path.to_owned(), header.clone());
        off_loop(move || create(&path, &header)).await.map(|file| Box::new(file) as _)
    }
}

#[async_trait(?Send)]
impl LogFile for LockedFile {
    async fn write(&self, offset: u64, data: Vec<u8>) -> Result<()> {
        let file = self.0.clone();
        off_loop(move || {
            file.write_all_at(&data, offset).and_then(|()| file.sync_data())?;
            if file.metadata()?.nlink() == 0 {
                bail!(NotFound, "somebody has removed it");
            }
            Ok(())
        })
        .await
    }

    async fn remove(&self) -> Result<()> {
        let Self(file, path) = self.clone();
        off_loop(move || {
            // Once it is gone, the name may be another log's.
            if file.metadata()?.nlink() > 0 {
                fs::remove_file(&path)?;
            }
            sync_folder_of(&path)
        })
        .await
    }

    async fn is_at(&self, path: &Path) -> Result<bool> {
        let (file, path) = (self.0.clone(), path.to_owned());
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        off_loop(move || Ok(identity(file.metadata()?) == identity(fs::metadata(path)?))).await
    }
}
