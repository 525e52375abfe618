//! What must hold at each operation, and of the store as a whole.

use bytes::{Buf, Bytes};

use super::SECTOR;
use super::cluster::{Osd, OwnedOp};
use super::commits::MARKER;
use super::image::{
    DATA_PREFIX, HEADER, ImageView, MAP, PARENT_HEADER, header_of, map_name, object_name, read_all, read_over, values,
    values_in,
};
use super::journal::{JOURNAL, JOURNAL_PREFIX};
use super::migration::awaits_copy;
use super::world::World;
use crate::commit_log::CommitMode;
use crate::rados::Call;
use crate::rbd::format::{Decode, HEAD, ObjectState};

/// The states in the map of the head or of a snapshot, if others would believe it.
fn valid_map(osd: &Osd, revision: u64) -> Option<&[u8]> {
    let version = &header_of(osd).versions[&revision];
    let is_valid = ImageView::of(osd).has_map() && version.flags == 0 && !version.is_trashed;
    is_valid.then(|| osd.data(&map_name(revision), None).unwrap_or_else(|| panic!("revision {revision} has no map")))
}

/// No map may hide one of these objects, or that it has changed since the snapshot before.
pub fn check_maps(osd: &Osd, objects: impl Iterator<Item = u64>) {
    let (image, mut earlier) = (ImageView::of(osd), None);
    let objects: Vec<_> = objects.map(|number| (number, object_name(DATA_PREFIX, number))).collect();
    for (&revision, version) in &header_of(osd).versions {
        if let Some(states) = valid_map(osd, revision) {
            assert!(states.len() as u64 >= image.object_count(version.size / SECTOR), "a map is too short");
            for (number, name) in objects.iter().filter(|(_, name)| !awaits_copy(osd, name, revision)) {
                let version_in = |revision: u64| osd.revision(name, Some(revision)).map(|object| object.version);
                let state = states.get(*number as usize).copied().unwrap_or(ObjectState::Absent as u8);
                assert!(
                    state != ObjectState::Absent as u8 || version_in(revision).is_none(),
                    "the map hides object {number} of revision {revision}"
                );
                assert!(
                    state != ObjectState::Unchanged as u8
                        || earlier.is_none_or(|earlier| version_in(earlier) == version_in(revision)),
                    "the map hides a change of object {number} in revision {revision}"
                );
            }
        }
        // Nobody asks what has changed since one in the trash, and a migration may store the same data again after it.
        earlier = Some(revision).filter(|_| !(version.is_trashed && osd.has_migration));
    }
}

pub fn check_all_maps(osd: &Osd) {
    if ImageView::of(osd).has_map() {
        check_maps(osd, 0..ImageView::of(osd).object_count(super::SECTORS));
    }
}

/// The head and the snapshots that can still be read.
pub fn revisions(osd: &Osd) -> impl Iterator<Item = u64> {
    header_of(osd).versions.iter().filter(|(_, version)| !version.is_trashed).map(|(id, _)| *id)
}

impl World {
    /// A client is handing these to its cluster.
    pub fn on_submit(&self, object: &str, ops: &[OwnedOp]) {
        for op in ops {
            match op {
                // A write that is in a journal is seen through although it has failed, ahead of all later ones.
                OwnedOp::Write(_, data) if object.starts_with(DATA_PREFIX) && !self.image().has_journal() => {
                    data.chunks_exact(SECTOR as usize).for_each(|sector| self.history.borrow().check_sent(sector))
                }
                OwnedOp::Call(call) if call.method == c"object_map_save" && object == MAP => {
                    self.count("maps stored whole")
                }
                OwnedOp::CreateNew if object.starts_with(DATA_PREFIX) => self.count("copy-ups"),
                _ => {}
            }
        }
    }

    pub fn check_owner(&self, object: &str, client: u64) {
        // A dead owner's last writes may arrive while the next worker is cutting it off.
        let locker = self.osd.borrow().locker(HEADER, "rbd_lock");
        let is_owner = locker.is_some_and(|locker| locker.address == client.to_string());
        assert!(is_owner || self.is_dead(client) || !self.image().has_lock(), "{object} is changed without the lock");
    }

    /// A client has changed an object's data, from `before`.
    pub fn on_change(&self, object: &str, client: u64, before: Option<&[u8]>) {
        if object.starts_with(MAP) {
            check_all_maps(&self.osd.borrow());
        } else if let Some(number) = object.strip_prefix(JOURNAL_PREFIX) {
            self.check_owner(object, client);
            self.on_journal_change(number.parse().unwrap(), client, before.unwrap_or_default());
        } else if let Some(number) = object.strip_prefix(DATA_PREFIX) {
            assert!(
                !self.superseded.borrow().contains(&client),
                "{object} is changed after another node has had the image"
            );
            self.check_owner(object, client);
            self.on_data_change(u64::from_str_radix(&number[1..], 16).unwrap(), client, before);
        }
    }

    fn on_data_change(&self, number: u64, client: u64, before: Option<&[u8]>) {
        let (osd, image) = (self.osd.borrow(), self.image());
        let announced = [ObjectState::Written as u8, ObjectState::Pending as u8];
        if let Some(states) = valid_map(&osd, HEAD) {
            assert!(announced.contains(&states[number as usize]), "the map hides a change of object {number}");
        }
        check_maps(&osd, [number].into_iter());
        let after = osd.data(&object_name(DATA_PREFIX, number), None);
        let changes = values_in(&osd, number, before).into_iter().zip(values_in(&osd, number, after));
        for (sector, (_, new)) in image.sectors_in(number).zip(changes).filter(|(_, (old, new))| old != new) {
            assert!(sector < image.sectors || new == 0, "write {new} is stored past the end, in sector {sector}");
            if image.has_journal() {
                self.check_journaled(sector, new, client);
            }
        }
    }

    /// A client's call of a method has succeeded.
    pub fn on_call(&self, object: &str, client: u64, call: &Call) {
        if ![HEADER, PARENT_HEADER, JOURNAL].contains(&object) || call.class == c"lock" {
            return;
        }
        let (osd, method) = (self.osd.borrow(), call.method.to_str().unwrap());
        let mut input = Bytes::from(call.input.clone());
        let is_of_marker = input.windows(MARKER.len()).any(|key| key == MARKER);
        if is_of_marker {
            // Without a journal, a marker is left over from an owner that is gone.
            return if self.image().has_journal() {
                self.check_owner(object, client)
            };
        }
        // Whoever finds a map wrong may say so.
        if method != "set_flags" || input[0] == 0 {
            self.check_owner(object, client);
        }
        match method {
            "client_commit" => self.check_commit(),
            "tag_create" => self.check_tag(),
            "set_features" if !self.image().has_journal() => self.on_going_on(client),
            "snapshot_add" => {
                let (name, id) = (input.take_bytes().unwrap(), input.get_u64_le());
                let (began, worker) = self.request_for_snapshot(&name);
                self.check_new_snapshot(id, began, worker);
            }
            "set_size" => {
                let past_end = &values(&read_all(&osd, None))[self.image().sectors as usize..];
                assert!(past_end.iter().all(|value| *value == 0), "a shrink has left data past the end");
            }
            // The parent may be removed from now on.
            "child_detach" => revisions(&osd).for_each(|id| {
                assert!(read_over(&osd, Some(id), 0) == read_all(&osd, Some(id)), "revision {id} needs its parent");
            }),
            _ => {}
        }
        if object == HEADER {
            check_all_maps(&osd);
            self.note_done_jobs();
            self.count_if_replayed(client);
        }
    }

    /// A snapshot has been taken that was asked for at the time `began`, while `worker` was serving.
    pub fn check_new_snapshot(&self, id: u64, began: u64, worker: Option<u64>) {
        let osd = self.osd.borrow();
        if !revisions(&osd).any(|other| other == id) {
            return;
        }
        let (data, has_all) = (read_all(&osd, Some(id)), worker.is_some_and(|worker| self.has_image(worker)));
        self.history.borrow().check("a snapshot", 0, &data, began, !has_all);
        let lasting = self.first_uncovered().map_or(&data[..], |sector| &data[..(sector * SECTOR) as usize]);
        self.history.borrow_mut().snapshots.push((id, lasting.to_vec()));
        self.count("checked snapshots");
    }

    /// What a machine crash would leave now, or with `all` what must be there once the worker has closed, in the
    /// snapshots too.
    pub fn check_store(&self, all: bool) {
        if all {
            self.check_snapshots();
        }
        if self.has_marker() && !all {
            self.check_local_commits();
            return;
        }
        let now = self.history.borrow_mut().tick();
        let (history, stored) = (self.history.borrow(), read_all(&self.osd.borrow(), None));
        // A replay takes the objects through their earlier states again.
        let may_lag = !all && self.commits.mode.get() != CommitMode::Data && !self.journal.borrow().is_committed();
        if !self.is_replay_due() && !may_lag {
            history.check("the store", 0, &stored, now, !all);
        } else if may_lag && (0..).zip(values(&stored)).any(|(at, value)| !history.allows(at, value, now, true)) {
            self.count("commits in the journal alone");
        }
        if let Some(replayed) = self.after_replay(stored) {
            history.check("the store after a replay", 0, &replayed, now, !all);
        }
    }

    pub fn check_snapshots(&self) {
        let osd = self.osd.borrow();
        for (id, content) in &self.history.borrow().snapshots {
            let is_removed = !revisions(&osd).any(|other| other == *id);
            assert!(is_removed || read_all(&osd, Some(*id)).starts_with(content), "snapshot {id} has changed");
        }
    }
}
