//! The flags of `create` and `info`.

use clap::{Args, ValueEnum};

use crate::store::{CreateOptions, Features};
use crate::support::limits::MIB;
use crate::support::spec::parse_size;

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
    /// Any of layering, exclusive-lock, object-map, fast-diff, deep-flatten and journaling, or '' for none
    /// [default: all but journaling]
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

#[derive(Clone, Copy, ValueEnum)]
pub enum InfoFormat {
    Plain,
    Json,
}
