//! Creates images, with the layout and features that `rbd create` would give them.

use super::Layout;
use super::catalog::check_head;
use super::open::{check_size, find};
use crate::directory::Folder;
use crate::rados::{Cluster, Options};
use crate::rbd::format::{Catalog, Features, HEAD, ImmutableMetadata, MutableMetadata, NewImage, Settings};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MAPPED_OBJECTS_MAX;
use crate::support::spec::{Spec, human_size, parse_size};

const DIRECTORY_OBJECT_BYTES: u64 = 4 << 20;

/// What the user asks of a new image. The rest comes from the `rbd_default_*` options.
#[derive(Default, PartialEq, Eq)]
pub struct CreateOptions {
    /// In bytes.
    pub size: u64,
    /// A power of two.
    pub object_bytes: Option<u64>,
    /// The stripe unit in bytes, and the stripe count.
    pub striping: Option<(u64, u64)>,
    /// The pool for the data.
    pub data_pool: Option<String>,
    /// Its features, but for those that follow from the rest.
    pub features: Option<Features>,
    /// Leave out the features that need a single writer.
    pub shared: bool,
}

/// Creates an empty image.
pub async fn create(store: &Store, spec: &Spec, wanted: CreateOptions) -> Result<()> {
    let created = async {
        check_head(spec)?;
        check_size(wanted.size)?;
        let CreateOptions { size, object_bytes, .. } = wanted;
        match store {
            Store::Ceph(options) => in_cluster(options, spec, wanted).await,
            Store::Directory(root) if wanted == CreateOptions { size, object_bytes, ..CreateOptions::default() } => {
                Folder::locate(root, spec)?.create(size, order_of(object_bytes.unwrap_or(DIRECTORY_OBJECT_BYTES))?)
            }
            Store::Directory(_) => bail!(Unsupported, "the directory store takes only --size and --object-size"),
        }
    };
    created.await.context(|| format!("cannot create {spec}"))
}

/// Creates an empty image of `size` bytes beside `model`, with its layout, its data pool and the features that we can
/// give an image.
pub async fn create_like(store: &Store, model: &Spec, spec: &Spec, size: u64) -> Result<()> {
    let created = async {
        check_size(size)?;
        let options = match store {
            Store::Ceph(options) => options,
            Store::Directory(root) => {
                return Folder::locate(root, spec)?.create(size, Folder::locate(root, model)?.header()?.order);
            }
        };
        let (catalog, header) = find(options, model).await?;
        let MutableMetadata { order, features, .. } = header.revision(HEAD).await?;
        let ImmutableMetadata { striping, data_pool, .. } = header.shape(features).await?;
        let (objects, features) = (Layout::new(order, striping)?.object_count(size), features.creatable());
        let data_pool = features.has(Features::DATA_POOL).then_some(data_pool);
        catalog.create(&spec.image, &NewImage { size, order, striping, objects, features, data_pool }).await
    };
    created.await.context(|| format!("cannot create {spec}"))
}

fn order_of(object_bytes: u64) -> Result<u8> {
    if !object_bytes.is_power_of_two() {
        bail!(Invalid, "the object size must be a power of two, not {object_bytes} bytes");
    }
    let order = object_bytes.ilog2() as u8;
    Layout::new(order, None).map(|_| order)
}

async fn in_cluster(options: &Options, spec: &Spec, wanted: CreateOptions) -> Result<()> {
    let cluster = Cluster::connect(options).await?;
    let catalog = Catalog::open(cluster, &spec.pool, &spec.namespace).await?;
    let settings = catalog.settings(None).await?;
    let mut image = plan(&wanted, &settings)?;
    let data_pool = wanted.data_pool.map_or_else(|| settings.get(c"rbd_default_data_pool"), Ok)?;
    if !data_pool.is_empty() && data_pool != spec.pool {
        let id = cluster.pool_id(&data_pool).await?;
        catalog.validate_data_pool(id).await.context(|| format!("cannot use {data_pool} as a data pool"))?;
        (image.data_pool, image.features) = (Some(id), image.features.with(Features::DATA_POOL));
    }
    catalog.create(&spec.image, &image).await
}

fn plan(wanted: &CreateOptions, settings: &Settings) -> Result<NewImage> {
    let number = |option| settings.parsed(option, |text| parse_size(text, 1));
    let order = match wanted.object_bytes {
        Some(bytes) => order_of(bytes)?,
        None => number(c"rbd_default_order")?.min(u8::MAX.into()) as u8,
    };
    let striping = match wanted.striping {
        Some(striping) => Some(striping),
        None => Some((number(c"rbd_default_stripe_unit")?, number(c"rbd_default_stripe_count")?))
            .filter(|pair| *pair != (0, 0)),
    };
    let layout = Layout::new(order, striping)?;
    let striping = striping.filter(|striping| *striping != (layout.object_bytes(), 1));
    let features = wanted.features.map_or_else(|| settings.parsed(c"rbd_default_features", str::parse), Ok)?;
    let features = features.for_new_image(wanted.shared, striping.is_some())?;
    let objects = layout.object_count(wanted.size);
    if features.has(Features::OBJECT_MAP) && objects > MAPPED_OBJECTS_MAX {
        let most = human_size(MAPPED_OBJECTS_MAX * layout.object_bytes());
        bail!(Invalid, "with an object map and this object size, an image can hold at most {most}");
    }
    Ok(NewImage { size: wanted.size, order, striping, objects, features, data_pool: None })
}
