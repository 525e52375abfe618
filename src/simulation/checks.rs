//! What must hold at each operation, and of the store as a whole.

use super::SECTOR;
use super::cluster::OwnedOp;
use super::image::{DATA_PREFIX, HEADER, MAP, object_name, read_all};
use super::world::World;
use crate::rbd::format::ObjectState;

impl World {
    /// A client is handing these to its cluster.
    pub fn on_submit(&self, ops: &[OwnedOp]) {
        for op in ops {
            match op {
                OwnedOp::Write(_, data) => {
                    data.chunks_exact(SECTOR as usize).for_each(|sector| self.history.borrow().check_sent(sector))
                }
                OwnedOp::Call(call) if call.method == c"object_map_save" => self.count("maps stored whole"),
                OwnedOp::Call(call) if call.method == c"sparse_copyup" => self.count("copy-ups"),
                _ => {}
            }
        }
    }

    /// A client has changed an object's data.
    pub fn on_change(&self, object: &str, client: u64) {
        let osd = self.osd.borrow();
        let states = osd.head(MAP).map(|map| &map.data);
        if object == MAP {
            for (number, _) in (0..).zip(states.unwrap()).filter(|(_, state)| **state == ObjectState::Absent as u8) {
                assert!(osd.head(&object_name(DATA_PREFIX, number)).is_none(), "the map hides object {number}");
            }
        }
        let Some(number) = object.strip_prefix(DATA_PREFIX) else { return };
        let number = usize::from_str_radix(&number[1..], 16).unwrap();
        assert!(
            !self.superseded.borrow().contains(&client),
            "{object} is changed after another node has had the image"
        );
        // A dead owner's last writes may arrive while the next worker is cutting it off.
        let is_owner = osd.locker(HEADER, "rbd_lock").is_some_and(|locker| locker.address == client.to_string());
        assert!(is_owner || self.is_dead(client) || !self.image().has_lock(), "{object} is changed without the lock");
        let announced = [ObjectState::Written as u8, ObjectState::Pending as u8];
        assert!(states.is_none_or(|states| announced.contains(&states[number])), "the map hides a change of {object}");
    }

    /// What a machine crash would leave now, or with `all` what must be there once the worker has closed, in the
    /// snapshots too.
    pub fn check_store(&self, all: bool) {
        let (osd, mut history) = (self.osd.borrow(), self.history.borrow_mut());
        let now = history.tick();
        history.check("the store", 0, &read_all(&osd, None), now, !all);
        for (id, content) in history.snapshots.iter().filter(|_| all) {
            assert!(read_all(&osd, Some(*id)) == *content, "snapshot {id} has changed");
        }
    }
}
