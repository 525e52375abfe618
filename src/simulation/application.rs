//! The device's user: it makes requests, records them in the history, and checks what it reads.

use std::ops::Range;

use tokio::time::{Instant, sleep};

use super::SECTOR;
use super::history::content;
use super::image::SECTORS_MIN;
use super::world::World;
use crate::commit_log::CommitMode;
use crate::disk::{Clear, Disk, Durability, Extent};
use crate::layers::cache::Cache;
use crate::support::error::{Error, Kind, Result};

pub async fn read_all(world: &World, client: u64, cache: &Cache) -> Result<()> {
    read(world, client, cache, 0..cache.geometry().size / SECTOR).await
}

async fn read(world: &World, client: u64, cache: &Cache, sectors: Range<u64>) -> Result<()> {
    let began = world.history.borrow_mut().tick();
    let data = cache.read(sectors.start * SECTOR..sectors.end * SECTOR).await?;
    if world.has_image(client) {
        // As with librbd, a reader that has not heard of a shrink yet finds the parent's data past the new end.
        let end = if world.history.borrow().has_shrunk_over_parent {
            SECTORS_MIN.clamp(sectors.start, sectors.end)
        } else {
            sectors.end
        };
        world.history.borrow().check(
            "a read",
            sectors.start,
            &data[..((end - sectors.start) * SECTOR) as usize],
            began,
            false,
        );
        world.count("checked reads");
    }
    Ok(())
}

/// Makes random requests. With `is_stable`, a write needs no flush.
pub async fn run(world: &World, client: u64, cache: &Cache, is_stable: bool) {
    // A database only writes and flushes, so with a log it goes on while the cluster is away.
    let is_database = world.commits.mode.get() != CommitMode::Data && world.one_in(3);
    for _ in 0..world.pick(5..30) {
        let outlasts_lag = is_database && world.is_cut_off(client);
        sleep(world.pause(if outlasts_lag { &[8000] } else { &[0, 0, 2, 20, 300] })).await;
        let began = (Instant::now(), world.history.borrow_mut().tick());
        let (sectors, was_calm) = (world.sectors(cache.geometry().size / SECTOR), world.calm.get());
        let (bytes, end) = (sectors.start * SECTOR..sectors.end * SECTOR, sectors.end);
        let result: Result<(), Error> = match if is_database { world.choose(&[7, 10]) } else { world.pick(0..20) } {
            0..7 => read(world, client, cache, sectors).await,
            7 => cache.flush().await.inspect(|()| {
                if world.can_commit(client) {
                    world.history.borrow_mut().flushed(began.1);
                    world.on_commit(client, began);
                    world.count("checked flushes");
                }
            }),
            kind => {
                let durability = if world.one_in(8) { Durability::Now } else { Durability::OnFlush };
                let number = world.history.borrow_mut().begin(sectors.clone(), kind < 10, true);
                let result = match kind {
                    8 | 9 => {
                        cache
                            .clear(bytes, world.choose(&[Clear::Discard, Clear::Zero, Clear::Provision]), durability)
                            .await
                    }
                    _ => {
                        cache
                            .write(
                                vec![Extent { offset: bytes.start, data: content(number, sectors).into() }],
                                durability,
                            )
                            .await
                    }
                };
                if !world.is_dead(client) {
                    let is_stable = (is_stable || durability == Durability::Now) && world.can_commit(client);
                    world.history.borrow_mut().end(number, result.is_ok(), is_stable);
                    world.count("changes");
                    if result.is_ok() && is_stable && world.commits.mode.get() != CommitMode::Data {
                        world.on_commit(client, began);
                    }
                }
                result
            }
        };
        if let Err(error) = result {
            world.check_refusal(client, &error);
            let is_past_end = error.kind() == Kind::NoSpace && end > SECTORS_MIN;
            let is_excused =
                !was_calm || !world.has_image(client) || world.displaced.borrow().contains(&client) || is_past_end;
            assert!(is_excused, "a request fails although the faults have stopped: {error}");
        }
    }
}
