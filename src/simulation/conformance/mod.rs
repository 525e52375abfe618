//! One suite for every implementation of the traits in `rados`. It keeps the simulated cluster honest.
//!
//! `cargo test` runs it on the simulation. `tests/test_conformance.py` runs it on librados and a real cluster.

mod jobs;
mod journal;
mod migration;

use std::ffi::{CStr, CString};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use nix::errno::Errno;
use tokio::time::{sleep, timeout};

use super::cluster::connect;
use crate::rados::WriteOp::*;
use crate::rados::{Cluster, Compression, IoCtx, ReadPolicy, SnapContext, View, WatchEvent};
use crate::rbd::format::{
    Answer, Catalog, Encoder, Features, HEAD, Header, MapObject, Message, ObjectState, Peer, owner_of,
};
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::WATCH_TIMEOUT;

/// Far above any id that the pool has given out and removed.
const SNAPSHOT: u64 = 1 << 20;

fn kind<T>(result: Result<T>) -> Option<Kind> {
    result.err().map(|error| error.kind())
}

fn errno<T>(result: Result<T>) -> Option<Errno> {
    result.err().map(|error| error.errno())
}

/// Each object's state.
async fn digits(map: &MapObject) -> String {
    let states = map.load().await.unwrap();
    (0..states.count()).map(|object| (states.get(object).unwrap() as u8).to_string()).collect()
}

/// Two clients of one cluster, and a name that no object's begins with.
struct Suite {
    clients: [&'static dyn Cluster; 2],
    pool_id: i64,
    unique: String,
}

impl Suite {
    async fn run(clients: [&'static dyn Cluster; 2]) -> Result<()> {
        let (pool_id, unique) = (clients[0].pool_id("rbd").await?, uuid::Uuid::new_v4().simple().to_string());
        assert_eq!(clients[1].pool_name(pool_id).await?, "rbd");
        let suite = Self { clients, pool_id, unique };
        suite.writes().await?;
        suite.grouped_writes().await;
        suite.snapshots_and_copy_up().await?;
        let headers = suite.headers().await?;
        suite.object_map(&headers[0]).await?;
        suite.locks(&headers).await?;
        suite.watches(&headers).await?;
        suite.versions().await?;
        suite.sparsify().await?;
        suite.maps_of_snapshots(&headers[0]).await?;
        suite.snapshot_records(&headers[0]).await?;
        suite.flatten(&headers[0]).await?;
        suite.features_and_metadata(&headers[0]).await?;
        suite.journal(&headers[0]).await?;
        suite.guarded_steps().await?;
        suite.migration_record(&headers[0]).await?;
        suite.suspension_and_fences().await
    }

    fn pool(&self, client: usize, view: View) -> Rc<dyn IoCtx> {
        self.clients[client].open_pool(self.pool_id, "", view).unwrap()
    }

    fn name(&self, prefix: &str) -> CString {
        CString::new(format!("{prefix}{}", self.unique)).unwrap()
    }

    async fn read(&self, view: View<'_>, object: &CStr) -> Option<Vec<u8>> {
        match self.pool(1, view).read(object, 0..6, ReadPolicy::Primary).await {
            Err(error) if error.kind() == Kind::NotFound => None,
            read => Some(read.unwrap().to_vec()),
        }
    }

    async fn writes(&self) -> Result<()> {
        let (pool, object) = (self.pool(0, View::Plain), &*self.name("data"));
        let hint = || Hint(Compression::Unknown);
        // Each operation, the error that it ends in, and the object's start afterwards.
        let script: [(&[_], _, Option<&[u8; 6]>); 13] = [
            (&[AssertExists, Write(0, b"no")], Some(Kind::NotFound), None),
            (&[Remove], Some(Kind::NotFound), None),
            (&[Zero(0..4)], None, None),
            (&[Truncate(0)], None, None),
            (&[hint(), Truncate(0)], None, Some(b"\0\0\0\0\0\0")),
            (&[Write(1, b"abcd"), Write(4, b"e")], None, Some(b"\0abce\0")),
            (&[Write(0, b"no"), CreateNew], Some(Kind::Exists), Some(b"\0abce\0")),
            (&[Zero(2..3)], None, Some(b"\0a\0ce\0")),
            (&[Truncate(4)], None, Some(b"\0a\0c\0\0")),
            (&[WriteZeros(3..5000)], None, Some(b"\0a\0\0\0\0")),
            (&[AssertExists, Remove], None, None),
            (&[WriteZeros(0..1)], None, Some(b"\0\0\0\0\0\0")),
            (
                &[SetAttribute(c"kept", b"1"), SetAttribute(c"gone", b"2"), RemoveAttribute(c"gone")],
                None,
                Some(&[0; 6]),
            ),
        ];
        for (number, (ops, error, data)) in script.into_iter().enumerate() {
            assert_eq!(kind(pool.write(object, ops).await), error, "step {number}");
            assert_eq!(self.read(View::Plain, object).await, data.map(Vec::from), "step {number}");
            assert_eq!(pool.probe(object).await.is_ok(), data.is_some(), "step {number}");
        }
        assert_eq!(pool.attribute(object, c"kept").await?, Some(b"1".into()));
        assert_eq!(pool.attribute(object, c"gone").await?, None);
        // A write is submitted at once, and goes on without its future.
        drop(pool.write(object, &[Write(0, b"unseen")]));
        sleep(Duration::from_secs(1)).await;
        pool.probe_after_writes(object).await?;
        assert_eq!(self.read(View::Plain, object).await.unwrap(), b"unseen");
        let dated = pool.read_dated(object, 2..6, ReadPolicy::Primary).await?;
        assert_eq!(dated, ("seen".into(), pool.modified(object).await?));
        Ok(())
    }

    async fn grouped_writes(&self) {
        let (pool, object) = (self.pool(0, View::Plain), &*self.name("grouped"));
        let group: [&[_]; 4] = [&[AssertExists], &[Write(0, b"first")], &[CreateNew], &[Write(4, b"ty")]];
        let results = join_all(group.map(|ops| pool.write_grouped(object, ops))).await;
        assert_eq!(
            Vec::from_iter(results.into_iter().map(kind)),
            [Some(Kind::NotFound), None, Some(Kind::Exists), None]
        );
        assert_eq!(self.read(View::Plain, object).await.unwrap(), b"firsty");
    }

    async fn snapshots_and_copy_up(&self) -> Result<()> {
        let [first, second] =
            [vec![SNAPSHOT], vec![SNAPSHOT + 1, SNAPSHOT]].map(|ids| SnapContext { sequence: ids[0], ids });
        let [plain, first, second] =
            [View::Plain, View::Preserving(&first), View::Preserving(&second)].map(|view| self.pool(0, view));
        let versions = async |object: &CStr| {
            let mut found = Vec::new();
            for view in [View::Snapshot(SNAPSHOT), View::Snapshot(SNAPSHOT + 1), View::Plain] {
                found.push(self.read(view, object).await.map_or(b'-', |data| data[1]));
            }
            String::from_utf8(found).unwrap()
        };
        let copy_up = |data: &'static [u8]| [CreateNew, Write(1, data)];
        let (new, copied) = (&*self.name("new"), &*self.name("copied"));
        first.write(new, &[Write(1, b"a")]).await?;
        assert_eq!(versions(new).await, "-aa");
        second.write(new, &[Write(1, b"b")]).await?;
        first.write(new, &[Write(1, b"c")]).await?;
        assert_eq!(versions(new).await, "-ac");
        second.write(new, &[Remove]).await?;
        assert_eq!(versions(new).await, "-a-");
        plain.write(copied, &copy_up(b"p")).await?;
        assert_eq!(errno(plain.write(copied, &copy_up(b"q")).await), Some(Errno::EEXIST));
        second.write(copied, &[AssertExists, Write(1, b"w")]).await?;
        assert_eq!(versions(copied).await, "ppw");
        Ok(())
    }

    async fn find(&self, client: usize, id: &str) -> Result<Header> {
        Catalog::by_id(self.clients[client], self.pool_id, "").await?.find(id).await
    }

    /// Makes a striped clone with a snapshot. Its name is its id.
    async fn create_clone(&self, id: &str, features: u64) -> Result<Header> {
        let (pool, name) = (self.pool(0, View::Plain), |prefix: &str| CString::new(format!("{prefix}.{id}")).unwrap());
        let create = Encoder::new().u64(1 << 20).u8(16).u64(features).bytes(format!("rbd_data.{id}")).u64(u64::MAX);
        let parent = Encoder::new().u64(self.pool_id as u64).bytes("").bytes("parent").u64(4).versioned(1);
        let user_snapshot = Encoder::new().u32(0).versioned(1).0;
        pool.write(&name("rbd_id"), &[CreateNew, Call(Encoder::new().bytes(id).rbd(c"set_id"))]).await?;
        for call in [
            create.rbd(c"create"),
            Encoder::new().u64(4096).u64(3).rbd(c"set_stripe_unit_count"),
            parent.u64(900_000).u8(0).rbd(c"parent_attach"),
            Encoder::new().bytes("s").u64(SNAPSHOT).raw(&user_snapshot).rbd(c"snapshot_add"),
        ] {
            pool.write(&name("rbd_header"), &[Call(call)]).await?;
        }
        self.find(0, id).await
    }

    /// Gives a clone's header as each client sees it.
    async fn headers(&self) -> Result<[Header; 2]> {
        let (id, header) = (&self.unique, self.create_clone(&self.unique, 15).await?);
        header.set_size(600_000).await?;
        header.invalidate_map(SNAPSHOT, Features::OBJECT_MAP).await?;
        for (version, size, overlap) in [(HEAD, 600_000, 600_000), (SNAPSHOT, 1 << 20, 900_000)] {
            let found = header.mutable_metadata(version).await?;
            assert_eq!(
                (found.order, found.size, found.features, found.essential),
                (16, size, Features(15), Features(3))
            );
            assert_eq!(found.parent.map(|(spec, overlap)| (spec.snapshot, overlap)), Some((4, overlap)));
            assert_eq!(found.snapshots, SnapContext { sequence: SNAPSHOT, ids: vec![SNAPSHOT] });
            assert_eq!(found.map_invalid, version == SNAPSHOT);
        }
        assert_eq!(kind(header.mutable_metadata(SNAPSHOT + 1).await), Some(Kind::NotFound));
        let fixed = header.immutable_metadata(Features(15)).await?;
        assert_eq!(
            (fixed.prefix, fixed.data_pool, fixed.striping),
            (format!("rbd_data.{id}"), self.pool_id, Some((4096, 3)))
        );
        Ok([header, self.find(1, id).await?])
    }

    async fn object_map(&self, header: &Header) -> Result<()> {
        let map = MapObject::new(header, HEAD)?;
        assert_eq!(kind(map.load().await), Some(Kind::NotFound));
        map.resize(6).await?;
        assert_eq!(kind(map.update(0..1, ObjectState::Written, None).await), Some(Kind::Fenced));
        map.lock().await?;
        map.update(1..3, ObjectState::Written, None).await?;
        map.update(2..5, ObjectState::Pending, Some(ObjectState::Absent)).await?;
        assert_eq!(digits(&map).await, "011220");
        let mut states = map.load().await?;
        states.set(0..2, ObjectState::Unchanged);
        map.save(&states).await.and(map.resize(7).await)?;
        assert_eq!(digits(&map).await, "3312200");
        map.unlock().await
    }

    async fn locks(&self, [ours, theirs]: &[Header; 2]) -> Result<()> {
        let owner = async || theirs.locker().await.unwrap().as_ref().and_then(owner_of);
        assert!(ours.try_lock(1).await? && ours.try_lock(1).await? && !theirs.try_lock(1).await?);
        // Had the first change of the cookie timed out, we would still take it for the first watch's.
        assert!(ours.confirm_lock(1, 2).await? && ours.confirm_lock(1, 3).await? && !theirs.confirm_lock(3, 3).await?);
        theirs.unlock(3).await?;
        assert_eq!(owner().await, Some(Peer { instance: ours.instance(), handle: 3 }));
        let locker = theirs.locker().await?.unwrap();
        assert!(theirs.take_over_lock(&locker, 4).await? && !ours.take_over_lock(&locker, 5).await?);
        assert_eq!(owner().await, Some(Peer { instance: theirs.instance(), handle: 4 }));
        assert!(!ours.confirm_lock(3, 3).await?);
        theirs.unlock(4).await?;
        assert_eq!(owner().await, None);
        Ok(())
    }

    async fn watches(&self, [ours, theirs]: &[Header; 2]) -> Result<()> {
        let ((watch, mut events), before) = (ours.watch()?, theirs.modified().await?);
        assert_eq!(kind(watch.register(&self.name("absent"), WATCH_TIMEOUT).await), Some(Kind::NotFound));
        sleep(Duration::from_secs(2)).await;
        let registration = watch.register(&ours.object(), WATCH_TIMEOUT).await?;
        let me = Peer { instance: ours.instance(), handle: registration.handle() };
        assert!(registration.age().is_some() && theirs.modified().await? > before);
        let answer = async {
            let Some(WatchEvent::Notified(notification)) = events.recv().await else { panic!("the watch was lost") };
            assert_eq!(
                (notification.sender, &*notification.payload),
                (theirs.instance(), &*Message::HeaderUpdate.encode())
            );
            watch.acknowledge(&notification, &Answer::Yes.encode());
        };
        assert_eq!(tokio::join!(theirs.notify(Message::HeaderUpdate), answer).0?.0, [(me, Some(Answer::Yes))]);
        assert_eq!(theirs.list_watchers().await?.0, [(me, None)]);
        registration.unregister().await?;
        assert_eq!(theirs.list_watchers().await?.0, []);
        Ok(())
    }

    /// This ends both clients.
    async fn suspension_and_fences(&self) -> Result<()> {
        let ([ours, theirs], pool, object) = (self.clients, self.pool(0, View::Plain), &*self.name("held"));
        ours.suspend()?;
        let mut write = pool.write(object, &[Write(0, b"resent")]);
        assert!(timeout(Duration::from_secs(2), &mut write).await.is_err());
        assert_eq!(self.read(View::Plain, object).await, None);
        ours.resume()?;
        write.await?;

        let second = ours.second_client().await?;
        assert!(second.instance() != ours.instance() && second.may_blocklist().await?);
        assert!(!theirs.is_blocklisted(&ours.address()?).await?);
        theirs.blocklist(&ours.address()?, 600).await?;
        assert!(second.is_blocklisted(&ours.address()?).await?);
        // The OSD learns of it from the next client that has the new map.
        assert_eq!(self.read(View::Plain, object).await.unwrap(), b"resent");
        assert_eq!(kind(pool.write(object, &[Write(0, b"no")]).await), Some(Kind::Fenced));

        theirs.suspend()?;
        let (pool, ops) = (self.pool(1, View::Plain), [Write(0, b"no")]);
        let (write, mut grouped) = (pool.write(object, &ops), pool.write_grouped(object, &ops));
        assert!(timeout(Duration::from_millis(100), &mut grouped).await.is_err());
        theirs.fence(&Error::new(Kind::Fenced, "fenced"));
        for write in [write, grouped, pool.write_grouped(object, &ops)] {
            assert_eq!(kind(write.await), Some(Kind::Fenced));
        }
        let read = second.open_pool(self.pool_id, "", View::Plain)?.read(object, 0..6, ReadPolicy::Primary).await?;
        assert_eq!(read, &b"resent"[..]);
        Ok(())
    }
}

#[test]
fn the_simulated_cluster_conforms() {
    super::in_world(0, async |world| {
        world.calm.set(true);
        Suite::run([(); 2].map(|()| connect(world.next_id()))).await.unwrap();
    });
}

#[cfg(feature = "cluster-tests")]
async fn a_group_ends_without_a_timer(client: &'static dyn Cluster) -> Result<()> {
    let pool = client.open_pool(client.pool_id("rbd").await?, "", View::Plain)?;
    // A paused clock stands still for as long as a blocking task runs.
    let (_running, stopped) = std::sync::mpsc::channel::<()>();
    tokio::task::spawn_blocking(move || stopped.recv_timeout(Duration::from_secs(60)));
    tokio::time::pause();
    let began = tokio::time::Instant::now();
    let writes = [c"grouped.0", c"grouped.1"].map(|object| pool.write_grouped(object, &[Write(0, b"x"), Remove]));
    crate::support::concurrent::finish_all(writes).await?;
    assert_eq!(began.elapsed(), Duration::ZERO);
    tokio::time::resume();
    Ok(())
}

#[cfg(feature = "cluster-tests")]
#[test]
fn librados_conforms() {
    use crate::rados::{Librados, Options};
    let options = Options { connect_timeout: Duration::from_secs(60), ..Options::default() };
    let suite = async {
        let clients: [&dyn Cluster; 2] = [Librados::connect(&options).await?, Librados::connect(&options).await?];
        a_group_ends_without_a_timer(clients[0]).await?;
        Suite::run(clients).await
    };
    let result = crate::stack::event_loop(suite);
    // A normal exit would destroy librados's global objects under its running threads.
    println!("librados: {result:?}");
    crate::rados::exit(result.is_err().into());
}
