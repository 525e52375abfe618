//! Holds the source to the layout that the manual describes.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// Each Rust file below `path`, with its lines that are no comments.
fn code_in(path: &Path) -> Vec<(PathBuf, String)> {
    if let Ok(entries) = fs::read_dir(path) {
        return entries.flat_map(|entry| code_in(&entry.unwrap().path())).collect();
    }
    if path.extension().is_none_or(|extension| extension != "rs") {
        return Vec::new();
    }
    let text = fs::read_to_string(path).unwrap();
    vec![(path.into(), text.lines().filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n"))]
}

/// The modules that the code in `folder` names after `prefix`, each with the file that does.
fn imports(folder: &str, prefix: &str) -> Vec<(PathBuf, String)> {
    let mut found = Vec::new();
    for (path, code) in code_in(&Path::new(SOURCE).join(folder)) {
        for used in code.split(prefix).skip(1) {
            let list =
                used.strip_prefix('{').map_or(vec![used], |list| list.split('}').next().unwrap().split(',').collect());
            let first = |item: &str| item.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
            found.extend(list.into_iter().map(|item| (path.clone(), first(item))));
        }
    }
    found
}

#[test]
fn a_folder_uses_only_those_below_it_in_the_manual() {
    let chart = include_str!("../docs/architecture.md").split("```text").nth(1).unwrap().split("```").next().unwrap();
    let order: Vec<_> = chart.lines().filter_map(|line| line.split_once('/')).map(|(name, _)| name).collect();
    for entry in fs::read_dir(SOURCE).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir()) {
        let folder = entry.file_name().into_string().unwrap();
        let place = order.iter().position(|name| *name == folder).unwrap_or_else(|| panic!("{folder} is not listed"));
        for (path, used) in imports(&folder, "crate::") {
            assert!(!order[..place].contains(&&*used), "{path:?} reaches up to {used}");
            let may_know_rbd = ["simulation", "stack", "store", "rbd"].contains(&&*folder);
            assert!(used != "rbd" || may_know_rbd, "{path:?} uses rbd");
        }
    }
}

#[test]
fn so_does_a_folder_of_rbd() {
    let order = ["coordinator", "jobs", "lock", "io", "journal", "format"];
    for (place, folder) in order.iter().enumerate() {
        for (path, used) in imports(&format!("rbd/{folder}"), "crate::rbd::") {
            assert!(!order[..place].contains(&&*used), "{path:?} reaches up to {used}");
        }
    }
}

#[test]
fn no_two_types_share_a_name() {
    let mut files = BTreeMap::<String, Vec<PathBuf>>::new();
    for (path, code) in code_in(Path::new(SOURCE)) {
        for line in code.lines().filter(|line| !line.starts_with(' ')) {
            let mut words =
                line.split([' ', '<', '(', ':', ';']).skip_while(|word| word.starts_with("pub") || word.ends_with(')'));
            if let (Some("struct" | "enum" | "trait" | "type"), Some(name)) = (words.next(), words.next()) {
                files.entry(name.into()).or_default().push(path.clone());
            }
        }
    }
    // A build has one of these two.
    files.get_mut("Librados").unwrap().pop();
    files.retain(|_, paths| paths.len() > 1);
    assert!(files.is_empty(), "{files:#?}");
}
