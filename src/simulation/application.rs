//! The device's user: it makes requests, records them in the history, and checks what it reads.

use std::ops::Range;

use tokio::time::sleep;

use super::SECTOR;
use super::history::content;
use super::image::SECTORS_MIN;
use super::world::World;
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

/// Makes random requests.
pub async fn run(world: &World, client: u64, cache: &Cache) {
    for _ in 0..world.pick(5..30) {
        sleep(world.pause(&[0, 0, 2, 20, 300])).await;
        let (sectors, was_calm) = (world.sectors(cache.geometry().size / SECTOR), world.calm.get());
        let (bytes, end) = (sectors.start * SECTOR..sectors.end * SECTOR, sectors.end);
        let result: Result<(), Error> = match world.pick(0..20) {
            0..7 => read(world, client, cache, sectors).await,
            7 => {
                let began = world.history.borrow_mut().tick();
                cache.flush().await.inspect(|()| {
                    if !world.is_dead(client) {
                        world.history.borrow_mut().flushed(began);
                        world.check_store(false);
                        world.count("checked flushes");
                    }
                })
            }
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
                    world.history.borrow_mut().end(number, result.is_ok(), durability == Durability::Now);
                    world.count("changes");
                }
                result
            }
        };
        if let Err(error) = result {
            let is_past_end = error.kind() == Kind::NoSpace && end > SECTORS_MIN;
            let is_excused =
                !was_calm || !world.has_image(client) || world.displaced.borrow().contains(&client) || is_past_end;
            assert!(is_excused, "a request fails although the faults have stopped: {error}");
        }
    }
}
