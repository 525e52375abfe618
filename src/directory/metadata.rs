//! An image's names and values. Each is a symbolic link in its folder, which appears whole or not at all.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use super::ImageFolder;
use crate::support::error::{Context, Kind, Result};

impl ImageFolder {
    /// The value that the image has under this name.
    pub fn metadata(&self, name: &str) -> Result<Option<String>> {
        let link = self.path.join(name);
        let value = fs::read_link(&link).context(|| link.display()).unless(Kind::NotFound)?;
        Ok(value.map(|value| value.to_string_lossy().into()))
    }

    /// Stores a value under a new name.
    pub fn add_metadata(&self, name: &str, value: &str) -> Result<()> {
        let link = self.path.join(name);
        symlink(value, &link).and_then(|()| File::open(&self.path)?.sync_all()).context(|| link.display())
    }
}
