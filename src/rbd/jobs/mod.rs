//! Operations on a whole image: create, remove and resize.
//!
//! Each takes its steps in librbd's order, so that stock Ceph can finish or undo one that was cut short. A job that
//! needs the lock is run by its owner, for us or for a peer. This folder may use `lock`, `io` and `format`.

mod create;
mod remove;
mod resize;

pub use create::{CreateOptions, create, create_like};
pub use remove::{check_removable, remove_data};
pub use resize::grow;
