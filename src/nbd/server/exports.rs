//! What a server offers: disks by name.

use std::cell::Cell;
use std::rc::Rc;

use async_trait::async_trait;
use tracing::Span;

use super::budget::Budget;
use crate::disk::Disk;
use crate::nbd::protocol::Export;
use crate::support::error::{Result, bail};

/// A disk that is open for clients. All its connections share it.
pub struct ServedDisk {
    /// Its full name.
    pub name: String,
    /// The disk.
    pub disk: Rc<dyn Disk>,
    /// The memory for its connections' payloads.
    pub budget: Budget,
    /// The name of what the disk's `changes` are counted from, if it has any.
    pub bitmap: Option<String>,
    /// Names it in its connections' lines of the log.
    pub span: Span,
    /// How many have got past their handshake.
    pub(super) connections: Cell<u64>,
}

/// A client's hold on a disk, which stays open at least until this is dropped.
pub type ClientHold = Rc<dyn AsRef<ServedDisk>>;

/// The exports of a server.
#[async_trait(?Send)]
pub trait ExportTable {
    /// Their full names. The client sees an error's text, here and below.
    async fn names(&self) -> Result<Vec<String>>;

    /// The one that a client calls `name`. The future may be dropped at any time.
    async fn find(self: Rc<Self>, name: &str) -> Result<ClientHold>;
}

impl ServedDisk {
    /// A disk with no dirty bitmap.
    pub fn new(name: String, disk: Rc<dyn Disk>, budget: Budget) -> Self {
        Self { name, disk, budget, bitmap: None, span: Span::none(), connections: 0.into() }
    }
}

impl AsRef<Self> for ServedDisk {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// A server's only export is also its default one.
#[async_trait(?Send)]
impl ExportTable for ServedDisk {
    async fn names(&self) -> Result<Vec<String>> {
        Ok(vec![self.name.clone()])
    }

    async fn find(self: Rc<Self>, name: &str) -> Result<ClientHold> {
        if !name.is_empty() && name != self.name {
            bail!(NotFound, "no export has that name");
        }
        Ok(self)
    }
}

/// The disk as a client sees it now.
pub(super) fn export(disk: &dyn Disk) -> Export {
    let geometry = disk.geometry();
    Export { size: geometry.size, read_only: geometry.read_only }
}
