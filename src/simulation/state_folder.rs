//! What a mapping keeps in memory for its next worker.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::world::World;
use crate::disk::{ClientId, LockRecord, RecoveryLog, RecoveryState, TakeoverCause};
use crate::layers::cache::DirtyFileReader;
use crate::support::error::Result;

/// What the state folder would hold.
#[derive(Clone, Default)]
pub struct StateFolder {
    /// With their dirty pages.
    pub workers: Rc<RefCell<(Vec<ClientId>, Option<File>)>>,
    lock_owner: Rc<Cell<Option<u64>>>,
    /// The last worker has got as far as that.
    pub has_served: Cell<bool>,
}

impl RecoveryLog for StateFolder {
    fn add(&self, worker: &ClientId) -> Result<()> {
        self.workers.borrow_mut().0.push(worker.clone());
        Ok(())
    }

    fn discard_unreplayed(&self) -> Result<()> {
        self.workers.borrow_mut().1 = None;
        self.lock_owner.set(None);
        World::current().history.borrow_mut().excuse_unflushed();
        World::current().count("forced takeovers");
        Ok(())
    }

    fn complete(&self, worker: &ClientId) -> Result<()> {
        self.workers.replace((vec![worker.clone()], None));
        Ok(())
    }
}

pub fn memory_file() -> File {
    memfd_create("simulated", MFdFlags::MFD_CLOEXEC).unwrap().into()
}

impl StateFolder {
    pub fn recovery(&self) -> RecoveryState {
        let (predecessors, file) = &*self.workers.borrow();
        let reader = file.as_ref().map(|file| DirtyFileReader::open(file.try_clone().unwrap()).unwrap());
        let writes = reader.filter(|reader| reader.bytes() > 0).map(|reader| Box::new(reader.into_writes()) as _);
        RecoveryState {
            predecessors: predecessors.clone(),
            writes,
            lock_owner: self.lock_owner.get(),
            watch_evidence: None,
            cause: TakeoverCause::Attach,
            is_sole_user: false,
            may_discard_writes: false,
            log: Box::new(self.clone()),
        }
    }

    /// The node has lost its memory.
    pub fn clear(&self) {
        self.workers.take();
        self.lock_owner.take();
    }

    /// Where a worker notes whether it has the lock.
    pub fn lock_record(&self, client: u64) -> LockRecord {
        let recorded = self.lock_owner.clone();
        Box::new(move |holder| {
            recorded.update(|last| if World::current().is_dead(client) { last } else { holder });
            Ok(())
        })
    }

    /// Keeps the dirty pages as they are now, although their worker runs on until it next waits.
    pub fn keep_dirty_pages(&self) {
        if let Some(file) = &mut self.workers.borrow_mut().1 {
            let mut data = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut data, 0).unwrap();
            *file = memory_file();
            file.write_all(&data).and_then(|()| file.rewind()).unwrap();
        }
    }
}
