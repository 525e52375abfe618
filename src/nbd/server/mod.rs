//! Serves a [`Disk`](crate::disk::Disk) to NBD clients over sockets.
//!
//! `clients` accepts them on a `listener`, `negotiate` runs the handshake, and `transmit` polls a `connection` until it
//! ends. A mapped device needs only `transmit`, on a socket that the kernel already has. All connections run on one
//! thread. Those of a disk share one [`Budget`] of memory for payloads, so a slow disk slows its clients. This folder
//! may use `protocol`, `disk` and `support`, and knows nothing of what is behind the disk.

mod admission;
mod block_status;
mod budget;
mod busy_poll;
mod clients;
mod connection;
mod execute;
mod exports;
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
mod tls;
mod transmit;

pub use budget::Budget;
pub use exports::{ClientHold, ExportTable, ServedDisk};
pub use listener::{Address, Listener, PassedSocket};
pub use negotiate::Service;
pub use socket::{Socket, has_hung_up, widen_socket};
pub use stop::{CloseReason, Stop, StopMode};
pub use tls::Tls;
pub use transmit::transmit;
