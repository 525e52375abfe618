//! What commands print.

use std::path::PathBuf;

use indicatif::HumanCount;
use serde::Serialize;
use serde_json::ser::{PrettyFormatter, Serializer};

use super::args::{InfoFormat, ListFormat};
use crate::mapping::Mapping;
use crate::store::Info;
use crate::support::error::{Error, Kind, Result};
use crate::support::spec::human_size;

/// A line of `list-mapped`. Callers of rbd-nbd rely on these names, types and positions.
#[derive(Serialize)]
struct Row {
    id: u32,
    pool: String,
    namespace: String,
    image: String,
    snap: String,
    device: String,
    cookie: String,
}

/// Only those that have a server: ceph-csi heals a volume only if it is not listed.
pub fn mappings(mappings: Vec<Mapping>, format: ListFormat, pretty: bool) -> Result<String> {
    let row = |mapping: Mapping| {
        let (id, device, spec) = (mapping.server()?, mapping.device, mapping.subject?.spec);
        let (snap, cookie) = (spec.snap_label(), device.cookie().unwrap_or_default());
        Some(Row {
            id,
            pool: spec.pool,
            namespace: spec.namespace,
            image: spec.image,
            snap,
            device: device.to_string(),
            cookie,
        })
    };
    let rows: Vec<Row> = mappings.into_iter().filter_map(row).collect();
    match format {
        ListFormat::Plain => Ok(table(rows)),
        ListFormat::Json if pretty => pretty_json(&rows),
        ListFormat::Json => Ok(serde_json::to_string(&rows)?),
        ListFormat::Xml => xml(rows, pretty),
    }
}

fn table(rows: Vec<Row>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut lines = vec![["id", "pool", "namespace", "image", "snap", "device", "cookie"].map(String::from)];
    lines.extend(rows.into_iter().map(|Row { id, pool, namespace, image, snap, device, cookie }| {
        [id.to_string(), pool, namespace, image, if snap.is_empty() { "-".into() } else { snap }, device, cookie]
    }));
    columns(&lines, 7)
}

/// Pads cells to their column's width. The first `texts` columns go to the left, and the others to the right.
pub fn columns(lines: &[impl AsRef<[String]>], texts: usize) -> String {
    let width = |column: usize| lines.iter().map(|line| line.as_ref()[column].chars().count()).max().unwrap_or(0);
    let padded = |(column, cell): (usize, &String)| match width(column) {
        width if column < texts => format!("{cell:<width$}"),
        width => format!("{cell:>width$}"),
    };
    lines
        .iter()
        .map(|line| line.as_ref().iter().enumerate().map(padded).collect::<Vec<_>>().join("  ") + "\n")
        .collect()
}

/// A number for a table, with a decimal if it is small.
pub fn figure(value: f64) -> String {
    if value < 99.95 { format!("{value:.1}") } else { HumanCount(value.round() as u64).to_string() }
}

pub fn pretty_json(value: &impl Serialize) -> Result<String> {
    let mut text = Vec::new();
    value.serialize(&mut Serializer::with_formatter(&mut text, PrettyFormatter::with_indent(b"    ")))?;
    Ok(format!("{}\n", String::from_utf8_lossy(&text)))
}

fn xml(rows: Vec<Row>, pretty: bool) -> Result<String> {
    #[derive(Serialize)]
    #[serde(rename = "devices")]
    struct Devices {
        device: Vec<Row>,
    }
    if pretty && rows.is_empty() {
        return Ok("<devices>\n</devices>\n\n".into());
    }
    let mut text = String::new();
    let mut serializer = quick_xml::se::Serializer::new(&mut text);
    serializer.expand_empty_elements(true).set_quote_level(quick_xml::se::QuoteLevel::Full);
    if pretty {
        serializer.indent(' ', 1);
    }
    Devices { device: rows }.serialize(serializer).map_err(|error| Error::new(Kind::Invalid, error))?;
    Ok(text + if pretty { "\n\n" } else { "" })
}

/// The property by which systemd learns that a device has this link. It splits and unquotes the value as a shell would.
pub fn udev(link: Option<PathBuf>) -> String {
    let escape = |c: char| if " '\"\\".contains(c) { format!("\\{c}") } else { c.into() };
    let line =
        |link: PathBuf| format!("SYSTEMD_ALIAS={}\n", link.to_string_lossy().chars().map(escape).collect::<String>());
    link.map(line).unwrap_or_default()
}

pub fn info(info: &Info, format: InfoFormat) -> Result<String> {
    if let InfoFormat::Json = format {
        return pretty_json(info);
    }
    let features = if info.features.is_empty() { "none".into() } else { info.features.join(", ") };
    let lines = [
        ("name", info.name.clone()),
        ("id", info.id.clone()),
        ("size", format!("{} ({} bytes)", human_size(info.size), info.size)),
        ("objects", format!("{} of {}", info.objects, human_size(info.object_size))),
        ("prefix", info.block_name_prefix.clone()),
        ("features", features),
        ("snapshots", info.snapshot_count.to_string()),
    ];
    Ok(lines.map(|(label, value)| format!("{label:11}{value}\n")).concat())
}
