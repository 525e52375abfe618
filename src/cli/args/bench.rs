//! The flags of `bench`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};

use super::export::CacheArgs;
use super::state::StateArgs;
use super::values::{block_size, duration};
use crate::bench::{Path, Pattern};
use crate::support::error::{Result, bail};
use crate::support::limits::{BENCH_BYTES_MAX, BENCH_DEPTH_MAX, MIB};
use crate::support::spec::{Spec, human_size, parse_size};

const MIXED_READ_PERCENT: u8 = 70;

#[derive(Args)]
pub struct BenchArgs {
    /// The image to read, or to model the scratch image on
    pub spec: Spec,
    /// Which requests to make
    #[arg(long, value_enum, default_value = "read")]
    pattern: RequestMix,
    /// How many of a hundred mixed requests are reads [default: 70]
    #[arg(long, value_name = "PERCENT", value_parser = value_parser!(u8).range(0..=100))]
    read_percent: Option<u8>,
    /// Make each request follow the last
    #[arg(long, overrides_with = "random")]
    sequential: bool,
    /// Make requests anywhere, which is the default
    #[arg(long)]
    random: bool,
    /// The length of each request: a multiple of 512 bytes, up to 32M
    #[arg(long, value_name = "SIZE", default_value = "4K", value_parser = block_size)]
    block_size: u64,
    /// How many requests are in flight, up to 256
    #[arg(long, value_name = "COUNT", default_value = "16", value_parser = value_parser!(u16).range(1..=BENCH_DEPTH_MAX.into()))]
    depth: u16,
    /// Flush after each so many writes, and not only at the end
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    flush_every: Option<u64>,
    /// How long each path runs
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = duration)]
    duration: Duration,
    /// How much of the image to use. A bare number means MiB [default: all, up to 1G]
    #[arg(short, long, value_parser = |text: &str| parse_size(text, MIB))]
    pub size: Option<u64>,
    /// Which paths, separated by commas [default: all, but the device only if the image is mapped]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub paths: Vec<Path>,
    /// Use a scratch image for reads too
    #[arg(long)]
    pub scratch: bool,
    /// Write to the image itself, which DESTROYS its data
    #[arg(long, conflicts_with = "scratch")]
    pub overwrite: bool,
    /// How to print the results
    #[arg(long, value_enum, default_value = "table")]
    pub format: BenchFormat,
    /// Draw the latencies in this SVG file
    #[arg(long, value_name = "FILE")]
    pub plot: Option<PathBuf>,
    #[command(flatten)]
    pub cache: CacheArgs,
    #[command(flatten)]
    pub state: StateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum RequestMix {
    Read,
    Write,
    Mixed,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BenchFormat {
    #[value(alias = "plain")]
    Table,
    Json,
}

impl BenchArgs {
    pub fn pattern(&self) -> Result<Pattern> {
        let &Self { sequential, block_size, depth, flush_every, duration, .. } = self;
        let read_percent = match (self.pattern, self.read_percent) {
            (RequestMix::Mixed, percent) => percent.unwrap_or(MIXED_READ_PERCENT),
            (_, Some(_)) => bail!(Invalid, "--read-percent needs --pattern mixed"),
            (RequestMix::Read, None) if flush_every.is_some() => {
                bail!(Invalid, "--flush-every needs a pattern with writes")
            }
            (RequestMix::Read, None) => 100,
            (RequestMix::Write, None) => 0,
        };
        if block_size * u64::from(depth) > BENCH_BYTES_MAX {
            bail!(Invalid, "--block-size times --depth may be at most {}", human_size(BENCH_BYTES_MAX));
        }
        Ok(Pattern { read_percent, sequential, block_size, depth, flush_every, duration })
    }
}
