//! What `mount` has done for a volume, so that `umount` can undo it from wherever either was cut short.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::attach::Attachment;
use crate::mapping::{StateDir, advise};
use crate::support::error::{Context, Kind, Result};
use crate::support::spec::Spec;
use crate::support::system::versioned;

const FORMAT: u32 = 1;
const RECORDS: &str = "volumes";
const MOUNTS: &str = "mounts";

/// A volume's mapping, and the places where it is mounted.
#[derive(Serialize, Deserialize)]
pub struct MountRecord {
    format: u32,
    pub attachment: Attachment,
    /// Each is listed before it is mounted, and until all that it caused has been undone.
    pub dirs: Vec<PathBuf>,
}

impl MountRecord {
    pub fn new(attachment: Attachment) -> Self {
        Self { format: FORMAT, attachment, dirs: Vec::new() }
    }
}

/// A volume's file, locked against other commands. It is removed when dropped with nothing in it.
pub struct RecordFile {
    file: File,
    path: PathBuf,
    /// The one mount of the device, which the others are bound from.
    pub global: PathBuf,
}

fn read(file: &File) -> Result<Option<MountRecord>> {
    // A shorter entry may be followed by the end of the last one.
    let first = serde_json::Deserializer::from_reader(io::BufReader::new(file)).into_iter().next().transpose()?;
    first.map(|value| versioned::parse(value, FORMAT)).transpose()
}

impl RecordFile {
    pub fn of(state: &StateDir, spec: &Spec) -> Result<(Self, Option<MountRecord>)> {
        let at = |name: &str| if name.is_empty() { String::new() } else { format!("@{name}") };
        let name = format!("{}{}-image-{}{}", spec.pool, at(&spec.namespace), spec.image, at(&spec.snap));
        Self::open(state, name.as_ref())
    }

    /// The names of the records that list `dir`.
    pub fn listing(state: &StateDir, dir: &Path) -> Result<Vec<PathBuf>> {
        let mut names = Vec::new();
        for file in fs::read_dir(state.0.join(RECORDS)).unless(Kind::NotFound)?.into_iter().flatten() {
            let file = file?;
            let entry = File::open(file.path()).map_err(Into::into).and_then(|file| read(&file)).unless(Kind::NotFound);
            if entry
                .context(|| file.path().display().to_string())?
                .flatten()
                .is_some_and(|entry| entry.dirs.iter().any(|listed| listed == dir))
            {
                names.push(file.file_name().into());
            }
        }
        Ok(names)
    }

    pub fn open(state: &StateDir, name: &Path) -> Result<(Self, Option<MountRecord>)> {
        let path = state.0.join(RECORDS).join(name);
        let open = || -> Result<(Self, Option<MountRecord>)> {
            DirBuilder::new().recursive(true).mode(0o700).create(state.0.join(RECORDS))?;
            loop {
                let file = File::options().read(true).write(true).create(true).truncate(false).open(&path)?;
                file.lock()?;
                // Whoever had the lock may have removed it.
                if file.metadata()?.nlink() > 0 {
                    let (entry, global) = (read(&file)?, state.0.canonicalize()?.join(MOUNTS).join(name));
                    return Ok((Self { file, path: path.clone(), global }, entry));
                }
            }
        };
        open().context(|| format!("cannot use {}", path.display())).map_err(advise)
    }

    pub fn write(&self, entry: Option<&MountRecord>) -> Result<()> {
        let text = entry.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        let written = self.file.write_all_at(&text, 0).and_then(|()| self.file.set_len(text.len() as u64));
        written.context(|| format!("cannot write {}", self.path.display())).map_err(advise)
    }
}

impl Drop for RecordFile {
    fn drop(&mut self) {
        if self.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
