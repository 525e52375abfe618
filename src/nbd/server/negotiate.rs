//! Runs the handshake on a socket.

use std::rc::Rc;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};

use super::exports::{ClientHold, ExportTable, ServedDisk, export};
use super::tls::{MaybeTls, Tls};
use crate::nbd::protocol::{Handshake, Offer, Outcome, Session};
use crate::support::error::{Error, Kind, Result};
use crate::support::limits::HANDSHAKE_TIME_MAX;

/// What a server tells its clients.
pub struct Service {
    /// Its exports.
    pub exports: Rc<dyn ExportTable>,
    /// If it has this, clients must use it.
    pub tls: Option<Tls>,
    /// Whether a socket has started it. libnbd does that for each connection, so a client's others may reach other servers.
    pub is_activated: bool,
}

/// A connection that is ready for requests.
pub struct Negotiated<S> {
    /// Its socket.
    pub socket: MaybeTls<S>,
    /// What the client has sent after the handshake.
    pub input: BytesMut,
    /// What was agreed.
    pub session: Session,
    /// The export.
    pub hold: ClientHold,
}

impl Service {
    /// A server of one export, with no TLS.
    pub fn of(disk: ServedDisk) -> Self {
        Self { exports: Rc::new(disk), tls: None, is_activated: false }
    }

    fn offer(&self, served: &ServedDisk) -> Offer {
        let export = export(&*served.disk);
        let multi_conn = export.read_only || !self.is_activated;
        Offer { name: served.name.clone(), export, bitmap: served.bitmap.clone(), multi_conn }
    }

    /// Runs the handshake. `None` means that the client left.
    pub async fn negotiate<S: AsyncRead + AsyncWrite + Unpin>(&self, socket: S) -> Result<Option<Negotiated<S>>> {
        let (mut socket, mut input, mut output) = (MaybeTls::Plain(socket), BytesMut::new(), BytesMut::new());
        let mut handshake = Handshake::new(self.tls.is_some(), &mut output);
        let (mut hold, mut deadline) = (None, Instant::now() + HANDSHAKE_TIME_MAX);
        let late = |_| Error::new(Kind::TimedOut, format_args!("no handshake within {HANDSHAKE_TIME_MAX:?}"));
        loop {
            let outcome = handshake.advance(&mut input, &mut output);
            let sent = timeout_at(deadline, socket.write_all_buf(&mut output)).await.map_err(late)?;
            let began = Instant::now();
            match (outcome.map_err(|violation| Error::new(Kind::Invalid, violation))?, &self.tls) {
                _ if sent.is_err() => return Ok(None),
                (Some(Outcome::List), _) => {
                    handshake.list(self.exports.names().await.map_err(|error| error.to_string()));
                    deadline += began.elapsed();
                }
                (Some(Outcome::Find(name)), _) => {
                    // The last one is held meanwhile, in case this is another name for it.
                    let found = self.exports.clone().find(&name).await;
                    let offer = found.as_ref().map(|found| self.offer((**found).as_ref()));
                    handshake.offer(name, offer.map_err(|error| error.to_string()));
                    (hold, deadline) = (found.ok(), deadline + began.elapsed());
                }
                (Some(Outcome::StartTls), Some(tls)) => {
                    socket = timeout_at(deadline, tls.accept(socket)).await.map_err(late)??;
                }
                (Some(Outcome::Transmit(session)), _) => {
                    return Ok(hold.map(|hold| Negotiated { socket, input, session, hold }));
                }
                (None, _) => match timeout_at(deadline, socket.read_buf(&mut input)).await.map_err(late)? {
                    Ok(1..) => {}
                    _ => return Ok(None),
                },
                _ => return Ok(None),
            }
        }
    }
}
