//! The flags of `provision` and `mount`.

use std::path::PathBuf;

use clap::Args;

use super::commit::CommitArgs;
use super::encryption::EncryptionArgs;
use super::export::CacheArgs;
use super::state::StateArgs;
use crate::volume::{self, Driver};

#[derive(Args)]
pub struct ProvisionArgs {
    /// YAML or JSON with the claims, their StorageClass and its Secret; `-` is standard input
    #[arg(short, long, value_name = "FILE", required = true)]
    pub filename: Vec<PathBuf>,
    /// More such files
    #[arg(value_name = "FILE")]
    pub more: Vec<PathBuf>,
    /// Print a static ceph-csi volume. Kubernetes 1.31 and later have no in-tree plugin
    #[arg(long)]
    pub csi: bool,
    /// The cluster's id in ceph-csi's configuration [default: its fsid]
    #[arg(long, value_name = "ID", requires = "csi")]
    pub cluster_id: Option<String>,
    /// The name of the ceph-csi driver
    #[arg(long, value_name = "NAME", requires = "csi", default_value = volume::CSI_DRIVER)]
    pub csi_driver: String,
}

#[derive(Args)]
#[command(override_usage = "nbd mount [OPTIONS] SPEC DIR\n       nbd mount [OPTIONS] -f FILE... DIR")]
pub struct MountArgs {
    /// The image and the directory, which is created if need be
    #[arg(value_name = "SPEC DIR", required = true)]
    pub operands: Vec<PathBuf>,
    /// Take the image, and the way to it, from a PersistentVolume and its Secret; `-` is standard input
    #[arg(short, long, value_name = "FILE")]
    pub filename: Vec<PathBuf>,
    /// Which PersistentVolume, if the files have several
    #[arg(long, value_name = "NAME", requires = "filename")]
    pub volume: Option<String>,
    /// The file system that the image must have, and gets if it is blank [default: any, or ext4]
    #[arg(long, value_name = "TYPE", value_parser = ["ext4", "xfs"])]
    pub fs_type: Option<String>,
    /// Write nothing. For a SPEC, this is ReadOnlyMany: other clients are not waited for
    #[arg(long)]
    pub read_only: bool,
    /// Options for mount(8), with commas between them
    #[arg(short, long, value_name = "OPTIONS")]
    pub options: Vec<String>,
    /// Give all files to this group, and let it write to them
    #[arg(long, value_name = "GID", value_parser = clap::value_parser!(u32).range(..i64::from(u32::MAX)))]
    pub fs_group: Option<u32>,
    /// What maps the image, unless it is mapped already
    #[arg(long, value_enum, env = "NBD_DRIVER", default_value = "auto")]
    pub driver: Driver,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub commit: CommitArgs,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub state: StateArgs,
}
