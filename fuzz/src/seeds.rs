//! Writes well-formed inputs for each target into `FOLDER/TARGET/`.

use std::cell::RefCell;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
// Its runtime has the hooks that instrumented code calls.
use libfuzzer_sys as _;
use rados_nbd::internals::*;
use rados_nbd_fuzz::commit_log::{expand, shorten};
use rados_nbd_fuzz::{Memory, memory_file, request, run};

fn handshakes() -> Vec<Vec<u8>> {
    let counted = |data: &[u8]| [&(data.len() as u32).to_be_bytes(), data].concat();
    let option = |code: u32, data: &[u8]| [b"IHAVEOPT", &code.to_be_bytes()[..], &counted(data)].concat();
    let query = [counted(b"disk"), vec![0, 0, 0, 1], counted(b"base:allocation")].concat();
    let bitmap = [counted(b""), vec![0, 0, 0, 1], counted(b"qemu:dirty-bitmap:monday")].concat();
    let go = [counted(b"disk"), vec![0, 1, 0, 3]].concat();
    let scripts = [
        vec![option(1, b"disk")],
        vec![option(3, b""), option(6, &go), option(2, b"")],
        vec![option(8, b""), option(9, &query), option(10, &query), option(7, &go)],
        vec![option(11, b""), option(10, &bitmap), option(7, &[0; 6])],
    ];
    // The second byte is how many the client sends before TLS: its flags, and these two options.
    let (plain, tls) = (vec![5, 0, 0, 0, 0, 3], [vec![5, 36, 0, 0, 0, 3], option(3, b""), option(5, b"")].concat());
    scripts.iter().flat_map(|options| [&plain, &tls].map(|start| [start.clone(), options.concat()].concat())).collect()
}

fn requests() -> Vec<Vec<u8>> {
    let one = |kind: u16| {
        [vec![9, 3], request(0, kind, 1, 512, 8), vec![7; if kind == 1 { 8 } else { 0 }], request(0, 3, 2, 0, 0)]
    };
    let extended = |kind: u16| {
        let compact = request(if kind == 1 { 1 << 5 } else { 0 }, kind, 1, 512, 8);
        [&[9, 19, 0x21, 0xe4, 0x1c, 0x71], &compact[4..24], &[0; 4], &compact[24..], &[7; 8]].concat()
    };
    (0..8).flat_map(|kind| [one(kind).concat(), extended(kind)]).collect()
}

fn connections() -> Vec<Vec<u8>> {
    let script = |unit: u8| {
        [1, 0, 9, 5, 4, 0, 6, 1, 3, 0]
            .into_iter()
            .zip(1..)
            .flat_map(move |(verb, step)| [verb, unit, 0, step % 3, 9, step])
    };
    (0..4).map(|unit| [unit].into_iter().chain(script(unit)).collect()).collect()
}

/// One of each that a journal can have.
fn jobs() -> Vec<Job> {
    let name = || SnapshotName::of_user("monday".into());
    vec![
        Job::Resize { size: 1 << 30, may_shrink: true },
        Job::Flatten,
        Job::Rename("disk".into()),
        Job::CreateSnapshot(name(), SnapshotFlags(2)),
        Job::RemoveSnapshot(name()),
        Job::RenameSnapshot { id: 4, name: "new".into(), old_name: "old".into() },
        Job::Protect(name()),
        Job::Unprotect(name()),
        Job::RollBack(name()),
        Job::LimitSnapshots(9),
        Job::SetFeatures { features: Features::FAST_DIFF, enable: true },
        Job::SetMetadata("key".into(), Some("value".into())),
        Job::SetMetadata("key".into(), None),
    ]
}

fn behind_lengths(decoder: u8, outputs: &[Encoder]) -> Vec<u8> {
    outputs.iter().fold(Encoder::new().u8(decoder), |all, output| all.u8(output.0.len() as u8).raw(&output.0)).0
}

fn rbd_values() -> Vec<Vec<u8>> {
    let new = Encoder::new;
    let parent = new().u64(1).bytes("space").bytes("id").u64(4).versioned(1);
    let outputs = [
        new().u8(22).u64(1 << 30),
        new().u64(61).u64(1),
        new().u64(0),
        new().u64(4).u32(1).u64(4),
        new().u8(1).u64(512),
        parent,
    ];
    let mut old = [&b"\x01<<< Rados Block Device Image >>>\n"[..], &[0; 7], b"rb.0.1.2"].concat();
    old.resize(1 + 112, 0);
    old[1 + 76] = 22;
    let replies = new().u8(3).u32(1).u64(7).u64(8).bytes(new().u32(0).versioned(1).0).u32(1).u64(9).u64(1);
    let map = new().u8(4).bytes(new().u64(7).versioned(1).0).raw(&[0x1b, 0xe4]);
    let message = |op: u32| new().u8(2).raw(&new().u32(op).raw(&[0; 48]).versioned(7).0).0;
    let request = |job: Job| new().u8(2).raw(&Message::Request(RequestId::default(), job).encode()).0;
    let snapshot = |kind: u32| {
        let info = new().u64(4).raw(&new().u32(kind).u8(0).versioned(1).0).bytes("monday").u64(1 << 30).u64(0).u32(1);
        behind_lengths(5, &[info.versioned(1), new().u8(2), new().u8(1).u64(512)])
    };
    let requests = jobs().into_iter().chain([Job::Sparsify(4096), Job::RebuildMap, Job::Migrate]).map(request);
    let plan = new().u8(2).u64(1).bytes("").bytes("old").bytes("id").u32(1).u64(4).u64(5).u64(1 << 30).raw(&[0, 0, 2]);
    let migration = new().u8(6).raw(&plan.bytes("").u8(0).bytes(r#"{"type": "native"}"#).versioned(3).0);
    let values = [behind_lengths(0, &outputs), old, replies.0, map.0, migration.0].into_iter();
    values.chain((0..21).map(message)).chain(requests).chain((0..4).map(snapshot)).collect()
}

fn journal_values() -> Vec<Vec<u8>> {
    let (new, extent) = (Encoder::new, Extent { offset: 512, data: "data".into() });
    let changes = [
        JournalEvent::Write(extent.clone()),
        JournalEvent::WriteSame(0..4096, "ab".into()),
        JournalEvent::CompareAndWrite(extent, "once".into()),
        JournalEvent::Discard(512..1 << 20, 65536),
        JournalEvent::Flush,
        JournalEvent::End(1, Answer::Yes),
    ];
    let mut values = Vec::new();
    for event in changes.into_iter().chain(jobs().into_iter().map(|job| JournalEvent::Begin(1, job))) {
        let mut entry = Vec::new();
        event.put_entry(&mut entry, EntryId { tag: 1, number: 2 }, Duration::ZERO);
        let Ok(NextEntry::Entry(_, encoded)) = take_entry(&mut entry.clone().into()) else { unreachable!() };
        values.extend([[&[0, 20][..], &entry, &[0; 9], &entry].concat(), [&[1][..], &encoded].concat()]);
    }
    let position = new().u32(1).raw(&new().u64(5).u64(1).u64(9).versioned(1).0).versioned(1);
    let sync_point = new().bytes(".rbd-mirror").bytes("").u8(1).u64(3).raw(&new().u32(0).versioned(1).0);
    for data in [new().u32(0).u64(0).u8(0), new().u32(1).bytes("id").u32(0).u64(8).u32(1).raw(&sync_point.0)] {
        let client = new().bytes("id").bytes(data.versioned(2).0).raw(&position.0).u8(0);
        values.push(new().u8(2).raw(&client.versioned(1).0).0);
    }
    for source in [new(), new().raw(b"NBDCMLOG").raw(&[7; 16]).u64(9)] {
        let data = new().bytes("").bytes("").u8(1).u64(1).u64(9).raw(&source.0);
        values.push(new().u8(3).raw(&new().u64(2).u64(0).bytes(data.0).versioned(1).0).0);
    }
    values
}

struct MemoryLog(Rc<RefCell<Vec<u8>>>);

#[async_trait(?Send)]
impl LogFile for MemoryLog {
    async fn write(&self, offset: u64, data: Vec<u8>) -> Result<()> {
        self.0.borrow_mut()[offset as usize..][..data.len()].copy_from_slice(&data);
        Ok(())
    }

    async fn remove(&self) -> Result<()> {
        Ok(())
    }
}

/// A log after each of a few commits, with which its ring wraps.
fn commit_logs() -> Vec<Vec<u8>> {
    let [id, image] = ["1", "2"].map(|digit| digit.repeat(32).parse().unwrap());
    let header = LogHeader { id, image, name: "rbd/disk".into(), bytes: 16 << 10 };
    let (file, mut logs) = (Rc::new(RefCell::new([header.encode(), vec![0; 12 << 10]].concat())), Vec::new());
    run(async {
        let writer = LogWriter::new(&header, Box::new(MemoryLog(file.clone())));
        for number in 1..6_u64 {
            writer.push(Record::Write(Extent { offset: number << 9, data: "data".into() }));
            writer.push(if number % 2 == 0 { Record::Nothing } else { Record::Discard(512..1 << 20) });
            writer.note_safe(2 * number.saturating_sub(3));
            assert!(writer.commit(2 * number).await);
            logs.push(shorten(&file.borrow()));
            assert!(expand(logs.last().unwrap()) == *file.borrow(), "the target would not get past the checksums");
        }
    });
    logs
}

/// What a worker leaves that is killed after each of a few writes.
fn states() -> Vec<Vec<u8>> {
    let (mut file, mut states) = (memory_file(), Vec::new());
    run(async {
        let slots = Slots::in_file(file.try_clone().unwrap(), 64 << 10).unwrap();
        let cache = Rc::new(Memory::default()).cached(Mode::Auto, slots).await;
        for (offset, length) in [(512, 512), (3584, 1024), (65536, 4096)] {
            cache.write(vec![Extent { offset, data: vec![7; length].into() }], Durability::OnFlush).await.unwrap();
            states.push(Vec::new());
            file.rewind().and_then(|()| file.read_to_end(states.last_mut().unwrap())).unwrap();
        }
    });
    states
}

fn main() {
    let folder = PathBuf::from(std::env::args_os().nth(1).expect("usage: seeds FOLDER"));
    let specs = ["disk", "pool/space/disk@monday", "pool//é", "1.5GiB", "10240"].map(Vec::from).into();
    for (target, seeds) in [
        ("handshake", handshakes()),
        ("requests", requests()),
        ("connection", connections()),
        ("rbd", rbd_values()),
        ("journal", journal_values()),
        ("commit_log", commit_logs()),
        ("state", states()),
        ("spec", specs),
    ] {
        std::fs::create_dir_all(folder.join(target)).unwrap();
        for (number, seed) in seeds.iter().enumerate() {
            std::fs::write(folder.join(target).join(format!("seed-{number}")), seed).unwrap();
        }
    }
}
