//! Every command and flag, declared for clap.
//!
//! The doc comments on commands and fields are the help text, and the man pages are made from them. The files here turn
//! flags into the types of the folders below. They run no command and print nothing.

pub mod bench;
mod commit;
pub mod daemon;
pub mod device;
mod encryption;
pub mod export;
pub mod image;
pub mod serve;
pub mod state;
pub mod stats;
pub mod store;
pub mod values;
pub mod volume;

use std::path::PathBuf;

use clap::{ArgAction, Parser, Subcommand};

use self::bench::BenchArgs;
use self::daemon::DaemonArgs;
use self::device::{ListFormat, MapArgs, TargetArgs};
use self::image::{ImageArgs, InfoFormat};
use self::serve::ServeArgs;
use self::state::StateArgs;
use self::stats::StatsArgs;
use self::store::StoreArgs;
use self::volume::{MountArgs, ProvisionArgs};
use crate::nbd::kernel::Device;
use crate::support::spec::Spec;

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
    pub command: CliCommand,
    /// Print the version
    #[arg(short, long, short_alias = 'V', action = ArgAction::Version)]
    version: (),
    #[command(flatten)]
    pub store: StoreArgs,
}

#[derive(Subcommand)]
pub enum CliCommand {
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
    #[command(after_help = "Example:\n  install nbd /usr/local/bin/ && nbd restart --all")]
    #[command(mut_arg("target", |target| target.required(false).required_unless_present("all")))]
    Restart {
        #[command(flatten)]
        target: TargetArgs,
        /// Move every device of nbd's, one after another
        #[arg(long, conflicts_with_all = ["target", "device", "snap_id"])]
        all: bool,
    },
    /// Start this node's mappings, resume those that die, share memory among them, and serve their metrics
    ///
    /// While it runs, `map`, `attach` and `mount` use it. It stays in the foreground, and logs to standard error.
    #[command(after_help = "Example:\n  nbd daemon --memory-budget 2G")]
    Daemon(DaemonArgs),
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
    /// Serve images to NBD clients, until SIGTERM or Ctrl-C
    #[command(after_help = "Examples:\n  nbd serve rbd/disk --socket /tmp/disk.sock\n  \
        nbd serve rbd/disk@tuesday --since monday --socket /tmp/disk.sock\n  \
        nbd serve --pool rbd --listen 0.0.0.0:10809 --tls-certificates /etc/pki/nbd\n  \
        nbdcopy -- [ nbd serve rbd/disk@monday ] disk.raw")]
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
    ShimCommand,
    #[command(hide = true)]
    Udev { device: Device },
}
