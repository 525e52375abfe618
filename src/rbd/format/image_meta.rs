//! The names and values that `rbd image-meta` shows.

use super::Header;
use super::codec::{Decode, Encoder};
use crate::support::error::{Context, Kind, Result};

impl Header {
    /// The value that the image has under this name.
    pub async fn metadata(&self, name: &str) -> Result<Option<String>> {
        let output = self.get(Encoder::new().bytes(name).rbd(c"metadata_get")).await.unless(Kind::NotFound)?;
        output.map(|mut output| output.take_string()).transpose()
    }

    /// Stores a value. Watchers are not told, so it must not be one of Ceph's options.
    pub async fn set_metadata(&self, name: &str, value: &str) -> Result<()> {
        self.modify(Encoder::new().u32(1).bytes(name).bytes(value).rbd(c"metadata_set")).await
    }
}
