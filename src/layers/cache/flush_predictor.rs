//! Foresees the flush of a client that sends one after every so many writes, as a database does with its log. The store
//! can then start while the last write's answer and the flush are still on their way.

/// Flushes in a row, each after as many writes, that make a pattern.
const REPEATS_MIN: u64 = 4;

#[derive(Default)]
pub struct FlushPredictor {
    /// Since the last flush.
    writes: u64,
    /// The writes before each of the last `repeats` flushes.
    period: u64,
    repeats: u64,
}

impl FlushPredictor {
    /// Notes a write, and says whether a flush is likely to come next.
    pub fn write(&mut self) -> bool {
        self.writes += 1;
        self.repeats >= REPEATS_MIN && self.writes == self.period
    }

    pub fn flush(&mut self) {
        match std::mem::take(&mut self.writes) {
            0 => {}
            writes if writes == self.period => self.repeats += 1,
            writes => (self.period, self.repeats) = (writes, 1),
        }
    }
}
