//! The commands of Kubernetes' volume flow: `provision`, `mount` and `umount`.

use std::path::PathBuf;

use clap::Args;

use super::args::CacheArgs;
use super::device::{DRAIN_TIME, usable};
use super::state::StateArgs;
use super::store_args::StoreArgs;
use super::{note, print};
use crate::stack::event_loop;
use crate::support::error::{Result, bail};
use crate::support::log;
use crate::support::spec::Spec;
use crate::volume::{self, Attach, Driver, Flavor, Manifests, Node, Volume};

#[derive(Args)]
pub struct ProvisionArgs {
    /// YAML or JSON with the claims, their StorageClass and its Secret; `-` is standard input
    #[arg(short, long, value_name = "FILE", required = true)]
    filename: Vec<PathBuf>,
    /// More such files
    #[arg(value_name = "FILE")]
    more: Vec<PathBuf>,
    /// Print a static ceph-csi volume. Kubernetes 1.31 and later have no in-tree plugin
    #[arg(long)]
    csi: bool,
    /// The cluster's id in ceph-csi's configuration [default: its fsid]
    #[arg(long, value_name = "ID", requires = "csi")]
    cluster_id: Option<String>,
    /// The name of the ceph-csi driver
    #[arg(long, value_name = "NAME", requires = "csi", default_value = volume::CSI_DRIVER)]
    csi_driver: String,
}

#[derive(Args)]
#[command(override_usage = "nbd mount [OPTIONS] SPEC DIR\n       nbd mount [OPTIONS] -f FILE... DIR")]
pub struct MountArgs {
    /// The image and the directory, which is created if need be
    #[arg(value_name = "SPEC DIR", required = true)]
    operands: Vec<PathBuf>,
    /// Take the image, and the way to it, from a PersistentVolume and its Secret; `-` is standard input
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// Which PersistentVolume, if the files have several
    #[arg(long, value_name = "NAME", requires = "filename")]
    volume: Option<String>,
    /// The file system that the image must have, and gets if it is blank [default: any, or ext4]
    #[arg(long, value_name = "TYPE", value_parser = ["ext4", "xfs"])]
    fs_type: Option<String>,
    /// Write nothing. For a SPEC, this is ReadOnlyMany: other clients are not waited for
    #[arg(long)]
    read_only: bool,
    /// Options for mount(8), with commas between them
    #[arg(short, long, value_name = "OPTIONS")]
    options: Vec<String>,
    /// Give all files to this group, and let it write to them
    #[arg(long, value_name = "GID", value_parser = clap::value_parser!(u32).range(..i64::from(u32::MAX)))]
    fs_group: Option<u32>,
    /// What maps the image, unless it is mapped already
    #[arg(long, value_enum, env = "NBD_DRIVER", default_value = "auto")]
    driver: Driver,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    state: StateArgs,
}

pub fn provision(store: StoreArgs, args: ProvisionArgs) -> Result<()> {
    let manifests = Manifests::read(&[args.filename, args.more].concat())?;
    let flavor =
        if args.csi { Flavor::Csi { driver: args.csi_driver, cluster_id: args.cluster_id } } else { Flavor::InTree };
    print(&event_loop(volume::provision(&manifests, &store.resolve()?, &flavor, &note))?)
}

pub fn mount(store: StoreArgs, mut args: MountArgs) -> Result<()> {
    let (host, store) = (args.state.host(store.without_key()?)?, store.resolve()?);
    let dir = args.operands.pop().unwrap_or_default();
    let mut volume = match &args.operands[..] {
        more if !args.filename.is_empty() => {
            Volume::described_by(&Manifests::read(&[&args.filename, more].concat())?, args.volume.as_deref(), store)?
        }
        [spec] => {
            let spec = spec.to_string_lossy().parse::<Spec>()?.in_pool(|| store.default_pool())?;
            Volume::new(store, spec, args.read_only)
        }
        _ => bail!(Invalid, "expected SPEC and DIR, or -f FILE... and DIR"),
    };
    volume.read_only |= args.read_only;
    volume.fs_type = args.fs_type.or(volume.fs_type);
    volume.options.extend(args.options);
    let config = args.cache.config(volume.store.clone(), volume.spec.clone(), volume.is_read_only());
    let how = Attach { driver: args.driver, config, log: usable(args.cache.log(log::Destination::System)?) };
    let device =
        volume::mount(&Node { host, note: &note, drain_time: DRAIN_TIME }, &volume, &dir, args.fs_group, &how)?;
    print(&format!("{}\n", device.display()))
}

pub fn umount(store: StoreArgs, state: StateArgs, dir: PathBuf) -> Result<()> {
    volume::umount(&Node { host: state.host(store.without_key()?)?, note: &note, drain_time: DRAIN_TIME }, &dir)
}
