//! Opens an image in either store.

use std::path::Path;
use std::rc::Rc;

use super::{Decryption, Store, StoreClient};
use crate::commit_log::CommitMode;
use crate::directory::{ImageFolder, ImageHeader};
use crate::disk::{ClientId, EventSender, Identity, Lookup};
use crate::layers::crypt::Encryption;
use crate::rados::Cluster;
use crate::rbd::format::{Features, HEAD, check_size};
use crate::rbd::{self, Access, Image, Layout, Opened, Unshared};
use crate::support::error::{Context, Result, bail};
use crate::support::spec::Spec;

/// Opens `spec`, whose pool is filled in. The image shows cipher text even with `encryption`.
pub async fn open(
    store: &Store,
    spec: &Spec,
    access: Access,
    encryption: Option<Encryption>,
) -> Result<(Opened, Option<Decryption>)> {
    open_with(store.connect(), spec, access, encryption).await
}

/// The same with any client, which is waited for only if `access` makes sense.
pub async fn open_with(
    client: impl Future<Output = Result<StoreClient>>,
    spec: &Spec,
    mut access: Access,
    encryption: Option<Encryption>,
) -> Result<(Opened, Option<Decryption>)> {
    let opened = async {
        access.read_only |= spec.is_snapshot();
        if access.read_only && access.exclusive {
            bail!(Invalid, "--exclusive is for writers, and this is read-only");
        }
        if access.read_only && access.recovery.as_ref().is_some_and(|recovery| recovery.writes.is_some()) {
            bail!(Invalid, "the device has writes to recover, and this is read-only");
        }
        match &client.await? {
            StoreClient::Directory(_) if access.commit.mode != CommitMode::Data && !access.read_only => {
                bail!(Unsupported, "--commit {} needs a journal, and a directory store has none", access.commit.mode)
            }
            StoreClient::Directory(root) => {
                let peek = async || {
                    let folder = ImageFolder::locate(root, spec)?;
                    peek_in_directory(&folder, &folder.header()?).map(Rc::new)
                };
                let decryption = Decryption::prepare(encryption, peek).await?;
                Ok((in_directory(root, spec, access).await?, decryption))
            }
            StoreClient::Ceph(cluster) => in_cluster(*cluster, spec, access, encryption).await,
        }
    };
    opened.await.context(|| format!("cannot open {spec}"))
}

async fn in_cluster(
    cluster: &'static dyn Cluster,
    spec: &Spec,
    mut access: Access,
    encryption: Option<Encryption>,
) -> Result<(Opened, Option<Decryption>)> {
    let mut is_journaled = false;
    let peek = async || {
        let header = rbd::find(cluster, spec).await?;
        let identity = header.identity(header.snapshot_id(spec).await?).await?;
        access.lookup.check(&identity, spec)?;
        let image = rbd::open_unwatched(&header, identity.snapshot).await?;
        is_journaled = header.mutable_metadata(identity.snapshot).await?.features.has(Features::JOURNALING);
        // Another image may get the name while the keys are being unlocked.
        access.lookup = Lookup::ByIdentity(identity);
        Ok(image)
    };
    let decryption = Decryption::prepare(encryption, peek).await?;
    // A device that exists already must be able to store its writes.
    let is_new_writer = !access.read_only && access.recovery.is_none();
    if is_journaled && is_new_writer && decryption.as_ref().is_some_and(|it| it.keys.ancestors.is_some()) {
        bail!(
            Unsupported,
            "its ancestors have other keys or none, and librbd would replay its journal without any; \
             turn that off with `rbd feature disable IMAGE journaling`, or use --read-only"
        );
    }
    access.encryption = decryption.as_ref().map(|decryption| Rc::new(decryption.ciphers.clone()) as _);
    Ok((rbd::open(cluster, spec, access).await?, decryption))
}

/// The image for a short look, while a writer may have it.
pub(super) fn peek_in_directory(folder: &ImageFolder, header: &ImageHeader) -> Result<Image> {
    let (files, layout) = (Rc::new(folder.peek(header)?), Layout::new(header.order, None)?);
    Ok(Image::new(files, layout, header.size, true, Box::new(Unshared { is_writer: false })))
}

async fn in_directory(root: &Path, spec: &Spec, access: Access) -> Result<Opened> {
    let (folder, read_only) = (ImageFolder::locate(root, spec)?, access.read_only);
    let (header, files) = folder.open(read_only)?;
    let identity = directory_identity(root, spec, &header.id)?;
    check_size(header.size).and(access.lookup.check(&identity, spec))?;
    let image = Image::new(
        Rc::new(files),
        Layout::new(header.order, None)?,
        header.size,
        read_only,
        Box::new(Unshared { is_writer: !read_only }),
    );
    let client = ClientId { instance: uuid::Uuid::new_v4().as_u64_pair().1, address: String::new() };
    let mut recovery = access.recovery;
    if let Some(recovery) = recovery.as_mut().filter(|recovery| !recovery.predecessors.is_empty() && !read_only) {
        if folder.last_writer().map_or(recovery.writes.is_some(), |writer| !recovery.includes(writer)) {
            recovery.fail_unless_forced("another process has had the image open for writing since the last server")?;
        }
        recovery.log.add(&client).and_then(|()| folder.sync_all())?;
    }
    if !read_only {
        folder.record_writer(client.instance)?;
    }
    if let Some(recovery) = &mut recovery {
        recovery.replay(&image, &client).await?;
    }
    Ok(Opened {
        image: image.into(),
        identity,
        client,
        events: EventSender::alone(),
        settings: None,
        may_have_commits: false,
    })
}

pub(super) fn directory_identity(root: &Path, spec: &Spec, id: &str) -> Result<Identity> {
    // A copy of an image's folder has the same id.
    let cluster = root.canonicalize()?.display().to_string();
    Ok(Identity { cluster, pool: 0, namespace: String::new(), image: format!("{spec}/{id}"), snapshot: HEAD })
}
