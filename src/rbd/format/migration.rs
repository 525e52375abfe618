//! The record that `rbd migration prepare` leaves in the headers of both images.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use serde_json::Value;

use super::codec::Decode;
use super::{Catalog, HEAD, Header, format1};
use crate::rados::View;
use crate::support::error::{Result, bail};

/// Where an image stands in a migration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MigrationState {
    /// It is the source, and no longer changes.
    Source,
    /// Its records are still being made.
    Preparing,
    /// Some of its data may be only in the source.
    Copying(Box<MigrationPlan>),
    /// The same, while its changes are being taken back to the source.
    Aborting(Box<MigrationPlan>),
    /// It has all of its data, and the source may go at any time.
    Executed,
    /// The record is missing, or is not one that we know.
    Unknown,
}

/// What is copied, and from where.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MigrationPlan {
    origin: MigrationOrigin,
    /// For each snapshot that came with the image, its id here and its id in the source. It may have been removed here.
    pub snapshots: BTreeMap<u64, u64>,
    /// The source's size.
    pub overlap: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum MigrationOrigin {
    /// An image that goes at the commit. One of format 1 has a name and no id.
    Moved { pool: i64, namespace: String, name: String, id: String },
    /// The JSON that was given to `--import-only`. It may hold credentials.
    Imported(Value),
}

impl MigrationState {
    /// Reads the output of `migration_get`.
    pub fn decode(mut data: Bytes) -> Result<Self> {
        let mut record = data.take_versioned()?;
        let (role, pool) = (record.try_get_u8()?, record.try_get_i64_le()?);
        let (namespace, name, id) = (record.take_string()?, record.take_string()?, record.take_string()?);
        let pairs = record.take_list(|pair| Ok((pair.try_get_u64_le()?, pair.try_get_u64_le()?)))?;
        let snapshots = pairs.into_iter().map(|(theirs, ours)| (ours, theirs)).filter(|(ours, _)| *ours < HEAD);
        let (overlap, _flatten, _mirrored) = (record.try_get_u64_le()?, record.try_get_u8()?, record.try_get_u8()?);
        let (state, _progress) = (record.try_get_u8()?, record.take_bytes()?);
        // The mirror's mode and the import came with later releases.
        record.advance(record.len().min(1));
        let import = if record.is_empty() { Bytes::new() } else { record.take_bytes()? };
        let origin = match import.is_empty() {
            true => MigrationOrigin::Moved { pool, namespace, name, id },
            false => MigrationOrigin::Imported(serde_json::from_slice(&import).unwrap_or_default()),
        };
        let plan = Box::new(MigrationPlan { origin, snapshots: snapshots.collect(), overlap });
        Ok(match (role, state) {
            (1, _) => Self::Source,
            (2, 1) => Self::Preparing,
            (2, 2 | 3) => Self::Copying(plan),
            (2, 4) => Self::Executed,
            (2, 5) => Self::Aborting(plan),
            _ => Self::Unknown,
        })
    }

    /// The plan, while the source is needed.
    pub fn plan(&self) -> Option<&MigrationPlan> {
        match self {
            Self::Copying(plan) | Self::Aborting(plan) => Some(plan),
            _ => None,
        }
    }

    pub(super) fn check_supported(&self, read_only: bool) -> Result<()> {
        match self {
            Self::Source => bail!(Unsupported, "the image is the source of a migration; use the destination"),
            Self::Preparing => {
                bail!(Busy, "the image's migration is being prepared; if that has died, run `rbd migration abort`")
            }
            Self::Aborting(_) if !read_only => {
                bail!(ReadOnly, "the image's migration is being aborted; finish with `rbd migration abort`")
            }
            Self::Unknown => {
                bail!(Unsupported, "the image has the migrating feature, but no valid record of it; see `rbd status`")
            }
            Self::Copying(_) | Self::Aborting(_) | Self::Executed => Ok(()),
        }
    }
}

impl MigrationPlan {
    /// The id here of the newest snapshot that came with the image, or 0.
    pub fn last_snapshot(&self) -> u64 {
        self.snapshots.last_key_value().map_or(0, |(ours, _)| *ours)
    }
}

fn text<'a>(import: &'a Value, key: &str) -> &'a str {
    import[key].as_str().unwrap_or_default()
}

/// librbd takes a number with or without quotes.
fn number(import: &Value, key: &str) -> Option<u64> {
    import[key].as_u64().or_else(|| text(import, key).parse().ok())
}

/// Refuses what only librbd can read, and names it without its address.
fn check_local(import: &Value) -> Result<()> {
    let origin = match (text(import, "type"), text(&import["stream"], "type")) {
        ("native", _) if text(import, "cluster_name").is_empty() => return Ok(()),
        ("native", _) => "another cluster",
        (_, "file") => "a file",
        (_, "http") => "HTTP",
        (_, "s3") => "S3",
        (_, "nbd") => "an NBD server",
        _ => "an unknown kind of source",
    };
    bail!(Unsupported, "the image is being imported from {origin}; run `rbd migration execute` first")
}

impl Header {
    /// The header of this image's source, and the snapshot there that the head began as.
    pub async fn migration_source(&self, plan: &MigrationPlan) -> Result<(Self, u64)> {
        let (source, snapshot) = match &plan.origin {
            MigrationOrigin::Moved { pool, namespace, name, id } => {
                let (context, namespace) =
                    (self.cluster().open_pool(*pool, namespace, View::Plain)?, namespace.clone());
                // The destination may have the same name.
                match id.is_empty() {
                    true => (Self::of_format_1(context, *pool, namespace, format1::header_name(name)?), HEAD),
                    false => (Self::new(context, *pool, namespace, id.clone())?, HEAD),
                }
            }
            MigrationOrigin::Imported(import) => self.find_imported(import).await?,
        };
        Ok((self.adopt(source), snapshot))
    }

    async fn find_imported(&self, import: &Value) -> Result<(Self, u64)> {
        check_local(import)?;
        let (cluster, namespace, name) = (self.cluster(), text(import, "pool_namespace"), text(import, "image_name"));
        let catalog = match number(import, "pool_id") {
            Some(id) => Catalog::by_id(cluster, id as i64, namespace).await?,
            None => Catalog::open(cluster, text(import, "pool_name"), namespace).await?,
        };
        let source = match text(import, "image_id") {
            "" => catalog.find(name).await?,
            id => catalog.find_again(id, name)?,
        };
        let snapshot = match number(import, "snap_id") {
            Some(id) => id,
            None => source.named_snapshot_id(text(import, "snap_name")).await?,
        };
        Ok((source, snapshot))
    }
}

#[cfg(test)]
mod tests {
    use super::super::codec::Encoder;
    use super::*;

    fn record(role: u8, state: u8, import: Option<&str>) -> Bytes {
        let fields = Encoder::new().u8(role).u64(3).bytes("space").bytes("name").bytes("id");
        let fields = fields.list(&[(4, 14), (6, 15)], |out, (theirs, ours)| out.u64(*theirs).u64(*ours));
        let fields = fields.u64(1 << 30).u8(0).u8(0).u8(state).bytes("50% complete");
        import.into_iter().fold(fields, |fields, import| fields.u8(0).bytes(import)).versioned(3).0.into()
    }

    #[test]
    fn records_of_every_release_are_read_and_short_ones_refused() {
        let state = MigrationState::decode(record(2, 3, None)).unwrap();
        assert_eq!(MigrationState::decode(record(2, 2, Some(""))).unwrap(), state);
        let plan = state.plan().unwrap();
        assert_eq!((plan.last_snapshot(), plan.snapshots[&14], plan.overlap), (15, 4, 1 << 30));
        let whole = record(2, 3, Some("{}"));
        assert!((0..whole.len()).all(|length| MigrationState::decode(whole.slice(..length)).is_err()));
    }

    #[test]
    fn only_a_prepared_destination_is_served() {
        let allowed = |role, state| {
            let state = MigrationState::decode(record(role, state, None)).unwrap();
            [true, false].map(|read_only| state.check_supported(read_only).is_ok())
        };
        assert_eq!([2, 3, 4, 5].map(|state| allowed(2, state)), [[true; 2], [true; 2], [true; 2], [true, false]]);
        assert_eq!([allowed(1, 2), allowed(2, 0), allowed(2, 1), allowed(2, 6), allowed(3, 2)], [[false; 2]; 5]);
    }

    #[test]
    fn a_foreign_source_is_named_without_its_secrets() {
        for (import, origin) in [
            (r#"{"type": "raw", "stream": {"type": "s3", "secret_key": "hidden"}}"#, "S3"),
            (r#"{"type": "qcow", "stream": {"type": "http"}}"#, "HTTP"),
            (r#"{"type": "raw", "stream": {"type": "nbd"}}"#, "an NBD server"),
            (r#"{"type": "native", "cluster_name": "hidden"}"#, "another cluster"),
            ("[7]", "an unknown kind"),
        ] {
            let refusal = check_local(&serde_json::from_str(import).unwrap()).unwrap_err().to_string();
            assert!(refusal.contains(origin) && !refusal.contains("hidden"), "{refusal}");
        }
    }
}
