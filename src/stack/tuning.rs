//! Ceph's `rbd_cache*` options.

use std::ffi::CStr;
use std::time::Duration;

use crate::commit_log::CommitMode;
use crate::layers::cache::{Mode, Tuning};
use crate::rbd::format::Settings;
use crate::support::error::{Result, bail};
use crate::support::limits::{CACHE_BYTES_MAX, CACHE_BYTES_MIN, MIB};
use crate::support::spec::parse_size;

/// Ceph's built-in values. They suit librbd's cache, so they count as not set.
const CEPH_CACHE_BYTES: u64 = 32 * MIB;
const CEPH_DIRTY_BYTES: u64 = 24 * MIB;
const CEPH_DIRTY_AGE: Duration = Duration::from_secs(1);
/// In place of that, if no flush waits for the write-back. Fewer and larger batches leave the OSDs time for commits.
const LOGGED_DIRTY_AGE: Duration = Duration::from_secs(5);

/// What they ask for.
pub fn of(settings: &Settings, commit: CommitMode) -> Result<Tuning> {
    let size = |option: &CStr, built_in: u64| -> Result<Option<u64>> {
        let bytes = settings.parsed(option, |text| parse_size(text, 1))?;
        Ok((bytes != built_in || settings.is_overridden(option)).then_some(bytes))
    };
    let (bytes, dirty) = (size(c"rbd_cache_size", CEPH_CACHE_BYTES)?, size(c"rbd_cache_max_dirty", CEPH_DIRTY_BYTES)?);
    let enabled = settings.flag(c"rbd_cache")?;
    let dirty_age_max = settings.parsed(c"rbd_cache_max_dirty_age", |text| match text.parse() {
        Ok(seconds @ 0.0..) => Ok(Duration::from_secs_f64(f64::min(seconds, 3600.0))),
        _ => bail!(Invalid, "{text:?} is not a number of seconds"),
    })?;
    let is_age_set = dirty_age_max != CEPH_DIRTY_AGE || settings.is_overridden(c"rbd_cache_max_dirty_age");
    let dirty_age_max = if is_age_set || commit == CommitMode::Data { dirty_age_max } else { LOGGED_DIRTY_AGE };
    let default = Tuning::default();
    let (mode, origin) = if !enabled {
        (Mode::None, "rbd_cache is false")
    } else if dirty == Some(0) {
        (Mode::Writethrough, "rbd_cache_max_dirty is 0")
    } else if settings.get(c"rbd_cache_policy")? == "writethrough" {
        (Mode::Writethrough, "rbd_cache_policy says so")
    } else {
        (default.mode, default.origin)
    };
    Ok(Tuning {
        mode,
        origin,
        bytes: bytes.map_or(default.bytes, |bytes| bytes.clamp(CACHE_BYTES_MIN, CACHE_BYTES_MAX)),
        dirty_bytes_max: dirty.filter(|bytes| *bytes > 0).unwrap_or(default.dirty_bytes_max),
        dirty_age_max,
        ..default
    })
}
