//! What stands in for librados in unit tests: the same calls, sent to the simulated cluster.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::classes::{HEADER, Image};
use super::world::World;
use crate::rados::{Call, Locker, Options, ReadPolicy, Step, ThrottleClass, View};
use crate::rbd::format::{Encoder, Features, Peer};
use crate::support::error::{Error, Result, bail};

/// A client. Its id is the name in its options, and also its address.
pub struct Cluster(u64);

impl Cluster {
    pub async fn connect(options: &Options) -> Result<&'static Self> {
        Ok(Box::leak(Self(options.name.as_ref().unwrap().parse().unwrap()).into()))
    }

    fn submit<T: 'static, F: FnOnce(&World) -> Result<T> + 'static>(
        &self,
        operation: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        World::current().submit(self.0, operation)
    }

    pub fn setting(&self, option: &CStr) -> Result<String> {
        let value = match option.to_bytes() {
            b"rbd_cache" | b"rbd_blocklist_on_break_lock" => "true",
            b"rbd_blocklist_expire_seconds" => "0",
            name if name.ends_with(b"_reads") => "false",
            b"rbd_cache_size" => "32M",
            b"rbd_cache_max_dirty" => "24M",
            b"rbd_cache_max_dirty_age" => World::current().choose(&["0.01", "0.1", "1"]),
            _ => "",
        };
        Ok(value.into())
    }

    pub async fn first_contact<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        request.await
    }

    pub fn fsid(&self) -> Result<String> {
        Ok("simulated".into())
    }

    pub fn instance(&self) -> u64 {
        self.0
    }

    pub fn address(&self) -> Result<String> {
        Ok(self.0.to_string())
    }

    pub async fn pool_id(&self, _: &str) -> Result<i64> {
        Ok(1)
    }

    pub async fn blocklist(&self, address: &str, _: u32) -> Result<()> {
        let (me, victim) = (self.0, address.parse().unwrap());
        let add = move |world: &World| {
            world.blocklist.borrow_mut().entry(victim).or_insert(me);
            world.link(victim, |link| link.is_pardoned = false);
            world.drop_watches(victim);
            Ok(())
        };
        self.submit(add).await
    }

    pub async fn is_blocklisted(&self, address: &str) -> Result<bool> {
        let client = address.parse().unwrap();
        self.submit(move |world| Ok(world.is_blocklisted(client))).await
    }

    pub async fn may_blocklist(&self) -> Result<bool> {
        self.submit(|_| Ok(true)).await
    }

    pub async fn second_client(&self) -> Result<&'static Self> {
        while World::current().link(self.0, |link| link.cut_since.is_some()) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Ok(Box::leak(Self(World::current().next_id()).into()))
    }

    pub fn suspend(&self) -> Result<()> {
        World::current().set_suspended(self.0, true);
        Ok(())
    }

    pub fn resume(&self) -> Result<()> {
        World::current().set_suspended(self.0, false);
        Ok(())
    }

    pub fn fence(&self, _: &Error) {
        World::current().fence(self.0);
    }

    pub fn stall(&self) -> Option<String> {
        None
    }

    pub fn read_policy(&self) -> ReadPolicy {
        ReadPolicy::Primary
    }

    pub fn has_current_replicas(&self) -> bool {
        true
    }

    pub async fn enter(&self, _: ThrottleClass, _: u64) {}
}

#[derive(Clone)]
pub struct Pool {
    cluster: &'static Cluster,
    /// The newest snapshot that its writes preserve.
    sequence: u64,
}

fn text(name: &CStr) -> String {
    name.to_string_lossy().into()
}

impl Pool {
    pub fn open(cluster: &'static Cluster, _: i64, _: &str, view: View) -> Result<Self> {
        Ok(Self { cluster, sequence: if let View::Preserving(snapshots) = view { snapshots.sequence } else { 0 } })
    }

    pub fn cluster(&self) -> &'static Cluster {
        self.cluster
    }

    /// Only an operation's first step is ever one that can fail, so it applies whole or not at all.
    pub fn write(&self, object: &CStr, steps: &[Step]) -> impl Future<Output = Result<()>> + use<> {
        let (client, sequence, object) = (self.cluster.0, self.sequence, text(object));
        let effects: Vec<_> = steps.iter().map(Image::effect).collect();
        self.cluster.submit(move |world| {
            let image = &mut *world.image.borrow_mut();
            if image.prepare(&object, sequence) && image.features.has(Features::EXCLUSIVE_LOCK) {
                // A dead owner's last writes may land while its heir is cutting it off.
                let is_owner =
                    image.locker(HEADER, "rbd_lock").is_some_and(|locker| locker.address == client.to_string());
                assert!(is_owner || world.is_dead(client), "{object} is changed without the lock");
            }
            effects.into_iter().try_for_each(|effect| effect(image, &object, client))
        })
    }

    pub async fn write_even_if_full(&self, object: &CStr, steps: &[Step<'_>]) -> Result<()> {
        self.write(object, steps).await
    }

    pub async fn read(&self, object: &CStr, range: Range<u64>, _: ReadPolicy) -> Result<Bytes> {
        let object = text(object);
        let read = move |world: &World| {
            let Some(mut data) = world.image.borrow().read(&object).map(Vec::from) else { bail!(NotFound, "absent") };
            data.resize(range.end as usize, 0);
            Ok(Bytes::from(data).slice(range.start as usize..))
        };
        self.cluster.submit(read).await
    }

    pub async fn try_snapshot(&self) -> Result<()> {
        unreachable!("the simulation creates no image")
    }

    pub async fn probe_after_writes(&self, object: &CStr) -> Result<()> {
        self.probe(object).await
    }

    pub async fn probe(&self, object: &CStr) -> Result<()> {
        self.read(object, 0..0, ReadPolicy::Primary).await.map(drop)
    }

    pub async fn call<const N: usize>(&self, object: &CStr, calls: [Call; N]) -> Result<[Bytes; N]> {
        let (client, object) = (self.cluster.0, text(object));
        let call_all = move |world: &World| {
            let outputs = calls.into_iter().map(|call| world.image.borrow_mut().call(&object, client, call));
            Ok(outputs.collect::<Result<Vec<_>>>()?.try_into().unwrap())
        };
        self.cluster.submit(call_all).await
    }

    pub async fn attribute(&self, object: &CStr, name: &CStr) -> Result<Option<Vec<u8>>> {
        let key = (text(object), text(name));
        self.cluster.submit(move |world| Ok(world.image.borrow().attributes.get(&key).cloned())).await
    }

    pub async fn locker(&self, object: &CStr, name: &CStr) -> Result<Option<Locker>> {
        let (object, name) = (text(object), text(name));
        self.cluster.submit(move |world| Ok(world.image.borrow().locker(&object, &name))).await
    }

    pub async fn modified(&self, _: &CStr) -> Result<i64> {
        self.cluster.submit(|_| Ok(0)).await
    }

    pub fn notify(&self, _: &CStr, message: &[u8], time: Duration) -> impl Future<Output = Result<Bytes>> + use<> {
        let (sender, payload, (done, replies)) = (self.cluster.0, Bytes::copy_from_slice(message), oneshot::channel());
        let sent = self.cluster.submit(move |world| {
            let answers = world.watches.borrow().keys().map(|watch| (*watch, None)).collect();
            let round = Rc::new(RefCell::new(Round { answers, done: Some(done) }));
            for (&to, sink) in &*world.watches.borrow() {
                let (sink, news) =
                    (sink.clone(), Notification { round: round.clone(), to, sender, payload: payload.clone() });
                world.on_arrival(move |_| drop(sink.send(WatchEvent::Notified(news))));
            }
            let time = if world.watches.borrow().is_empty() { Duration::ZERO } else { time };
            world.after(time, move |_| round.borrow_mut().end());
            Ok(())
        });
        async { sent.await.map(|()| replies)?.await.or_else(|_| bail!(Io, "the world has ended")) }
    }
}

/// A notification that is waiting for its answers.
struct Round {
    answers: BTreeMap<Peer, Option<Vec<u8>>>,
    done: Option<oneshot::Sender<Bytes>>,
}

impl Round {
    fn end(&mut self) {
        let mut reply = Encoder::new();
        for has_answered in [true, false] {
            let listed: Vec<_> = self.answers.iter().filter(|(_, answer)| answer.is_some() == has_answered).collect();
            reply = listed.iter().fold(reply.u32(listed.len() as u32), |reply, (watch, answer)| {
                answer.iter().fold(reply.u64(watch.instance).u64(watch.handle), Encoder::bytes)
            });
        }
        self.done.take().into_iter().for_each(|done| drop(done.send(reply.0.clone().into())));
    }
}

pub struct Notification {
    round: Rc<RefCell<Round>>,
    to: Peer,
    pub sender: u64,
    pub payload: Bytes,
}

pub enum WatchEvent {
    Notified(Notification),
    Lost(Errno),
}

pub struct Registration(u64);

impl Registration {
    pub fn handle(&self) -> u64 {
        self.0
    }
}

#[derive(Clone)]
pub struct Watch(&'static Cluster, UnboundedSender<WatchEvent>);

impl Watch {
    pub fn new(pool: Pool) -> (Self, UnboundedReceiver<WatchEvent>) {
        let (sink, events) = unbounded_channel();
        (Self(pool.cluster, sink), events)
    }

    pub async fn register(&self, _: &CStr, _: Duration) -> Result<Registration> {
        let (watch, sink) = (Peer { instance: self.0.0, handle: World::current().next_id() }, self.1.clone());
        let registered = self.0.submit(move |world| Ok(_ = world.watches.borrow_mut().insert(watch, sink))).await;
        // librados cancels a watch that it could not confirm.
        registered
            .inspect_err(|_| drop(World::current().watches.borrow_mut().remove(&watch)))
            .map(|()| Registration(watch.handle))
    }

    pub fn age(&self, registration: &Registration) -> Option<Duration> {
        let watch = Peer { instance: self.0.0, handle: registration.0 };
        let world = World::current();
        let silence = world.link(watch.instance, |link| link.cut_since).map(|since| since.elapsed());
        silence.or_else(|| world.watches.borrow().contains_key(&watch).then_some(Duration::ZERO))
    }

    pub async fn unregister(&self, registration: Registration) -> Result<()> {
        let (client, world) = (self.0.0, World::current());
        let ended = self.0.submit(|_| Ok(())).await;
        world.watches.borrow_mut().remove(&Peer { instance: client, handle: registration.0 });
        if world.stands(client) { Ok(()) } else { ended }
    }

    pub fn acknowledge(&self, notification: &Notification, answer: &[u8]) {
        let (round, to, answer) = (notification.round.clone(), notification.to, answer.to_vec());
        drop(self.0.submit(move |_| {
            let round = &mut *round.borrow_mut();
            round.answers.insert(to, Some(answer));
            if round.answers.values().all(Option::is_some) {
                round.end();
            }
            Ok(())
        }));
    }
}
