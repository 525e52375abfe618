//! Watches and notifications. Only one image's header is ever watched, so they are not kept by object.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use nix::errno::Errno;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::oneshot;

use super::osd::existing;
use crate::rados::{Notification, Registration, Watch, WatchEvent};
use crate::rbd::format::{Encoder, Peer};
use crate::simulation::world::World;
use crate::support::error::{Result, bail};

/// A notification that is waiting for its answers.
struct Round {
    answers: BTreeMap<Peer, Option<Vec<u8>>>,
    done: oneshot::Sender<Bytes>,
}

/// What the OSD knows of them.
#[derive(Default)]
pub struct Watches {
    sinks: BTreeMap<Peer, UnboundedSender<WatchEvent>>,
    rounds: BTreeMap<u64, Round>,
}

impl Watches {
    /// The clients that are watching.
    pub fn clients(&self) -> impl Iterator<Item = u64> {
        self.sinks.keys().map(|watch| watch.instance)
    }

    /// Lets a client's watches expire.
    pub fn expire(&mut self, client: u64) {
        for (_, sink) in self.sinks.iter().filter(|(watch, _)| watch.instance == client) {
            let _ = sink.send(WatchEvent::Lost(Errno::ENOTCONN));
        }
        self.sinks.retain(|watch, _| watch.instance != client);
    }

    /// Tells the sender who has answered what, and then who has not.
    fn end_round(&mut self, id: u64) {
        let Some(Round { answers, done }) = self.rounds.remove(&id) else { return };
        let mut reply = Encoder::new();
        for has_answered in [true, false] {
            let listed: Vec<_> = answers.iter().filter(|(_, answer)| answer.is_some() == has_answered).collect();
            reply = listed.iter().fold(reply.u32(listed.len() as u32), |reply, (watch, answer)| {
                answer.iter().fold(reply.u64(watch.instance).u64(watch.handle), Encoder::bytes)
            });
        }
        let _ = done.send(reply.0.into());
    }
}

pub fn notify(sender: u64, object: String, payload: Bytes, time: Duration) -> impl Future<Output = Result<Bytes>> {
    let (done, replies) = oneshot::channel();
    let sent = World::current().submit(sender, move |world| {
        let (id, watches) = (world.next_id(), &mut *world.watches.borrow_mut());
        let sinks = if object.starts_with("rbd_header.") { watches.sinks.clone() } else { BTreeMap::new() };
        for (watch, sink) in sinks.clone() {
            let notification = Notification { id, handle: watch.handle, sender, payload: payload.clone() };
            world.on_arrival(move |world| {
                if !world.is_cut_off(watch.instance) {
                    let _ = sink.send(WatchEvent::Notified(notification));
                }
            });
        }
        watches.rounds.insert(id, Round { answers: sinks.keys().map(|watch| (*watch, None)).collect(), done });
        let time = if sinks.is_empty() { Duration::ZERO } else { time };
        world.after(time, move |world| world.watches.borrow_mut().end_round(id));
        Ok(())
    });
    async { sent.await.map(|()| replies)?.await.or_else(|_| bail!(Io, "the world has ended")) }
}

struct SimulatedWatch {
    client: u64,
    sink: UnboundedSender<WatchEvent>,
}

pub fn create(client: u64) -> (Rc<dyn Watch>, UnboundedReceiver<WatchEvent>) {
    let (sink, events) = unbounded_channel();
    (Rc::new(SimulatedWatch { client, sink }), events)
}

/// To begin or end a watch counts as a change of the object.
fn touch(world: &World, object: &str) -> Result<()> {
    existing(world.osd.borrow_mut().head_mut(object)).map(|head| head.modified = world.unix_seconds())
}

#[async_trait(?Send)]
impl Watch for SimulatedWatch {
    async fn register(&self, object: &CStr, _: Duration) -> Result<Box<dyn Registration>> {
        let (world, sink, object) = (World::current(), self.sink.clone(), object.to_string_lossy().into_owned());
        let (watch, name) = (Peer { instance: self.client, handle: world.next_id() }, object.clone());
        let add =
            move |world: &World| touch(world, &name).map(|()| world.watches.borrow_mut().sinks.insert(watch, sink));
        // librados cancels a watch that it could not confirm.
        world.submit(self.client, add).await.inspect_err(|_| drop(world.watches.borrow_mut().sinks.remove(&watch)))?;
        Ok(Box::new(SimulatedRegistration { watch, object }))
    }

    fn acknowledge(&self, &Notification { id, handle, .. }: &Notification, answer: &[u8]) {
        let (watch, answer) = (Peer { instance: self.client, handle }, answer.to_vec());
        drop(World::current().submit(self.client, move |world| {
            let watches = &mut *world.watches.borrow_mut();
            let Some(round) = watches.rounds.get_mut(&id) else { return Ok(()) };
            round.answers.insert(watch, Some(answer));
            if round.answers.values().all(Option::is_some) {
                watches.end_round(id);
            }
            Ok(())
        }));
    }
}

struct SimulatedRegistration {
    watch: Peer,
    object: String,
}

#[async_trait(?Send)]
impl Registration for SimulatedRegistration {
    fn handle(&self) -> u64 {
        self.watch.handle
    }

    fn age(&self) -> Option<Duration> {
        let world = World::current();
        let silence = world.link(self.watch.instance, |link| link.cut_since).map(|since| since.elapsed());
        silence.or_else(|| world.watches.borrow().sinks.contains_key(&self.watch).then_some(Duration::ZERO))
    }

    async fn unregister(self: Box<Self>) -> Result<()> {
        let (Self { watch, object }, world) = (*self, World::current());
        let ended = world.submit(watch.instance, move |world| touch(world, &object)).await;
        world.watches.borrow_mut().sinks.remove(&watch);
        if world.is_fenced(watch.instance) { ended } else { Ok(()) }
    }
}
