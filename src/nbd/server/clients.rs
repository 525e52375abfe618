//! The loop that accepts clients, and each client's way from its handshake to its end.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{Instrument, warn};

use super::admission::{Admission, ClientSlot};
use super::exports::ServedDisk;
use super::listener::Listener;
use super::memory_limits::MemoryLimits;
use super::negotiate::{Negotiated, Service};
use super::socket::Socket;
use super::stop::{Stop, StopMode};
use super::transmit::transmit_or_abandon;
use crate::support::limits::ACTIVATED_IDLE_TIME;

/// What all clients share.
struct ServerState {
    service: Service,
    admission: Admission,
}

impl Service {
    /// Serves clients until `stop` fires and all that was started on the disks has ended. Their memory is limited as
    /// beside a cache of `cache_bytes`.
    ///
    /// A server that a socket has started also ends when it has had no client for a while, since nobody may be left to end it.
    pub async fn serve(self, listener: Listener, cache_bytes: u64, stop: Stop) {
        let (mut clients, admission) = (JoinSet::new(), Admission::new(MemoryLimits::for_cache(cache_bytes).private));
        let server = Rc::new(ServerState { service: self, admission });
        loop {
            let accepted = tokio::select! {
                biased;
                () = stop.clone().wait() => break,
                Some(_) = clients.join_next(), if !clients.is_empty() => continue,
                accepted = listener.accept() => accepted,
                () = sleep(ACTIVATED_IDLE_TIME), if server.service.is_activated && clients.is_empty() => break,
            };
            match accepted {
                Ok(socket) => match server.admission.admit(&socket) {
                    Ok(slot) => drop(clients.spawn_local(client(socket, slot, server.clone(), stop.clone()))),
                    Err(error) => warn!("refusing a client: {error}"),
                },
                Err(error) => {
                    warn!("cannot accept a client: {error}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
        drop(listener);
        clients.join_all().await;
    }
}

async fn client(socket: Socket, slot: Rc<ClientSlot>, server: Rc<ServerState>, stop: Stop) {
    let ServerState { service, admission } = &*server;
    let mut stopped = pin!(async {
        tokio::select! {
            () = stop.wait() => StopMode::Now,
            () = slot.evicted() => StopMode::Abandon,
        }
    });
    let outcome = tokio::select! {
        outcome = service.negotiate(socket) => outcome,
        _ = &mut stopped => return,
    };
    let Negotiated { mut socket, input, session, hold } = match outcome {
        Ok(Some(negotiated)) => negotiated,
        Ok(None) => return,
        Err(error) => return warn!("dropping a client: {error}"),
    };
    let ServedDisk { disk, budget, span, connections, .. } = (*hold).as_ref();
    connections.update(|count| count + 1);
    let number = connections.get();
    let is_superseded = || connections.get() > number && slot.has_disconnected();
    let mut memory = tokio::select! {
        memory = admission.private_memory() => memory,
        _ = &mut stopped => return,
    };
    // What the client sent while this connection waited must not overwrite what it has since sent on another.
    if is_superseded() {
        return;
    }
    let ending = transmit_or_abandon(&mut socket, input, session, &**disk, budget, stopped, &is_superseded);
    let ending = ending.instrument(span.clone()).await;
    socket.close();
    if let Err((bytes, requests)) = ending {
        drop(memory.split(memory.num_permits().saturating_sub(bytes as usize)));
        requests.instrument(span.clone()).await;
    }
}
