//! What a journal relies on: its sets, tags and clients, and the objects with its entries.

use std::ffi::CStr;

use nix::errno::Errno;
use uuid::Uuid;

use super::{Suite, errno, kind};
use crate::rados::{View, WriteOp};
use crate::rbd::format::{Encoder, EntryId, EntryPosition, Header, JournalHeader, JournalShape, LogPosition};
use crate::support::error::{Kind, Result};

impl Suite {
    pub(super) async fn journal(&self, image: &Header) -> Result<()> {
        let (journal, shape) = (JournalHeader::new(image)?, JournalShape { order: 12, width: 2, pool: -1 });
        assert_eq!(kind(journal.sets().await), Some(Kind::NotFound));
        journal.create(shape).await?;
        assert_eq!(kind(journal.create(shape).await), Some(Kind::Exists));
        let objects = journal.objects().await?;
        assert!(objects.shape == shape && journal.is_unused().await? && journal.is_primary().await?);

        assert_eq!(journal.allocate_tag(0, None, Some(LogPosition { log: Uuid::max(), position: 7 })).await?, 1);
        let source = journal.tags().await?.pop().and_then(|tag| tag.source);
        assert_eq!(source.map(|source| (source.log, source.position)), Some((Uuid::max(), 7)));
        assert_eq!(kind(journal.allocate_tag(1, None, None).await), Some(Kind::Invalid));
        let orphan = Encoder::new().bytes("<orphan>").bytes("").u8(0).u64(0).u64(0);
        let demotion = |tag: u64| Encoder::new().u64(tag).u64(0).bytes(&orphan.0);
        for (tag, error) in [(1, Some(Errno::EEXIST)), (3, Some(Errno::ESTALE)), (2, None)] {
            assert_eq!(errno(self.call_journal(demotion(tag), c"tag_create").await), error);
        }
        assert!(!journal.is_primary().await?);

        journal.set_active(2).await.and(journal.set_active(2).await)?;
        assert_eq!(errno(journal.set_active(1).await), Some(Errno::ESTALE));
        assert_eq!(kind(journal.set_minimum(3).await), Some(Kind::Invalid));
        journal.set_minimum(1).await.and(journal.set_minimum(0).await)?;
        assert_eq!(journal.sets().await?, (1, 2));
        self.journal_clients(&journal).await?;

        for (offset, entries) in [(0, b"ab"), (2, b"cd"), (2, b"cd")] {
            objects.write(4, offset, entries).await?;
        }
        assert_eq!((objects.length(4).await?, &*objects.read(4, 1..4).await?), (4, &b"bcd"[..]));
        journal.remove().await?;
        assert_eq!((objects.length(4).await?, kind(journal.sets().await)), (0, Some(Kind::NotFound)));
        Ok(())
    }

    async fn call_journal(&self, arguments: Encoder, method: &'static CStr) -> Result<()> {
        self.pool(0, View::Plain).write(&self.name("journal."), &[WriteOp::Call(arguments.journal(method))]).await
    }

    async fn journal_clients(&self, journal: &JournalHeader) -> Result<()> {
        for error in [None, Some(Kind::Exists)] {
            assert_eq!(
                kind(self.call_journal(Encoder::new().bytes("mirror").bytes(""), c"client_register").await),
                error
            );
        }
        let position = [5, 4, 3].map(|object| EntryPosition { object, id: EntryId { tag: 1, number: object + 10 } });
        assert_eq!(kind(journal.commit(&position).await), Some(Kind::Invalid));
        journal.commit(&position[..2]).await?;
        let image = journal.image_client().await?;
        assert_eq!((&*image.position, image.tag_class()?), (&position[..2], 0));

        let mirror = journal.clients().await?.remove(1);
        assert!(mirror.id == "mirror" && mirror.is_connected && mirror.position.is_empty());
        journal.disconnect(&mirror).await?;
        assert_eq!(Vec::from_iter(journal.clients().await?.iter().map(|client| client.is_connected)), [true, false]);
        journal.unregister(&mirror).await.and(journal.unregister(&mirror).await)?;
        assert_eq!(journal.clients().await?.len(), 1);
        Ok(())
    }
}
