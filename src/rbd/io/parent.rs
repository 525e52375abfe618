//! A clone's parent, which is an image like any other, opened at its snapshot.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::Image;
use super::allocation::Precision;
use super::open::{OpenPurpose, open_read_only};
use crate::disk::{Disk, Run, overlap};
use crate::rbd::format::{Header, MutableMetadata, ParentSpec};
use crate::support::error::{Context, Result};

/// A clone's view of its parent. A new one replaces it whenever any of this changes.
pub struct Parent {
    /// A migration's source has none.
    spec: Option<ParentSpec>,
    pub(super) image: Rc<Image>,
    /// The same, as its child would store it.
    view: Rc<dyn Disk>,
    /// The parent shows through below this offset.
    pub(super) overlap: u64,
    /// The same as the child's header has it, before the parent's size and encryption are taken into account.
    recorded_overlap: u64,
}

impl Parent {
    /// The parent that `metadata` names, with all of its ancestors. The one that `image` has is reused as far as it fits.
    pub async fn follow(image: &Image, child: &Header, metadata: &MutableMetadata) -> Result<Option<Rc<Self>>> {
        let Some((spec, overlap)) = metadata.parent.clone().filter(|(_, overlap)| *overlap > 0) else {
            return Ok(None);
        };
        let current = image.parent.borrow().clone();
        let parent = match current.filter(|current| current.spec.as_ref() == Some(&spec)) {
            Some(current) if current.recorded_overlap == overlap => return Ok(Some(current)),
            Some(current) => current.image.clone(),
            None => {
                // It is found by ids, since it may have been renamed or trashed, and its snapshot deleted.
                let encryption = image.encryption.as_ref().and_then(|encryption| encryption.of_parent());
                let opened = async {
                    let (header, meters) = (child.parent(&spec)?, image.meters.clone());
                    let parent =
                        open_read_only(&header, spec.snapshot, OpenPurpose::Parent, meters, encryption).await?;
                    // This makes it tell recent objects from the others.
                    if let (Some(_), Some(ancestor)) = (&image.as_ancestor, &parent.as_ancestor) {
                        ancestor.confirm().await?;
                    }
                    Result::<_>::Ok(parent)
                };
                Box::pin(opened).await.context(|| format!("cannot open its parent {spec}"))?
            }
        };
        let recorded_overlap = overlap;
        let (view, overlap) = match &image.encryption {
            Some(encryption) => encryption.view_parent(parent.clone(), overlap),
            None => (parent.clone() as Rc<dyn Disk>, overlap.min(parent.geometry().size)),
        };
        Ok(Some(Rc::new(Self { spec: Some(spec), overlap, recorded_overlap, image: parent, view })))
    }

    /// A migration's source, which stores its bytes as the destination does.
    pub fn of_source(image: Rc<Image>, overlap: u64) -> Self {
        Self {
            spec: None,
            overlap: overlap.min(image.size.get()),
            recorded_overlap: overlap,
            view: image.clone(),
            image,
        }
    }

    /// Whether it is the parent that a child's header names.
    pub(super) fn is_named_in(&self, metadata: &MutableMetadata) -> bool {
        metadata.parent.as_ref().map(|(spec, _)| spec) == self.spec.as_ref()
    }

    /// The part of `range` that shows through.
    fn visible(&self, range: &Range<u64>) -> Option<Range<u64>> {
        overlap(range, &(0..self.overlap))
    }

    /// Exactly the bytes of `range`, with zeros past the overlap.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let data = match self.visible(&range) {
            Some(visible) if visible == range => return self.view.read(range).await,
            Some(visible) => self.view.read(visible).await?,
            None => Bytes::new(),
        };
        let mut data = Vec::from(data);
        data.resize((range.end - range.start) as usize, 0);
        Ok(data.into())
    }

    /// Describes the start of `range`, with a hole past the overlap.
    pub(super) async fn allocation(&self, range: &Range<u64>, precision: Precision) -> Result<Vec<Run>> {
        let (mut runs, visible) = (Vec::new(), self.visible(range).unwrap_or(range.start..range.start));
        if !visible.is_empty() {
            runs = match precision {
                Precision::Bytes => self.view.allocation(visible.clone()).await?,
                Precision::Objects => self.view.rough_allocation(visible.clone()).await?,
            };
        }
        if Run::total_length(&runs) == visible.end - visible.start {
            Run { length: range.end - visible.end, hole: true }.append_to(&mut runs);
        }
        Ok(runs)
    }

    /// Whether anything but holes may show through in `range`.
    pub async fn has_data(&self, range: &Range<u64>) -> Result<bool> {
        let runs = self.allocation(range, Precision::Objects).await?;
        Ok(!matches!(runs[..], [run] if run.hole && run.length == range.end - range.start))
    }
}
