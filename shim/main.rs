//! The `rbd-nbd` for ceph-csi's container. It has `nbd daemon` run its command, and reads the files that the command
//! asks for. It is linked statically, and knows almost no flags, so it fits any image and any release of the daemon.

#[allow(dead_code, reason = "the daemon uses the rest")]
#[path = "../src/support/system/frames.rs"]
mod frames;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};

/// ceph-csi looks for `--cookie` here as it starts, which may be before the daemon does. It would turn to krbd.
const HELP: &str = "\
Usage: rbd-nbd [FLAGS] map|attach|unmap|detach|list-mapped [OPERAND]

This has `nbd daemon` run the command. It finds the daemon in $NBD_STATE_DIR, which is /run/nbd by default, and
waits for it for $NBD_DAEMON_TIMEOUT seconds, which is 60 by default.

The flags are those of nbd, such as --cookie, --device, --io-timeout and --reattach-timeout.
";
const VERSION: &str = concat!("nbd ", env!("CARGO_PKG_VERSION"), " (shim)\n");
/// The kubelet gives ceph-csi two minutes, and a restart of the daemon takes seconds.
const WAIT_TIME: Duration = Duration::from_secs(60);
const SILENT_TIME: Duration = Duration::from_secs(2);
const POLL_PERIOD: Duration = Duration::from_millis(100);
const EFBIG: i32 = 27;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "rbd-nbd: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> io::Result<ExitCode> {
    let arguments: Vec<OsString> = ["rbd-nbd".into()].into_iter().chain(env::args_os().skip(1)).collect();
    for argument in &arguments {
        match argument.as_bytes() {
            b"-h" | b"--help" => return io::stdout().write_all(HELP.as_bytes()).map(|()| ExitCode::SUCCESS),
            b"-v" | b"-V" | b"--version" => {
                return io::stdout().write_all(VERSION.as_bytes()).map(|()| ExitCode::SUCCESS);
            }
            [b'-', b'-', list @ ..] if list == b"key" || list.split(|byte| *byte == b',').any(is_key) => {
                return Err(io::Error::other("--key would stay in the process list; use --keyfile"));
            }
            _ => {}
        }
    }
    let daemon = connect()?;
    converse(&daemon, &arguments).map_err(|error| {
        io::Error::other(format!("the daemon has not finished the command: {error}; see its log, and try again"))
    })
}

fn is_key(flag: &[u8]) -> bool {
    flag.starts_with(b"key=")
}

fn connect() -> io::Result<UnixStream> {
    let folder = PathBuf::from(env::var_os("NBD_STATE_DIR").unwrap_or(frames::DEFAULT_STATE_DIR.into()));
    let wait_time = match env::var("NBD_DAEMON_TIMEOUT").map(|text| text.trim().parse()) {
        Ok(Ok(seconds)) => Duration::from_secs(seconds),
        Ok(Err(_)) => return Err(io::Error::other("NBD_DAEMON_TIMEOUT must be a whole number of seconds")),
        Err(_) => WAIT_TIME,
    };
    let (start, mut has_said) = (Instant::now(), false);
    loop {
        let cause = match frames::connect(&folder) {
            Ok(Some(daemon)) => return Ok(daemon),
            Ok(None) if start.elapsed() < wait_time => {
                if start.elapsed() >= SILENT_TIME && !std::mem::replace(&mut has_said, true) {
                    let _ = writeln!(io::stderr(), "rbd-nbd: waiting for `nbd daemon` in {}", folder.display());
                }
                thread::sleep(POLL_PERIOD);
                continue;
            }
            Ok(None) => format!(
                "none is running after {} s; start it, and mount that folder from the host",
                wait_time.as_secs()
            ),
            Err(error) => error.to_string(),
        };
        return Err(io::Error::other(format!("cannot reach `nbd daemon` in {}: {cause}", folder.display())));
    }
}

fn converse(daemon: &UnixStream, arguments: &[OsString]) -> io::Result<ExitCode> {
    let variables = env::vars_os().filter(|(name, _)| frames::is_forwarded(name));
    let variables: Vec<OsString> = variables.map(|(name, value)| [name, value].join(OsStr::new("="))).collect();
    frames::send(daemon, frames::ENVIRONMENT, &frames::join(&variables))?;
    frames::send(daemon, frames::ARGUMENTS, &frames::join(arguments))?;
    loop {
        match frames::receive(daemon)? {
            (frames::READ, path) => match read(OsStr::from_bytes(&path)) {
                Ok(content) => frames::send(daemon, frames::CONTENT, &content)?,
                Err(error) => {
                    frames::send(daemon, frames::ERRNO, error.raw_os_error().unwrap_or(0).to_string().as_bytes())?
                }
            },
            (frames::STDOUT, text) => io::stdout().write_all(&text).and_then(|()| io::stdout().flush())?,
            (frames::STDERR, text) => io::stderr().write_all(&text)?,
            (frames::EXIT, status) => return Ok(status.first().map_or(ExitCode::FAILURE, |status| (*status).into())),
            // A later release may say more.
            _ => {}
        }
    }
}

fn read(path: &OsStr) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    match File::open(path)?.take(frames::FRAME_BYTES_MAX as u64 + 1).read_to_end(&mut content)? {
        ..=frames::FRAME_BYTES_MAX => Ok(content),
        _ => Err(io::Error::from_raw_os_error(EFBIG)),
    }
}
