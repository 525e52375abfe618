//! The worker: the process that opens the image and serves a device's I/O.
//!
//! Its standard input is the channel to the supervisor, and its standard output is the socket to the kernel. `startup`
//! has `open` open the image and recover what an earlier worker has left, and then waits for the supervisor's command.
//! `serve` answers requests until the end, while `resize` keeps the device as large as the image, and `share` the cache
//! within the node's budget. The worker writes to its mapping's folder and label. It must never wait for its own
//! device, so such operations run as a `Task`.

mod container_end;
mod last_seen;
mod open;
mod resize;
mod serve;
mod share;
mod startup;

use std::cell::{Cell, OnceCell};
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;

use tokio::sync::mpsc::unbounded_channel;
use tracing::{error, warn};

use crate::layers::crypt::Encryption;
use crate::mapping::channel::Channel;
use crate::mapping::hook::HookRunner;
use crate::mapping::messages::{WorkerConfig, WorkerReport};
use crate::mapping::state::{Label, MappingDir, MappingRecord};
use crate::nbd::kernel::process;
use crate::stack::event_loop;
use crate::store::{Lookup, Store};
use crate::support::error::{Result, bail};
use crate::support::log;

/// Runs the worker of the mapping in `folder`, and gives its exit status.
pub fn work(folder: PathBuf, encrypted: bool) -> Result<i32> {
    nix::sys::prctl::set_name(c"nbd-worker")?;
    let mut supervisor = Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into());
    let socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A library that prints must not reach the kernel.
    nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)?;
    let Some(mut settings) =
        supervisor.receive::<WorkerConfig>()?.filter(|settings| settings.encryption.is_some() == encrypted)
    else {
        bail!(Invalid, "only `nbd map` runs this command")
    };
    let pinned = process::pin_code();
    let log = Some(log::start(&settings.log, &settings.config.spec)?).into();
    pinned.unwrap_or_else(|error| warn!("{error}; the device may stall when memory is short"));
    let (sender, commands) = unbounded_channel();
    let supervisor = supervisor.forward(move |command| drop(command.map(|command| sender.send(command))))?;
    let hook = settings.hook.clone().map(|program| HookRunner::new(program, MappingDir(folder.clone())));
    let encryption = settings.encryption.take().into();
    // `attach` has just been told where the monitors are. Any other takeover goes by the last worker.
    if let (Store::Ceph(options), Lookup::ByIdentity(_)) = (&mut settings.config.store, &settings.lookup) {
        options.last_monitors = MappingDir(folder.clone()).last_seen().monitors;
    }
    let worker = Worker {
        folder: MappingDir(folder),
        settings,
        encryption,
        is_luks: false.into(),
        supervisor,
        hook,
        dirty_file: OnceCell::new(),
        log,
    };
    event_loop(worker.run(socket, commands)).map(|exit| exit as i32).inspect_err(|error| error!("{error}"))
}

struct Worker {
    folder: MappingDir,
    settings: WorkerConfig,
    /// Until the image has been opened.
    encryption: Cell<Option<Encryption>>,
    /// Set only if this worker takes over a device of which nothing but a name is known.
    is_luks: Cell<bool>,
    supervisor: Channel,
    hook: Option<Rc<HookRunner>>,
    /// Set if we write back.
    dirty_file: OnceCell<PathBuf>,
    /// Dropping it writes the last lines.
    log: Cell<Option<log::Log>>,
}

impl Worker {
    /// The worker goes on if the supervisor has died.
    fn report(&self, report: WorkerReport) {
        let _ = self.supervisor.send(&report);
    }

    /// Writes the device's label. With `needs_folder`, `attach` refuses to go on without the folder.
    fn label(&self, record: &MappingRecord, needs_folder: bool) {
        if record.is_connected() {
            let written = Label::write(
                record.device,
                record.subject.clone(),
                needs_folder.then(|| self.folder.0.clone()),
                self.folder.clients(),
            );
            written.unwrap_or_else(|error| warn!("{error}; `attach` will need the state folder"));
        }
    }
}
