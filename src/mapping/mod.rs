//! The life of a mapped device, from `map` to `unmap`.
//!
//! A mapping is two processes and a folder. The *supervisor* (`supervisor/`) is what `map` leaves behind. It connects
//! the device, so its pid is the one in sysfs, and it never talks to Ceph. Its child, the *worker* (`worker/`), serves
//! the I/O, and is replaced if it dies. The folder (`state/`) says which image the device shows, and keeps the worker's
//! dirty pages. `unmap/` needs neither process to be alive. The node's `daemon/`, if there is one, starts the
//! supervisors. This code reaches the driver through `nbd::kernel` and an image through `stack`. It writes only to the
//! state folder, to `/dev` and to the kernel's keyring, and it prints nothing.

mod channel;
#[cfg(test)]
mod compatibility;
mod container;
mod daemon;
mod health;
mod hook;
mod host;
mod link;
mod messages;
mod request;
mod restart;
mod spawn;
mod state;
mod supervisor;
mod systemd;
mod task;
mod unmap;
mod worker;

pub use container::leave_container;
pub use daemon::{Daemon, DaemonOptions, default_memory_budget};
pub use health::{Health, Restarts};
pub use hook::Program;
pub use host::{Host, Invocation, Mapping, Target};
pub use link::{LINKS, device_of, link_of, misleading_link};
pub use request::{MapRequest, Place};
pub use restart::{restart, restart_all};
pub use state::{StateDir, advise};
pub use supervisor::{check_attachable, map, map_on_behalf, supervise, supervise_if_asked};
pub use task::run_task;
pub use unmap::{detach, unmap, unmap_or_defer, unmap_when_idle};
pub use worker::work;
