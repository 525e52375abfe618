//! The ciphers of an image and its ancestors, and what the image below the cache must know of them.

use std::rc::Rc;

use async_trait::async_trait;

use super::cipher::Engine;
use super::magic;
use super::parent_view::ParentView;
use super::secret::Keys;
use crate::disk::{Disk, ImageEncryption};
use crate::support::error::Result;

/// From this release of Ceph on, the size in a request to resize leaves out the header.
const FIRST_RELEASE_TO_ADD_HEADER: u32 = 18;

/// The encryption of an image and of all that is behind it.
#[derive(Clone)]
pub struct CipherChain {
    pub(super) own: Rc<Engine>,
    /// As in [`Keys`]. Neighbours that store alike share an engine.
    pub(super) ancestors: Option<Vec<Rc<Engine>>>,
    resize_adds_header: bool,
}

impl CipherChain {
    /// It behaves as the librbd of `ceph_release` does, or as the newest if that is unknown.
    pub fn start(keys: &Keys, ceph_release: Option<u32>) -> Result<Self> {
        let own = Rc::new(Engine::start(&keys.own)?);
        let (mut child, mut ancestors) = ((&keys.own, own.clone()), Vec::new());
        for key in keys.ancestors.iter().flatten() {
            if !key.stores_like(child.0) {
                child = (key, Rc::new(Engine::start(key)?));
            }
            ancestors.push(child.1.clone());
        }
        let resize_adds_header = ceph_release.is_none_or(|release| release >= FIRST_RELEASE_TO_ADD_HEADER);
        Ok(Self { own, ancestors: keys.ancestors.is_some().then_some(ancestors), resize_adds_header })
    }

    fn parent(&self) -> Option<Self> {
        let Some(ancestors) = &self.ancestors else { return Some(self.clone()) };
        let (parent, older) = ancestors.split_first()?;
        Some(Self { own: parent.clone(), ancestors: Some(older.to_vec()), ..*self })
    }
}

#[async_trait(?Send)]
impl ImageEncryption for CipherChain {
    fn view_parent(&self, parent: Rc<dyn Disk>, overlap: u64) -> (Rc<dyn Disk>, u64) {
        let (theirs, shown) = (self.parent().map(|chain| chain.own), overlap.min(parent.geometry().size));
        if theirs.as_ref().is_some_and(|theirs| Rc::ptr_eq(theirs, &self.own))
            && shown.saturating_sub(self.own.data_offset).is_multiple_of(self.own.sector_bytes)
        {
            return (parent, shown);
        }
        let view = ParentView::new(parent, theirs, self.own.clone(), overlap);
        let shown = view.geometry().size;
        (Rc::new(view), shown)
    }

    fn of_parent(&self) -> Option<Rc<dyn ImageEncryption>> {
        Some(Rc::new(self.parent()?))
    }

    fn size_for_resize(&self, size: u64) -> u64 {
        if self.resize_adds_header { size.saturating_add(self.own.data_offset) } else { size }
    }

    async fn finish_flatten(&self, image: &dyn Disk) -> Result<()> {
        magic::restore(image).await
    }
}
