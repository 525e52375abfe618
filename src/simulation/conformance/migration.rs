//! What a migration relies on: its record, and the guard of a copy's steps.

use std::ffi::CStr;

use nix::errno::Errno;

use super::{SNAPSHOT, Suite, errno, kind};
use crate::rados::WriteOp::*;
use crate::rados::{SnapContext, View};
use crate::rbd::format::{Encoder, Features, HEAD, Header};
use crate::simulation::cluster::{MigrationRecord, MigrationStage};
use crate::support::error::{Kind, Result};

impl Suite {
    pub(super) async fn guarded_steps(&self) -> Result<()> {
        let (object, second) = (&*self.name("guarded"), SNAPSHOT + 1);
        // The newest snapshot that the writer and its guard know of, what follows the guard, the error that it ends
        // in, and the head's first byte afterwards.
        let script = [
            (0, None, None, None),
            (SNAPSHOT, Some(Remove), Some(Errno::ENOENT), None),
            (0, Some(Write(0, b"a")), None, Some(b'a')),
            (0, Some(Remove), Some(Errno::ERANGE), Some(b'a')),
            (0, Some(Write(0, b"b")), Some(Errno::ERANGE), Some(b'a')),
            // A guard alone leaves no trace.
            (second, None, None, Some(b'a')),
            (SNAPSHOT, Some(Remove), None, None),
            // One that a snapshot keeps is remembered.
            (0, Some(Write(0, b"c")), Some(Errno::ERANGE), None),
            (SNAPSHOT, Some(Write(0, b"c")), Some(Errno::ERANGE), None),
            (second, Some(Remove), Some(Errno::ENOENT), None),
            (second, Some(Write(0, b"d")), None, Some(b'd')),
            (second, None, Some(Errno::ERANGE), Some(b'd')),
            (SNAPSHOT, Some(Write(0, b"e")), Some(Errno::ERANGE), Some(b'd')),
        ];
        for (number, (sequence, change, error, first)) in script.into_iter().enumerate() {
            let snapshots = SnapContext { sequence, ids: Vec::from_iter((SNAPSHOT..=sequence).rev()) };
            let mut ops = vec![Call(Encoder::new().u64(sequence).u8(0).rbd(c"assert_snapc_seq"))];
            ops.extend(change);
            assert_eq!(
                errno(self.pool(0, View::Preserving(&snapshots)).write(object, &ops).await),
                error,
                "step {number}"
            );
            assert_eq!(self.read(View::Plain, object).await.map(|data| data[0]), first, "step {number}");
        }
        assert_eq!(self.read(View::Snapshot(SNAPSHOT), object).await.map(|data| data[0]), Some(b'a'));
        assert_eq!(self.read(View::Snapshot(second), object).await, None);
        Ok(())
    }

    pub(super) async fn migration_record(&self, header: &Header) -> Result<()> {
        let (pool, object) = (self.pool(0, View::Plain), header.object());
        let change =
            async |input: Encoder, method: &'static CStr| pool.write(&object, &[Call(input.rbd(method))]).await;
        let get = async || pool.call(&object, [Encoder::new().rbd(c"migration_get")]).await.map(|[record]| record);
        let record = MigrationRecord {
            is_source: false,
            pool: self.pool_id as u64,
            other: "source".into(),
            snapshots: vec![(4, SNAPSHOT)],
            overlap: 600_000,
            flattens: true,
            stage: MigrationStage::Prepared,
        };
        change(record.encode(), c"migration_set").await?;
        // Past the versions and the length.
        assert_eq!(get().await?[6..], record.encode().0[6..]);
        let found = header.mutable_metadata(HEAD).await?;
        assert!(found.features.has(Features::MIGRATING) && !found.essential.has(Features::MIGRATING));
        assert_eq!(found.migration_plan().map(|plan| (plan.snapshots[&SNAPSHOT], plan.overlap)), Some((4, 600_000)));

        change(Encoder::new().u8(MigrationStage::Executed as u8).bytes(""), c"migration_set_state").await?;
        let found = header.mutable_metadata(HEAD).await?;
        assert!(found.migration.is_some() && found.migration_plan().is_none() && found.check_supported(false).is_ok());
        change(Encoder::new(), c"migration_remove").await?;
        assert_eq!(header.mutable_metadata(HEAD).await?.migration, None);
        assert_eq!(kind(get().await), Some(Kind::Invalid));
        Ok(())
    }
}
