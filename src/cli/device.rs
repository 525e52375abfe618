//! The commands that rbd-nbd has too: `map`, `attach`, `unmap`, `detach` and `list-mapped`. And `restart`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::args::{ExportArgs, ListFormat};
use super::encryption::EncryptionArgs;
use super::state::StateArgs;
use super::store_args::StoreArgs;
use super::values::{device_named, seconds};
use super::{note, output, print, program};
use crate::mapping::{self, Host, MapRequest, Place, Program, Target};
use crate::nbd::kernel::{self, Choice, Device, Timeouts, process};
use crate::support::error::{Result, bail};
use crate::support::limits::COOKIE_BYTES_MAX;
use crate::support::log;
use crate::support::spec::Spec;

pub const DRAIN_TIME: Duration = Duration::from_secs(60);
const FORCED_DRAIN_TIME: Duration = Duration::from_secs(10);

#[derive(Args)]
pub struct MapArgs {
    #[command(flatten)]
    export: ExportArgs,
    /// Use this device, such as /dev/nbd3
    #[arg(long, value_parser = device_named)]
    device: Option<Device>,
    /// What `attach` must give to get the device [default: a random UUID]
    #[arg(long, value_name = "TEXT")]
    cookie: Option<String>,
    /// Print the cookie after the device
    #[arg(long)]
    show_cookie: bool,
    /// How long the kernel waits for an answer before it drops the connection [default: 0, for ever]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    io_timeout: Option<Duration>,
    #[arg(long, hide = true, value_parser = seconds)]
    timeout: Option<Duration>,
    /// How long a device without a server waits for `attach` before its requests fail [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    reattach_timeout: Option<Duration>,
    /// Do not offer discard
    #[arg(long)]
    notrim: bool,
    /// Freeze the device's file systems for each snapshot
    #[arg(long)]
    quiesce: bool,
    /// With --quiesce, run `PROGRAM DEVICE quiesce` and then `PROGRAM DEVICE unquiesce` instead
    #[arg(long, value_name = "PROGRAM")]
    quiesce_hook: Option<PathBuf>,
    /// If this loads the nbd module: how many devices it starts with
    #[arg(long, value_name = "COUNT")]
    nbds_max: Option<u32>,
    /// If this loads the nbd module: how many partitions each device can have [default: 255]
    #[arg(long, value_name = "COUNT")]
    max_part: Option<u8>,
    /// Has no effect: netlink is used wherever the kernel offers it
    #[arg(long)]
    try_netlink: bool,
    /// Stay until the mapping ends
    #[arg(short, long)]
    foreground: bool,
    /// Stay, and log to standard error
    #[arg(short = 'd', long)]
    foreground_log: bool,
    #[command(flatten)]
    encryption: EncryptionArgs,
    #[command(flatten)]
    state: StateArgs,
}

#[derive(Args)]
pub struct TargetArgs {
    /// The device, or the image that is mapped on it
    #[arg(value_name = "DEV|SPEC")]
    target: String,
    /// Which of an image's devices, if it has several
    #[arg(long, value_parser = device_named)]
    device: Option<Device>,
    /// The id that the snapshot was mapped by
    #[arg(long, value_name = "ID")]
    snap_id: Option<u64>,
    /// How long to wait for the store to take all writes [default: 60, or 10 with --force]
    #[arg(long, env = "NBD_DRAIN_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    drain_timeout: Option<Duration>,
    #[arg(long, hide = true, value_parser = seconds)]
    reattach_timeout: Option<Duration>,
    #[command(flatten)]
    state: StateArgs,
}

/// `map`, or with `attach` set that command, forced or not.
pub fn map(store: StoreArgs, args: MapArgs, attach: Option<bool>) -> Result<()> {
    let place = match (attach, args.device) {
        (None, Some(device)) => Place::New(Choice::Exactly(device)),
        (None, None) => Place::New(if is_the_kubelets_command() { Choice::BelowNbdsMax } else { Choice::Any }),
        (Some(force), Some(device)) => Place::Attach { device, force },
        (Some(_), None) => bail!(Invalid, "must specify device to attach"),
    };
    let encryption = args.encryption.resolve()?.into();
    let cookie = args.cookie.filter(|cookie| !cookie.is_empty());
    if cookie.as_ref().is_some_and(|cookie| cookie.len() > COOKIE_BYTES_MAX || cookie.contains(char::is_control)) {
        bail!(Invalid, "a cookie has at most {COOKIE_BYTES_MAX} bytes, and no control characters");
    }
    args.timeout.inspect(|_| note("--timeout is deprecated; use --io-timeout"));
    let io = args.io_timeout.or(args.timeout).unwrap_or(Timeouts::default().io);
    let timeouts = Timeouts { io, reattach: args.reattach_timeout.unwrap_or(Timeouts::default().reattach) };
    // ceph-csi gives this flag, and the default folder dies with its container.
    let state_is_fleeting = args.reattach_timeout.is_some() && args.state.is_default();
    let hook = args.quiesce.then(|| args.quiesce_hook.map_or(Ok(Program::Ours), Program::at)).transpose()?;
    kernel::require_privilege()?;
    let host = args.state.host(store.without_key()?)?;
    let default_log = if args.foreground_log { log::Destination::Stderr } else { log::Destination::System };
    let (config, log) = args.export.resolve(store.resolve()?, default_log)?;
    let log = usable(log);

    if !kernel::require_driver(args.nbds_max, args.max_part)? && (args.nbds_max.is_some() || args.max_part.is_some()) {
        note("ignoring --nbds_max and --max_part: the nbd module is loaded already");
    }
    if let Place::Attach { device, .. } = place {
        mapping::check_vacant(&host, device, cookie.as_deref())?;
    }
    let (trim, state) = (!args.notrim, host.state);
    let request = MapRequest { config, encryption, place, cookie, timeouts, trim, hook, state, state_is_fleeting, log };
    let show = |device: Device| {
        mapping::misleading_link(device).inspect(|warning| note(warning));
        match device.cookie().filter(|cookie| args.show_cookie && !cookie.is_empty()) {
            Some(cookie) => print(&format!("{device} {cookie}\n")),
            None => print(&format!("{device}\n")),
        }
    };
    if args.foreground || args.foreground_log {
        // The holder must never wait for its own device.
        mapping::supervise(&request, &|device| {
            show(device).inspect(|()| drop(std::thread::spawn(move || device.scan())))
        })
    } else {
        log::listen(note);
        show(mapping::map(&request, &process::command_line("self"))?)
    }
}

/// The kubelet's in-tree plugin always begins its command with `rbd-nbd map SPEC --id USER -m MONITORS`.
fn is_the_kubelets_command() -> bool {
    let words: Vec<_> = std::env::args_os().collect();
    let has = |(place, word): (usize, &str)| words.get(place).is_some_and(|given| given == word);
    [(0, "rbd-nbd"), (1, "map"), (3, "--id"), (5, "-m")].into_iter().all(has)
}

/// As with rbd-nbd, a log file that cannot be opened keeps no volume from being mapped.
pub fn usable(log: log::Destination) -> log::Destination {
    if let log::Destination::File(path) = &log
        && let Err(error) = log::open(path)
    {
        note(&format!("{error}; using the system log"));
        return log::Destination::System;
    }
    log
}

impl TargetArgs {
    fn resolve(self, store: StoreArgs) -> Result<(Host, Target, Option<Duration>)> {
        let store = store.without_key()?;
        let target = if self.target.starts_with("/dev/") {
            let device = device_named(&self.target)?;
            if let Some(other) = self.device.filter(|other| *other != device) {
                bail!(Invalid, "both {device} and {other} are named");
            }
            Target::Device(device)
        } else {
            let spec = self.target.parse::<Spec>()?.with_snap_id(self.snap_id)?.in_pool(|| store.default_pool())?;
            Target::Image { spec, store: store.directory().map(Into::into), device: self.device }
        };
        let patience = self.drain_timeout.or(self.reattach_timeout.filter(|time| !time.is_zero()));
        Ok((self.state.host(store)?, target, patience))
    }
}

pub fn unmap(store: StoreArgs, args: TargetArgs, force: bool) -> Result<()> {
    let (host, target, patience) = args.resolve(store)?;
    let patience = patience.unwrap_or(if force { FORCED_DRAIN_TIME } else { DRAIN_TIME });
    let warning = if program() == "rbd-nbd" && !force {
        mapping::unmap_or_defer(&host, &target, patience)?
    } else {
        mapping::unmap(&host, &target, force, patience)?.warning()
    };
    warning.inspect(|warning| note(warning));
    Ok(())
}

pub fn detach(store: StoreArgs, args: TargetArgs) -> Result<()> {
    let (host, target, patience) = args.resolve(store)?;
    mapping::detach(&host, &target, patience.unwrap_or(DRAIN_TIME))
}

pub fn restart(store: StoreArgs, args: TargetArgs) -> Result<()> {
    let (host, target, patience) = args.resolve(store)?;
    mapping::restart(&host, &target, patience.unwrap_or(DRAIN_TIME))
}

pub fn list(store: StoreArgs, state: StateArgs, format: ListFormat, pretty: bool) -> Result<()> {
    print(&output::mappings(state.host(store.without_key()?)?.mappings()?, format, pretty)?)
}
