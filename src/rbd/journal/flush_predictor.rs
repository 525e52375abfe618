//! Guesses which write a flush will follow, so that its commit can begin while the client still prepares that flush.

/// A wrong guess makes the real commit wait for the early one, so the count must have come this often in a row.
const STREAK_MIN: u32 = 4;

/// Counts the writes between flushes.
#[derive(Default)]
pub struct FlushPredictor {
    writes: u32,
    last_count: u32,
    streak: u32,
}

impl FlushPredictor {
    /// Whether a flush is likely to come next.
    pub fn note_write(&mut self) -> bool {
        self.writes = self.writes.saturating_add(1);
        self.streak >= STREAK_MIN && self.writes == self.last_count
    }

    /// One that follows no write does not count.
    pub fn note_flush(&mut self) {
        match std::mem::take(&mut self.writes) {
            0 => {}
            count if count == self.last_count => self.streak = self.streak.saturating_add(1),
            count => (self.last_count, self.streak) = (count, 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::FlushPredictor;

    /// Marks with `!` each write after which a flush is expected.
    fn guesses(requests: &str) -> String {
        let mut predictor = FlushPredictor::default();
        String::from_iter(requests.chars().map(|request| match request {
            'w' if predictor.note_write() => '!',
            'w' => 'w',
            _ => {
                predictor.note_flush();
                request
            }
        }))
    }

    #[test]
    fn only_a_steady_count_is_followed() {
        assert_eq!(guesses("wF wF wF wF wF wwF wF"), "wF wF wF wF !F !wF wF");
        assert_eq!(guesses("wwF wwF wwF wwF wwF wF wwF"), "wwF wwF wwF wwF w!F wF wwF");
        assert!(!guesses(&"wF wwF ".repeat(9)).contains('!'));
    }
}
