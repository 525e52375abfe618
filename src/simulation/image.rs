//! The image under test, as librbd would see and change it. This works on the OSD directly, and shares no striping code
//! with the product.

use std::ffi::CStr;
use std::ops::Range;

use super::cluster::{CLONE_CHILD, Osd, OwnedOp, StoredHeader};
use super::history::{content, value_of};
use super::journal::create_journal;
use super::migration::{running_migration, show_source};
use super::world::World;
use super::{SECTOR, SECTORS};
use crate::commit_log::CommitMode::{Data, Journal, Local};
use crate::rbd::format::{Encoder, Features, HEAD, ObjectState};

pub const HEADER: &str = "rbd_header.id";
pub const MAP: &str = "rbd_object_map.id";
pub const PARENT_HEADER: &str = "rbd_header.parent";
pub const DATA_PREFIX: &str = "rbd_data.id";
/// The image is never smaller.
pub const SECTORS_MIN: u64 = 120;
const LAYERING: u64 = 1;
/// None, the lock, and that with the maps, deep-flatten or a journal.
const FEATURES: [u64; 10] = [0, 0, 4, 28, 60, 60, 68, 68, 124, 124];
const PARENT_ORDER: u8 = 13;
const PARENT_OBJECT_SECTORS: u64 = (1 << PARENT_ORDER) / SECTOR;
const PARENT_SECTORS: u64 = 150;
const PARENT_SNAPSHOT: u64 = 1;

/// What the header says now.
#[derive(Clone, Copy)]
pub struct ImageView {
    /// What the names of its data objects begin with.
    prefix: &'static str,
    pub features: Features,
    pub sectors: u64,
    /// How many sectors of a parent show through.
    pub overlap: u64,
    /// In sectors.
    object: u64,
    unit: u64,
    count: u64,
    /// The newest snapshot.
    pub sequence: u64,
}

impl ImageView {
    pub fn of(osd: &Osd) -> Self {
        Self::new(header_of(osd), DATA_PREFIX)
    }

    /// The same for another image.
    pub fn new(header: &StoredHeader, prefix: &'static str) -> Self {
        let ((unit, count), head) = (header.striping.unwrap_or((1 << header.order, 1)), &header.versions[&HEAD]);
        Self {
            prefix,
            features: Features(header.features),
            sectors: head.size / SECTOR,
            overlap: head.overlap.unwrap_or(0) / SECTOR,
            object: (1 << header.order) / SECTOR,
            unit: unit / SECTOR,
            count,
            sequence: header.sequence,
        }
    }

    pub fn has_lock(self) -> bool {
        self.features.has(Features::EXCLUSIVE_LOCK)
    }

    pub fn has_map(self) -> bool {
        self.features.has(Features::OBJECT_MAP)
    }

    pub fn has_journal(self) -> bool {
        self.features.has(Features::JOURNALING)
    }

    pub fn object_name(self, number: u64) -> String {
        object_name(self.prefix, number)
    }

    /// The sectors that an object has or would have, in its order.
    pub fn sectors_in(self, number: u64) -> impl Iterator<Item = u64> {
        let first = number / self.count * self.object * self.count + number % self.count * self.unit;
        let sectors = (0..self.object).map(move |at| first + at / self.unit * self.unit * self.count + at % self.unit);
        sectors.take_while(|sector| *sector < SECTORS)
    }

    /// The object that has a sector, and the sector's number in it.
    fn locate(self, sector: u64) -> (u64, u64) {
        let (set, in_set) = (sector / (self.object * self.count), sector % (self.object * self.count));
        let (row, in_row) = (in_set / (self.unit * self.count), in_set % (self.unit * self.count));
        (set * self.count + in_row / self.unit, row * self.unit + in_row % self.unit)
    }

    pub fn object_count(self, sectors: u64) -> u64 {
        let (whole_sets, rest) = (sectors / (self.object * self.count), sectors % (self.object * self.count));
        whole_sets * self.count + rest.div_ceil(self.unit).min(self.count)
    }
}

pub fn header_of(osd: &Osd) -> &StoredHeader {
    osd.head(HEADER).unwrap().header.as_ref().unwrap()
}

/// The object with the map of the head or of a snapshot.
pub fn map_name(revision: u64) -> String {
    if revision == HEAD { MAP.into() } else { object_name(MAP, revision) }
}

pub fn object_name(prefix: &str, number: u64) -> String {
    format!("{prefix}.{number:016x}")
}

pub fn call(osd: &mut Osd, object: &str, arguments: Encoder, method: &'static CStr) {
    osd.write(object, 0, 0, &[OwnedOp::CreateNew]).unwrap_or_default();
    osd.write(object, 0, 0, &[OwnedOp::Call(arguments.rbd(method))]).unwrap();
}

pub fn create_header(osd: &mut Osd, id: &str, sectors: u64, order: u8, features: u64) {
    let arguments = Encoder::new().u64(sectors * SECTOR).u8(order).u64(features).bytes(format!("rbd_data.{id}"));
    call(osd, &format!("rbd_header.{id}"), arguments, c"create");
}

/// Makes an image a clone of the parent's snapshot.
pub fn attach_parent(osd: &mut Osd, header: &str) {
    let spec = Encoder::new().u64(1).bytes("").bytes("parent").u64(PARENT_SNAPSHOT).versioned(1);
    call(osd, header, spec.u64(PARENT_SECTORS * SECTOR), c"parent_attach");
}

pub fn sector_of(data: &[u8], sector: u64) -> [u8; SECTOR as usize] {
    let (mut whole, stored) = ([0; SECTOR as usize], data.get((sector * SECTOR) as usize..).unwrap_or_default());
    let length = stored.len().min(whole.len());
    whole[..length].copy_from_slice(&stored[..length]);
    whole
}

/// All sectors of the head or of a snapshot. Past its size they should be zeros, and are shown as they are stored.
pub fn read_all(osd: &Osd, snapshot: Option<u64>) -> Vec<u8> {
    read_over(osd, snapshot, header_of(osd).versions[&snapshot.unwrap_or(HEAD)].overlap.unwrap_or(0) / SECTOR)
}

/// The change that each sector of some data comes from.
pub fn values(data: &[u8]) -> Vec<u64> {
    data.chunks(SECTOR as usize).map(value_of).collect()
}

/// The same for the sectors of one of the head's objects, if it had this data or were absent.
pub fn values_in(osd: &Osd, number: u64, data: Option<&[u8]>) -> Vec<u64> {
    let image = ImageView::of(osd);
    let parent = parent_objects(osd, if data.is_some() { 0 } else { image.overlap });
    let value = |(within, sector): (u64, u64)| {
        let found = data.map(|data| (data, within)).or_else(|| behind(&parent, image.overlap, sector));
        found.and_then(|(data, within)| data.get((within * SECTOR) as usize..)?.get(..8)).map_or(0, value_of)
    };
    (0..).zip(image.sectors_in(number)).map(value).collect()
}

fn parent_objects(osd: &Osd, overlap: u64) -> Vec<Option<&[u8]>> {
    let names = (0..overlap.div_ceil(PARENT_OBJECT_SECTORS)).map(|number| object_name("rbd_data.parent", number));
    names.map(|name| osd.data(&name, Some(PARENT_SNAPSHOT))).collect()
}

/// The parent's object that shows through in a sector, and the sector's number in it.
fn behind<'a>(parent: &[Option<&'a [u8]>], overlap: u64, sector: u64) -> Option<(&'a [u8], u64)> {
    let data = (sector < overlap).then(|| parent[(sector / PARENT_OBJECT_SECTORS) as usize])??;
    Some((data, sector % PARENT_OBJECT_SECTORS))
}

/// What `read_all` would give if so many sectors of the parent showed through.
pub fn read_over(osd: &Osd, snapshot: Option<u64>, overlap: u64) -> Vec<u8> {
    let mut all = read_own(osd, ImageView::of(osd), snapshot, overlap);
    show_source(osd, snapshot.unwrap_or(HEAD), &mut all);
    all
}

/// The same for any image, from its objects and its parent alone.
pub fn read_own(osd: &Osd, image: ImageView, snapshot: Option<u64>, overlap: u64) -> Vec<u8> {
    let parent = parent_objects(osd, overlap);
    let names = (0..image.object_count(SECTORS)).map(|number| image.object_name(number));
    let objects: Vec<_> = names.map(|name| osd.data(&name, snapshot)).collect();
    let mut all = Vec::with_capacity((SECTORS * SECTOR) as usize);
    for sector in 0..SECTORS {
        let (number, within) = image.locate(sector);
        let own = objects[number as usize].map(|data| (data, within));
        let (data, within) = own.or_else(|| behind(&parent, overlap, sector)).unwrap_or_default();
        match data.get((within * SECTOR) as usize..((within + 1) * SECTOR) as usize) {
            Some(whole) => all.extend_from_slice(whole),
            None => all.extend_from_slice(&sector_of(data, within)),
        }
    }
    all
}

impl World {
    pub fn image(&self) -> ImageView {
        ImageView::of(&self.osd.borrow())
    }

    /// Makes `rbd/disk`, with a random layout and features. It may be a clone.
    pub fn create_image(&self) {
        let (order, sectors) = (self.pick(12..16) as u8, self.choose(&[SECTORS, SECTORS, PARENT_SECTORS]));
        let striping = self.choose_striping();
        let features = LAYERING | self.choose(&FEATURES) | striping.map_or(0, |_| Features::STRIPING.0);
        let osd = &mut *self.osd.borrow_mut();
        create_header(osd, "id", sectors, order, features);
        call(osd, "rbd_id.disk", Encoder::new().bytes("id"), c"set_id");
        if let Some((unit, count)) = striping {
            self.count("striped images");
            call(osd, HEADER, Encoder::new().u64(unit).u64(count), c"set_stripe_unit_count");
        }
        if self.one_in(3) {
            self.count("clones");
            self.create_parent(osd);
        }
        resize_map(osd, sectors);
        if Features(features).has(Features::JOURNALING) {
            // Its objects are small, so that the sets advance.
            create_journal(osd, self.choose(&[12, 13, 15]), self.choose(&[1, 2, 4]));
            self.commits.mode.set(self.choose(&[Data, Journal, Local, Local, Local]));
            self.log_disk.fault_rate.set(self.choose(&[0, 30, 10]));
        }
    }

    /// A stripe unit and count, or none.
    pub fn choose_striping(&self) -> Option<(u64, u64)> {
        self.one_in(3).then(|| (self.choose(&[1024, 4096]), self.pick(2..5)))
    }

    fn create_parent(&self, osd: &mut Osd) {
        create_header(osd, "parent", PARENT_SECTORS, PARENT_ORDER, LAYERING);
        let per_object = PARENT_OBJECT_SECTORS;
        for number in (0..PARENT_SECTORS.div_ceil(per_object)).filter(|_| !self.one_in(4)) {
            let (first, name) = (number * per_object, object_name("rbd_data.parent", number));
            let sectors = first..(first + self.pick(1..per_object + 1)).min(PARENT_SECTORS);
            let change = self.history.borrow_mut().begin(sectors.clone(), false, false);
            osd.write(&name, 0, 0, &[OwnedOp::Write(0, content(change, sectors))]).unwrap();
            self.history.borrow_mut().end(change, true, true);
            // The parent's head has changed since its snapshot.
            osd.write(&name, 0, PARENT_SNAPSHOT, &[OwnedOp::Write(0, vec![0xff; 4096])]).unwrap();
        }
        call(osd, PARENT_HEADER, Encoder::new().bytes("base").u64(PARENT_SNAPSHOT), c"snapshot_add");
        attach_parent(osd, HEADER);
        let child = Encoder::new().u64(1).bytes("id").bytes("").versioned(2);
        call(osd, PARENT_HEADER, Encoder::new().u64(PARENT_SNAPSHOT).raw(&child.0), c"child_attach");
        call(osd, HEADER, Encoder::new().u64(CLONE_CHILD).u64(CLONE_CHILD), c"op_features_set");
    }

    /// Some sectors below `end`, most often near the start so that requests meet.
    pub fn sectors(&self, end: u64) -> Range<u64> {
        let unit = self.choose(&[1, 8]);
        let start = self.pick(0..self.choose(&[16, 64, end])) / unit * unit;
        start..(start + unit * self.pick(1..self.choose(&[2, 4, 12]))).min(end)
    }

    /// Takes a snapshot, and gives its id.
    pub fn snapshot(&self) -> u64 {
        let (image, osd) = (self.image(), &mut *self.osd.borrow_mut());
        let id = self.next_id();
        call(osd, HEADER, Encoder::new().bytes(id.to_string()).u64(id), c"snapshot_add");
        if let Some(map) = osd.head_mut(MAP).filter(|_| image.has_map()).map(|head| &mut head.data) {
            let copy = OwnedOp::Write(0, map.clone());
            let written = map.iter_mut().filter(|state| **state == ObjectState::Written as u8);
            written.for_each(|state| *state = ObjectState::Unchanged as u8);
            osd.write(&map_name(id), 0, 0, &[copy]).unwrap();
        }
        id
    }

    /// Grows or shrinks the image, in one step. One that needs a migration's source is left to the lock's owner.
    pub fn resize(&self, sectors: u64) {
        let (image, osd) = (self.image(), &mut *self.osd.borrow_mut());
        if running_migration(osd).is_none() {
            self.cut_off(osd, image, sectors);
            self.count(if sectors < image.sectors { "shrinks" } else { "growths" });
            set_size(osd, sectors);
        }
    }

    /// Drops the data that an image has from the sector `end` on.
    pub fn cut_off(&self, osd: &mut Osd, image: ImageView, end: u64) {
        if end < image.sectors {
            let change = self.history.borrow_mut().begin(end..SECTORS, true, false);
            trim(osd, image, end);
            self.history.borrow_mut().end(change, true, true);
        }
    }
}

pub fn set_size(osd: &mut Osd, sectors: u64) {
    resize_map(osd, sectors);
    call(osd, HEADER, Encoder::new().u64(sectors * SECTOR), c"set_size");
}

fn resize_map(osd: &mut Osd, sectors: u64) {
    let image = ImageView::of(osd);
    if image.has_map() {
        osd.write(MAP, 0, 0, &[OwnedOp::Write(0, Vec::new()), OwnedOp::Truncate(image.object_count(sectors))]).unwrap();
    }
}

fn trim(osd: &mut Osd, image: ImageView, end: u64) {
    let old = read_own(osd, image, None, image.overlap);
    for number in 0..image.object_count(image.sectors) {
        let name = image.object_name(number);
        let sectors: Vec<u64> = (0..image.sectors).filter(|sector| image.locate(*sector).0 == number).collect();
        let kept = sectors.iter().filter(|sector| **sector < end).count();
        if kept == sectors.len() {
            continue;
        }
        // A later copy-up would give the snapshots only what still shows through to the head.
        if sectors[0] < image.overlap && osd.head(&name).is_none() {
            let data = sectors.iter().flat_map(|sector| sector_of(&old, *sector)).collect();
            osd.write(&name, 0, 0, &[OwnedOp::Write(0, data)]).unwrap();
            for id in Vec::from_iter(header_of(osd).snapshots().filter(|_| image.has_map())) {
                mark_written(osd, id, number);
            }
        }
        let op = if kept == 0 { OwnedOp::Remove } else { OwnedOp::Truncate(kept as u64 * SECTOR) };
        if osd.write(&name, 0, image.sequence, &[OwnedOp::AssertExists, op]).is_ok() && image.has_map() {
            mark_written(osd, HEAD, number);
        }
    }
}

fn mark_written(osd: &mut Osd, revision: u64, object: u64) {
    if let Some(state) = osd.head_mut(&map_name(revision)).and_then(|map| map.data.get_mut(object as usize)) {
        *state = ObjectState::Written as u8;
    }
}
