//! Passphrases and keys.

use std::io::{self, Read};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroizing;

use crate::support::error::{Context, Result, bail};
use crate::support::limits::PASSPHRASE_BYTES_MAX;
use crate::support::spec::human_size;
use crate::support::system::caller;

/// Bytes that are wiped when they are dropped. They must never grow, since that leaves a copy behind.
#[derive(Clone, PartialEq, Eq)]
pub struct SecretBytes(pub(super) Zeroizing<Vec<u8>>);

impl SecretBytes {
    /// Reads a passphrase. Every byte of the file counts, including a final newline.
    pub fn from_file(path: &Path) -> Result<Self> {
        let read = || {
            let secret = Self::read(caller::open(path)?, PASSPHRASE_BYTES_MAX + 1)?;
            match secret.0.len() {
                0 => bail!(Invalid, "it is empty"),
                1..=PASSPHRASE_BYTES_MAX => Ok(secret),
                _ => bail!(Invalid, "it is longer than {}", human_size(PASSPHRASE_BYTES_MAX as u64)),
            }
        };
        read().context(|| format!("cannot use the passphrase file {}", path.display()))
    }

    /// How many bytes it has.
    pub fn length(&self) -> usize {
        self.0.len()
    }

    /// Reads up to `most` bytes. There is no buffer in between that could keep a copy.
    pub(super) fn read(mut source: impl Read, most: usize) -> io::Result<Self> {
        let (mut bytes, mut length) = (Zeroizing::new(vec![0; most]), 0);
        while let count @ 1.. = source.read(&mut bytes[length..])? {
            length += count;
        }
        bytes.truncate(length);
        Ok(Self(bytes))
    }
}

/// An image's key, and all else that is needed to decrypt its data.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    pub(super) bytes: SecretBytes,
    /// Where the data begins in the image.
    pub(super) offset: u64,
    pub(super) sector_bytes: u64,
    /// The IV of the first sector.
    pub(super) first_iv: u64,
    /// Identifies the key without revealing it.
    pub fingerprint: String,
}

impl Key {
    /// Whether the same plain text is the same bytes, at the same place, under both.
    pub(super) fn stores_like(&self, other: &Self) -> bool {
        let shape = |key: &Self| (key.offset, key.sector_bytes, key.first_iv);
        self.bytes == other.bytes && shape(self) == shape(other)
    }
}

/// The keys of an image and of its ancestors.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    /// The image's.
    pub own: Key,
    /// Nearest first. Those that come after them are plain. `None` means that all have the image's own key.
    pub ancestors: Option<Vec<Key>>,
}

impl Serialize for SecretBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&Zeroizing::new(BASE64_STANDARD.encode(&self.0)))
    }
}

impl<'de> Deserialize<'de> for SecretBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(<&str>::deserialize(deserializer)?);
        bytes.map(|bytes| Self(bytes.into())).map_err(|_| de::Error::custom("a secret is not in base64"))
    }
}
