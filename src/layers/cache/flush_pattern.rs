//! Finds the clients that flush so often that holding their writes back merges none, and only delays the flush.

/// A client that writes more between two flushes can wait for them to be merged.
const WRITES_MAX: usize = 64;
/// Writes are sent at once from this score on. Each flush that fits the pattern adds one.
const SCORE_MIN: u32 = 4;
const SCORE_MAX: u32 = 6;

/// The writes since the last flush, and how the earlier flushes have gone.
#[derive(Default)]
pub(super) struct FlushPattern {
    /// Those that were written, up to one more than `WRITES_MAX`.
    spans: Vec<u64>,
    /// Writes that went to one of them again, and could have been merged.
    repeats: usize,
    score: u32,
}

impl FlushPattern {
    fn fits(&self) -> bool {
        self.spans.len() <= WRITES_MAX && self.repeats * 4 < self.spans.len()
    }

    /// Whether writes are being sent at once, since a flush is likely to follow them soon.
    pub fn expects_flush(&self) -> bool {
        self.score >= SCORE_MIN && self.fits()
    }

    /// Whether a write that begins in this span should be sent at once.
    pub fn note_write(&mut self, span: u64) -> bool {
        if self.spans.len() > WRITES_MAX {
            return false;
        }
        if self.spans.contains(&span) {
            self.repeats += 1;
        } else {
            self.spans.push(span);
        }
        self.expects_flush()
    }

    /// One that follows no write does not count.
    pub fn note_flush(&mut self) {
        if !self.spans.is_empty() {
            self.score = match self.fits() {
                true => (self.score + 1).min(SCORE_MAX),
                // A journal's commits may take turns with one whose two writes are neighbours, as SQLite's do on ext4.
                false if self.repeats == 1 && self.spans.len() <= WRITES_MAX => self.score.saturating_sub(1),
                false => 0,
            };
            self.spans.clear();
            self.repeats = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each digit is a write to that span, and each space a flush. A write that is sent at once becomes `!`.
    fn sent(requests: &str) -> String {
        let mut pattern = FlushPattern::default();
        String::from_iter(requests.chars().map(|request| match request.to_digit(10) {
            Some(span) if pattern.note_write(span.into()) => '!',
            Some(_) => request,
            None => {
                pattern.note_flush();
                request
            }
        }))
    }

    #[test]
    fn writes_are_sent_at_once_only_while_waiting_would_merge_few() {
        assert_eq!(sent("1 1  12 1 1 123 "), "1 1  12 1 ! !!! ");
        assert_eq!(sent("1 1 1 1 1111 1 "), "1 1 1 1 !111 1 ");
        assert!(!sent(&"1122 ".repeat(9)).contains('!'));
    }

    #[test]
    fn a_few_commits_with_two_writes_in_one_span_do_not_end_the_pattern() {
        assert!(sent(&"12 21 11 ".repeat(6)).ends_with("!! !! !1 !! !! !1 "));
        assert!(!sent(&"11 ".repeat(9)).contains('!') && !sent(&"11 2 ".repeat(9)).contains('!'));
        assert!(sent(&["1 ", "11 "].map(|commit| commit.repeat(99)).concat()).ends_with(&"11 ".repeat(96)));
    }

    #[test]
    fn a_client_that_stops_flushing_is_merged_again() {
        let mut pattern = FlushPattern { score: SCORE_MIN, ..FlushPattern::default() };
        assert_eq!((0..1000).filter(|span| pattern.note_write(*span)).count(), WRITES_MAX);
    }
}
