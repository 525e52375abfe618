//! The commands that manage images: `create`, `info`, `ls` and `rm`.

use indicatif::{ProgressBar, ProgressStyle};

use crate::cli::args::image::{ImageArgs, InfoFormat};
use crate::cli::args::store::StoreArgs;
use crate::cli::output::{pretty_json, print};
use crate::stack::event_loop;
use crate::store::{self, Info, Store};
use crate::support::error::Result;
use crate::support::spec::{Spec, human_size};

/// Returns the store, and the spec with its pool filled in.
fn locate(store: StoreArgs, spec: Spec) -> Result<(Store, Spec)> {
    let store = store.resolve()?;
    spec.in_pool(|| store.default_pool()).map(|spec| (store, spec))
}

pub fn create(store: StoreArgs, spec: Spec, image: ImageArgs) -> Result<()> {
    let (store, spec) = locate(store, spec)?;
    event_loop(store::create(&store, &spec, image.into())).map(drop)
}

pub fn info(store: StoreArgs, spec: Spec, format: InfoFormat) -> Result<()> {
    let (store, spec) = locate(store, spec)?;
    let info = event_loop(store::info(&store, &spec))?;
    print(&match format {
        InfoFormat::Plain => describe(&info),
        InfoFormat::Json => pretty_json(&info)?,
    })
}

fn describe(info: &Info) -> String {
    let features = if info.features.is_empty() { "none".into() } else { info.features.join(", ") };
    let mut lines = vec![
        ("name", info.name.clone()),
        ("id", info.id.clone()),
        ("size", format!("{} ({} bytes)", human_size(info.size), info.size)),
        ("objects", format!("{} of {}", info.objects, human_size(info.object_size))),
        ("prefix", info.block_name_prefix.clone()),
        ("features", features),
        ("snapshots", info.snapshot_count.to_string()),
    ];
    if let Some(parent) = &info.parent {
        lines.push(("parent", format!("{parent}{}", if parent.trash { " (in the trash)" } else { "" })));
        lines.push(("overlap", human_size(parent.overlap)));
    }
    lines.extend(info.encryption.clone().map(|format| ("encryption", format)));
    lines.into_iter().map(|(label, value)| format!("{label:11}{value}\n")).collect()
}

pub fn list(store: StoreArgs, pool: Option<String>) -> Result<()> {
    let store = store.resolve()?;
    let path = pool.map_or_else(|| store.default_pool(), Ok)?;
    let (pool, namespace) = path.split_once('/').unwrap_or((&path, ""));
    let names = event_loop(store::list(&store, pool, namespace))?;
    print(&names.into_iter().map(|name| name + "\n").collect::<String>())
}

pub fn remove(store: StoreArgs, spec: Spec) -> Result<()> {
    let (store, spec) = locate(store, spec)?;
    // The bar is drawn only on a terminal.
    let style = ProgressStyle::with_template("removing {wide_bar} {pos}/{len} objects, {eta} left");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    let removed = event_loop(store::remove(&store, &spec, |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }));
    bar.finish_and_clear();
    removed
}
