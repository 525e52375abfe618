//! What a mapping keeps outside its processes, so that another process can take it over or end it.
//!
//! Each mapping has a folder in the state folder, and `docs/formats.md` describes its files. The supervisor keeps a
//! `flock` on that folder, and the worker keeps one on a file in it. The locks show who is alive from any pid
//! namespace. A label on the device's node repeats what `attach` must know if the folder is lost. This code writes only
//! those files, that label and the kernel's keyring, and it never opens an image.

mod history;
mod label;
mod last_seen;
mod mapping_dir;
mod markers;
mod record;
mod saved_request;
mod share;
mod state_dir;

pub use label::Label;
pub use last_seen::LastSeen;
pub use mapping_dir::MappingDir;
pub use record::{MappingRecord, Subject};
pub use share::ShareFile;
pub use state_dir::{StateDir, advise};
