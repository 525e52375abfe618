//! The names and values that `rbd image-meta` shows.

use bytes::Bytes;

use super::Header;
use super::codec::{Decode, Encoder};
use crate::support::error::{Context, Kind, Result};

const NAMES_PER_CALL: u64 = 64;

impl Header {
    /// The value that the image has under this name.
    pub async fn metadata(&self, name: &str) -> Result<Option<String>> {
        let output = self.get(Encoder::new().bytes(name).rbd(c"metadata_get")).await.unless(Kind::NotFound)?;
        output.map(|mut output| output.take_string()).transpose()
    }

    /// Stores a value. Watchers are not told, so it must not be one of Ceph's options.
    pub async fn set_metadata(&self, name: &str, value: &str) -> Result<()> {
        self.update_metadata(name.as_bytes(), Some(value.as_bytes())).await
    }

    /// Stores a value or removes it.
    pub async fn update_metadata(&self, name: &[u8], value: Option<&[u8]>) -> Result<()> {
        let call = match value {
            Some(value) => Encoder::new().u32(1).bytes(name).bytes(value).rbd(c"metadata_set"),
            None => Encoder::new().bytes(name).rbd(c"metadata_remove"),
        };
        self.change(call).await
    }

    /// All names and values, sorted.
    pub(super) async fn all_metadata(&self) -> Result<Vec<(Bytes, Bytes)>> {
        let mut all: Vec<(Bytes, Bytes)> = Vec::new();
        loop {
            let after = all.last().map_or(&[][..], |(name, _)| name);
            let mut page = self.get(Encoder::new().bytes(after).u64(NAMES_PER_CALL).rbd(c"metadata_list")).await?;
            let page = page.take_list(|entry| Ok((entry.take_bytes()?, entry.take_bytes()?)))?;
            if page.is_empty() {
                return Ok(all);
            }
            all.extend(page);
        }
    }
}
