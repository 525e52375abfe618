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

    /// `None` if the other side has gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let line = (&mut self.0).lines().next().and_then(|line| line.ok());
        Ok(line.map(|line| serde_json::from_str(&line)).transpose()?)
    }
}
