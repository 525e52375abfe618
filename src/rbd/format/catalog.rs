//! The images of one pool and namespace, by name.

use std::ffi::CStr;
use std::rc::Rc;

use super::codec::{Decode, Encoder};
use super::image_name::id_object;
use super::{Features, HEAD, Header, JournalHeader, JournalShape, MapObject, Settings, format1};
use crate::rados::{Call, Cluster, IoCtx, ReadPolicy, View, WriteOp};
use crate::support::error::{Context, Kind, Result, bail};

pub(super) const DIRECTORY: &CStr = c"rbd_directory";
/// Holds a pool's settings, and in its data the result of checking it.
const POOL_INFO: &CStr = c"rbd_info";
const VALIDATED: &[u8] = b"overwrite validated";
const NAMES_PER_CALL: u64 = 1024;

/// What to create.
pub struct NewImage {
    /// In bytes.
    pub size: u64,
    /// Objects hold `1 << order` bytes.
    pub order: u8,
    /// The stripe unit and count, unless they are the default.
    pub striping: Option<(u64, u64)>,
    /// The id of the pool for the data, if that is another.
    pub data_pool: Option<i64>,
    /// How many objects that makes.
    pub objects: u64,
    /// Its features.
    pub features: Features,
    /// Its journal, if the features have one.
    pub journal: Option<JournalShape>,
}

/// A pool's namespace, as a collection of images.
#[derive(Clone)]
pub struct Catalog {
    pool: Rc<dyn IoCtx>,
    pool_id: i64,
    namespace: String,
}

impl Catalog {
    /// Opens it, and makes sure that the OSDs answer.
    pub async fn open(cluster: &'static dyn Cluster, pool: &str, namespace: &str) -> Result<Self> {
        Self::by_id(cluster, cluster.pool_id(pool).await?, namespace).await
    }

    /// The same for the pool with this id.
    pub async fn by_id(cluster: &'static dyn Cluster, pool_id: i64, namespace: &str) -> Result<Self> {
        let pool = cluster.open_pool(pool_id, namespace, View::Plain)?;
        let found = first_answer(cluster, pool.probe(DIRECTORY)).await.unless(Kind::NotFound)?;
        if found.is_none() && !namespace.is_empty() {
            bail!(NotFound, "the pool has no namespace named {namespace:?}; `rbd namespace ls` lists them");
        }
        Ok(Self { pool, pool_id, namespace: namespace.into() })
    }

    fn header(&self, id: String) -> Result<Header> {
        Header::new(self.pool.clone(), self.pool_id, self.namespace.clone(), id)
    }

    async fn is_format_1(&self, name: &str) -> Result<bool> {
        Ok(self.pool.probe(&format1::header_name(name)?).await.unless(Kind::NotFound)?.is_some())
    }

    /// The image called `name`.
    pub async fn find(&self, name: &str) -> Result<Header> {
        match self.pool.call(&id_object(name)?, [Encoder::new().rbd(c"get_id")]).await.unless(Kind::NotFound)? {
            Some([mut id]) => self.header(id.take_string()?),
            None if self.is_format_1(name).await? => Ok(Header::of_format_1(
                self.pool.clone(),
                self.pool_id,
                self.namespace.clone(),
                format1::header_name(name)?,
            )),
            None => bail!(NotFound, "no such image; `nbd ls POOL` lists them"),
        }
    }

    /// The same, or else what an interrupted creation or removal has left under that name.
    pub async fn find_listed(&self, name: &str) -> Result<Header> {
        let found = self.find(name).await;
        if found.as_ref().is_err_and(|error| error.kind() == Kind::NotFound)
            && let Some([mut id]) = self
                .pool
                .call(DIRECTORY, [Encoder::new().bytes(name).rbd(c"dir_get_id")])
                .await
                .unless(Kind::NotFound)?
        {
            return self.header(id.take_string()?);
        }
        found
    }

    /// The image with this id, or for format 1 this prefix, which was once called `name`.
    pub fn find_again(&self, id: &str, name: &str) -> Result<Header> {
        if !id.contains('.') {
            return self.header(id.into());
        }
        let header =
            Header::of_format_1(self.pool.clone(), self.pool_id, self.namespace.clone(), format1::header_name(name)?);
        header.prefix.get_or_init(|| id.into());
        Ok(header)
    }

    /// The options of this pool, or of one of its images.
    pub async fn settings(&self, image: Option<&Header>) -> Result<Settings> {
        let mut settings = Settings::new(self.pool.cluster());
        // A pool's are in its default namespace, which a user who is confined to another may not be allowed to read.
        let pool = self.pool.cluster().open_pool(self.pool_id, "", View::Plain)?;
        settings.read(&pool, POOL_INFO).await.unless(Kind::Denied)?;
        if let Some(header) = image.filter(|header| !header.is_format_1()) {
            settings.read(&self.pool, &header.object()).await?;
        }
        Ok(settings)
    }

    /// Makes sure that images can keep their data in this pool, and leaves the mark that librbd looks for.
    pub async fn validate_data_pool(&self, id: i64) -> Result<()> {
        let pool = self.pool.cluster().open_pool(id, "", View::Plain)?;
        let mark = pool.read(POOL_INFO, 0..VALIDATED.len() as u64, ReadPolicy::Primary).await;
        match mark.unless(Kind::NotFound).unless(Kind::Denied)? {
            Some(Some(mark)) if mark == VALIDATED => return Ok(()),
            None => return Ok(()),
            Some(_) => {
                let id = pool.allocate_snapshot().await.context(|| "it does not allow RBD's snapshots")?;
                pool.release_snapshot(id).await?;
            }
        }
        for mark in [b"validate", VALIDATED] {
            if pool.write(POOL_INFO, &[WriteOp::Write(0, mark)]).await.unless(Kind::Unsupported)?.is_none() {
                bail!(
                    Unsupported,
                    "it does not allow overwrites; see `ceph osd pool set POOL allow_ec_overwrites true`"
                );
            }
        }
        Ok(())
    }

    /// The names of all images, sorted.
    pub async fn list(&self) -> Result<Vec<String>> {
        let mut names: Vec<String> = Vec::new();
        loop {
            let call = Encoder::new().bytes(names.last().map_or("", |last| last)).u64(NAMES_PER_CALL).rbd(c"dir_list");
            let Some([mut page]) = self.pool.call(DIRECTORY, [call]).await.unless(Kind::NotFound)? else {
                return Ok(names);
            };
            let page = page.take_list(|entry| Ok((entry.take_string()?, entry.take_bytes()?).0))?;
            if page.is_empty() {
                break;
            }
            names.extend(page);
        }
        names.extend(format1::names(&self.pool).await?);
        names.sort();
        Ok(names)
    }

    fn directory_steps(&self, method: &'static CStr, name: &str, id: &str) -> Vec<WriteOp<'static>> {
        let mut ops = vec![WriteOp::Call(Encoder::new().bytes(name).bytes(id).rbd(method))];
        if !self.namespace.is_empty() {
            // Refuses a namespace that is being removed.
            ops.insert(0, WriteOp::Call(Encoder::new().u8(0).rbd(c"dir_state_assert")));
        }
        ops
    }

    async fn create_object(&self, object: &CStr, call: Call) -> Result<()> {
        self.pool.write(object, &[WriteOp::CreateNew, WriteOp::Call(call)]).await
    }

    /// Creates an image, or leaves nothing behind.
    pub async fn create(&self, name: &str, image: &NewImage) -> Result<Header> {
        let header = self.header(uuid::Uuid::new_v4().simple().to_string()[18..].into())?;
        let id = &header.id;
        // In a full pool this waits, before anything has been made.
        let entry = self.directory_steps(c"dir_add_image", name, id);
        if self.is_format_1(name).await? || self.pool.write(DIRECTORY, &entry).await.unless(Kind::Exists)?.is_none() {
            bail!(Exists, "it exists already; choose another name");
        }
        let created = async {
            let arguments = Encoder::new().u64(image.size).u8(image.order).u64(image.features.0);
            let prefix = match image.data_pool {
                Some(_) => format!("rbd_data.{}.{id}", self.pool_id),
                None => format!("rbd_data.{id}"),
            };
            let create = arguments.bytes(prefix).u64(image.data_pool.unwrap_or(-1) as u64).rbd(c"create");
            self.create_object(&header.object(), create).await?;
            if let Some((unit, count)) = image.striping {
                header.modify(Encoder::new().u64(unit).u64(count).rbd(c"set_stripe_unit_count")).await?;
            }
            if image.features.has(Features::OBJECT_MAP) {
                MapObject::new(&header, HEAD)?.resize(image.objects).await?;
            }
            if let Some(shape) = image.journal {
                JournalHeader::new(&header)?.create(shape).await?;
            }
            // Last, so that nobody opens the image by name before it is whole.
            self.create_object(&id_object(name)?, Encoder::new().bytes(id).rbd(c"set_id")).await
        };
        let result = created.await;
        if result.is_err() {
            let _ = self.remove_records(name, &header).await;
        }
        result.map(|()| header)
    }

    /// Removes all records of an image whose data is gone.
    pub async fn remove_records(&self, name: &str, header: &Header) -> Result<()> {
        self.pool.write_even_if_full(&header.object(), &[WriteOp::Remove]).await.unless(Kind::NotFound)?;
        MapObject::new(header, HEAD)?.remove().await?;
        JournalHeader::new(header)?.remove().await?;
        if self.find(name).await.unless(Kind::NotFound)?.is_some_and(|named| named.id == header.id) {
            self.pool.write_even_if_full(&id_object(name)?, &[WriteOp::Remove]).await?;
        }
        self.pool.write_even_if_full(DIRECTORY, &self.directory_steps(c"dir_remove_image", name, &header.id)).await
    }
}

/// Bounds the first request to the OSDs, which would otherwise wait for ever if they are down.
async fn first_answer(cluster: &dyn Cluster, request: impl Future<Output = Result<()>>) -> Result<()> {
    let time = cluster.first_answer_timeout();
    match tokio::time::timeout(time, request).await {
        Ok(Err(error)) if error.kind() == Kind::Denied => {
            bail!(Denied, "{} may not use this pool; it needs `profile rbd` there", cluster.user())
        }
        Ok(result) => result,
        Err(_) => {
            bail!(TimedOut, "no answer from the OSDs within {time:?}; see `ceph status`, or raise --connect-timeout")
        }
    }
}
