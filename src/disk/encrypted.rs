//! What an image must know of the encryption above it.

use std::rc::Rc;

use async_trait::async_trait;

use super::Disk;
use crate::support::error::Result;

/// What a LUKS header begins with.
pub const LUKS: &[u8] = b"LUKS\xba\xbe";
/// The same in a clone whose parent has another key, or none.
pub const LUKS_CLONE: &[u8] = b"RBDL\xba\xbe";

/// The encryption of one image in a chain of clones. The image itself only ever sees cipher text.
#[async_trait(?Send)]
pub trait ImageEncryption {
    /// The parent's bytes as this image would store them, at this image's offsets. A parent may have another key, a
    /// header of another length, or neither. `overlap` is the header's, and the one that comes back replaces it: that
    /// ends with the parent's data, and never inside a sector.
    fn view_parent(&self, parent: Rc<dyn Disk>, overlap: u64) -> (Rc<dyn Disk>, u64);

    /// The parent's own encryption, unless it is plain.
    fn of_parent(&self) -> Option<Rc<dyn ImageEncryption>>;

    /// The size that the image must get when another client asks for `size`.
    fn size_for_resize(&self, size: u64) -> u64;

    /// Makes the header that of an image without a parent. A flatten has just copied up every object.
    async fn finish_flatten(&self, image: &dyn Disk) -> Result<()>;
}
