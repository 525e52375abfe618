//! What every other folder uses: the error type, limits, logging, metrics, image names and sizes, an HTTP server, and
//! helpers for the operating system.
//!
//! Each module stands alone, apart from using `error` and `spec`. Nothing here knows of NBD or Ceph's protocols, and
//! nothing here may use another folder.

pub mod concurrent;
pub mod error;
pub mod http;
pub mod limits;
pub mod log;
pub mod meter;
pub mod spec;
pub mod system;
