//! Ceph's `rbd_*` options as they apply to one image: its own beat its pool's, which beat the configuration.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::rc::Rc;

use super::codec::{Decode, Encoder};
use super::op_options::OpOptions;
use super::{Catalog, Header};
use crate::rados::{Cluster, IoCtx};
use crate::support::error::{Context, Kind, Result, bail};

const PREFIX: &str = "conf_";
const KEYS_PER_CALL: u64 = 64;

/// The options, as of the time when they were read.
pub struct Settings {
    cluster: &'static dyn Cluster,
    overrides: BTreeMap<String, String>,
}

/// Where an image's options are read from.
pub struct SettingsSource(pub Catalog, pub Header);

impl SettingsSource {
    /// As they are now. The header's operations follow them from now on.
    pub async fn read(&self) -> Result<Settings> {
        let Self(catalog, header) = self;
        let settings = catalog.settings(Some(header)).await?;
        header.op_options.set(OpOptions::of(&settings, header.cluster())?);
        Ok(settings)
    }
}

impl Settings {
    pub(super) fn new(cluster: &'static dyn Cluster) -> Self {
        Self { cluster, overrides: BTreeMap::new() }
    }

    /// Lays the options in an object's metadata over those so far.
    pub(super) async fn read(&mut self, pool: &Rc<dyn IoCtx>, object: &CStr) -> Result<()> {
        let mut after = PREFIX.to_owned();
        while after.starts_with(PREFIX) {
            let call = Encoder::new().bytes(&after).u64(KEYS_PER_CALL).rbd(c"metadata_list");
            let Some([mut page]) = pool.call(object, [call]).await.unless(Kind::NotFound)? else { break };
            let page = page.take_list(|entry| Ok((entry.take_string()?, entry.take_string()?)))?;
            after = page.last().map(|(key, _)| key.clone()).unwrap_or_default();
            let options = page.into_iter().filter_map(|(key, value)| Some((key.strip_prefix(PREFIX)?.into(), value)));
            self.overrides.extend(options);
        }
        Ok(())
    }

    /// Whether the pool or the image sets this option.
    pub fn is_overridden(&self, option: &CStr) -> bool {
        self.overrides.contains_key(&*option.to_string_lossy())
    }

    /// An option's value.
    pub fn get(&self, option: &CStr) -> Result<String> {
        self.overrides.get(&*option.to_string_lossy()).cloned().map_or_else(|| self.cluster.setting(option), Ok)
    }

    /// The value of an option that is true or false.
    pub fn flag(&self, option: &CStr) -> Result<bool> {
        self.parsed(option, |text| match text.to_ascii_lowercase().as_str() {
            "false" | "0" => Ok(false),
            "true" | "1" => Ok(true),
            _ => bail!(Invalid, "{text:?} is neither true nor false"),
        })
    }

    /// An option's value, as `parse` reads it.
    pub fn parsed<T>(&self, option: &CStr, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        parse(self.get(option)?.trim()).context(|| format!("the Ceph option {}", option.to_string_lossy()))
    }
}
