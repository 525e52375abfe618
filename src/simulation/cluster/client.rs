//! [`Cluster`] and [`IoCtx`] for a simulated client.

use std::ffi::CStr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;

use super::osd::{Head, OwnedOp, existing};
use super::watch;
use crate::rados::{
    Call, Clock, Cluster, InFlightLimit, IoCtx, Locker, ObjectStat, ReadPolicy, Revisions, View, Watch, WatchEvent,
    WriteOp,
};
use crate::simulation::commits::{LogRole, MARKER};
use crate::simulation::world::{Defect, World};
use crate::support::error::{Error, Result, bail};

/// Its id is also its address.
struct SimulatedClient {
    id: u64,
    in_flight_limit: InFlightLimit,
}

pub fn connect(id: u64) -> &'static dyn Cluster {
    Box::leak(Box::new(SimulatedClient { id, in_flight_limit: InFlightLimit::default() }))
}

impl SimulatedClient {
    fn submit<T: 'static>(
        &self,
        operation: impl FnOnce(&World) -> Result<T> + 'static,
    ) -> LocalBoxFuture<'static, Result<T>> {
        World::current().submit(self.id, operation)
    }
}

impl Clock for SimulatedClient {
    fn now(&self) -> Duration {
        World::current().began.elapsed()
    }

    fn time_asleep(&self) -> Duration {
        Duration::ZERO
    }

    fn unix_seconds(&self) -> i64 {
        World::current().unix_seconds()
    }
}

#[async_trait(?Send)]
impl Cluster for SimulatedClient {
    fn user(&self) -> &str {
        "client.simulated"
    }

    fn instance(&self) -> u64 {
        self.id
    }

    fn address(&self) -> Result<String> {
        Ok(self.id.to_string())
    }

    fn fsid(&self) -> Result<String> {
        Ok("simulated".into())
    }

    fn setting(&self, option: &CStr) -> Result<String> {
        let value = match option.to_bytes() {
            b"rbd_cache" | b"rbd_blocklist_on_break_lock" => "true",
            // The first is the cluster's default.
            b"rbd_blocklist_expire_seconds" => World::current().choose(&["0", "70", "70"]),
            name if name.ends_with(b"_reads") => "false",
            b"rbd_journal_max_payload_bytes" => World::current().choose(&["16K", "16K", "2K"]),
            b"rbd_journal_max_concurrent_object_sets" => "0",
            b"rbd_cache_size" => "32M",
            b"rbd_cache_max_dirty" => "24M",
            b"rbd_cache_max_dirty_age" => World::current().choose(&["0.01", "0.1", "1"]),
            _ => "",
        };
        Ok(value.into())
    }

    fn first_answer_timeout(&self) -> Duration {
        Duration::from_secs(3600)
    }

    fn read_policy(&self) -> ReadPolicy {
        ReadPolicy::Primary
    }

    fn has_current_replicas(&self) -> bool {
        true
    }

    fn in_flight_limit(&self) -> &InFlightLimit {
        &self.in_flight_limit
    }

    fn stall(&self) -> Option<String> {
        None
    }

    async fn pool_ids(&'static self) -> Result<Vec<i64>> {
        Ok(vec![1])
    }

    async fn pool_id(&'static self, _: &str) -> Result<i64> {
        Ok(1)
    }

    async fn pool_name(&'static self, _: i64) -> Result<String> {
        Ok("rbd".into())
    }

    fn open_pool(&'static self, _: i64, _: &str, view: View) -> Result<Rc<dyn IoCtx>> {
        let (sequence, snapshot) = match view {
            View::Plain | View::EvenIfFull | View::Revisions => (0, None),
            View::Preserving(snapshots) => (snapshots.sequence, None),
            View::Snapshot(id) => (0, Some(id)),
        };
        Ok(Rc::new(SimulatedPool { client: self, sequence, snapshot }))
    }

    async fn blocklist(&'static self, address: &str, seconds: u32) -> Result<()> {
        let (victim, time) =
            (address.parse().unwrap(), Duration::from_secs(if seconds == 0 { 3600 } else { seconds.into() }));
        self.submit(move |world| {
            world.blocklist(victim, self.id, time);
            Ok(())
        })
        .await
    }

    async fn may_blocklist(&'static self) -> Result<bool> {
        self.submit(|_| Ok(true)).await
    }

    async fn is_blocklisted(&'static self, address: &str) -> Result<bool> {
        let client = address.parse().unwrap();
        self.submit(move |world| Ok(world.is_blocklisted(client))).await
    }

    async fn second_client(&'static self) -> Result<&'static dyn Cluster> {
        while World::current().is_cut_off(self.id) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(connect(World::current().next_id()))
    }

    fn suspend(&self) -> Result<()> {
        let world = World::current();
        world.set_suspended(self.id, world.defect.get() != Some(Defect::SendsWhileSuspended));
        Ok(())
    }

    fn is_suspended(&self) -> bool {
        World::current().link(self.id, |link| link.is_suspended)
    }

    fn resume(&self) -> Result<()> {
        World::current().set_suspended(self.id, false);
        Ok(())
    }

    fn fence(&self, _: &Error) {
        World::current().fence(self.id);
    }
}

struct SimulatedPool {
    client: &'static SimulatedClient,
    /// The newest snapshot that its writes preserve.
    sequence: u64,
    /// The one that it reads.
    snapshot: Option<u64>,
}

impl SimulatedPool {
    fn submit_write(&self, object: &CStr, ops: Vec<OwnedOp>) -> LocalBoxFuture<'static, Result<()>> {
        let (client, sequence, object) = (self.client.id, self.sequence, text(object));
        World::current().on_submit(&object, &ops);
        self.client.submit(move |world| world.write(&object, client, sequence, &ops))
    }
}

fn text(name: &CStr) -> String {
    name.to_string_lossy().into()
}

#[async_trait(?Send)]
impl IoCtx for SimulatedPool {
    fn cluster(&self) -> &'static dyn Cluster {
        self.client
    }

    fn write(&self, object: &CStr, ops: &[WriteOp]) -> LocalBoxFuture<'static, Result<()>> {
        self.submit_write(object, ops.iter().map(Into::into).collect())
    }

    async fn write_even_if_full(&self, object: &CStr, ops: &[WriteOp<'_>]) -> Result<()> {
        self.write(object, ops).await
    }

    async fn read(&self, object: &CStr, range: Range<u64>, from: ReadPolicy) -> Result<Bytes> {
        self.read_dated(object, range, from).await.map(|(data, _)| data)
    }

    async fn read_dated(&self, object: &CStr, range: Range<u64>, _: ReadPolicy) -> Result<(Bytes, i64)> {
        let (object, snapshot) = (text(object), self.snapshot);
        let read = move |world: &World| {
            let found = world.osd.borrow().revision(&object, snapshot).map(|it| (it.data.clone(), it.modified));
            let (mut data, modified) = existing(found)?;
            if world.has_defect_now(Defect::ReadsZeros) {
                data.clear();
            }
            data.resize(range.end as usize, 0);
            Ok((Bytes::from(data).slice(range.start as usize..), modified))
        };
        self.client.submit(read).await
    }

    async fn probe(&self, object: &CStr) -> Result<()> {
        self.read(object, 0..0, ReadPolicy::Primary).await.map(drop)
    }

    /// A simulated write that has timed out has reached the object already, or never will.
    async fn probe_after_writes(&self, object: &CStr) -> Result<()> {
        self.probe(object).await
    }

    async fn attribute(&self, object: &CStr, name: &'static CStr) -> Result<Option<Vec<u8>>> {
        let object = text(object);
        self.client
            .submit(move |world| Ok(existing(world.osd.borrow().head(&object))?.attributes.get(&text(name)).cloned()))
            .await
    }

    async fn modified(&self, object: &CStr) -> Result<i64> {
        let object = text(object);
        self.client.submit(move |world| Ok(existing(world.osd.borrow().head(&object))?.modified)).await
    }

    async fn call_all(&self, object: &CStr, calls: &[Call]) -> Result<Vec<Bytes>> {
        let (client, object, calls) = (self.client.id, text(object), calls.to_vec());
        let query = move |world: &World| match &calls[..] {
            [call] if call.input.ends_with(MARKER) && world.role_of(client) == Some(LogRole::Stock) => existing(None),
            calls => world.osd.borrow().query(&object, client, calls),
        };
        self.client.submit(query).await
    }

    async fn locker(&self, object: &CStr, name: &'static CStr) -> Result<Option<Locker>> {
        let object = text(object);
        self.client.submit(move |world| Ok(world.osd.borrow().locker(&object, &text(name)))).await
    }

    async fn allocate_snapshot(&self) -> Result<u64> {
        self.client.submit(|world| Ok(world.next_id())).await
    }

    async fn release_snapshot(&self, _: u64) -> Result<()> {
        self.client.submit(|_| Ok(())).await
    }

    async fn roll_back(&self, object: &CStr, snapshot: u64) -> Result<()> {
        self.submit_write(object, vec![OwnedOp::RollBack(snapshot)]).await
    }

    async fn stat(&self, object: &CStr) -> Result<ObjectStat> {
        let (object, snapshot) = (text(object), self.snapshot);
        let stat = |head: &Head| ObjectStat { bytes: head.data.len() as u64, version: head.version };
        self.client.submit(move |world| existing(world.osd.borrow().revision(&object, snapshot)).map(stat)).await
    }

    async fn revisions(&self, _: &CStr) -> Result<Revisions> {
        bail!(Unsupported, "the simulation does not record which bytes revisions share")
    }

    fn watch(&self) -> (Rc<dyn Watch>, UnboundedReceiver<WatchEvent>) {
        watch::create(self.client.id)
    }

    fn notify(&self, object: &CStr, message: &[u8], time: Duration) -> LocalBoxFuture<'static, Result<Bytes>> {
        Box::pin(watch::notify(self.client.id, text(object), Bytes::copy_from_slice(message), time))
    }
}
