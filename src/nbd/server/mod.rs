//! Serves a [`Disk`](crate::disk::Disk) to NBD clients over sockets.
//!
//! `listener` accepts clients, `negotiate` runs the handshake, and `transmit` polls a `connection` until it ends. A
//! mapped device needs only `transmit`, on a socket that the kernel already has. All connections run on the thread that
//! owns the disk, and share one [`Budget`] of memory for payloads, so a slow disk slows the clients. This folder may
//! use `protocol`, `disk` and `support`, and knows nothing of what is behind the disk.

mod admission;
mod budget;
mod busy_poll;
mod connection;
mod execute;
mod listener;
mod memory_limits;
mod negotiate;
mod pool;
mod reservation;
mod send_queue;
mod socket;
mod split_request;
mod stop;
#[cfg(test)]
mod tests;
mod transmit;

pub use budget::Budget;
pub use listener::{Address, Listener};
#[cfg(feature = "internals")]
pub use negotiate::negotiate;
pub use socket::{Socket, has_hung_up, widen_socket};
pub use stop::{CloseReason, Stop, StopMode};
pub use transmit::transmit;
