//! Creates images, with the layout and features that `rbd create` would give them.

use crate::rados::Cluster;
use crate::rbd::format::{
    Catalog, Features, HEAD, ImmutableMetadata, JournalHeader, JournalShape, MirrorRecord, MirrorState,
    MutableMetadata, NewImage, Settings,
};
use crate::rbd::io::Layout;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MAPPED_OBJECTS_MAX;
use crate::support::spec::{Spec, human_size, parse_size};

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

/// Creates an empty image of `size` bytes beside `model`, with its layout, its data pool and the features that we can
/// give an image.
pub async fn create_like(cluster: &'static dyn Cluster, model: &Spec, name: &str, size: u64) -> Result<()> {
    let catalog = Catalog::open(cluster, &model.pool, &model.namespace).await?;
    let header = catalog.find(&model.image).await?;
    let MutableMetadata { order, features, .. } = header.mutable_metadata(HEAD).await?;
    let ImmutableMetadata { striping, data_pool, .. } = header.immutable_metadata(features).await?;
    let (objects, features) = (Layout::new(order, striping)?.object_count(size), features.creatable());
    let data_pool = features.has(Features::DATA_POOL).then_some(data_pool);
    let journal = match features.has(Features::JOURNALING) {
        true => Some(JournalHeader::new(&header)?.objects().await?.shape),
        false => None,
    };
    catalog.create(name, &NewImage { size, order, striping, objects, features, data_pool, journal }).await.map(drop)
}

/// Creates an empty image.
pub async fn create(cluster: &'static dyn Cluster, spec: &Spec, wanted: CreateOptions) -> Result<()> {
    let catalog = Catalog::open(cluster, &spec.pool, &spec.namespace).await?;
    let settings = catalog.settings(None).await?;
    let mut image = plan(&wanted, &settings)?;
    let data_pool = wanted.data_pool.map_or_else(|| settings.get(c"rbd_default_data_pool"), Ok)?;
    if !data_pool.is_empty() && data_pool != spec.pool {
        let id = cluster.pool_id(&data_pool).await?;
        catalog.validate_data_pool(id).await.context(|| format!("cannot use {data_pool} as a data pool"))?;
        (image.data_pool, image.features) = (Some(id), image.features.with(Features::DATA_POOL));
    }
    if image.features.has(Features::JOURNALING) {
        image.journal = Some(plan_journal(cluster, &settings).await?);
    }
    let header = catalog.create(&spec.image, &image).await?;
    if image.journal.is_some() && header.is_pool_mirrored().await? {
        let mirrored = header.set_mirror_state(&MirrorRecord::generate(), MirrorState::Enabled).await;
        mirrored.context(|| "it was created, but is not mirrored like the rest of its pool")?;
    }
    Ok(())
}

async fn plan_journal(cluster: &'static dyn Cluster, settings: &Settings) -> Result<JournalShape> {
    let number = |option| settings.parsed(option, |text| Ok(parse_size(text, 1)?.min(u8::MAX.into()) as u8));
    let pool = match settings.get(c"rbd_journal_pool")? {
        name if name.is_empty() => -1,
        name => cluster.pool_id(&name).await?,
    };
    JournalShape { order: number(c"rbd_journal_order")?, width: number(c"rbd_journal_splay_width")?, pool }.check()
}

fn plan(wanted: &CreateOptions, settings: &Settings) -> Result<NewImage> {
    let number = |option| settings.parsed(option, |text| parse_size(text, 1));
    let order = match wanted.object_bytes {
        Some(bytes) => Layout::order_of(bytes)?,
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
    Ok(NewImage { size: wanted.size, order, striping, objects, features, data_pool: None, journal: None })
}
