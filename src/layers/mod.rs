//! The layers between an NBD client and an image. Each is a [`Disk`](crate::disk::Disk) over the next.
//!
//! From the top: `stats` times requests, `qos` delays them, `crypt` encrypts their data, and `cache` keeps it. So the
//! cache holds only cipher text. `stack` puts the layers together. They may use `disk` and `support`, and know nothing
//! of RBD.

pub mod cache;
pub mod crypt;
pub mod qos;
pub mod stats;
