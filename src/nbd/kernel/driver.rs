//! What must be there before any device can be set up.

use std::path::Path;
use std::process::Command;

use crate::support::error::{Context, Result, bail};
use crate::support::system::tool;

/// As rbd-nbd loads it. The driver's own default of 16 would hide partitions that users have.
const PARTITIONS: u8 = 255;

/// Says so if this process may not manage devices.
pub fn require_privilege() -> Result<()> {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = std::fs::read("/proc/self/status").context(|| "/proc/self/status")?;
    let parse = |line: &str| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok();
    if String::from_utf8_lossy(&status).lines().find_map(parse).is_none_or(|effective| effective & CAP_SYS_ADMIN == 0) {
        bail!(Denied, "managing nbd devices needs root (CAP_SYS_ADMIN); use sudo, or `nbd serve`, which needs none");
    }
    Ok(())
}

/// How many devices the driver has started with.
pub(super) fn nbds_max() -> Result<u32> {
    const PATH: &str = "/sys/module/nbd/parameters/nbds_max";
    let text = std::fs::read_to_string(PATH).context(|| PATH)?;
    text.trim_end().parse().or_else(|_| bail!(Invalid, "{PATH} holds {text:?}"))
}

/// Loads a kernel module unless it is there. True if this call loaded it.
pub fn load_module(name: &str, parameters: &[String]) -> Result<bool> {
    if Path::new("/sys/module").join(name).exists() {
        return Ok(false);
    }
    tool::run(Command::new("modprobe").arg(name).args(parameters), "", &[0]).map(|_| true)
}

/// Loads the `nbd` driver unless it is there. True if this call loaded it, and so the numbers have taken effect.
pub fn require_driver(devices: Option<u32>, partitions: Option<u8>) -> Result<bool> {
    let numbers = [("max_part", partitions.unwrap_or(PARTITIONS).into()), ("nbds_max", devices.unwrap_or(0))];
    // As for rbd-nbd, zero stands for the driver's default.
    let given = numbers.iter().filter(|(_, number)| *number > 0);
    let parameters: Vec<_> = given.map(|(name, number)| format!("{name}={number}")).collect();
    load_module("nbd", &parameters).or_else(|cause| {
        bail!(
            Unsupported,
            "the kernel's nbd driver is not available ({cause}); install this kernel's modules and run `modprobe nbd` \
             on the host, or use `nbd serve`, which needs no driver"
        )
    })
}
