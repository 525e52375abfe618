//! The file's format, as the writer leaves it and the reader finds it, and real files. The simulation tests the rest.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use async_trait::async_trait;
use bytes::Bytes;
use fastrand::Rng;
use tokio::task::{LocalSet, yield_now};
use tokio::time::advance;
use uuid::Uuid;

use super::format::{BLOCK_BYTES, FRAME_HEADER_BYTES, FrameHeader};
use super::{LogContent, LogFile, LogFiles, LogHeader, LogStorage, LogWriter, Record, remove_log};
use crate::disk::Extent;
use crate::support::error::{Kind, Result};
use crate::support::limits::COMMIT_LAG_MAX;

const BLOCK: usize = BLOCK_BYTES as usize;

#[derive(Default)]
struct MemoryLog {
    data: Vec<u8>,
    /// Where each write has gone, and what the last has replaced.
    writes: Vec<Range<usize>>,
    replaced: Vec<u8>,
}

#[async_trait(?Send)]
impl LogFile for Rc<RefCell<MemoryLog>> {
    async fn write(&self, offset: u64, data: Vec<u8>) -> Result<()> {
        let (log, range) = (&mut *self.borrow_mut(), offset as usize..offset as usize + data.len());
        assert!(range.start >= BLOCK && range.start % BLOCK == 0 && range.end % BLOCK == 0);
        log.replaced = log.data[range.clone()].to_vec();
        log.data[range.clone()].copy_from_slice(&data);
        log.writes.push(range);
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}

/// A log, and all that it was given.
struct TestLog {
    file: Rc<RefCell<MemoryLog>>,
    writer: Rc<LogWriter>,
    records: Vec<Record>,
}

fn header(blocks: u64) -> LogHeader {
    let [id, image] = [0x0001_0203_0405_0607_0809_0a0b_0c0d_0e0f, 0x1011_1213_1415_1617_1819_1a1b_1c1d_1e1f];
    let (id, image) = (Uuid::from_u128(id), Uuid::from_u128(image));
    LogHeader { id, image, name: "rbd/disk".into(), bytes: blocks * BLOCK_BYTES }
}

fn write(offset: u64, data: impl Into<Bytes>) -> Record {
    Record::Write(Extent { offset, data: data.into() })
}

fn random_record(random: &mut Rng) -> Record {
    let (offset, length) = (random.u64(..1 << 62), random.usize(1..6000));
    match random.u8(..6) {
        0 => Record::Nothing,
        1 => Record::Discard(offset..offset + random.u64(..1 << 62)),
        _ => write(offset, vec![random.u8(1..); length]),
    }
}

/// The records from `position` on, and whether later ones are lost.
fn unsent(data: &[u8], position: usize) -> (Vec<Record>, bool) {
    let unsent = LogContent::parse(&Bytes::copy_from_slice(data)).unwrap().unsent(position as u64);
    (unsent.records, unsent.is_damaged)
}

fn refusal(data: &[u8]) -> Option<Kind> {
    LogContent::parse(&Bytes::copy_from_slice(data)).err().map(|error| error.kind())
}

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, test);
}

impl TestLog {
    fn new(blocks: u64) -> Self {
        let (header, mut log) = (header(blocks), MemoryLog::default());
        log.data = header.encode();
        log.data.resize(header.bytes as usize, 0);
        let file = Rc::new(RefCell::new(log));
        Self { writer: LogWriter::new(&header, Box::new(file.clone())), file, records: Vec::new() }
    }

    async fn commit(&mut self, records: impl IntoIterator<Item = Record>) -> bool {
        for record in records {
            self.writer.push(record.clone());
            self.records.push(record);
        }
        self.writer.commit(self.records.len() as u64).await
    }

    fn data(&self) -> Vec<u8> {
        self.file.borrow().data.clone()
    }
}

#[test]
fn a_ring_gives_back_every_commit_that_is_not_safe_even_if_the_next_is_torn() {
    run(async {
        let (mut wraps, mut refusals, mut tears) = (0, 0, 0);
        for seed in 0..40 {
            let mut random = Rng::with_seed(seed);
            let (mut log, mut safe, mut committed) = (TestLog::new(random.u64(3..20)), 0, 0);
            for _ in 0..40 {
                let records: Vec<_> = (0..random.u8(1..4)).map(|_| random_record(&mut random)).collect();
                if log.commit(records).await {
                    let (mut data, file) = (log.data(), log.file.borrow());
                    // The journal may have got more than the writer has heard of.
                    let position = random.usize(safe..=log.records.len());
                    assert_eq!(unsent(&data, position), (log.records[position..].to_vec(), false), "seed {seed}");

                    let sectors = data[file.writes.last().unwrap().clone()].chunks_mut(512);
                    let lost = sectors.zip(file.replaced.chunks(512)).filter(|_| random.u8(..4) == 0);
                    lost.for_each(|(new, old)| new.copy_from_slice(old));
                    let (found, is_damaged) = unsent(&data, safe);
                    let end = safe + found.len();
                    assert!(!is_damaged && found == log.records[safe..end], "seed {seed}");
                    assert!([committed.max(safe), log.records.len()].contains(&end), "seed {seed}");
                    tears += usize::from(end < log.records.len());
                    committed = log.records.len();
                } else {
                    assert_eq!(unsent(&log.data(), safe).0, log.records[safe..committed.max(safe)], "seed {seed}");
                    refusals += 1;
                    safe = log.records.len();
                }
                if random.bool() {
                    safe = random.usize(safe..=log.records.len());
                }
                log.writer.note_safe(safe as u64);
            }
            wraps += log.file.borrow().writes.windows(2).filter(|pair| pair[1].start < pair[0].end).count();
        }
        assert!(wraps > 100 && refusals > 100 && tears > 100, "{wraps}, {refusals}, {tears}");
    });
}

#[test]
fn a_fault_in_any_needed_frame_but_the_newest_is_damage() {
    run(async {
        let mut log = TestLog::new(5);
        for number in 0..4 {
            assert!(log.commit([write(number, "data")]).await);
        }
        for frame in 0..4 {
            for offset in 0..FRAME_HEADER_BYTES + log.records[frame].bytes() {
                let mut data = log.data();
                data[(frame + 1) * BLOCK + offset] ^= 1 << (offset % 8);
                assert_eq!(unsent(&data, 0), (log.records[..frame].to_vec(), frame < 3), "{frame}, {offset}");
                assert_eq!(unsent(&data, frame + 1), (log.records[frame + 1..].to_vec(), false), "{frame}, {offset}");
            }
        }
    });
}

#[test]
fn data_cannot_pass_for_a_frame() {
    run(async {
        let forged = FrameHeader { number: 1, positions: 1..2, safe_before: 0 };
        let forged = forged.encode(Uuid::nil(), [write(0, "forged")].iter());
        let padding = vec![0; BLOCK - FRAME_HEADER_BYTES - Record::Nothing.bytes()];
        let mut log = TestLog::new(4);
        assert!(log.commit([write(0, [padding, forged].concat())]).await);
        assert!(log.data()[2 * BLOCK..].starts_with(b"NBDFRAME"));
        assert_eq!(unsent(&log.data(), 0), (log.records, false));
    });
}

#[test]
fn a_checkpoint_shows_that_nothing_is_unsent() {
    run(async {
        let mut log = TestLog::new(3);
        assert!(log.commit([write(0, "one"), write(0, "two")]).await);
        for (safe, is_empty) in [(1, false), (2, true)] {
            log.writer.note_safe(safe);
            log.writer.checkpoint();
            yield_now().await;
            let content = LogContent::parse(&log.data().into()).unwrap();
            assert_eq!(content.unsent(content.safe_before()).is_empty(), is_empty);
        }
    });
}

#[test]
fn a_log_takes_no_commit_while_it_is_too_far_ahead() {
    run(async {
        let mut log = TestLog::new(8);
        assert!(log.commit([write(0, "one")]).await);
        advance(COMMIT_LAG_MAX).await;
        assert!(!log.commit([write(0, "two")]).await);
        log.writer.note_safe(1);
        assert!(log.commit([write(0, "three")]).await);
        assert_eq!(unsent(&log.data(), 1), (log.records[1..].to_vec(), false));
    });
}

#[test]
fn a_file_of_another_length_or_version_or_with_a_damaged_header_is_refused() {
    let whole = [header(3).encode(), vec![0; 2 * BLOCK]].concat();
    assert_eq!(refusal(&whole), None);
    for length in [0, 7, 60, BLOCK - 1, BLOCK, 2 * BLOCK, 3 * BLOCK - 1] {
        assert_eq!(refusal(&whole[..length]), Some(Kind::Invalid), "{length}");
    }
    assert_eq!(refusal(&[&whole[..], &[0; BLOCK]].concat()), Some(Kind::Invalid));
    for offset in 0..VERSION_1[0].split_whitespace().map(str::len).sum::<usize>() / 2 {
        let mut data = whole.clone();
        data[offset] ^= 3;
        let expected = if (8..16).contains(&offset) { Kind::Unsupported } else { Kind::Invalid };
        assert_eq!(refusal(&data), Some(expected), "{offset}");
    }
}

#[tokio::test]
async fn a_folder_on_tmpfs_is_refused_and_not_made() {
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    for dir in [memory.path(), &memory.path().join("new/logs")] {
        let error = LogFiles.prepare(dir).await.expect_err("a folder in memory is accepted");
        assert!(error.to_string().contains("it is in memory"), "{error}");
    }
    assert!(!memory.path().join("new").exists());
}

#[tokio::test]
async fn a_file_that_cannot_be_removed_shows_nothing_unsent() {
    let (folder, header) = (tempfile::tempdir().unwrap(), header(3));
    let [first, second] = ["first.log", "second.log"].map(|name| folder.path().join(name));
    let file = LogFiles.create(&first, &header).await.unwrap();
    for number in 0..2 {
        let frame = FrameHeader { number, positions: number..number + 1, safe_before: 0 };
        file.write((number + 1) * BLOCK_BYTES, frame.encode(header.id, [write(0, "data")].iter())).await.unwrap();
    }
    assert_eq!(LogFiles.open(&first).await.err().map(|error| error.kind()), Some(Kind::Busy));
    drop(file);

    let (file, data) = LogFiles.open(&first).await.unwrap();
    assert_eq!(unsent(&data, 0).0.len(), 2);
    std::fs::rename(&first, &second).unwrap();
    assert!(remove_log(&*file, Some(header.id)).await.is_err());
    let content = LogContent::parse(&std::fs::read(&second).unwrap().into()).unwrap();
    assert!(content.unsent(content.safe_before()).is_empty());
}

/// The start of each block of a log. Its ring has wrapped, and the rest of each block is zeros.
const VERSION_1: [&str; 3] = [
    "4e4244434d4c4f47 0100000000000000 000102030405060708090a0b0c0d0e0f 101112131415161718191a1b1c1d1e1f
     0030000000000000 0800000000000000 7262642f6469736b 45969a7c6e3b4500",
    "4e42444652414d45 0200000000000000 0400000000000000 0500000000000000 0100000000000000 1d00000000000000
     4a6365afb823a212 8cf70764cc5a0480 0100000000000000 0000000000010000 0500000000000000 7468726565",
    "4e42444652414d45 0100000000000000 0100000000000000 0400000000000000 0000000000000000 4b00000000000000
     a80023e317e02076 8988a4c76985f316 0100000000000000 0002000000000000 0300000000000000 74776f 0200000000000000
     0010000000000000 0020000000000000 0000000000000000 0000000000000000 0000000000000000",
];

/// A node may come back from a power cut with a later release, so these bytes must stay readable.
#[test]
fn version_1_is_these_bytes() {
    let block = |text: &str| {
        let digits = text.split_whitespace().collect::<String>();
        let bytes = (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap());
        bytes.chain(std::iter::repeat(0)).take(BLOCK).collect::<Vec<_>>()
    };
    let stored = VERSION_1.map(block).concat();
    let records = [write(512, "two"), Record::Discard(4096..12288), Record::Nothing, write(1 << 40, "three")];
    let content = LogContent::parse(&stored.clone().into()).unwrap();
    assert_eq!((content.safe_before(), content.header), (1, header(3)));
    assert_eq!(unsent(&stored, 1), (records.to_vec(), false));

    run(async {
        let mut log = TestLog::new(3);
        assert!(log.commit([write(0, "one")]).await && log.commit(records[..3].to_vec()).await);
        log.writer.note_safe(1);
        assert!(log.commit(records[3..].to_vec()).await);
        assert!(log.data() == stored);
    });
}
