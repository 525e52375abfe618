//! What a build without librados has in its place: a handle that can never be made.

use std::ffi::CStr;

use super::{Cluster, Options};
use crate::support::error::{Result, bail};

pub enum Librados {}

impl Librados {
    pub fn blank() -> Result<&'static Self> {
        bail!(Unsupported, "this nbd was built without Ceph; give --store DIR, or install it with the `rados` feature")
    }

    pub fn major_release() -> Option<u32> {
        None
    }

    pub fn configure(_: &Options) -> Result<&'static Self> {
        Self::blank()
    }

    pub fn capture(_: &Options) -> Result<Options> {
        Self::blank().map(|this| match *this {})
    }

    pub async fn connect(_: &Options) -> Result<&'static dyn Cluster> {
        Self::blank().map(|this| match *this {})
    }

    pub fn set(&self, _: &str, _: &str) -> Result<()> {
        match *self {}
    }

    pub fn setting(&self, _: &CStr) -> Result<String> {
        match *self {}
    }

    pub fn library(&self) -> String {
        match *self {}
    }
}
