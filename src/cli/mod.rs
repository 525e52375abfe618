//! The `nbd` command's arguments and output.
//!
//! `args` declares the commands and flags. `normalize` rewrites a command line in Ceph's style for clap, `parse`
//! applies both, and `commands` runs the result and prints through `output`. Imports go one way: `commands` uses
//! `host`, `host` and `parse` use `normalize`, and all of them use `args`. This folder may use any other, and is the
//! only one that prints.

mod args;
mod commands;
mod hide_key;
mod host;
mod normalize;
mod output;
mod parse;

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;

use clap::error::ErrorKind;

use self::args::{Cli, CliCommand};
use self::hide_key::hide_key;
use self::output::{note, print};
use self::parse::{parse, parse_for_shim};
use crate::support::error::Result;
use crate::support::system::caller;
use crate::{mapping, rados};

/// Runs the `nbd` command with this process's arguments, and ends the process: with status 0, or 1 on any failure.
pub fn main() -> ! {
    rados::tune_heap();
    let status = match mapping::supervise_if_asked() {
        Some(supervised) => supervised.map(|()| 0),
        None => run(&std::env::args_os().collect::<Vec<_>>()),
    };
    let status = status.unwrap_or_else(|error| {
        note(&error.to_string());
        1
    });
    caller::finish(status);
    rados::exit(status)
}

fn run(arguments: &[OsString]) -> Result<i32> {
    hide_key(arguments)?;
    let Cli { command, store, .. } = match parse(arguments.get(1..).unwrap_or_default())? {
        Ok(cli) => cli,
        Err(version) if version.kind() == ErrorKind::DisplayVersion => {
            let library = rados::Librados::blank().map_or("no librados".into(), |cluster| cluster.library());
            return print(&format!("{version}{library}\n")).map(|()| 0);
        }
        Err(help) => return Ok(help.print().map(|()| help.use_stderr().into())?),
    };
    if let CliCommand::ShimCommand = command {
        mapping::leave_container();
        caller::use_shim(io::stdin().as_fd().try_clone_to_owned()?.into())?;
        let Cli { command, store, .. } = parse_for_shim(caller::arguments().get(1..).unwrap_or_default())?;
        return commands::run(command, store);
    }
    commands::run(command, store)
}
