//! A journal's header, `journal.<id>`, and the objects that hold its entries.
//!
//! Entries are dealt out in turn to the `width` objects of the *active set*. When one of those is full, the next set
//! becomes active. Each *client* records how far it has applied the entries: the image itself, and every mirror.

use std::ffi::{CStr, CString};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};

use super::codec::{Decode, Encoder, object_name};
use super::journal_event::ENTRY_OVERHEAD_BYTES;
use super::{EntryId, Header, LogPosition, SnapshotName};
use crate::rados::{Call, IoCtx, ReadPolicy, ThrottleClass, View, WriteOp};
use crate::support::concurrent::finish_all;
use crate::support::error::{Context, Kind, Result, bail};

const ITEMS_PER_CALL: u64 = 64;
const ANSWER_TIME_MAX: Duration = Duration::from_secs(5);
/// The kinds of client.
const IMAGE_CLIENT: u32 = 0;
const MIRROR_CLIENT: u32 = 1;
const DISCONNECTED: u8 = 1;
const NEW_TAG_CLASS: u64 = u64::MAX;
/// An object is left at this length whatever its order says, since an OSD allows only 128 MiB.
const FILLED_BYTES_MAX: u64 = 64 << 20;

/// What is fixed when a journal is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JournalShape {
    /// An object is full at `1 << order` bytes.
    pub order: u8,
    /// How many objects a set has.
    pub width: u8,
    /// The id of the objects' pool, or -1 for the image's.
    pub pool: i64,
}

impl JournalShape {
    /// Refuses one that librbd would refuse.
    pub fn check(self) -> Result<Self> {
        if !(12..=64).contains(&self.order) || self.width == 0 {
            bail!(Invalid, "a journal's order must be from 12 to 64, and its splay width at least 1");
        }
        Ok(self)
    }

    /// The length at which an object is full.
    pub fn object_bytes(self) -> u64 {
        1_u64.checked_shl(self.order.into()).unwrap_or(u64::MAX).min(FILLED_BYTES_MAX)
    }
}

/// An entry, and the number of the object that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryPosition {
    /// The object.
    pub object: u64,
    /// The entry.
    pub id: EntryId,
}

/// One reader of the journal.
#[derive(Clone, Debug)]
pub struct JournalClient {
    /// Empty for the image itself.
    pub id: Bytes,
    data: Bytes,
    /// The last entry that it has applied, and then the last in each other column of objects, newest first.
    pub position: Vec<EntryPosition>,
    /// One that has fallen too far behind is not, and keeps no entries from being removed.
    pub is_connected: bool,
}

impl JournalClient {
    /// Reads one from the front of `data`.
    pub fn decode(data: &mut Bytes) -> Result<Self> {
        let mut client = data.take_versioned()?;
        let (id, data) = (client.take_bytes()?, client.take_bytes()?);
        let position = client.take_versioned()?.take_list(|list| {
            let mut at = list.take_versioned()?;
            let (object, tag, number) = (at.try_get_u64_le()?, at.try_get_u64_le()?, at.try_get_u64_le()?);
            Ok(EntryPosition { object, id: EntryId { tag, number } })
        })?;
        Ok(Self { id, data, position, is_connected: client.try_get_u8()? != DISCONNECTED })
    }

    /// What a client of this kind keeps, if it is one.
    fn data_of(&self, kind: u32) -> Result<Option<Bytes>> {
        let mut data = self.data.clone().take_versioned()?;
        Ok((data.try_get_u32_le()? == kind).then_some(data))
    }

    /// The class of the image's tags.
    pub fn tag_class(&self) -> Result<u64> {
        let Some(mut data) = self.data_of(IMAGE_CLIENT)? else { bail!(Invalid, "its first client is not the image") };
        Ok(data.try_get_u64_le()?)
    }

    /// If it is a mirror, the snapshots that it has taken to copy the image.
    pub fn mirror_snapshots(&self) -> Result<Option<Vec<SnapshotName>>> {
        let Some(mut data) = self.data_of(MIRROR_CLIENT)? else { return Ok(None) };
        let (_image, _state, _objects) = (data.take_bytes()?, data.try_get_u32_le()?, data.try_get_u64_le()?);
        let snapshots = data.take_list(|point| {
            let (name, _from) = (point.take_bytes()?, point.take_bytes()?);
            let _progress = (point.try_get_u8()? != 0).then(|| point.try_get_u64_le()).transpose()?;
            Ok(SnapshotName::in_namespace(name, point.take_versioned()?))
        });
        snapshots.map(Some)
    }
}

/// What one owner of the lock has put before its entries.
pub struct JournalTag {
    /// Later ones have higher numbers.
    pub number: u64,
    /// Whether its entries were made in this cluster.
    pub is_local: bool,
    /// Where its first entry is in a local commit log. With a nil id, flushes were answered from the journal alone.
    pub source: Option<LogPosition>,
}

impl JournalTag {
    /// Reads one from the front of `data`.
    pub fn decode(data: &mut Bytes) -> Result<Self> {
        let mut tag = data.take_versioned()?;
        let (number, _class, mut data) = (tag.try_get_u64_le()?, tag.try_get_u64_le()?, tag.take_bytes()?);
        let (cluster, _predecessors_cluster) = (data.take_bytes()?, data.take_bytes()?);
        let _predecessor = (data.try_get_u8()?, data.try_get_u64_le()?, data.try_get_u64_le()?);
        Ok(Self { number, is_local: cluster.is_empty(), source: LogPosition::decode(data) })
    }
}

/// A journal's header.
#[derive(Clone)]
pub struct JournalHeader {
    header: Header,
    object: CString,
}

impl JournalHeader {
    /// The image's.
    pub fn new(header: &Header) -> Result<Self> {
        Ok(Self { header: header.clone(), object: object_name(format!("journal.{}", header.id))? })
    }

    /// The header of the image itself.
    pub fn image(&self) -> &Header {
        &self.header
    }

    async fn get<const N: usize>(&self, methods: [&'static CStr; N]) -> Result<[Bytes; N]> {
        self.header.pool.call(&self.object, methods.map(|method| Encoder::new().journal(method))).await
    }

    async fn query(&self, call: Call) -> Result<Bytes> {
        self.header.pool.call(&self.object, [call]).await.map(|[output]| output)
    }

    async fn change(&self, call: Call) -> Result<()> {
        self.header.change_object(&self.object, &[WriteOp::Call(call)]).await
    }

    /// Creates the journal, with the image as its client and this cluster as the primary.
    pub async fn create(&self, shape: JournalShape) -> Result<()> {
        self.change(Encoder::new().u8(shape.order).u8(shape.width).u64(shape.pool as u64).journal(c"create")).await?;
        self.allocate_tag(NEW_TAG_CLASS, None, None).await?;
        // The first class is 0, and nobody has asked for a resync.
        let data = Encoder::new().u32(IMAGE_CLIENT).u64(0).u8(0).versioned(2);
        self.change(Encoder::new().bytes("").bytes(data.0).journal(c"client_register")).await
    }

    /// Removes the journal, if there is one.
    pub async fn remove(&self) -> Result<()> {
        let Some(objects) = self.objects().await.unless(Kind::NotFound)? else { return Ok(()) };
        let (minimum, active) = self.sets().await?;
        for set in minimum..=active {
            objects.remove_set(set).await?;
        }
        self.header.change_object(&self.object, &[WriteOp::Remove]).await.unless(Kind::NotFound).map(drop)
    }

    /// Whether nothing was ever appended.
    pub async fn is_unused(&self) -> Result<bool> {
        Ok(self.sets().await? == (0, 0) && self.objects().await?.length(0).await? == 0)
    }

    /// The objects that hold the entries.
    pub async fn objects(&self) -> Result<JournalObjects> {
        let [mut order, mut width, mut pool] = self.get([c"get_order", c"get_splay_width", c"get_pool_id"]).await?;
        let (order, width, pool) = (order.try_get_u8()?, width.try_get_u8()?, pool.try_get_i64_le()?);
        let pool_id = if pool < 0 { self.header.pool_id } else { pool };
        Ok(JournalObjects {
            shape: JournalShape { order, width, pool }.check()?,
            pool: self.header.open_pool(pool_id, View::Plain)?,
            header: self.header.clone(),
        })
    }

    /// The oldest set that has not been removed, and the active one.
    pub async fn sets(&self) -> Result<(u64, u64)> {
        let [mut minimum, mut active] = self.get([c"get_minimum_set", c"get_active_set"]).await?;
        Ok((minimum.try_get_u64_le()?, active.try_get_u64_le()?))
    }

    /// Makes a later set the active one.
    pub async fn set_active(&self, set: u64) -> Result<()> {
        self.change(Encoder::new().u64(set).journal(c"set_active_set")).await
    }

    /// Records that the sets below this one have been removed. A mirror may have got further already.
    pub async fn set_minimum(&self, set: u64) -> Result<()> {
        match self.change(Encoder::new().u64(set).journal(c"set_minimum_set")).await {
            Err(error) if error.errno() == nix::errno::Errno::ESTALE => Ok(()),
            result => result,
        }
    }

    /// The image as a client.
    pub async fn image_client(&self) -> Result<JournalClient> {
        JournalClient::decode(&mut self.query(Encoder::new().bytes("").journal(c"get_client")).await?)
    }

    /// All clients.
    pub async fn clients(&self) -> Result<Vec<JournalClient>> {
        let mut clients: Vec<JournalClient> = Vec::new();
        loop {
            let after = clients.last().map_or(&[][..], |client| &client.id);
            let mut page = self.query(Encoder::new().bytes(after).u64(ITEMS_PER_CALL).journal(c"client_list")).await?;
            let page = page.take_list(JournalClient::decode)?;
            let is_last = (page.len() as u64) < ITEMS_PER_CALL;
            clients.extend(page);
            if is_last {
                return Ok(clients);
            }
        }
    }

    /// Records how far the image's objects have followed the journal.
    pub async fn commit(&self, position: &[EntryPosition]) -> Result<()> {
        let position = Encoder::new().list(position, |out, at| {
            out.raw(&Encoder::new().u64(at.object).u64(at.id.tag).u64(at.id.number).versioned(1).0)
        });
        self.change(Encoder::new().bytes("").raw(&position.versioned(1).0).journal(c"client_commit")).await
    }

    /// Stops keeping entries for a client.
    pub async fn disconnect(&self, client: &JournalClient) -> Result<()> {
        let call = Encoder::new().bytes(&client.id).u8(DISCONNECTED).journal(c"client_update_state");
        self.change(call).await.unless(Kind::NotFound).map(drop)
    }

    /// Removes a client.
    pub async fn unregister(&self, client: &JournalClient) -> Result<()> {
        self.change(Encoder::new().bytes(&client.id).journal(c"client_unregister"))
            .await
            .unless(Kind::NotFound)
            .map(drop)
    }

    /// The image's tags, oldest first, from that of its commit position on or earlier.
    pub async fn tags(&self) -> Result<Vec<JournalTag>> {
        let (class, mut tags) = (self.image_client().await?.tag_class()?, Vec::<JournalTag>::new());
        loop {
            let after = tags.last().map_or(0, |tag| tag.number);
            let call = Encoder::new().u64(after).u64(ITEMS_PER_CALL).bytes("").u8(1).u64(class).journal(c"tag_list");
            let page = self.query(call).await?.take_list(JournalTag::decode)?;
            let is_last = (page.len() as u64) < ITEMS_PER_CALL;
            tags.extend(page);
            if is_last {
                return Ok(tags);
            }
        }
    }

    /// Whether this cluster may write to the image: the newest tag names no other cluster, and was not demoted.
    pub async fn is_primary(&self) -> Result<bool> {
        self.tags().await?.pop().map_or_else(|| bail!(Invalid, "it has no tag"), |newest| Ok(newest.is_local))
    }

    /// Begins a tag of this cluster, whose entries follow `last`, and are a local log's records if `source` is given.
    pub async fn allocate_tag(&self, class: u64, last: Option<EntryId>, source: Option<LogPosition>) -> Result<u64> {
        let [mut tag] = self.get([c"get_next_tag_tid"]).await?;
        let (tag, id) = (tag.try_get_u64_le()?, last.unwrap_or_default());
        let data = Encoder::new().bytes("").bytes("").u8(last.is_some().into()).u64(id.tag).u64(id.number);
        let data = source.into_iter().fold(data, |data, source| source.encode(data));
        self.change(Encoder::new().u64(tag).u64(class).bytes(data.0).journal(c"tag_create")).await.map(|()| tag)
    }

    /// Has the mirrors read this header again. It does not wait for them.
    pub fn announce(&self) {
        drop(self.header.pool.notify(&self.object, &[], ANSWER_TIME_MAX));
    }

    /// `rbd_journal_max_concurrent_object_sets`, unless it is off.
    pub fn lag_sets_max(&self) -> Option<u64> {
        Some(self.header.op_options.get().journal_lag_sets).filter(|sets| *sets > 0)
    }
}

/// The objects of one journal, by number.
#[derive(Clone)]
pub struct JournalObjects {
    /// How they are laid out.
    pub shape: JournalShape,
    header: Header,
    pool: Rc<dyn IoCtx>,
}

impl JournalObjects {
    /// An object's name.
    pub fn name(&self, object: u64) -> Result<CString> {
        object_name(format!("journal_data.{}.{}.{object}", self.header.pool_id, self.header.id))
    }

    /// How many objects a set has.
    pub fn width(&self) -> u64 {
        self.shape.width.into()
    }

    /// The objects of a set.
    pub fn of_set(&self, set: u64) -> Range<u64> {
        set * self.width()..(set + 1) * self.width()
    }

    /// The longest event that an entry should have.
    pub fn event_bytes_max(&self) -> u64 {
        let limit = Some(self.header.op_options.get().journal_entry_bytes).filter(|bytes| *bytes > 0);
        limit.unwrap_or(u64::MAX).min(self.shape.object_bytes() - ENTRY_OVERHEAD_BYTES)
    }

    /// The time for an entry, since 1970.
    pub fn now(&self) -> Duration {
        Duration::from_secs(self.header.cluster().unix_seconds().unsigned_abs())
    }

    /// An object's length, which is 0 if it is absent.
    pub async fn length(&self, object: u64) -> Result<u64> {
        Ok(self.pool.stat(&self.name(object)?).await.unless(Kind::NotFound)?.map_or(0, |stat| stat.bytes))
    }

    /// Exactly the bytes of `range`.
    pub async fn read(&self, object: u64, range: Range<u64>) -> Result<Bytes> {
        let _entered =
            self.header.cluster().in_flight_limit().enter(ThrottleClass::Read, range.end - range.start).await;
        self.pool.read(&self.name(object)?, range, ReadPolicy::Primary).await
    }

    /// Puts entries at the object's end, which is at `offset`. Unlike an append, this may be sent twice.
    pub async fn write(&self, object: u64, offset: u64, entries: &[u8]) -> Result<()> {
        let name = self.name(object)?;
        let _entered = self.header.cluster().in_flight_limit().enter(ThrottleClass::Write, entries.len() as u64).await;
        let write = async { self.pool.write(&name, &[WriteOp::Write(offset, entries)]).await };
        self.header.leased(write).await.context(|| format!("cannot write {name:?}"))
    }

    /// Removes the objects of a set.
    pub async fn remove_set(&self, set: u64) -> Result<()> {
        let remove = async |object: u64| {
            let name = self.name(object)?;
            self.header.leased(self.pool.write_even_if_full(&name, &[WriteOp::Remove])).await.unless(Kind::NotFound)
        };
        finish_all(self.of_set(set).map(remove)).await.map(drop)
    }
}
