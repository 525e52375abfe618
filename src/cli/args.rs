//! The command line's grammar.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::store::StoreArgs;
use crate::cache::Mode;
use crate::error::{Result, bail};
use crate::kernel::Device;
use crate::limits::{CACHE_BYTES_MAX, CACHE_BYTES_MIN, MIB};
use crate::spec::{Spec, human_size, parse_size};

/// Maps Ceph RBD images to /dev/nbdN, or serves them over NBD, through a write-back cache.
///
/// SPEC is [pool/[namespace/]]image[@snap].
#[derive(Parser)]
#[command(name = "nbd", version, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Map an image to a block device, and print the device
    #[command(after_help = "Example:\n  nbd map rbd/disk --id kube --keyfile /etc/ceph/kube.key")]
    Map {
        #[command(flatten)]
        export: ExportArgs,
        /// Use this device, such as /dev/nbd3
        #[arg(long)]
        device: Option<Device>,
        #[command(flatten)]
        state: StateArgs,
    },
    /// Write everything back and free a device
    #[command(after_help = "Example:\n  nbd unmap /dev/nbd0")]
    Unmap(UnmapArgs),
    /// List the mapped devices
    #[command(after_help = "Example:\n  nbd list-mapped --format json")]
    ListMapped {
        /// How to print the list
        #[arg(long, value_enum, default_value = "plain")]
        format: ListFormat,
        /// Indent JSON and XML
        #[arg(long)]
        pretty_format: bool,
        #[command(flatten)]
        state: StateArgs,
    },
    /// Serve an image to NBD clients, until SIGTERM or Ctrl-C
    #[command(after_help = "Example:\n  nbd serve rbd/disk --socket /tmp/disk.sock")]
    Serve(ServeArgs),
    /// Create an image
    #[command(after_help = "Example:\n  nbd create rbd/disk --size 10G")]
    Create {
        /// The new image
        spec: Spec,
        /// Such as 512M, 10G or 1.5T. Units are powers of 1024, and a bare number means MiB, as for rbd
        #[arg(short, long, value_parser = |text: &str| parse_size(text, MIB))]
        size: u64,
    },
    /// Describe an image
    #[command(after_help = "Example:\n  nbd info rbd/disk --format json")]
    Info {
        /// The image or snapshot
        spec: Spec,
        /// How to print it
        #[arg(long, value_enum, default_value = "plain")]
        format: InfoFormat,
    },
    /// List a pool's images
    #[command(after_help = "Example:\n  nbd ls rbd")]
    Ls {
        /// The pool, or else the default one
        #[arg(value_name = "POOL[/NAMESPACE]")]
        pool: Option<String>,
    },
    /// Remove an image and its data
    #[command(after_help = "Example:\n  nbd rm rbd/disk")]
    Rm {
        /// The image, which nobody may be using
        spec: Spec,
    },
    #[command(hide = true)]
    Worker { folder: PathBuf },
    #[command(hide = true)]
    SyncDevice { device: Device },
}

#[derive(Args)]
pub struct ExportArgs {
    /// The image, or a snapshot, which is read-only
    pub spec: Spec,
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// When writes are answered
    #[arg(long, value_enum, env = "NBD_CACHE", default_value = "auto")]
    pub cache: Mode,
    /// The most memory for cached data. A bare number means bytes
    #[arg(long, env = "NBD_CACHE_SIZE", value_name = "SIZE", default_value = "128M", value_parser = cache_size)]
    pub cache_size: u64,
    /// Append the log to this file
    #[arg(long, env = "NBD_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct StateArgs {
    /// Where mappings keep their state and their dirty pages; best on a tmpfs
    #[arg(long, env = "NBD_STATE_DIR", value_name = "DIR", default_value = "/run/nbd")]
    pub state_dir: PathBuf,
}

#[derive(Args)]
pub struct UnmapArgs {
    /// The device, or the image that is mapped on it
    #[arg(value_name = "DEV|SPEC")]
    pub target: String,
    /// Which of an image's devices, if it has several
    #[arg(long)]
    pub device: Option<Device>,
    /// Unmap even if it is mounted, and give up writes that cannot be stored
    #[arg(long)]
    pub force: bool,
    /// How long to wait for the store to take all writes [default: 60, or 10 with --force]
    #[arg(long, env = "NBD_DRAIN_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    pub drain_timeout: Option<Duration>,
    #[command(flatten)]
    pub state: StateArgs,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("address").required(true))]
pub struct ServeArgs {
    #[command(flatten)]
    pub export: ExportArgs,
    /// Listen on this Unix socket, which only you can use. It appears when the image is ready
    #[arg(long, value_name = "PATH", group = "address")]
    pub socket: Option<PathBuf>,
    /// Listen on TCP, such as 127.0.0.1:10809
    #[arg(long, value_name = "HOST:PORT", group = "address")]
    pub listen: Option<String>,
    /// Allow an address other than loopback. NBD has no login: whoever reaches it has the image
    #[arg(long, requires = "listen")]
    pub allow_remote: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ListFormat {
    Plain,
    Json,
    Xml,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum InfoFormat {
    Plain,
    Json,
}

fn cache_size(text: &str) -> Result<u64> {
    match parse_size(text, 1)? {
        bytes @ CACHE_BYTES_MIN..=CACHE_BYTES_MAX => Ok(bytes),
        bytes => {
            let [bytes, least, most] = [bytes, CACHE_BYTES_MIN, CACHE_BYTES_MAX].map(human_size);
            bail!(Invalid, "{bytes} is not between {least} and {most}; `--cache none` turns the cache off")
        }
    }
}

pub fn seconds(text: &str) -> Result<Duration> {
    match text.trim().parse::<u32>() {
        Ok(seconds) => Ok(Duration::from_secs(seconds.into())),
        Err(_) => bail!(Invalid, "expected a whole number of seconds"),
    }
}
