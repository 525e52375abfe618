//! The commands that map a device or act on a mapped one: `map`, `attach`, `unmap`, `detach` and `restart`.

use std::time::Duration;

use crate::cli::args::device::{MapArgs, TargetArgs};
use crate::cli::args::store::StoreArgs;
use crate::cli::args::values::device_named;
use crate::cli::host::host;
use crate::cli::output::{note, print, program};
use crate::mapping::{self, Host, MapRequest, Place, Program, Target};
use crate::nbd::kernel::{self, Choice, Device, Timeouts, process};
use crate::support::error::{Result, bail};
use crate::support::limits::COOKIE_BYTES_MAX;
use crate::support::log;
use crate::support::spec::Spec;
use crate::support::system::caller;

pub const DRAIN_TIME: Duration = Duration::from_secs(60);
const FORCED_DRAIN_TIME: Duration = Duration::from_secs(10);

/// Runs `map`, or `attach` if that argument is set. It then says whether `--force` was given.
pub fn map(store: StoreArgs, args: MapArgs, attach: Option<bool>) -> Result<()> {
    let place = match (attach, args.device) {
        (None, Some(device)) => Place::New(Choice::Exactly(device)),
        (None, None) => Place::New(if is_the_kubelets_command() { Choice::BelowNbdsMax } else { Choice::Any }),
        (Some(force), Some(device)) => Place::Attach { device, force },
        (Some(_), None) => bail!(Invalid, "must specify device to attach"),
    };
    let encryption = args.encryption.resolve()?;
    let cookie = args.cookie.filter(|cookie| !cookie.is_empty());
    if cookie.as_ref().is_some_and(|cookie| cookie.len() > COOKIE_BYTES_MAX || cookie.contains(char::is_control)) {
        bail!(Invalid, "a cookie has at most {COOKIE_BYTES_MAX} bytes, and no control characters");
    }
    args.timeout.inspect(|_| note("--timeout is deprecated; use --io-timeout"));
    let io = args.io_timeout.or(args.timeout).unwrap_or(Timeouts::default().io);
    let timeouts = Timeouts { io, reattach: args.reattach_timeout.unwrap_or(Timeouts::default().reattach) };
    // ceph-csi gives this flag, and the default folder is lost when its container restarts.
    let state_is_ephemeral = args.reattach_timeout.is_some() && args.state.is_default();
    let hook = args.quiesce.then(|| args.quiesce_hook.map_or(Ok(Program::Ours), Program::at)).transpose()?;
    kernel::require_privilege()?;
    let host = host(&args.state, store.without_key()?)?;
    let default_log = if args.foreground_log { log::Destination::Stderr } else { log::Destination::System };
    let (config, log) = args.export.resolve(store.resolve()?, args.spec, default_log)?;
    let log = log.usable(note);

    if !kernel::require_driver(args.nbds_max, args.max_part)? && (args.nbds_max.is_some() || args.max_part.is_some()) {
        note("ignoring --nbds_max and --max_part: the nbd module is loaded already");
    }
    if let Place::Attach { device, .. } = place {
        mapping::check_attachable(&host, device, cookie.as_deref())?;
    }
    let request = MapRequest {
        place,
        cookie,
        timeouts,
        names_reattach_timeout: args.reattach_timeout.is_some(),
        trim: !args.notrim,
        hook,
        state_is_ephemeral,
        ..MapRequest::with_defaults(config, encryption, host.state, log)
    };
    let show = |device: Device| {
        mapping::misleading_link(device).inspect(|warning| note(warning));
        match device.cookie().filter(|cookie| args.show_cookie && !cookie.is_empty()) {
            Some(cookie) => print(&format!("{device} {cookie}\n")),
            None => print(&format!("{device}\n")),
        }
    };
    if args.foreground || args.foreground_log {
        // The supervisor must never wait for its own device, so another thread scans it.
        mapping::supervise(&request, &|device| {
            show(device).inspect(|()| drop(std::thread::spawn(move || device.scan())))
        })
    } else {
        log::listen(note);
        // Ours has had its key blanked, and a shim takes none.
        let command_line = if caller::is_shim() { caller::arguments() } else { process::command_line("self") };
        show(mapping::map(request, &command_line)?)
    }
}

/// The kubelet's in-tree plugin always begins its command with `rbd-nbd map SPEC --id USER -m MONITORS`.
fn is_the_kubelets_command() -> bool {
    let words = caller::arguments();
    let has = |(place, word): (usize, &str)| words.get(place).is_some_and(|given| given == word);
    [(0, "rbd-nbd"), (1, "map"), (3, "--id"), (5, "-m")].into_iter().all(has)
}

/// Returns the host's mappings, the one that is meant, and the drain timeout if one was given.
fn find_target(store: StoreArgs, args: TargetArgs) -> Result<(Host, Target, Option<Duration>)> {
    let (store, name) = (store.without_key()?, args.target.unwrap_or_default());
    let target = if name.starts_with("/dev/") {
        let device = device_named(&name)?;
        if let Some(other) = args.device.filter(|other| *other != device) {
            bail!(Invalid, "both {device} and {other} are named");
        }
        Target::Device(device)
    } else {
        let spec = name.parse::<Spec>()?.with_snap_id(args.snap_id)?.in_pool(|| store.default_pool())?;
        Target::Image { spec, store: store.directory().map(Into::into), device: args.device }
    };
    let drain_time = args.drain_timeout.or(args.reattach_timeout.filter(|time| !time.is_zero()));
    Ok((host(&args.state, store)?, target, drain_time))
}

pub fn unmap(store: StoreArgs, args: TargetArgs, force: bool) -> Result<()> {
    let (host, target, drain_time) = find_target(store, args)?;
    let drain_time = drain_time.unwrap_or(if force { FORCED_DRAIN_TIME } else { DRAIN_TIME });
    let warning = if program() == "rbd-nbd" && !force {
        mapping::unmap_or_defer(&host, &target, drain_time)?
    } else {
        mapping::unmap(&host, &target, force, drain_time)?.warning()
    };
    warning.inspect(|warning| note(warning));
    Ok(())
}

pub fn detach(store: StoreArgs, args: TargetArgs) -> Result<()> {
    let (host, target, drain_time) = find_target(store, args)?;
    mapping::detach(&host, &target, drain_time.unwrap_or(DRAIN_TIME))
}

pub fn restart(store: StoreArgs, args: TargetArgs) -> Result<()> {
    let (host, target, drain_time) = find_target(store, args)?;
    mapping::restart(&host, &target, drain_time.unwrap_or(DRAIN_TIME))
}

pub fn restart_all(store: StoreArgs, args: TargetArgs) -> Result<()> {
    let host = host(&args.state, store.without_key()?)?;
    let failures = mapping::restart_all(&host, args.drain_timeout.unwrap_or(DRAIN_TIME))?;
    failures.iter().for_each(|failure| note(&failure.to_string()));
    match failures.len() {
        0 => Ok(()),
        count => bail!(Io, "{count} of the devices could not be restarted"),
    }
}
