//! Parses this process's command line, and words its errors as rbd-nbd does.

use std::ffi::OsString;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};

use super::args::{Cli, CliCommand};
use super::normalize::Normalizer;
use super::output::{note, program};
use crate::support::error::{Result, bail};

/// Parses the arguments after the program's name. The inner `Err` is a request for help or for the version.
pub fn parse(arguments: &[OsString]) -> Result<Result<Cli, clap::Error>> {
    let normalizer = Normalizer::new();
    let line = normalizer.normalize(arguments);
    if !line.unknown.is_empty() && !line.has("help") {
        bail!(Invalid, "unknown args: {}; see --help", line.unknown.join(" "));
    }
    let mut cli = match Cli::try_parse_from([program().into()].into_iter().chain(line.for_clap())) {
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
    for (option, value) in line.settings {
        if matches!(&*option, "setuser" | "setgroup") && !matches!(&*value, "" | "0" | "root") {
            bail!(Unsupported, "--{option}: nbd does not change its user or group, since a mapping needs root");
        } else if normalizer.accepts(&option, &value) {
            cli.store.settings.push((option, value));
        } else {
            note(&format!("ignoring --{option}: Ceph does not take {value:?} for it"));
        }
    }
    Ok(Ok(cli))
}

/// The same for a shim, which has only the commands of rbd-nbd, and prints its own help.
pub fn parse_for_shim(arguments: &[OsString]) -> Result<Cli> {
    use CliCommand::{Attach, Detach, ListMapped, Map, Unmap};
    match parse(arguments)? {
        Ok(Cli { command: Map(args) | Attach { args, .. }, .. }) if args.foreground || args.foreground_log => {
            bail!(Unsupported, "the daemon's mappings do not stay in the foreground; leave out -f and -d")
        }
        Ok(cli @ Cli { command: Map(_) | Attach { .. } | Unmap { .. } | Detach(_) | ListMapped { .. }, .. }) => Ok(cli),
        _ => bail!(Invalid, "expected map, attach, unmap, detach or list-mapped; run others where the daemon is"),
    }
}
