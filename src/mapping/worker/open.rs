//! Opens the image, and finds a place for its dirty pages.

use std::rc::Rc;

use tracing::{info, warn};

use super::Worker;
use crate::disk::{Disk, LockRecord, QuiesceHook, RecoveryState, TakeoverCause};
use crate::layers::cache::{Mode, Slots, Tuning};
use crate::layers::crypt::has_header;
use crate::mapping::messages::{Role, WorkerConfig};
use crate::stack::Stack;
use crate::store::{Access, Lookup};
use crate::support::error::{Kind, Result};
use crate::support::limits::WATCH_TIMEOUT;

const MAY_NOT_BLOCKLIST: &str = "this Ceph user may not blocklist, so the device fails for good if its worker ever dies; \
                                 give it `profile rbd` on the monitors";

impl Worker {
    /// Opens the image, and first recovers what an earlier worker has left.
    pub(super) async fn open(&self) -> Result<Stack> {
        let WorkerConfig { config, role, lookup, device, .. } = &self.settings;
        let recovery = match role {
            Role::Recovery { force } => {
                // Only a supervisor that has been there all along knows the image for certain.
                let cause =
                    if matches!(lookup, Lookup::ByIdentity(_)) { TakeoverCause::Death } else { TakeoverCause::Attach };
                let is_sole_user = config.cache_mode == Mode::Writeback;
                Some(RecoveryState { is_sole_user, ..self.folder.recovery(*device, cause, *force)? })
            }
            Role::First | Role::Upgrade => None,
        };
        let (hook, lookup) = (self.hook.clone().map(|hook| hook as Rc<dyn QuiesceHook>), lookup.clone());
        // During an upgrade the lock stays with the worker that is still serving.
        let exclusive = config.exclusive && *role != Role::Upgrade;
        let folder = self.folder.clone();
        let lock_record: Option<LockRecord> = Some(Box::new(move |owner| folder.record_lock(owner)));
        let is_replacement =
            *role == Role::Upgrade || recovery.as_ref().is_some_and(|it| it.cause == TakeoverCause::Death);
        let access = Access { hook, lookup, recovery, exclusive, lock_record, is_replacement, ..config.access() };
        let open = Stack::open(config, access, self.encryption.take(), |tuning| self.slots(tuning));
        let stack = open.await.inspect_err(|error| {
            if error.kind() == Kind::Fenced && matches!(role, Role::Recovery { .. }) {
                let _ = self.folder.mark_fenced(error);
            }
        });
        let stack = stack?.complete();
        if !stack.cache.geometry().read_only && stack.can_blocklist().await.is_ok_and(|can| !can) {
            warn!("{MAY_NOT_BLOCKLIST}");
        }
        if let Some(advice) = stack.adviser(&config.spec)().filter(|_| *role == Role::First) {
            warn!("{advice}");
        }
        if matches!((role, &self.settings.lookup), (Role::Recovery { .. }, Lookup::ByName)) {
            // If that cannot be read, the stricter check applies.
            self.is_luks.set(has_header(&*stack.cache).await.unwrap_or(true));
        }
        Ok(stack)
    }

    /// The place for dirty pages. Only those of answered writes need to outlive us.
    fn slots(&self, tuning: &mut Tuning) -> Result<Slots> {
        let may_write = !self.settings.config.read_only && !self.settings.config.spec.is_snapshot();
        // Without a lock, the proof that lets a new worker replay lasts only as long as our watch.
        tuning.early_answers_need_lock = self.settings.reattach_timeout.is_none_or(|time| time > WATCH_TIMEOUT);
        if self.settings.state_is_ephemeral && tuning.mode == Mode::Auto && may_write {
            info!("writing through; for write-back, set NBD_STATE_DIR to a tmpfs folder that outlives this container");
            (tuning.mode, tuning.origin) =
                (Mode::Writethrough, "the state folder may not outlive this container; set NBD_STATE_DIR");
        }
        if !may_write || !matches!(tuning.mode, Mode::Auto | Mode::Writeback) {
            return Slots::anonymous(tuning.bytes);
        }
        let slots = self.folder.create_dirty_file().and_then(|(path, file)| {
            let slots = Slots::in_file(file, tuning.bytes).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
            self.dirty_file.get_or_init(|| path);
            Ok(slots)
        });
        slots.or_else(|error| {
            warn!(
                "no room for dirty pages in {}, so every write waits for the store: {error}; make room or set NBD_STATE_DIR, and run `nbd restart`",
                self.folder.0.display()
            );
            (tuning.mode, tuning.origin) = (Mode::Writethrough, "the state folder has no room for dirty pages");
            Slots::anonymous(tuning.bytes)
        })
    }
}
