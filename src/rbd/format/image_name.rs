//! An image's name, which is in the pool's directory and in the name of an object that holds the image's id.

use std::ffi::CString;

use bytes::Bytes;

use super::Header;
use super::catalog::DIRECTORY;
use super::codec::{Decode, Encoder, object_name};
use crate::rados::WriteOp;
use crate::support::error::{Context, Kind, Result, bail};

pub(super) fn id_object(name: impl AsRef<[u8]>) -> Result<CString> {
    object_name([b"rbd_id.", name.as_ref()].concat())
}

impl Header {
    /// Its name now. An image in the trash has none.
    pub async fn name(&self) -> Result<Bytes> {
        let [mut name] = self.pool.call(DIRECTORY, [Encoder::new().bytes(&self.id).rbd(c"dir_get_name")]).await?;
        name.take_bytes()
    }

    async fn id_under(&self, name: &[u8]) -> Result<Option<String>> {
        let output = self.pool.call(&id_object(name)?, [Encoder::new().rbd(c"get_id")]).await.unless(Kind::NotFound)?;
        output.map(|[mut id]| id.take_string()).transpose()
    }

    /// Refuses a name that another image has.
    pub async fn check_name_free(&self, name: &[u8]) -> Result<()> {
        if self.id_under(name).await?.is_some_and(|id| id != self.id) {
            bail!(Exists, "another image has that name");
        }
        Ok(())
    }

    /// Renames it, or finishes doing so.
    pub async fn rename(&self, old: &[u8], new: &[u8]) -> Result<()> {
        let create = [WriteOp::CreateNew, WriteOp::Call(Encoder::new().bytes(&self.id).rbd(c"set_id"))];
        self.change_object(&id_object(new)?, &create).await.unless(Kind::Exists)?;
        self.check_name_free(new).await?;
        if self.name().await? != new {
            let rename = Encoder::new().bytes(old).bytes(new).bytes(&self.id).rbd(c"dir_rename_image");
            let renamed = self.change_object(DIRECTORY, &[WriteOp::Call(rename)]).await;
            if renamed.as_ref().is_err_and(|error| matches!(error.kind(), Kind::Exists | Kind::NotFound)) {
                self.change_object(&id_object(new)?, &[WriteOp::Remove]).await?;
            }
            renamed?;
        }
        if old != new && self.id_under(old).await?.is_some_and(|id| id == self.id) {
            self.change_object(&id_object(old)?, &[WriteOp::Remove]).await?;
        }
        Ok(())
    }
}
