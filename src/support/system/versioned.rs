//! JSON that carries the version of its format.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::support::error::{Result, bail};

/// Content, with the field `format` beside its own.
#[derive(Serialize, Deserialize)]
pub struct Versioned<T> {
    /// The version.
    pub format: u32,
    /// The rest.
    #[serde(flatten)]
    pub content: T,
}

/// Reads the content only if it has the `known` format, since another may have any shape.
pub fn parse<T: DeserializeOwned>(value: serde_json::Value, known: u32) -> Result<T> {
    match Versioned::<serde_json::Value>::deserialize(&value)?.format {
        format if format == known => Ok(T::deserialize(value)?),
        format => {
            bail!(Unsupported, "it has format {format}, and this release knows only {known}; use the nbd that wrote it")
        }
    }
}
