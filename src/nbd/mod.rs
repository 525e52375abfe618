//! The NBD side: the wire `protocol`, a `server` that speaks it over sockets, and the `kernel`'s driver.
//!
//! The server hands each request to a [`Disk`](crate::disk::Disk). This folder may use `disk` and `support`, and knows
//! nothing of the layers or the stores behind that disk.

pub mod kernel;
pub mod protocol;
pub mod server;
