//! Messages between a mapping's processes, as lines of JSON on a socket pair. Keys travel only this way.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::Result;

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&self, message: &impl Serialize) -> Result<()> {
        Ok(writeln!(self.0.get_ref(), "{}", serde_json::to_string(message)?)?)
    }

    /// Has a thread pass on all that arrives, and `None` at the end. What it gives back is for sending.
    pub fn forward<T: DeserializeOwned>(mut self, deliver: impl Fn(Option<T>) + Send + 'static) -> Result<Self> {
        let sender = Self::new(self.0.get_ref().try_clone()?);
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
        let _ = self.0.get_ref().shutdown(std::net::Shutdown::Write);
    }

    /// `None` if the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let line = (&mut self.0).lines().next().and_then(|line| line.ok());
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }
}
