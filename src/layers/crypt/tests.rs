//! Seeded models of a parent's view and of discards, on shapes that librbd cannot make or open.

use std::cell::RefCell;

use fastrand::Rng;

use super::*;
use crate::disk::ImageEncryption;

const OBJECT: u64 = 16 << 10;

/// Its objects come to exist when they are written, and go when they are cleared whole.
struct ThinDisk {
    data: RefCell<Vec<u8>>,
    exists: RefCell<Vec<bool>>,
}

impl ThinDisk {
    fn new(size: u64) -> Rc<Self> {
        let data = vec![0; size as usize].into();
        Rc::new(Self { data, exists: vec![false; size.div_ceil(OBJECT) as usize].into() })
    }
}

#[async_trait(?Send)]
impl Disk for ThinDisk {
    fn geometry(&self) -> Geometry {
        Geometry::new(self.data.borrow().len() as u64)
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        assert!(!range.is_empty());
        Ok(Bytes::copy_from_slice(&self.data.borrow()[relative(&range, 0)]))
    }

    async fn write(&self, extents: Vec<Extent>, _: Durability) -> Result<()> {
        for extent in extents {
            self.data.borrow_mut()[relative(&extent.range(), 0)].copy_from_slice(&extent.data);
            split(&extent.range(), OBJECT).for_each(|(object, _)| self.exists.borrow_mut()[object as usize] = true);
        }
        Ok(())
    }

    async fn clear(&self, range: Range<u64>, _: Clear, _: Durability) -> Result<()> {
        for (object, part) in split(&range, OBJECT) {
            let end = self.geometry().size.min((object + 1) * OBJECT);
            assert_eq!(part, object * OBJECT..end, "a hole inside an object is noise to librbd");
            self.data.borrow_mut()[relative(&part, 0)].fill(0);
            self.exists.borrow_mut()[object as usize] = false;
        }
        Ok(())
    }

    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    /// It says as little as it may.
    async fn allocation(&self, range: Range<u64>) -> Result<Vec<Run>> {
        let (object, part) = split(&range, OBJECT).next().unwrap();
        Ok(vec![Run { length: part.end - part.start, hole: !self.exists.borrow()[object as usize] }])
    }
}

fn random_bytes(random: &mut Rng, length: u64) -> Vec<u8> {
    (0..length).map(|_| random.u8(1..)).collect()
}

fn random_key(random: &mut Rng) -> Key {
    let (bytes, sector_bytes) = (SecretBytes(random_bytes(random, 64).into()), 512 << random.u8(0..4));
    Key { bytes, offset: 4096 * random.u64(1..9), sector_bytes, first_iv: 0, fingerprint: String::new() }
}

fn random_range(random: &mut Rng, size: u64) -> Range<u64> {
    let unit = random.choice([1, 512, 4096]).unwrap();
    let start = random.u64(..size) / unit * unit;
    start..size.min(start + random.u64(1..3 * OBJECT).next_multiple_of(unit))
}

fn decrypted(disk: Rc<dyn Disk>, key: &Key) -> Rc<dyn Disk> {
    let ciphers = CipherChain::start(&Keys { own: key.clone(), ancestors: None }, None).unwrap();
    Rc::new(Crypt::new(disk, &ciphers, OBJECT))
}

/// Writes data or zeros somewhere, and says where.
async fn scribble(random: &mut Rng, disk: &dyn Disk, model: &mut [u8]) -> Range<u64> {
    let range = random_range(random, model.len() as u64);
    let mut data = random_bytes(random, range.end - range.start);
    if random.bool() {
        data.fill(0);
    }
    model[relative(&range, 0)].copy_from_slice(&data);
    disk.write(vec![Extent { offset: range.start, data: data.into() }], Durability::OnFlush).await.unwrap();
    range
}

#[tokio::test]
async fn a_clone_finds_its_parents_plain_text_under_its_own_key() {
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let own = random_key(random);
        let theirs = [None, Some(own.clone()), Some(random_key(random))][seed as usize % 3].clone();
        let (their_offset, their_sector) = theirs.as_ref().map_or((0, 1), |key| (key.offset, key.sector_bytes));
        let data_bytes = random.u64(4 * OBJECT..8 * OBJECT) / their_sector * their_sector;
        let parent = ThinDisk::new(their_offset + data_bytes);
        let plain = theirs.as_ref().map_or(parent.clone() as Rc<dyn Disk>, |key| decrypted(parent.clone(), key));
        let mut model = vec![0; data_bytes as usize];
        let written = [scribble(random, &*plain, &mut model).await, scribble(random, &*plain, &mut model).await];

        let overlap = own.offset + random.u64(1..9 * OBJECT);
        let keys = Keys { own: own.clone(), ancestors: Some(Vec::from_iter(theirs)) };
        let (view, shown) = CipherChain::start(&keys, None).unwrap().view_parent(parent.clone(), overlap);
        let visible = data_bytes.min(overlap - own.offset);
        assert_eq!(shown, own.offset + visible.next_multiple_of(own.sector_bytes), "seed {seed}");
        model.truncate(visible as usize);
        model.resize((shown - own.offset) as usize, 0);
        assert!(decrypted(view.clone(), &own).read(0..shown - own.offset).await.unwrap() == model, "seed {seed}");

        let stored = view.read(0..shown).await.unwrap();
        assert!(is_unwritten(&stored[..own.offset as usize]), "seed {seed}: the header has the parent's data");
        for (number, sector) in (0..).zip(stored[own.offset as usize..].chunks(own.sector_bytes as usize)) {
            let range = number * own.sector_bytes..visible.min((number + 1) * own.sector_bytes);
            let was_written = written.iter().any(|written| crate::disk::overlap(written, &range).is_some());
            let objects = their_offset + range.start..their_offset + range.end;
            let has_object = split(&objects, OBJECT).any(|(object, _)| parent.exists.borrow()[object as usize]);
            assert!(if is_unwritten(sector) { !was_written } else { has_object }, "seed {seed}, sector {number}");
        }
        for _ in 0..5 {
            let range = random_range(random, shown);
            assert!(view.read(range.clone()).await.unwrap() == stored[relative(&range, 0)], "seed {seed}");
            let Run { length, hole } = view.allocation(range.clone()).await.unwrap()[0];
            let start = range.start.saturating_sub(own.offset);
            assert!(!hole || range.start < own.offset || is_unwritten(&model[relative(&(start..start + length), 0)]));
        }
    }
}

#[tokio::test]
async fn a_discard_reads_as_zeros_frees_whole_objects_and_takes_no_new_space() {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let key = random_key(random);
        let below = ThinDisk::new(key.offset + 4096 * random.u64(16..40));
        let disk = decrypted(below.clone(), &key);
        let mut model = vec![0; disk.geometry().size as usize];
        for _ in 0..6 {
            scribble(random, &*disk, &mut model).await;
            let (range, before) = (random_range(random, model.len() as u64), below.data.borrow().clone());
            disk.clear(range.clone(), Clear::Discard, Durability::OnFlush).await.unwrap();
            model[relative(&range, 0)].fill(0);
            assert!(disk.read(0..model.len() as u64).await.unwrap() == model, "seed {seed}");
            let is_new = |(old, new): (&[u8], &[u8])| is_unwritten(old) && !is_unwritten(new);
            assert!(!before.chunks(512).zip(below.data.borrow().chunks(512)).any(is_new), "seed {seed}");
            for (object, part) in split(&(key.offset + range.start..key.offset + range.end), OBJECT) {
                assert!(part.end - part.start < OBJECT || !below.exists.borrow()[object as usize], "seed {seed}");
            }
        }
    }
}
