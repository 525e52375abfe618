//! The image under test, as librbd would see and change it. This works on the OSD directly, and shares no striping code
//! with the product.

use std::ffi::CStr;
use std::ops::Range;

use super::cluster::{Osd, OwnedOp};
use super::history::content;
use super::world::World;
use super::{SECTOR, SECTORS};
use crate::rbd::format::{Encoder, Features, HEAD, ObjectState};

pub const HEADER: &str = "rbd_header.id";
pub const MAP: &str = "rbd_object_map.id";
pub const DATA_PREFIX: &str = "rbd_data.id";
/// The image is never smaller.
pub const SECTORS_MIN: u64 = 120;
const LAYERING: u64 = 1;
const PARENT_ORDER: u8 = 13;
const PARENT_SECTORS: u64 = 150;
const PARENT_SNAPSHOT: u64 = 1;

/// What the header says now.
#[derive(Clone, Copy)]
pub struct ImageView {
    pub features: Features,
    pub sectors: u64,
    /// How many sectors of a parent show through.
    pub overlap: u64,
    /// In sectors.
    object: u64,
    unit: u64,
    count: u64,
    /// The newest snapshot.
    sequence: u64,
}

impl ImageView {
    pub fn of(osd: &Osd) -> Self {
        let header = osd.head(HEADER).unwrap().header.as_ref().unwrap();
        let ((unit, count), head) = (header.striping.unwrap_or((1 << header.order, 1)), &header.versions[&HEAD]);
        Self {
            features: Features(header.features),
            sectors: head.size / SECTOR,
            overlap: head.overlap.unwrap_or(0) / SECTOR,
            object: (1 << header.order) / SECTOR,
            unit: unit / SECTOR,
            count,
            sequence: header.snapshots().next().unwrap_or(0),
        }
    }

    pub fn has_lock(self) -> bool {
        self.features.has(Features::EXCLUSIVE_LOCK)
    }

    pub fn has_map(self) -> bool {
        self.features.has(Features::OBJECT_MAP)
    }

    /// The object that has a sector, and the sector's number in it.
    fn locate(self, sector: u64) -> (u64, u64) {
        let (set, in_set) = (sector / (self.object * self.count), sector % (self.object * self.count));
        let (row, in_row) = (in_set / (self.unit * self.count), in_set % (self.unit * self.count));
        (set * self.count + in_row / self.unit, row * self.unit + in_row % self.unit)
    }

    pub fn object_count(self, sectors: u64) -> u64 {
        (0..sectors).map(|sector| self.locate(sector).0 + 1).max().unwrap()
    }
}

pub fn object_name(prefix: &str, number: u64) -> String {
    format!("{prefix}.{number:016x}")
}

fn call(osd: &mut Osd, object: &str, arguments: Encoder, method: &'static CStr) {
    osd.write(object, 0, 0, &[OwnedOp::CreateNew]).unwrap_or_default();
    osd.write(object, 0, 0, &[OwnedOp::Call(arguments.rbd(method))]).unwrap();
}

fn create_header(osd: &mut Osd, id: &str, sectors: u64, order: u8, features: u64) {
    let arguments = Encoder::new().u64(sectors * SECTOR).u8(order).u64(features).bytes(format!("rbd_data.{id}"));
    call(osd, &format!("rbd_header.{id}"), arguments, c"create");
}

fn sector_of(data: &[u8], sector: u64) -> impl Iterator<Item = u8> {
    let stored = data.get((sector * SECTOR) as usize..).unwrap_or_default();
    stored.iter().copied().chain(std::iter::repeat(0)).take(SECTOR as usize)
}

/// All sectors of the head or of a snapshot. Past its size they should be zeros, and are shown as they are stored.
pub fn read_all(osd: &Osd, snapshot: Option<u64>) -> Vec<u8> {
    let (image, header) = (ImageView::of(osd), osd.head(HEADER).unwrap().header.as_ref().unwrap());
    let overlap = header.versions[&snapshot.unwrap_or(HEAD)].overlap.unwrap_or(0) / SECTOR;
    let mut all = Vec::with_capacity((SECTORS * SECTOR) as usize);
    for sector in 0..SECTORS {
        let ((number, within), per_object) = (image.locate(sector), (1 << PARENT_ORDER) / SECTOR);
        let own = osd.data(&object_name(DATA_PREFIX, number), snapshot).map(|data| (data, within));
        let of_parent = || {
            let data = osd.data(&object_name("rbd_data.parent", sector / per_object), Some(PARENT_SNAPSHOT))?;
            (sector < overlap).then_some((data, sector % per_object))
        };
        let (data, within) = own.or_else(of_parent).unwrap_or_default();
        match data.get((within * SECTOR) as usize..((within + 1) * SECTOR) as usize) {
            Some(whole) => all.extend_from_slice(whole),
            None => all.extend(sector_of(data, within)),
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
        let striping = self.one_in(3).then(|| (self.choose(&[1024, 4096]), self.pick(2..5)));
        let features = LAYERING | self.choose(&[0, 4, 28, 28]) | striping.map_or(0, |_| Features::STRIPING.0);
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
    }

    fn create_parent(&self, osd: &mut Osd) {
        create_header(osd, "parent", PARENT_SECTORS, PARENT_ORDER, LAYERING);
        let per_object = (1 << PARENT_ORDER) / SECTOR;
        for number in (0..PARENT_SECTORS.div_ceil(per_object)).filter(|_| !self.one_in(4)) {
            let (first, name) = (number * per_object, object_name("rbd_data.parent", number));
            let sectors = first..(first + self.pick(1..per_object + 1)).min(PARENT_SECTORS);
            let change = self.history.borrow_mut().begin(sectors.clone(), false, false);
            osd.write(&name, 0, 0, &[OwnedOp::Write(0, content(change, sectors))]).unwrap();
            self.history.borrow_mut().end(change, true, true);
            // The parent's head has changed since its snapshot.
            osd.write(&name, 0, PARENT_SNAPSHOT, &[OwnedOp::Write(0, vec![0xff; 4096])]).unwrap();
        }
        call(osd, "rbd_header.parent", Encoder::new().bytes("base").u64(PARENT_SNAPSHOT), c"snapshot_add");
        let spec = Encoder::new().u64(1).bytes("").bytes("parent").u64(PARENT_SNAPSHOT).versioned(1);
        call(osd, HEADER, spec.u64(PARENT_SECTORS * SECTOR), c"parent_attach");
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
        let id = image.sequence + 1;
        call(osd, HEADER, Encoder::new().bytes("").u64(id), c"snapshot_add");
        if let Some(map) = osd.head_mut(MAP).map(|head| &mut head.data) {
            let copy = OwnedOp::Write(0, map.clone());
            let written = map.iter_mut().filter(|state| **state == ObjectState::Written as u8);
            written.for_each(|state| *state = ObjectState::Unchanged as u8);
            osd.write(&object_name(MAP, id), 0, 0, &[copy]).unwrap();
        }
        id
    }

    /// Grows or shrinks the image, in one step.
    pub fn resize(&self, sectors: u64) {
        let (image, osd) = (self.image(), &mut *self.osd.borrow_mut());
        if sectors < image.sectors {
            let change = self.history.borrow_mut().begin(sectors..SECTORS, true, false);
            trim(osd, image, sectors);
            self.history.borrow_mut().end(change, true, true);
        }
        self.count(if sectors < image.sectors { "shrinks" } else { "growths" });
        resize_map(osd, sectors);
        call(osd, HEADER, Encoder::new().u64(sectors * SECTOR), c"set_size");
    }
}

fn resize_map(osd: &mut Osd, sectors: u64) {
    let image = ImageView::of(osd);
    if image.has_map() {
        call(osd, MAP, Encoder::new().u64(image.object_count(sectors)).u8(0), c"object_map_resize");
    }
}

/// Drops all data from the sector `end` on.
fn trim(osd: &mut Osd, image: ImageView, end: u64) {
    let old = read_all(osd, None);
    for number in 0..image.object_count(image.sectors) {
        let name = object_name(DATA_PREFIX, number);
        let sectors: Vec<u64> = (0..image.sectors).filter(|sector| image.locate(*sector).0 == number).collect();
        let kept = sectors.iter().filter(|sector| **sector < end).count();
        if kept == sectors.len() {
            continue;
        }
        // A later copy-up would give the snapshots only what still shows through to the head.
        if kept > 0 && sectors[0] < image.overlap && osd.head(&name).is_none() {
            let data = sectors.iter().flat_map(|sector| sector_of(&old, *sector)).collect();
            osd.write(&name, 0, 0, &[OwnedOp::Write(0, data)]).unwrap();
        }
        let op = if kept == 0 { OwnedOp::Remove } else { OwnedOp::Truncate(kept as u64 * SECTOR) };
        if osd.write(&name, 0, image.sequence, &[OwnedOp::AssertExists, op]).is_ok()
            && let Some(map) = osd.head_mut(MAP)
        {
            map.data[number as usize] = ObjectState::Written as u8;
        }
    }
}
