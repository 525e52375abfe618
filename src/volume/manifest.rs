//! Kubernetes manifests, read field by field so that an error can name the file and the field.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::limits::MANIFEST_BYTES_MAX;
use crate::support::system::{read_input, redact_words};

/// The objects in some files. They may hold keys, so this has no `Debug`.
pub struct Manifests {
    objects: Vec<ManifestObject>,
    files: Vec<String>,
}

struct ManifestObject {
    file: String,
    value: Value,
}

/// A place in an object, which may have nothing in it.
#[derive(Clone)]
pub(super) struct Field<'a> {
    object: &'a ManifestObject,
    path: String,
    value: &'a Value,
}

impl Manifests {
    /// Reads YAML or JSON files, each with any number of documents and lists. `-` is standard input.
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let mut manifests = Self { objects: Vec::new(), files: Vec::new() };
        for path in paths {
            let file = if path == Path::new("-") { "standard input".into() } else { path.display().to_string() };
            for document in documents(path).context(|| &file)? {
                manifests.add(&file, document)?;
            }
            manifests.files.push(file);
        }
        Ok(manifests)
    }

    fn add(&mut self, file: &str, mut value: Value) -> Result<()> {
        match value["kind"].as_str() {
            _ if value.is_null() => {}
            Some(kind) if kind.ends_with("List") => {
                // The API server leaves out the kind of each item in a list such as a SecretList.
                let kind = kind.trim_end_matches("List").to_owned();
                for mut item in value["items"].as_array_mut().map(std::mem::take).unwrap_or_default() {
                    if let Some(item) = item.as_object_mut().filter(|_| !kind.is_empty()) {
                        item.entry("kind").or_insert(kind.clone().into());
                    }
                    self.add(file, item)?;
                }
            }
            Some(_) if self.objects.iter().any(|known| known.value == value) => {}
            Some(_) => self.objects.push(ManifestObject { file: file.into(), value }),
            None => bail!(Invalid, "{file}: kind: a document has none, so it is no Kubernetes object"),
        }
        Ok(())
    }

    /// All objects of a kind.
    pub(super) fn all(&self, kind: &str) -> Vec<Field<'_>> {
        let objects = self.objects.iter().filter(|object| object.value["kind"] == kind);
        objects.map(|object| Field { object, path: String::new(), value: &object.value }).collect()
    }

    /// The object of this kind and name. One that names no namespace is taken to be in any.
    pub(super) fn find(&self, kind: &str, name: &str, namespace: Option<&str>) -> Result<Option<Field<'_>>> {
        let mut found = self.all(kind);
        found.retain(|object| {
            let (its_name, its_namespace) = (&object.value["metadata"]["name"], &object.value["metadata"]["namespace"]);
            its_name == name && its_namespace.as_str().zip(namespace).is_none_or(|(its, wanted)| its == wanted)
        });
        match &found[..] {
            [first, second, ..] => {
                second.get("metadata.name").fail(format!("{} has another of that name", first.object.file))
            }
            _ => Ok(found.pop()),
        }
    }

    /// The error for files that lack a kind of object.
    pub(super) fn lacking(&self, kind: &str) -> Error {
        let files = self.files.join(", ");
        Error::new(Kind::NotFound, format_args!("there is no object with `kind: {kind}` in {files}"))
    }
}

fn documents(path: &Path) -> Result<Vec<Value>> {
    let text = read_input(path, MANIFEST_BYTES_MAX)?;
    // A snippet of the text could show a key. kubectl does not insist on indentation inside brackets.
    let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true, strict_indentation: false };
    serde_saphyr::from_str_multiple_with_options(&text, options)
        .map_err(|error| Error::new(Kind::Invalid, redact_words(&error.to_string())))
}

impl<'a> Field<'a> {
    /// The field below this one at a path such as `spec.resources`.
    pub fn get(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |field, key| field.key(key))
    }

    /// The entry with this key, which may have dots in it.
    pub fn key(&self, key: &str) -> Self {
        let path = if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) };
        Self { object: self.object, path, value: &self.value[key] }
    }

    /// The entry with this key in any letter case.
    pub fn key_in_any_case(&self, key: &str) -> Result<Self> {
        match &self.keys()?.into_iter().filter(|other| other.eq_ignore_ascii_case(key)).collect::<Vec<_>>()[..] {
            [] => Ok(self.key(key)),
            [spelled] => Ok(self.key(spelled)),
            [first, second, ..] => self.key(second).fail(format!("is given as {first} too")),
        }
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null() && self.value.as_object().is_none_or(|entries| !entries.is_empty())
    }

    pub fn is_true(&self) -> Result<bool> {
        match self.value {
            Value::Bool(truth) => Ok(*truth),
            _ => match self.text()?.map(str::to_ascii_lowercase).as_deref() {
                None | Some("false" | "no") => Ok(false),
                Some("true" | "yes") => Ok(true),
                Some(_) => self.fail("must be true or false"),
            },
        }
    }

    /// Its text without space around it, unless that is empty.
    pub fn text(&self) -> Result<Option<&'a str>> {
        match self.value {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.trim()).filter(|text| !text.is_empty())),
            Value::Array(_) | Value::Object(_) => self.fail("must be a string"),
            _ => self.fail("must be a string; put it in quotes"),
        }
    }

    pub fn required(&self) -> Result<&'a str> {
        self.text()?.map_or_else(|| self.fail("is missing"), Ok)
    }

    /// Its text, where people also write a bare number.
    pub fn number(&self) -> Result<Option<String>> {
        self.value.as_number().map_or_else(|| Ok(self.text()?.map(Into::into)), |number| Ok(Some(number.to_string())))
    }

    pub fn texts(&self) -> Result<Vec<&'a str>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Array(items) => {
                let item =
                    |(index, value)| Self { object: self.object, path: format!("{}[{index}]", self.path), value };
                items.iter().enumerate().map(|entry| item(entry).required()).collect()
            }
            _ => self.fail("must be a list"),
        }
    }

    pub fn keys(&self) -> Result<Vec<&'a str>> {
        match self.value {
            Value::Null => Ok(Vec::new()),
            Value::Object(entries) => Ok(entries.keys().map(|key| &**key).collect()),
            _ => self.fail("must be a map of names and values"),
        }
    }

    /// Refuses other keys than these, since a misspelt one would silently change the result.
    pub fn allow_only(&self, known: &[&str], same: fn(&str, &str) -> bool) -> Result<()> {
        match self.keys()?.into_iter().find(|key| !known.iter().any(|known| same(known, key))) {
            Some(key) => self.key(key).fail(format!("is not one of {}", known.join(", "))),
            None => Ok(()),
        }
    }

    /// An error about this field.
    pub fn fail<T>(&self, problem: impl Display) -> Result<T> {
        let ManifestObject { file, value } = self.object;
        let (kind, name) = (value["kind"].as_str().unwrap_or_default(), value["metadata"]["name"].as_str());
        bail!(Invalid, "{file}: {kind} {:?}: {}: {problem}", name.unwrap_or_default(), self.path)
    }
}
