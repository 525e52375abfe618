//! What each command does with its parsed flags: it calls the folders below, and prints the result.
//!
//! [`run`] picks the file for a command. The files may use `args`, `host` and `output`, and every folder below `cli`.

mod bench;
mod daemon;
mod device;
mod image;
mod list_mapped;
mod manual;
mod serve;
mod stats;
mod udev;
mod volume;

use super::args::CliCommand;
use super::args::store::StoreArgs;
use super::host::host;
use super::output::{note, print};
use crate::mapping;
use crate::support::error::{Result, bail};
use crate::support::log;

/// Runs a command, and returns the exit status.
pub fn run(command: CliCommand, store: StoreArgs) -> Result<i32> {
    // These commands have no log, so their warnings go to standard error.
    if let CliCommand::Create { .. }
    | CliCommand::Info { .. }
    | CliCommand::Ls { .. }
    | CliCommand::Rm { .. }
    | CliCommand::Unmap { .. }
    | CliCommand::Umount { .. }
    | CliCommand::Provision(_)
    | CliCommand::Mount(_) = command
    {
        log::only_listen(note);
    }
    match command {
        CliCommand::Map(args) => device::map(store, args, None)?,
        CliCommand::Attach { args, force } => device::map(store, args, Some(force))?,
        CliCommand::Unmap { target, force } => device::unmap(store, target, force)?,
        CliCommand::Detach(target) => device::detach(store, target)?,
        CliCommand::Restart { target, all: false } => device::restart(store, target)?,
        CliCommand::Restart { target, all: true } => device::restart_all(store, target)?,
        CliCommand::Daemon(args) => daemon::daemon(store, args)?,
        CliCommand::ShimCommand => bail!(Invalid, "only `nbd daemon` runs this command"),
        CliCommand::ListMapped { format, pretty_format, state } => {
            list_mapped::list_mapped(store, state, format, pretty_format)?
        }
        CliCommand::Stats(args) => stats::stats(store, args)?,
        CliCommand::Provision(args) => volume::provision(store, args)?,
        CliCommand::Mount(args) => volume::mount(store, args)?,
        CliCommand::Umount { dir, state } => volume::umount(store, state, dir)?,
        CliCommand::Serve(args) => serve::serve(store.resolve()?, args)?,
        CliCommand::Bench(args) => bench::bench(store, args)?,
        CliCommand::Create { spec, image } => image::create(store, spec, image)?,
        CliCommand::Info { spec, format } => image::info(store, spec, format)?,
        CliCommand::Ls { pool } => image::list(store, pool)?,
        CliCommand::Rm { spec } => image::remove(store, spec)?,
        CliCommand::Completions { shell } => print(&manual::completions(shell))?,
        CliCommand::ManPages { folder } => manual::pages(&folder)?,
        CliCommand::Worker { folder, encrypted } => return mapping::work(folder, encrypted),
        CliCommand::Udev { device } => udev::udev(device)?,
        CliCommand::DeviceTask { device, task } => mapping::run_task(device, &task)?,
        CliCommand::UnmapWhenIdle { device, pid, state } => {
            mapping::unmap_when_idle(&host(&state, store.without_key()?)?, device, pid, device::DRAIN_TIME)?;
        }
    }
    Ok(0)
}
