//! The Linux `nbd` driver, and what else a mapping needs from the kernel.
//!
//! A device is connected and changed by netlink where the kernel offers it, and by ioctl elsewhere. Its state and its
//! settings are in sysfs, and its users are found in `/proc`. This code knows nothing of images. A call that waits for
//! a device's requests says so, because such a wait cannot be killed. Only `ioctl` and `syscall` have `unsafe` code.

mod connection;
mod device;
mod driver;
mod ioctl;
mod netlink;
pub mod process;
mod resize;
mod syscall;
mod tuning;
mod users;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use connection::{Choice, ConnectedDevice, Setup};
pub use device::{Device, is_claimed};
pub use driver::{load_module, require_driver, require_privilege};
pub use resize::ResizeParams;
pub use tuning::DISCARD_LIMIT_MAX;
pub use users::unused_devices;

/// Existing partition tables and file systems depend on it.
pub const BLOCK_BYTES: u64 = 512;
const APPEARANCE_TIME_MAX: Duration = Duration::from_secs(10);
const UDEV_TIME_MAX: Duration = Duration::from_secs(1);

/// How a device was set up, which is also how it must be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Interface {
    /// The device outlives its server.
    Netlink,
    /// The device lasts while one thread stays in the driver.
    Ioctl,
}

/// How long the kernel waits.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Timeouts {
    /// For an answer, before it drops the socket. With zero it waits for a slow cluster and never repeats a write.
    pub io: Duration,
    /// For a new server once the socket has closed, before requests fail.
    pub reattach: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { io: Duration::ZERO, reattach: Duration::from_secs(30) }
    }
}
