//! Arguments and output. This is the only module that prints.

mod args;
mod output;
mod serve;
mod store;

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};

use self::args::{Cli, Command, ExportArgs, UnmapArgs};
use crate::error::{Result, bail};
use crate::mapping::{self, Program, StateDir, Target, Unmapped};
use crate::spec::Spec;
use crate::stack::{Config, event_loop};
use crate::store::{Store, rados};
use crate::{image, log};

const DRAIN_TIME: Duration = Duration::from_secs(60);
const FORCED_DRAIN_TIME: Duration = Duration::from_secs(10);

/// Runs the `nbd` command with this process's arguments, and ends the process: with status 0, or 1 on any failure.
pub fn main() -> ! {
    let status = run(std::env::args_os().collect()).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "nbd: {error}");
        1
    });
    let _ = io::stdout().flush();
    rados::exit(status)
}

fn run(arguments: Vec<OsString>) -> Result<i32> {
    store::hide_key(&arguments)?;
    let Cli { command, store } = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => return Ok(usage.print().map(|()| usage.use_stderr().into())?),
    };
    let locate = |store: store::StoreArgs, spec: Spec| -> Result<(Store, Spec)> {
        let store = store.resolve()?;
        spec.in_pool(|| store.default_pool()).map(|spec| (store, spec))
    };
    match command {
        Command::Map { export: args, device, quiesce, quiesce_hook, state } => {
            let (config, log) = export(store.resolve()?, args, log::Target::System)?;
            let hook = quiesce.then(|| quiesce_hook.map_or(Ok(Program::Ours), Program::at)).transpose()?;
            let device =
                mapping::map(mapping::Request { config, device, hook, state: StateDir(state.state_dir), log })?;
            print(&format!("{device}\n"))?;
        }
        Command::Unmap(args) => unmap(store, args)?,
        Command::ListMapped { format, pretty_format, state } => {
            print(&output::mappings(StateDir(state.state_dir).served()?, format, pretty_format)?)?;
        }
        Command::Serve(args) => serve::serve(store.resolve()?, args)?,
        Command::Create { spec, image } => {
            let (store, spec) = locate(store, spec)?;
            event_loop(image::create(&store, &spec, image.into()))?;
        }
        Command::Info { spec, format } => {
            let (store, spec) = locate(store, spec)?;
            print(&output::info(&event_loop(image::info(&store, &spec))?, format)?)?;
        }
        Command::Ls { pool } => {
            let store = store.resolve()?;
            let path = pool.map_or_else(|| store.default_pool(), Ok)?;
            let (pool, namespace) = path.split_once('/').unwrap_or((&path, ""));
            let names = event_loop(image::list(&store, pool, namespace))?;
            print(&names.into_iter().map(|name| name + "\n").collect::<String>())?;
        }
        Command::Rm { spec } => {
            let (store, spec) = locate(store, spec)?;
            // It draws only on a terminal.
            let style = ProgressStyle::with_template("removing {wide_bar} {pos}/{len} objects, {eta} left");
            let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
            let removed = event_loop(image::remove(&store, &spec, |done, total| {
                bar.set_length(total);
                bar.set_position(done);
            }));
            bar.finish_and_clear();
            removed?;
        }
        Command::Worker { folder } => return mapping::work(folder),
        Command::SyncDevice { device } => mapping::sync_device(device)?,
    }
    Ok(0)
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// What to open and where to log. The pool is not filled in, since asking librados for it starts threads.
fn export(store: Store, args: ExportArgs, default_log: log::Target) -> Result<(Config, log::Target)> {
    let ExportArgs { spec, read_only, snap_id, exclusive, cache, cache_size, log_file } = args;
    let spec = with_snap_id(spec, snap_id)?;
    let config = Config { store, spec, read_only, exclusive, cache_mode: cache, cache_bytes: cache_size };
    Ok((config, log_file.map_or(default_log, log::Target::File)))
}

fn with_snap_id(spec: Spec, snap_id: Option<u64>) -> Result<Spec> {
    if spec.is_snapshot() && snap_id.is_some() {
        bail!(Invalid, "give either @{} or --snap-id, not both", spec.snap);
    }
    Ok(Spec { snap_id, ..spec })
}

fn unmap(store: store::StoreArgs, args: UnmapArgs) -> Result<()> {
    let target = if args.target.starts_with("/dev/") {
        let device = args.target.parse()?;
        if let Some(other) = args.device.filter(|other| *other != device) {
            bail!(Invalid, "both {device} and {other} are named");
        }
        Target::Device(device)
    } else {
        let store = store.resolve()?;
        let spec = with_snap_id(args.target.parse()?, args.snap_id)?.in_pool(|| store.default_pool())?;
        Target::Image { spec, store: store.directory().map(Into::into), device: args.device }
    };
    let patience = args.drain_timeout.unwrap_or(if args.force { FORCED_DRAIN_TIME } else { DRAIN_TIME });
    let Unmapped { device, loss } = mapping::unmap(&StateDir(args.state.state_dir), &target, args.force, patience)?;
    if let Some(loss) = loss {
        let _ = writeln!(io::stderr(), "nbd: {device} is unmapped, but {loss}");
    }
    Ok(())
}
