//! Messages between a mapping's processes, as lines of JSON on a socket pair. Keys travel only this way, so every
//! buffer here is wiped, and none grows.

use std::io::{Cursor, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::support::error::{Context, Result};
use crate::support::limits::PASSPHRASE_BYTES_MAX;

const LINE_BYTES_MAX: usize = 2 * PASSPHRASE_BYTES_MAX;

pub struct Channel(UnixStream);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(socket)
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        let mut buffer = Zeroizing::new(vec![0; LINE_BYTES_MAX]);
        let mut line = Cursor::new(&mut buffer[..]);
        serde_json::to_writer(&mut line, message).context(|| "the options are too long")?;
        line.write_all(b"\n")?;
        Ok((&self.0).write_all(&line.get_ref()[..line.position() as usize])?)
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self(self.0.try_clone()?))
    }

    /// Has a thread pass on all that arrives, and `None` at the end. What it gives back is for sending.
    pub fn forward<T: DeserializeOwned>(mut self, deliver: impl Fn(Option<T>) + Send + 'static) -> Result<Self> {
        let sender = self.try_clone()?;
        std::thread::spawn(move || {
            // A message that a later release has added is skipped.
            while let Some(message) = self.receive().transpose() {
                message.into_iter().for_each(|message| deliver(Some(message)));
            }
            deliver(None);
        });
        Ok(sender)
    }

    /// Tells the other side that nothing more will come.
    pub fn hang_up(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Write);
    }

    /// `None` if the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let (mut buffer, mut length) = (Zeroizing::new(vec![0; LINE_BYTES_MAX]), 0);
        while !buffer[..length].ends_with(b"\n") {
            let arrived = match recv(self.0.as_raw_fd(), &mut buffer[length..], MsgFlags::MSG_PEEK) {
                Err(Errno::EINTR) => continue,
                Ok(0) | Err(_) => return Ok(None),
                Ok(count) => &mut buffer[length..length + count],
            };
            let taken = arrived.iter().position(|byte| *byte == b'\n').map_or(arrived.len(), |end| end + 1);
            self.0.read_exact(&mut arrived[..taken])?;
            length += taken;
        }
        Ok(Some(serde_json::from_slice(&buffer[..length])?))
    }
}
