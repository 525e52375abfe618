//! The flags of `stats`.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::state::StateArgs;
use super::values::interval;

#[derive(Args)]
pub struct StatsArgs {
    /// Only this device, or the mappings and exports of this image
    #[arg(value_name = "DEV|SPEC")]
    pub target: Option<String>,
    /// How to print them. Prometheus gets counters and histograms, at once
    #[arg(long, value_enum, default_value = "table")]
    pub format: StatsFormat,
    /// Go on until Ctrl-C: a table with graphs, or a line of JSON for each interval
    #[arg(short, long)]
    pub watch: bool,
    /// The time that rates and percentiles are taken over. 0 means since the server started
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    pub interval: Duration,
    #[command(flatten)]
    pub state: StateArgs,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum StatsFormat {
    #[value(alias = "plain")]
    Table,
    Json,
    Prometheus,
}
