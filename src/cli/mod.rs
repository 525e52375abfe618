//! Arguments and output. This is the only module that prints.

mod args;
mod bench;
mod device;
mod encryption;
mod manual;
mod output;
mod plot;
mod serve;
mod state;
mod stats;
mod store_args;
mod values;
mod volume;
mod words;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};
use indicatif::{ProgressBar, ProgressStyle};

use self::args::{Cli, Command};
use self::words::Grammar;
use crate::rados;
use crate::stack::event_loop;
use crate::store::Store;
use crate::support::error::{Result, bail};
use crate::support::log;
use crate::support::spec::Spec;
use crate::{mapping, store};

/// Runs the `nbd` command with this process's arguments, and ends the process: with status 0, or 1 on any failure.
pub fn main() -> ! {
    rados::tune_heap();
    let status = match mapping::supervise_if_asked() {
        Some(held) => held.map(|()| 0),
        None => run(&std::env::args_os().collect::<Vec<_>>()),
    };
    let status = status.unwrap_or_else(|error| {
        note(&error.to_string());
        1
    });
    let _ = io::stdout().flush();
    rados::exit(status)
}

/// rbd-nbd's callers look for its name in messages.
fn program() -> &'static str {
    let path = std::env::args_os().next().unwrap_or_default();
    if Path::new(&path).file_name().is_some_and(|name| name == "rbd-nbd") { "rbd-nbd" } else { "nbd" }
}

fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}: {text}", program());
}

fn print(text: &str) -> Result<()> {
    match io::stdout().write_all(text.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// `Err` inside is help or the version, to be printed.
fn parse(arguments: &[OsString]) -> Result<Result<Cli, clap::Error>> {
    let grammar = Grammar::new();
    let words = grammar.sort(arguments);
    if !words.unknown.is_empty() && !words.has("help") {
        bail!(Invalid, "unknown args: {}; see --help", words.unknown.join(" "));
    }
    let mut cli = match Cli::try_parse_from([program().into()].into_iter().chain(words.for_clap())) {
        Ok(cli) => cli,
        Err(usage) => match (usage.kind(), usage.get(ContextKind::InvalidArg)) {
            (
                ErrorKind::DisplayHelp
                | ErrorKind::DisplayVersion
                | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand,
                _,
            ) => {
                return Ok(Err(usage));
            }
            (ErrorKind::UnknownArgument, Some(extra)) => bail!(Invalid, "unknown args: {extra}; see --help"),
            _ => bail!(Invalid, "{}", usage.to_string().trim_start_matches("error: ").trim_end()),
        },
    };
    for (option, value) in words.settings {
        if matches!(&*option, "setuser" | "setgroup") && !matches!(&*value, "" | "0" | "root") {
            bail!(Unsupported, "--{option}: nbd does not change its user or group, since a mapping needs root");
        } else if grammar.accepts(&option, &value) {
            cli.store.settings.push((option, value));
        } else {
            note(&format!("ignoring --{option}: Ceph does not take {value:?} for it"));
        }
    }
    Ok(Ok(cli))
}

fn run(arguments: &[OsString]) -> Result<i32> {
    store_args::hide_key(arguments)?;
    let Cli { command, store, .. } = match parse(arguments.get(1..).unwrap_or_default())? {
        Ok(cli) => cli,
        Err(version) if version.kind() == ErrorKind::DisplayVersion => {
            let library = rados::Librados::blank().map_or("no librados".into(), |cluster| cluster.library());
            return print(&format!("{version}{library}\n")).map(|()| 0);
        }
        Err(help) => return Ok(help.print().map(|()| help.use_stderr().into())?),
    };
    let locate = |store: store_args::StoreArgs, spec: Spec| -> Result<(Store, Spec)> {
        let store = store.resolve()?;
        spec.in_pool(|| store.default_pool()).map(|spec| (store, spec))
    };
    if let Command::Create { .. }
    | Command::Info { .. }
    | Command::Ls { .. }
    | Command::Rm { .. }
    | Command::Provision(_)
    | Command::Mount(_) = command
    {
        log::only_listen(note);
    }
    match command {
        Command::Map(args) => device::map(store, args, None)?,
        Command::Attach { args, force } => device::map(store, args, Some(force))?,
        Command::Unmap { target, force } => device::unmap(store, target, force)?,
        Command::Detach(target) => device::detach(store, target)?,
        Command::Restart(target) => device::restart(store, target)?,
        Command::ListMapped { format, pretty_format, state } => device::list(store, state, format, pretty_format)?,
        Command::Stats(args) => stats::stats(store, args)?,
        Command::Provision(args) => volume::provision(store, args)?,
        Command::Mount(args) => volume::mount(store, args)?,
        Command::Umount { dir, state } => volume::umount(store, state, dir)?,
        Command::Serve(args) => serve::serve(store.resolve()?, args)?,
        Command::Bench(args) => bench::bench(store, args)?,
        Command::Create { spec, image } => {
            let (store, spec) = locate(store, spec)?;
            event_loop(store::create(&store, &spec, image.into()))?;
        }
        Command::Info { spec, format } => {
            let (store, spec) = locate(store, spec)?;
            print(&output::info(&event_loop(store::info(&store, &spec))?, format)?)?;
        }
        Command::Ls { pool } => {
            let store = store.resolve()?;
            let path = pool.map_or_else(|| store.default_pool(), Ok)?;
            let (pool, namespace) = path.split_once('/').unwrap_or((&path, ""));
            let names = event_loop(store::list(&store, pool, namespace))?;
            print(&names.into_iter().map(|name| name + "\n").collect::<String>())?;
        }
        Command::Rm { spec } => {
            let (store, spec) = locate(store, spec)?;
            // It draws only on a terminal.
            let style = ProgressStyle::with_template("removing {wide_bar} {pos}/{len} objects, {eta} left");
            let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
            let removed = event_loop(store::remove(&store, &spec, |done, total| {
                bar.set_length(total);
                bar.set_position(done);
            }));
            bar.finish_and_clear();
            removed?;
        }
        Command::Completions { shell } => print(&manual::completions(shell))?,
        Command::ManPages { folder } => manual::pages(&folder)?,
        Command::Worker { folder, encrypted } => return mapping::work(folder, encrypted),
        Command::Udev { device } => print(&output::udev(mapping::link_of(device)?))?,
        Command::DeviceTask { device, task } => mapping::run_task(device, &task)?,
        Command::UnmapWhenIdle { device, pid, state } => {
            mapping::unmap_when_idle(&state.host(store.without_key()?)?, device, pid, device::DRAIN_TIME)?;
        }
    }
    Ok(0)
}
