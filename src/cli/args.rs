//! The command line's grammar.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

use super::store::StoreArgs;
use crate::cache::Mode;
use crate::error::{Result, bail};
use crate::image::Blueprint;
use crate::kernel::Device;
use crate::limits::{CACHE_BYTES_MAX, CACHE_BYTES_MIN, MIB};
use crate::spec::{Spec, human_size, parse_size};
use crate::store::rbd::Features;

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
        /// Freeze the device's file systems for each snapshot
        #[arg(long)]
        quiesce: bool,
        /// With --quiesce, run `PROGRAM DEVICE quiesce` and then `PROGRAM DEVICE unquiesce` instead
        #[arg(long, value_name = "PROGRAM")]
        quiesce_hook: Option<PathBuf>,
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
        #[command(flatten)]
        image: ImageArgs,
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
    /// The snapshot with this id, which may be one that has no name of its own
    #[arg(long, value_name = "ID")]
    pub snap_id: Option<u64>,
    /// Take the image's lock now, and lend it only for maintenance, never to another writer
    #[arg(long)]
    pub exclusive: bool,
    /// When writes are answered
    #[arg(long, value_enum, env = "NBD_CACHE", default_value = "auto")]
    pub cache: Mode,
    /// The most memory for cached data. A bare number means bytes [default: 128M, or rbd_cache_size if that is set]
    #[arg(long, env = "NBD_CACHE_SIZE", value_name = "SIZE", value_parser = cache_size)]
    pub cache_size: Option<u64>,
    /// Append the log to this file
    #[arg(long, env = "NBD_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<PathBuf>,
}

#[derive(Args)]
pub struct ImageArgs {
    /// Such as 512M, 10G or 1.5T. Units are powers of 1024, and a bare number means MiB, as for rbd
    #[arg(short, long, value_parser = |text: &str| parse_size(text, MIB))]
    size: u64,
    /// A power of two from 4K to 32M [default: 4M]
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size(text, 1))]
    object_size: Option<u64>,
    /// The object size as a power of two
    #[arg(long, conflicts_with = "object_size", value_parser = clap::value_parser!(u8).range(12..=25))]
    order: Option<u8>,
    /// How much goes to one object before the next. It must divide the object size
    #[arg(long, value_name = "SIZE", requires = "stripe_count", value_parser = |text: &str| parse_size(text, 1))]
    stripe_unit: Option<u64>,
    /// How many objects take stripe units in turn
    #[arg(long, value_name = "COUNT", requires = "stripe_unit")]
    stripe_count: Option<u64>,
    /// Keep the data in this pool, which may be erasure-coded
    #[arg(long, value_name = "POOL")]
    data_pool: Option<String>,
    /// Any of layering, exclusive-lock, object-map, fast-diff and deep-flatten, or '' for none [default: all]
    #[arg(long, value_name = "FEATURES")]
    image_feature: Vec<Features>,
    /// Leave out the features that need a single writer
    #[arg(long)]
    image_shared: bool,
    /// Only 2: Ceph no longer creates format 1
    #[arg(long, value_name = "FORMAT", value_parser = ["2"], hide_possible_values = true)]
    image_format: Option<String>,
}

impl From<ImageArgs> for Blueprint {
    fn from(args: ImageArgs) -> Self {
        Self {
            size: args.size,
            object_bytes: args.object_size.or(args.order.map(|order| 1 << order)),
            striping: args.stripe_unit.zip(args.stripe_count),
            data_pool: args.data_pool,
            features: args.image_feature.into_iter().reduce(Features::with),
            shared: args.image_shared,
        }
    }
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
    /// The id that the snapshot was mapped by
    #[arg(long, value_name = "ID")]
    pub snap_id: Option<u64>,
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
