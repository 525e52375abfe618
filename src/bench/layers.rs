//! The paths that begin inside this process.

use std::cell::Cell;
use std::rc::Rc;
use std::thread;

use super::workload::{Measurement, Requester, Workload};
use super::{Path, socket};
use crate::disk::{Change, IfAbsent, Objects};
use crate::disk::{Disk, Extent, relative};
use crate::layers::cache::{Cache, Slots, Tuning};
use crate::nbd::protocol::Query;
use crate::stack::{Config, Stack, event_loop};
use crate::store::{self, Layout, Opened};
use crate::support::concurrent::finish_all;
use crate::support::error::Result;

/// Opens the image as far up as `path`, and closes it again.
pub fn measure(path: Path, config: &Config, workload: &Workload) -> Result<Measurement> {
    match path {
        Path::Store | Path::Image => event_loop(below_cache(path, config, workload)),
        Path::Cache => event_loop(with_cache(config, async |cache| workload.run(cache, &[]).await)),
        _ => through_socket(config, workload),
    }
}

fn through_socket(config: &Config, workload: &Workload) -> Result<Measurement> {
    let (servers, clients) = socket::pair()?;
    thread::scope(|scope| {
        let serve = async |cache: &Cache| {
            let client = scope.spawn(|| socket::run_client(clients, workload));
            socket::serve(servers, cache).await?;
            client.join().expect("a panic ends the process")
        };
        event_loop(with_cache(config, serve))
    })
}

async fn below_cache(path: Path, config: &Config, workload: &Workload<'_>) -> Result<Measurement> {
    let (Opened { image, events, .. }, _) = store::open(&config.store, &config.spec, config.access(), None).await?;
    drop(events);
    let measured = async {
        if !config.read_only {
            image.wait_until_writable().await?;
        }
        match path {
            Path::Store => {
                let objects =
                    BareObjects { objects: image.objects(), layout: image.layout(), found_absent: false.into() };
                let measured = workload.run(&objects, &[]).await;
                if objects.found_absent.get() {
                    (workload.observer.note)(
                        "parts of the image were never written, and take no time to read; --scratch is full",
                    );
                }
                measured
            }
            _ => workload.run(&*image, &[]).await,
        }
    };
    let measured = measured.await;
    image.close().await.and(measured)
}

async fn with_cache<T>(config: &Config, work: impl AsyncFnOnce(&Cache) -> Result<T>) -> Result<T> {
    // Readers take no lock, and would otherwise show none of the caching that a mapping does.
    let slots = |tuning: &mut Tuning| {
        tuning.stale_reads = config.read_only;
        Slots::anonymous(tuning.bytes)
    };
    let stack = Stack::open(config, config.access(), None, slots).await?;
    let measured = work(&stack.cache).await;
    stack.close().await.and(measured)
}

/// The store path. It makes one operation for each stripe unit, and bypasses the object map and parents.
struct BareObjects {
    objects: Rc<dyn Objects>,
    layout: Layout,
    found_absent: Cell<bool>,
}

impl Requester for BareObjects {
    async fn call(&self, query: Query) -> Result<()> {
        let Self { objects, layout, found_absent } = self;
        match query {
            Query::Read(range) => {
                let parts = finish_all(layout.objects(&range).map(|(object, part)| objects.read(object, part))).await?;
                found_absent.update(|found| found || parts.contains(&None));
                Ok(())
            }
            Query::Write(extent) => {
                let writes = layout.pieces(&extent.range()).map(|piece| {
                    let data = extent.data.slice(relative(&piece.range, extent.offset));
                    let change = Change::Write(vec![Extent { offset: piece.object_offset, data }]);
                    objects.change(piece.object, change, IfAbsent::Create)
                });
                finish_all(writes).await.map(drop)
            }
            Query::Flush => objects.sync().await,
        }
    }
}
