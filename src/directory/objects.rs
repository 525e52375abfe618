//! An image's objects as sparse files.

use std::collections::HashMap;
use std::fs::File;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use async_trait::async_trait;
use bytes::Bytes;
use nix::fcntl::{FallocateFlags, OFlag, fallocate, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::disk::{Change, IfAbsent, Objects};
use crate::disk::{relative, split};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::off_loop;

/// Changed files stay open until they are synced, since only then is a failed write sure to be reported.
/// Past this many they are synced early.
const UNSYNCED_FILES_MAX: usize = 256;

static ZEROS: [u8; 64 << 10] = [0; _];

/// The objects of an open image.
pub struct ObjectFiles(Arc<OpenFolder>);

struct OpenFolder {
    /// Holds the image's lock.
    folder: File,
    prefix: String,
    unsynced: Mutex<Unsynced>,
    /// Held during a sync, so that one which finds nothing left to do waits for the one that took the work.
    /// A failure stays here: the kernel reports it once, and may have dropped the data.
    sync_failure: Mutex<Option<Error>>,
}

#[derive(Default)]
struct Unsynced {
    files: HashMap<u64, File>,
    /// Whether a file may have been created or removed.
    folder: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ObjectFiles {
    pub(super) fn new(folder: File, prefix: String) -> Self {
        Self(Arc::new(OpenFolder { folder, prefix, unsynced: Mutex::default(), sync_failure: Mutex::default() }))
    }

    async fn with<T: Send + 'static>(
        &self,
        object: u64,
        work: impl FnOnce(&OpenFolder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        off_loop(move || work(&shared).context(|| shared.name(object))).await
    }
}

impl OpenFolder {
    fn name(&self, object: u64) -> String {
        format!("{}.{object:016x}", self.prefix)
    }

    fn open(&self, object: u64, flags: OFlag) -> Result<File> {
        let mode = Mode::S_IRUSR | Mode::S_IWUSR;
        Ok(openat(&self.folder, self.name(object).as_str(), flags | OFlag::O_CLOEXEC, mode)?.into())
    }

    fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>> {
        let Some(file) = self.open(object, OFlag::O_RDONLY).unless(Kind::NotFound)? else { return Ok(None) };
        let (mut data, mut done) = (vec![0; (range.end - range.start) as usize], 0);
        while done < data.len() {
            match file.read_at(&mut data[done..], range.start + done as u64)? {
                0 => break,
                read => done += read,
            }
        }
        Ok(Some(data.into()))
    }

    fn change(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        let creates = if_absent == IfAbsent::Create;
        let file = match self.open(object, OFlag::O_WRONLY).unless(Kind::NotFound)? {
            Some(file) => file,
            None if creates => self.open(object, OFlag::O_WRONLY | OFlag::O_CREAT)?,
            None => return Ok(false),
        };
        match change {
            Change::Write(extents) => {
                extents.iter().try_for_each(|extent| file.write_all_at(&extent.data, extent.offset))?;
            }
            Change::Provision(range) => write_zeros(&file, range)?,
            Change::CopyUp(_) => bail!(Unsupported, "the directory store has no clones"),
            Change::Zero(range) => punch(&file, range)?,
            Change::Truncate(offset) => file.set_len(offset)?,
            Change::Remove => {
                unlinkat(&self.folder, self.name(object).as_str(), UnlinkatFlags::NoRemoveDir)?;
                let mut unsynced = lock(&self.unsynced);
                unsynced.files.remove(&object);
                unsynced.folder = true;
                return Ok(true);
            }
        }
        let mut unsynced = lock(&self.unsynced);
        // Even a file that was there may be new: another write may have made it a moment ago.
        unsynced.folder |= creates;
        unsynced.files.entry(object).or_insert(file);
        let crowded = unsynced.files.len() >= UNSYNCED_FILES_MAX;
        drop(unsynced);
        if crowded { self.sync().map(|()| true) } else { Ok(true) }
    }

    fn sync(&self) -> Result<()> {
        let mut failure = lock(&self.sync_failure);
        let Unsynced { files, folder } = mem::take(&mut *lock(&self.unsynced));
        let synced = files.values().try_for_each(File::sync_data);
        let synced = synced.and_then(|()| if folder { self.folder.sync_all() } else { Ok(()) });
        *failure = failure.take().or(synced.context(|| "the directory store could not sync its files").err());
        failure.clone().map_or(Ok(()), Err)
    }
}

fn write_zeros(file: &File, range: Range<u64>) -> Result<()> {
    let mut parts = split(&range, ZEROS.len() as u64);
    Ok(parts.try_for_each(|(_, part)| file.write_all_at(&ZEROS[relative(&part, part.start)], part.start))?)
}

fn punch(file: &File, range: Range<u64>) -> Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    match fallocate(file, flags, range.start as i64, (range.end - range.start) as i64).unless(Kind::Unsupported)? {
        Some(()) => Ok(()),
        None => write_zeros(file, range),
    }
}

#[async_trait(?Send)]
impl Objects for ObjectFiles {
    async fn read(&self, object: u64, range: Range<u64>) -> Result<Option<Bytes>> {
        self.with(object, move |files| files.read(object, range)).await
    }

    async fn change(&self, object: u64, change: Change, if_absent: IfAbsent) -> Result<bool> {
        self.with(object, move |files| files.change(object, change, if_absent)).await
    }

    async fn exists(&self, object: u64) -> Result<bool> {
        self.with(object, move |files| Ok(files.open(object, OFlag::O_RDONLY).unless(Kind::NotFound)?.is_some())).await
    }

    async fn length(&self, object: u64) -> Result<Option<u64>> {
        let length = move |files: &OpenFolder| Ok(files.open(object, OFlag::O_RDONLY)?.metadata()?.len());
        self.with(object, length).await.unless(Kind::NotFound)
    }

    async fn sync(&self) -> Result<()> {
        let shared = self.0.clone();
        off_loop(move || shared.sync()).await
    }
}
