//! `nbd list-mapped`, whose output is that of rbd-nbd.

use serde::Serialize;

use crate::cli::args::device::ListFormat;
use crate::cli::args::state::StateArgs;
use crate::cli::args::store::StoreArgs;
use crate::cli::host::host;
use crate::cli::output::{columns, pretty_json, print};
use crate::mapping::Mapping;
use crate::support::error::{Error, Kind, Result};

pub fn list_mapped(store: StoreArgs, state: StateArgs, format: ListFormat, pretty: bool) -> Result<()> {
    print(&render(host(&state, store.without_key()?)?.mappings()?, format, pretty)?)
}

/// A line of `list-mapped`. Callers of rbd-nbd rely on these names, types and positions.
#[derive(Serialize)]
struct MappingRow {
    id: u32,
    pool: String,
    namespace: String,
    image: String,
    snap: String,
    device: String,
    cookie: String,
}

/// Lists only the mappings that have a server, since ceph-csi heals a volume only if it is not listed.
fn render(mappings: Vec<Mapping>, format: ListFormat, pretty: bool) -> Result<String> {
    let row = |mapping: Mapping| {
        let (id, device, spec) = (mapping.server()?, mapping.device, mapping.subject?.spec);
        let (snap, cookie) = (spec.snap_label(), device.cookie().unwrap_or_default());
        Some(MappingRow {
            id,
            pool: spec.pool,
            namespace: spec.namespace,
            image: spec.image,
            snap,
            device: device.to_string(),
            cookie,
        })
    };
    let rows: Vec<MappingRow> = mappings.into_iter().filter_map(row).collect();
    match format {
        ListFormat::Plain => Ok(table(rows)),
        ListFormat::Json if pretty => pretty_json(&rows),
        ListFormat::Json => Ok(serde_json::to_string(&rows)?),
        ListFormat::Xml => xml(rows, pretty),
    }
}

fn table(rows: Vec<MappingRow>) -> String {
    if rows.is_empty() {
        return String::new();
    }
    let mut lines = vec![["id", "pool", "namespace", "image", "snap", "device", "cookie"].map(String::from)];
    lines.extend(rows.into_iter().map(|MappingRow { id, pool, namespace, image, snap, device, cookie }| {
        [id.to_string(), pool, namespace, image, if snap.is_empty() { "-".into() } else { snap }, device, cookie]
    }));
    columns(&lines, 7)
}

fn xml(rows: Vec<MappingRow>, pretty: bool) -> Result<String> {
    #[derive(Serialize)]
    #[serde(rename = "devices")]
    struct Devices {
        device: Vec<MappingRow>,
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
