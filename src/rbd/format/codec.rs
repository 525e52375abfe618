//! Ceph's encoding: little-endian, unpadded, with lengths in front.

use std::ffi::{CStr, CString};

use bytes::{Buf, Bytes};

use crate::rados::Call;
use crate::support::error::{Error, Kind, Result, bail};

/// Builds an encoded value, field by field.
#[derive(Default)]
pub struct Encoder(pub Vec<u8>);

impl Encoder {
    /// No fields yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bytes as they are.
    pub fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// One byte.
    pub fn u8(self, value: u8) -> Self {
        self.raw(&[value])
    }

    /// Four bytes.
    pub fn u32(self, value: u32) -> Self {
        self.raw(&value.to_le_bytes())
    }

    /// Eight bytes.
    pub fn u64(self, value: u64) -> Self {
        self.raw(&value.to_le_bytes())
    }

    /// Bytes behind their length.
    pub fn bytes(self, value: impl AsRef<[u8]>) -> Self {
        self.u32(value.as_ref().len() as u32).raw(value.as_ref())
    }

    /// A value that may be absent.
    pub fn optional(self, value: Option<impl AsRef<[u8]>>) -> Self {
        match value {
            Some(value) => self.u8(1).bytes(value),
            None => self.u8(0),
        }
    }

    /// Items behind their count.
    pub fn list<T>(self, items: &[T], item: impl FnMut(Self, &T) -> Self) -> Self {
        items.iter().fold(self.u32(items.len() as u32), item)
    }

    /// Wraps the fields so far in a versioned struct that any release can read.
    pub fn versioned(self, version: u8) -> Self {
        Self::new().u8(version).u8(1).bytes(self.0)
    }

    /// The fields so far, as the arguments of a method of the class `rbd`.
    pub fn rbd(self, method: &'static CStr) -> Call {
        Call { class: c"rbd", method, input: self.0 }
    }

    /// The same for the class `journal`.
    pub fn journal(self, method: &'static CStr) -> Call {
        Call { class: c"journal", method, input: self.0 }
    }
}

/// Takes composite values from the front of a buffer. Integers come from [`Buf`]'s `try_get_*_le`.
pub trait Decode {
    fn take_bytes(&mut self) -> Result<Bytes>;

    fn take_string(&mut self) -> Result<String>;

    /// The body of a versioned struct. A newer version has more fields at the end, which can be left unread.
    fn take_versioned(&mut self) -> Result<Bytes>;

    fn take_list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>>;
}

impl Decode for Bytes {
    fn take_bytes(&mut self) -> Result<Bytes> {
        match self.try_get_u32_le()? as usize {
            length if length <= self.len() => Ok(self.split_to(length)),
            _ => bail!(Invalid, "a length points past the end of the data"),
        }
    }

    fn take_string(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.take_bytes()?).into())
    }

    fn take_versioned(&mut self) -> Result<Bytes> {
        self.try_get_u16_le()?;
        self.take_bytes()
    }

    fn take_list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..self.try_get_u32_le()?).map(|_| item(self)).collect()
    }
}

/// An object's name, as librados takes it.
pub fn object_name(name: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(name).map_err(|_| Error::new(Kind::Invalid, "an object's name contains a NUL byte"))
}
