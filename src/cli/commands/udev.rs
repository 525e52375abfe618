//! The hidden command `nbd udev`, which the udev rule runs.

use std::path::PathBuf;

use crate::cli::output::print;
use crate::mapping;
use crate::nbd::kernel::Device;
use crate::support::error::Result;

pub fn udev(device: Device) -> Result<()> {
    print(&alias_property(mapping::link_of(device)?))
}

/// The property by which systemd learns that a device has this link. The value is escaped, since systemd splits
/// and unquotes it as a shell would.
fn alias_property(link: Option<PathBuf>) -> String {
    let escape = |c: char| if " '\"\\".contains(c) { format!("\\{c}") } else { c.into() };
    let line =
        |link: PathBuf| format!("SYSTEMD_ALIAS={}\n", link.to_string_lossy().chars().map(escape).collect::<String>());
    link.map(line).unwrap_or_default()
}
