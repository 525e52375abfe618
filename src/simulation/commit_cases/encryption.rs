//! An encrypted image in each mode: nothing below the cipher has plain text, and no flushed write is lost.

use std::future::pending;
use std::os::unix::fs::FileExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::mapping::{TestMapping, TestRole};
use super::restart::restart;
use super::{MODES, in_turn, run};
use crate::commit_log::CommitMode::{Data, Journal, Local};
use crate::disk::{Clear, Durability, split};
use crate::layers::crypt::Keys;
use crate::simulation::SECTOR;
use crate::simulation::image::read_all;
use crate::simulation::journal::{JOURNAL_PREFIX, journal_of};
use crate::simulation::world::World;

/// As a worker gets them from the one before it, so that none has to be derived.
fn keys(sector_bytes: u64) -> Keys {
    let bytes = BASE64_STANDARD.encode(Vec::from_iter(0..64));
    let own = json!({"bytes": bytes, "offset": 4096, "sector_bytes": sector_bytes, "first_iv": 0, "fingerprint": ""});
    serde_json::from_str(&format!(r#"{{"own": {own}}}"#)).unwrap()
}

/// A crash may tear a large sector. If that is its first write, the rest of it is noise, as on any disk.
async fn write_zeros(mapping: &TestMapping) {
    let life = async |client| {
        let stack = mapping.open(client, TestRole::First).await.unwrap().stack;
        for (_, range) in split(&(0..stack.top.geometry().size), 16 << 10) {
            stack.top.clear(range, Clear::Zero, Durability::OnFlush).await.unwrap();
        }
        stack.close().await.unwrap();
    };
    mapping.process(pending::<()>(), life).await;
}

/// A sector of plain text repeats one word. Wherever it begins, it covers one of these parts.
fn check_hidden(world: &World, data: &[u8], what: &'static str) {
    let parts = || data.chunks_exact(SECTOR as usize / 2);
    assert!(!parts().any(|part| part[..8] != [0; 8] && part[8..] == part[..part.len() - 8]), "plain text among {what}");
    // Headers and padding have words of zeros.
    if parts().any(|part| part.chunks(8).all(|word| word != [0; 8])) {
        world.count(what);
    }
}

fn check_all_hidden(world: &World, mapping: &TestMapping) {
    let osd = world.osd.borrow();
    check_hidden(world, &world.log_disk.bytes(), "logs of cipher text");
    let journal = journal_of(&osd);
    for number in 0..(journal.active_set + 1) * u64::from(journal.width) {
        let entries = osd.data(&format!("{JOURNAL_PREFIX}{number}"), None).unwrap_or_default();
        check_hidden(world, entries, "journal objects of cipher text");
    }
    check_hidden(world, &read_all(&osd, None), "images of cipher text");
    if let Some(file) = &mapping.folder.workers.borrow().1 {
        let mut pages = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut pages, 0).unwrap();
        check_hidden(world, &pages, "dirty pages of cipher text");
    }
}

#[test]
fn only_cipher_text_is_stored_and_flushed_writes_survive() {
    let expected = [
        "logs of cipher text",
        "journal objects of cipher text",
        "images of cipher text",
        "dirty pages of cipher text",
        "kills with --commit data",
        "kills with --commit journal",
        "kills with --commit local",
        "power cuts with --commit data",
        "power cuts with --commit journal",
        "power cuts with --commit local",
        "large sectors",
        "recovered commits",
        "replayed changes",
    ];
    run(9, &expected, async |world, seed| {
        // The ledger would read the image.
        world.commits.mode.set(Data);
        let (mode, mut role) = (in_turn(&MODES, seed), TestRole::First);
        let mut mapping = TestMapping::new(world, mode, Some("/logs"));
        let sector_bytes = in_turn(&[SECTOR, 4096], seed);
        mapping.keys = Some(keys(sector_bytes));
        if sector_bytes > SECTOR {
            write_zeros(&mapping).await;
            world.count("large sectors");
        }
        for _ in 0..4 {
            match world.one_in(4) {
                true => restart(world, &mapping, role).await,
                false => assert_eq!(mapping.crash(role).await.unwrap(), mode),
            }
            check_all_hidden(world, &mapping);
            role = mapping.choose_recovery().await;
            let [kill, power_cut] = match mode {
                Data => ["kills with --commit data", "power cuts with --commit data"],
                Journal => ["kills with --commit journal", "power cuts with --commit journal"],
                Local => ["kills with --commit local", "power cuts with --commit local"],
            };
            world.count(if role == TestRole::Recovery { kill } else { power_cut });
        }
        mapping.visit(role).await.unwrap();
        check_all_hidden(world, &mapping);
    });
}
