//! Creates, lists and removes images.

use super::Store;
use crate::directory::ImageFolder;
use crate::rados::Librados;
use crate::rbd::format::check_size;
use crate::rbd::{self, CreateOptions, Layout, TrashPolicy};
use crate::support::error::{Context, Result, bail};
use crate::support::spec::Spec;

const DIRECTORY_OBJECT_BYTES: u64 = 4 << 20;

fn check_head(spec: &Spec) -> Result<()> {
    if spec.is_snapshot() {
        bail!(Unsupported, "that names a snapshot; use `rbd snap`");
    }
    Ok(())
}

/// Creates an empty image.
pub async fn create(store: &Store, spec: &Spec, wanted: CreateOptions) -> Result<()> {
    let created = async {
        check_head(spec)?;
        check_size(wanted.size)?;
        let CreateOptions { size, object_bytes, .. } = wanted;
        match store {
            Store::Ceph(options) => rbd::create(Librados::connect(options).await?, spec, wanted).await,
            Store::Directory(root) if wanted == CreateOptions { size, object_bytes, ..CreateOptions::default() } => {
                let folder = ImageFolder::locate(root, spec)?;
                folder.create(size, Layout::order_of(object_bytes.unwrap_or(DIRECTORY_OBJECT_BYTES))?)
            }
            Store::Directory(_) => bail!(Unsupported, "the directory store takes only --size and --object-size"),
        }
    };
    created.await.context(|| format!("cannot create {spec}"))
}

/// Creates an empty image of `size` bytes beside `model`, and as like it as can be.
pub async fn create_like(store: &Store, model: &Spec, spec: &Spec, size: u64) -> Result<()> {
    let created = async {
        check_size(size)?;
        match store {
            Store::Ceph(options) => rbd::create_like(Librados::connect(options).await?, model, &spec.image, size).await,
            Store::Directory(root) => {
                ImageFolder::locate(root, spec)?.create(size, ImageFolder::locate(root, model)?.header()?.order)
            }
        }
    };
    created.await.context(|| format!("cannot create {spec}"))
}

/// The names of the images in a pool's namespace, sorted.
pub async fn list(store: &Store, pool: &str, namespace: &str) -> Result<Vec<String>> {
    let listed = async { store.connect().await?.list(pool, namespace).await };
    listed.await.context(|| format!("cannot list {pool}"))
}

/// Removes an image that nobody is using. `progress` is told how many objects are done, and of how many.
pub async fn remove(store: &Store, spec: &Spec, progress: impl Fn(u64, u64)) -> Result<()> {
    remove_with(TrashPolicy::Honour, store, spec, progress).await
}

/// The same for one that this process has created, and that is of no use in the trash.
pub async fn remove_own(store: &Store, spec: &Spec) -> Result<()> {
    remove_with(TrashPolicy::Ignore, store, spec, |_, _| {}).await
}

async fn remove_with(trash: TrashPolicy, store: &Store, spec: &Spec, progress: impl Fn(u64, u64)) -> Result<()> {
    let removed = async {
        check_head(spec)?;
        match store {
            Store::Directory(root) => ImageFolder::locate(root, spec)?.remove(progress),
            Store::Ceph(options) => rbd::remove(Librados::connect(options).await?, spec, trash, progress).await,
        }
    };
    removed.await.context(|| format!("cannot remove {spec}"))
}
