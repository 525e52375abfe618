//! The command line's grammar.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

use super::bench::BenchArgs;
use super::device::{MapArgs, TargetArgs};
use super::encryption::EncryptionArgs;
use super::state::StateArgs;
use super::stats::StatsArgs;
use super::store_args::StoreArgs;
use super::values::cache_size;
use super::volume::{MountArgs, ProvisionArgs};
use crate::layers::cache::Mode;
use crate::nbd::kernel::Device;
use crate::stack::Config;
use crate::store::CreateOptions;
use crate::store::Features;
use crate::store::Store;
use crate::support::error::Result;
use crate::support::limits::MIB;
use crate::support::log;
use crate::support::spec::{Spec, parse_size};

/// ceph-csi looks for `--cookie` here.
const FLAGS: &str = "\
Flags may stand on either side of the command, and any Ceph option is a flag too, such as --rbd-cache=false.

`map --help` explains the flags that map and attach share with rbd-nbd: --device, --read-only, --exclusive, \
--cookie, --show-cookie, --io-timeout, --reattach-timeout, --try-netlink, --quiesce, --quiesce-hook, --notrim, \
--snap-id, --encryption-format, --encryption-passphrase-file, --nbds_max and --max_part.";

/// Maps Ceph RBD images to /dev/nbdN, or serves them over NBD, through a write-back cache.
///
/// SPEC is [pool/[namespace/]]image[@snap].
#[derive(Parser)]
#[command(name = "nbd", version, disable_version_flag = true, args_override_self = true, max_term_width = 110, after_help = FLAGS)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the version
    #[arg(short, long, short_alias = 'V', action = ArgAction::Version)]
    version: (),
    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Subcommand)]
pub enum Command {
    /// Map an image to a block device, and print the device
    #[command(after_help = "Example:\n  nbd map rbd/disk --id kube --keyfile /etc/ceph/kube.key")]
    Map(MapArgs),
    /// Write everything back and free a device
    #[command(after_help = "Example:\n  nbd unmap /dev/nbd0")]
    Unmap {
        #[command(flatten)]
        target: TargetArgs,
        /// Unmap even if it is mounted, and give up writes that cannot be stored
        #[arg(long)]
        force: bool,
    },
    /// Write everything back and stop serving a device, which then waits for `attach`
    #[command(after_help = "Example:\n  nbd detach /dev/nbd0")]
    Detach(TargetArgs),
    /// Serve a device whose server has been detached or has died
    #[command(
        after_help = "Example:\n  nbd attach rbd/disk --device /dev/nbd0 --cookie \"$(cat /sys/block/nbd0/backend)\""
    )]
    Attach {
        #[command(flatten)]
        args: MapArgs,
        /// Go on even if writes that the device has answered may be lost
        #[arg(long)]
        force: bool,
    },
    /// Move a device, in use or not, to the binary that runs this command
    #[command(after_help = "Example:\n  install nbd /usr/local/bin/ && nbd restart /dev/nbd0")]
    Restart(TargetArgs),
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
    /// Show what each mapping or export is doing, and why its I/O is waiting or has failed
    #[command(after_help = "Examples:\n  nbd stats /dev/nbd0 --watch\n  nbd stats --format prometheus")]
    Stats(StatsArgs),
    /// Map an image, give it a file system if it is blank, mount it, and print the device
    #[command(
        after_help = "Examples:\n  nbd mount rbd/disk /mnt/disk --fs-type xfs\n  nbd mount -f pv.yaml secret.yaml /mnt/rescue --read-only"
    )]
    Mount(MountArgs),
    /// Undo `mount`, and unmap the image after its last user
    #[command(after_help = "Example:\n  nbd umount /mnt/disk")]
    Umount {
        /// The directory that was given to `mount`
        dir: PathBuf,
        #[command(flatten)]
        state: StateArgs,
    },
    /// Create the image for a Kubernetes claim, and print its PersistentVolume
    #[command(after_help = "Example:\n  nbd provision -f secret.yaml class.yaml claim.yaml --csi | kubectl apply -f -")]
    Provision(ProvisionArgs),
    /// Serve an image to NBD clients, until SIGTERM or Ctrl-C
    #[command(after_help = "Example:\n  nbd serve rbd/disk --socket /tmp/disk.sock")]
    Serve(ServeArgs),
    /// Measure each layer that a request passes, from the store up to the device
    ///
    /// Reads come from the image itself. A pattern with writes uses a scratch image like it, which is filled first and
    /// removed afterwards.
    #[command(
        after_help = "Example:\n  nbd bench rbd/disk --pattern write --block-size 4K --depth 32 --plot latency.svg"
    )]
    Bench(BenchArgs),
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
    /// Print the completions for a shell
    #[command(after_help = "Example:\n  source <(nbd completions bash)")]
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    #[command(hide = true)]
    Worker {
        folder: PathBuf,
        #[arg(long)]
        encrypted: bool,
    },
    #[command(hide = true)]
    DeviceTask { device: Device, task: String },
    #[command(hide = true)]
    UnmapWhenIdle {
        device: Device,
        pid: u32,
        #[command(flatten)]
        state: StateArgs,
    },
    #[command(hide = true)]
    Udev { device: Device },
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
    #[command(flatten)]
    pub cache: CacheArgs,
}

#[derive(Args)]
pub struct CacheArgs {
    /// When writes are answered
    #[arg(long, value_enum, env = "NBD_CACHE", default_value = "auto")]
    pub cache: Mode,
    /// The most memory for cached data. A bare number means bytes [default: 128M, or rbd_cache_size if that is set]
    #[arg(long, env = "NBD_CACHE_SIZE", value_name = "SIZE", value_parser = cache_size)]
    pub cache_size: Option<u64>,
    /// Append the log to this file
    #[arg(long, env = "NBD_LOG_FILE", value_name = "FILE")]
    pub log_file: Option<OsString>,
}

impl ExportArgs {
    /// What to open, and where to log.
    pub fn resolve(self, store: Store, default_log: log::Destination) -> Result<(Config, log::Destination)> {
        let spec = self.spec.with_snap_id(self.snap_id)?.in_pool(|| store.default_pool())?;
        let config = Config { exclusive: self.exclusive, ..self.cache.config(store, spec, self.read_only) };
        Ok((config, self.cache.log(default_log)?))
    }
}

impl CacheArgs {
    pub fn config(&self, store: Store, spec: Spec, read_only: bool) -> Config {
        Config { store, spec, read_only, exclusive: false, cache_mode: self.cache, cache_bytes: self.cache_size }
    }

    pub fn log(&self, default: log::Destination) -> Result<log::Destination> {
        let file = self.log_file.as_ref().filter(|path| !path.is_empty());
        Ok(file.map(std::path::absolute).transpose()?.map_or(default, log::Destination::File))
    }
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

impl From<ImageArgs> for CreateOptions {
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
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub state: StateArgs,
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
