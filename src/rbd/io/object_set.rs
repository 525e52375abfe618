//! A set of object numbers that only saves work, so it may forget.

use std::collections::BTreeMap;

/// Bounds its memory, at some 2 MiB.
const WORDS_MAX: usize = 1 << 16;

/// One bit for each object.
#[derive(Default)]
pub struct ObjectSet(BTreeMap<u64, u64>);

impl ObjectSet {
    pub fn contains(&self, object: u64) -> bool {
        self.0.get(&(object / 64)).is_some_and(|word| word >> (object % 64) & 1 == 1)
    }

    pub fn insert(&mut self, object: u64) {
        if self.0.len() >= WORDS_MAX {
            self.0.clear();
        }
        *self.0.entry(object / 64).or_default() |= 1 << (object % 64);
    }
}
