//! The flags of the commands that map a device or act on a mapped one.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use super::encryption::EncryptionArgs;
use super::export::ExportArgs;
use super::state::StateArgs;
use super::values::{device_named, seconds};
use crate::nbd::kernel::Device;
use crate::support::spec::Spec;

#[derive(Args)]
pub struct MapArgs {
    /// The image, or a snapshot, which is read-only
    pub spec: Spec,
    #[command(flatten)]
    pub export: ExportArgs,
    /// Use this device, such as /dev/nbd3
    #[arg(long, value_parser = device_named)]
    pub device: Option<Device>,
    /// What `attach` must give to get the device [default: a random UUID]
    #[arg(long, value_name = "TEXT")]
    pub cookie: Option<String>,
    /// Print the cookie after the device
    #[arg(long)]
    pub show_cookie: bool,
    /// How long the kernel waits for an answer before it drops the connection [default: 0, for ever]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub io_timeout: Option<Duration>,
    #[arg(long, hide = true, value_parser = seconds)]
    pub timeout: Option<Duration>,
    /// How long a device without a server waits for `attach` before its requests fail [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub reattach_timeout: Option<Duration>,
    /// Do not offer discard
    #[arg(long)]
    pub notrim: bool,
    /// Freeze the device's file systems for each snapshot
    #[arg(long)]
    pub quiesce: bool,
    /// With --quiesce, run `PROGRAM DEVICE quiesce` and then `PROGRAM DEVICE unquiesce` instead
    #[arg(long, value_name = "PROGRAM")]
    pub quiesce_hook: Option<PathBuf>,
    /// If this loads the nbd module: how many devices it starts with
    #[arg(long, value_name = "COUNT")]
    pub nbds_max: Option<u32>,
    /// If this loads the nbd module: how many partitions each device can have [default: 255]
    #[arg(long, value_name = "COUNT")]
    pub max_part: Option<u8>,
    /// Has no effect: netlink is used wherever the kernel offers it
    #[arg(long)]
    pub try_netlink: bool,
    /// Stay until the mapping ends
    #[arg(short, long)]
    pub foreground: bool,
    /// Stay, and log to standard error
    #[arg(short = 'd', long)]
    pub foreground_log: bool,
    #[command(flatten)]
    pub encryption: EncryptionArgs,
    #[command(flatten)]
    pub state: StateArgs,
}

#[derive(Args)]
pub struct TargetArgs {
    /// The device, or the image that is mapped on it
    #[arg(value_name = "DEV|SPEC", required = true)]
    pub target: Option<String>,
    /// Which of an image's devices, if it has several
    #[arg(long, value_parser = device_named)]
    pub device: Option<Device>,
    /// The id that the snapshot was mapped by
    #[arg(long, value_name = "ID")]
    pub snap_id: Option<u64>,
    /// How long to wait for the store to take all writes [default: 60, or 10 for `unmap --force`]
    #[arg(long, env = "NBD_DRAIN_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    pub drain_timeout: Option<Duration>,
    #[arg(long, hide = true, value_parser = seconds)]
    pub reattach_timeout: Option<Duration>,
    #[command(flatten)]
    pub state: StateArgs,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum ListFormat {
    Plain,
    Json,
    Xml,
}
