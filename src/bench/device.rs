//! The path through the kernel: direct I/O on `/dev/nbdN`, from one thread for each request in flight.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::thread;

use crossbeam::channel::{Receiver, Sender, unbounded};
use nix::libc::{O_DIRECT, O_EXCL};
use nix::time::ClockId;
use tokio::sync::oneshot;

use super::workload::{Measurement, Requester, Workload};
use crate::mapping::Mapping;
use crate::nbd::protocol::Query;
use crate::stack::event_loop;
use crate::support::error::{Context, Result};

/// Direct I/O needs an aligned buffer.
const ALIGNMENT: usize = 4096;

type QueuedRequest = (Query, oneshot::Sender<io::Result<()>>);

pub fn measure(mapping: &Mapping, workload: &Workload) -> Result<Measurement> {
    let (device, writes) = (mapping.device, workload.pattern.writes());
    // O_EXCL keeps the device from being mounted while it is overwritten.
    let flags = if writes { O_DIRECT | O_EXCL } else { O_DIRECT };
    let file = File::options().read(true).write(writes).custom_flags(flags).open(device.path());
    let (file, server) = (file.context(|| format!("cannot open {device}"))?, mapping.worker()?);
    let (queue, jobs) = unbounded();
    thread::scope(|scope| {
        let queue = Queue(queue);
        for _ in 0..workload.pattern.depth {
            thread::Builder::new().spawn_scoped(scope, || work(&file, &jobs, workload.pattern.block_size as usize))?;
        }
        event_loop(workload.run(&queue, &[ClockId::pid_cpu_clock_id(server)?]))
    })
}

fn work(file: &File, jobs: &Receiver<QueuedRequest>, block_size: usize) {
    let mut memory = vec![0; block_size + ALIGNMENT];
    let padding = memory.as_ptr().align_offset(ALIGNMENT);
    let buffer = &mut memory[padding..][..block_size];
    for (query, done) in jobs {
        let _ = done.send(match query {
            Query::Read(range) => file.read_exact_at(buffer, range.start),
            Query::Write(extent) => {
                buffer.copy_from_slice(&extent.data);
                file.write_all_at(buffer, extent.offset)
            }
            Query::Flush => file.sync_data(),
        });
    }
}

struct Queue(Sender<QueuedRequest>);

impl Requester for Queue {
    async fn call(&self, query: Query) -> Result<()> {
        let (done, result) = oneshot::channel();
        self.0.send((query, done)).expect("the threads outlast the queue");
        Ok(result.await.expect("every job is answered")?)
    }
}
