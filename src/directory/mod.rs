//! The embedded store: `ROOT/POOL/IMAGE/` holds a header and one sparse file for each object.
//!
//! `docs/formats.md` describes it. An image appears and disappears by one rename, so none is ever half there.
//! A `flock` on the image's folder admits one writer, or any number of readers. This folder may use `disk` and `support`.

mod metadata;
mod objects;

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use objects::ObjectFiles;

use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;
use crate::support::system::versioned;

const FORMAT: u32 = 1;
const HEADER_FILE: &str = "header.json";
/// A symbolic link, since that needs no space.
const WRITER_LINK: &str = "writer";

/// All that describes an image.
#[derive(Serialize, Deserialize)]
pub struct ImageHeader {
    format: u32,
    /// Letters and digits, used in the objects' names.
    pub id: String,
    /// In bytes.
    pub size: u64,
    /// Objects hold `1 << order` bytes.
    pub order: u8,
}

impl ImageHeader {
    /// What each object's name begins with.
    pub fn prefix(&self) -> String {
        format!("rbd_data.{}", self.id)
    }
}

/// One image's folder, which need not exist.
pub struct ImageFolder {
    pool: PathBuf,
    path: PathBuf,
}

impl ImageFolder {
    /// Where `spec` belongs in the store at `root`.
    pub fn locate(root: &Path, spec: &Spec) -> Result<Self> {
        if spec.is_snapshot() {
            bail!(Unsupported, "the directory store has no snapshots");
        }
        let pool = pool_path(root, &spec.pool, &spec.namespace)?;
        Ok(Self { path: pool.join(plain_name(&spec.image)?), pool })
    }

    /// Makes the image, and the store and pool if they are new.
    pub fn create(&self, size: u64, order: u8) -> Result<()> {
        let header = ImageHeader { format: FORMAT, id: Uuid::new_v4().simple().to_string()[..14].into(), size, order };
        let draft = self.pool.join(format!(".new-{}", header.id));
        let publish = || -> Result<()> {
            fs::create_dir_all(&self.pool)?;
            DirBuilder::new().mode(0o700).create(&draft)?;
            let mut file = File::create_new(draft.join(HEADER_FILE))?;
            writeln!(file, "{}", serde_json::to_string_pretty(&header)?)?;
            file.sync_all()?;
            File::open(&draft)?.sync_all()?;
            // A rename never replaces a folder that has anything in it.
            match fs::rename(&draft, &self.path) {
                Err(_) if self.path.exists() => bail!(Exists, "it exists already; choose another name"),
                result => result?,
            }
            // The pool's folder and the store's may be new too.
            self.pool.ancestors().take(3).try_for_each(|folder| Ok(File::open(folder)?.sync_all()?))
        };
        publish().inspect_err(|_| drop(fs::remove_dir_all(&draft))).context(|| self.path.display())
    }

    /// Reads the header.
    pub fn header(&self) -> Result<ImageHeader> {
        let path = self.path.join(HEADER_FILE);
        let Some(text) = fs::read(&path).context(|| path.display()).unless(Kind::NotFound)? else {
            bail!(NotFound, "no such image in {}; `nbd create` makes one", self.pool.display());
        };
        let damaged = || format!("{} is damaged", path.display());
        let header: ImageHeader = match versioned::parse(serde_json::from_slice(&text).context(damaged)?, FORMAT) {
            Err(error) if error.kind() == Kind::Unsupported => return Err(error).context(|| path.display()),
            header => header.context(damaged)?,
        };
        if !header.id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            bail!(Invalid, "{}: the id has more than letters and digits", damaged());
        }
        Ok(header)
    }

    /// Locks the image for one writer or for any number of readers, until the files are dropped.
    pub fn open(&self, read_only: bool) -> Result<(ImageHeader, ObjectFiles)> {
        let seen = self.header()?;
        let folder = File::open(&self.path)?;
        match if read_only { folder.try_lock_shared() } else { folder.try_lock() } {
            Err(TryLockError::WouldBlock) => {
                bail!(Busy, "another process is using it; `nbd stats` shows mappings and exports")
            }
            result => result.map_err(std::io::Error::from)?,
        }
        let header = self.header()?;
        if header.id != seen.id {
            bail!(Busy, "it was replaced just now");
        }
        let files = ObjectFiles::new(folder, header.prefix());
        Ok((header, files))
    }

    /// The objects, for a short look. Nothing is locked, so a writer may be changing them.
    pub fn peek(&self, header: &ImageHeader) -> Result<ObjectFiles> {
        Ok(ObjectFiles::new(File::open(&self.path)?, header.prefix()))
    }

    /// The number that the image's latest writer has left, if it could.
    pub fn last_writer(&self) -> Option<u64> {
        fs::read_link(self.path.join(WRITER_LINK)).ok()?.to_str()?.parse().ok()
    }

    /// Leaves our number, or at least nobody else's. We have the writer's lock.
    pub fn record_writer(&self, writer: u64) -> Result<()> {
        let (link, draft) = (self.path.join(WRITER_LINK), self.path.join("writer.new"));
        let _ = fs::remove_file(&draft);
        let recorded = std::os::unix::fs::symlink(writer.to_string(), &draft).and_then(|()| fs::rename(&draft, &link));
        recorded.or_else(|_| fs::remove_file(&link)).unless(Kind::NotFound).map(drop).context(|| link.display())
    }

    /// Makes stable what a writer that has died had not synced.
    pub fn sync_all(&self) -> Result<()> {
        nix::unistd::syncfs(File::open(&self.path)?).context(|| self.path.display())
    }

    /// Removes the image, unless it is in use. `progress` is told how many files are gone, and of how many.
    pub fn remove(&self, progress: impl Fn(u64, u64)) -> Result<()> {
        let (header, _lock) = self.open(false)?;
        let hidden = self.pool.join(format!(".removed-{}", header.id));
        fs::rename(&self.path, &hidden)?;
        File::open(&self.pool)?.sync_all()?;
        let empty = || -> Result<()> {
            let total = fs::read_dir(&hidden)?.count() as u64;
            for (done, entry) in (1..).zip(fs::read_dir(&hidden)?) {
                fs::remove_file(entry?.path())?;
                progress(done, total);
            }
            Ok(fs::remove_dir(&hidden)?)
        };
        empty().context(|| hidden.display())
    }
}

/// The names of a pool's images, sorted. A pool begins with its first image, so an unknown one is empty.
pub fn list(root: &Path, pool: &str, namespace: &str) -> Result<Vec<String>> {
    let path = pool_path(root, pool, namespace)?;
    fs::metadata(root).context(|| root.display())?;
    let mut names = Vec::new();
    for entry in fs::read_dir(&path).context(|| path.display()).unless(Kind::NotFound)?.into_iter().flatten() {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if plain_name(&name).is_ok() && path.join(&name).join(HEADER_FILE).try_exists().unwrap_or_default() {
            names.push(name);
        }
    }
    names.sort();
    Ok(names)
}

fn pool_path(root: &Path, pool: &str, namespace: &str) -> Result<PathBuf> {
    if !namespace.is_empty() {
        bail!(Unsupported, "the directory store has no namespaces");
    }
    Ok(root.join(plain_name(pool)?))
}

/// Keeps names from leading out of the store, and from meeting our own temporary ones.
fn plain_name(name: &str) -> Result<&str> {
    if name.is_empty() || name.starts_with('.') || name.contains('/') {
        bail!(Invalid, "in the directory store a name cannot be empty, start with '.' or contain '/'");
    }
    Ok(name)
}
