//! Tests that we understand release b501713, whose mappings `restart` and `attach` take over.
//!
//! The files beside this one were captured from that release's binary, and must not be edited. It mapped an image, was
//! restarted, lost a worker, and then held 4 KiB of `x` at offset 8192 as dirty data. `tests/guest/upgrade.sh` runs the
//! binary itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::messages::{WorkerCommand, WorkerConfig, WorkerExit, WorkerReport};
use super::restart::RestartRequest;
use super::state::{Label, MappingDir};
use crate::disk::{ClientId, TakeoverCause};
use crate::layers::crypt::{Encryption, Keys};
use crate::support::error::{Error, Kind, Result};

fn captured(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src/mapping/compatibility/b501713").join(name)
}

/// Whether `ours` has all that `theirs` has. That release ignores fields which it does not know.
fn includes(ours: &Value, theirs: &Value) -> bool {
    match theirs.as_object() {
        Some(fields) => fields.iter().all(|(name, value)| ours.get(name).is_some_and(|ours| includes(ours, value))),
        None => ours == theirs,
    }
}

/// We must read each line of the file as a `T`, and write it so that the release reads the same.
fn assert_round_trip<T: Serialize + DeserializeOwned>(name: &str) {
    let text = fs::read_to_string(captured(name)).unwrap();
    assert!(!text.is_empty(), "{name}");
    for line in text.lines() {
        let read: T = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        let ours = serde_json::to_value(read).unwrap();
        assert!(includes(&ours, &serde_json::from_str(line).unwrap()), "{ours} differs from {line}");
    }
}

#[test]
fn its_supervisor_and_our_worker_understand_each_other() {
    assert_round_trip::<RestartRequest>("restart-requests.jsonl");
    assert_round_trip::<Result<()>>("restart-answers.jsonl");
    assert_round_trip::<WorkerConfig>("worker-configs.jsonl");
    assert_round_trip::<WorkerCommand>("worker-commands.jsonl");
    assert_round_trip::<WorkerReport>("worker-reports.jsonl");
    // These are from its source.
    let refusal = serde_json::to_value(WorkerReport::HandoverFailed(Error::new(Kind::Io, "why"))).unwrap();
    assert_eq!(refusal, json!({"Staying": {"kind": "Io", "message": "why"}}));
    let exits = [WorkerExit::Disconnected, WorkerExit::Stopped, WorkerExit::HandedOver, WorkerExit::FlushFailed];
    assert_eq!(exits.map(|exit| exit as i32), [0, 3, 4, 5]);
}

#[test]
fn its_one_key_is_that_of_a_whole_chain_and_it_cannot_read_several() {
    // These are from its source.
    let key = json!({"bytes": "a2V5", "offset": 4096, "sector_bytes": 512, "first_iv": 0, "fingerprint": "f"});
    let reports = fs::read_to_string(captured("worker-reports.jsonl")).unwrap();
    let report = reports.lines().next().unwrap().replace(r#""key":null"#, &format!(r#""key":{key}"#));
    let WorkerReport::Opened(Ok(Some(opened))) = serde_json::from_str(&report).unwrap() else { panic!("{report}") };
    let sent = |ancestors| json!(Encryption::from(Keys { own: opened.key.clone().unwrap(), ancestors }));
    assert_eq!(sent(opened.ancestor_keys.clone()), json!({"Key": key}));
    assert!(matches!(serde_json::from_str(&json!({"Key": key}).to_string()), Ok(Encryption::Key(_))));
    assert_eq!(sent(Some(Vec::new())), json!({"Chain": [key, []]}));
}

#[test]
fn it_cannot_replay_into_a_chain_with_several_keys() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, client) = (MappingDir(folder.path().into()), ClientId { instance: 1, address: String::new() });
    for (several_keys, format) in [(false, 1), (true, 2)] {
        folder.record_worker(&client, None, several_keys).unwrap();
        // A worker that dies in its recovery must leave the same.
        folder.recovery(None, TakeoverCause::Death, false).unwrap().log.add(&client).unwrap();
        let history: Value = serde_json::from_slice(&fs::read(folder.0.join("lineage.json")).unwrap()).unwrap();
        assert_eq!((&history["format"], folder.clients().len()), (&json!(format), 2));
    }
}

#[test]
fn its_dirty_data_is_recovered() {
    let copy = tempfile::tempdir().unwrap();
    for name in ["mapping.json", "lineage.json", "dirty.gz"] {
        fs::copy(captured(name), copy.path().join(name)).unwrap();
    }
    assert!(Command::new("gzip").arg("-d").arg(copy.path().join("dirty.gz")).status().unwrap().success());
    let folder = MappingDir(copy.path().into());
    assert_round_trip::<Label>("label.json");
    let record = folder.record().unwrap().unwrap();
    assert_eq!((record.subject.spec.to_string(), record.supervisor_pid), ("rbd/disk".into(), 202));

    let recovery = folder.recovery(None, TakeoverCause::Attach, false).unwrap();
    let predecessors = serde_json::to_value(&recovery.predecessors).unwrap();
    assert_eq!(predecessors, json!([{"instance": 4115, "address": "127.0.0.1:0/1837572843"}]));
    let writes: Vec<_> = recovery.writes.unwrap().flat_map(Result::unwrap).map(|it| (it.offset, it.data)).collect();
    assert_eq!(writes, [(8192, vec![b'x'; 4096].into())]);
}
