//! Runs the handshake on a socket.

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::disk::Disk;
use crate::nbd::protocol::{Export, Handshake, Outcome, Session};
use crate::support::error::{Error, Kind, Result};

/// The disk as a client sees it now.
pub(super) fn export(disk: &dyn Disk) -> Export {
    let geometry = disk.geometry();
    Export { size: geometry.size, read_only: geometry.read_only }
}

/// Runs the handshake. `None` means that the client left. What it sent after the handshake stays in `input`.
pub async fn negotiate(
    socket: &mut (impl AsyncRead + AsyncWrite + Unpin),
    input: &mut BytesMut,
    name: &str,
    disk: &dyn Disk,
) -> Result<Option<Session>> {
    let mut output = BytesMut::new();
    let mut handshake = Handshake::new(name, export(disk), &mut output);
    loop {
        let outcome = handshake.advance(input, &mut output);
        let sent = socket.write_all_buf(&mut output).await;
        match outcome.map_err(|violation| Error::new(Kind::Invalid, violation))? {
            Some(Outcome::Transmit(session)) => return Ok(sent.is_ok().then_some(session)),
            None if matches!(socket.read_buf(input).await, Ok(1..)) => {}
            _ => return Ok(None),
        }
    }
}
