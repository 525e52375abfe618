//! Ceph credentials in Kubernetes Secrets. No error here quotes a value.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::manifest::{Field, Manifests};
use crate::rados::bare_key;
use crate::support::error::Result;

pub struct SecretManifest<'a>(pub Field<'a>);

impl<'a> SecretManifest<'a> {
    /// The one that the field `name` refers to.
    pub fn named_by(manifests: &'a Manifests, name: &Field, namespace: Option<&str>) -> Result<Self> {
        let wanted = name.required()?;
        match (manifests.find("Secret", wanted, namespace)?, namespace) {
            (Some(secret), _) => Ok(Self(secret)),
            (None, Some(namespace)) => {
                name.fail(format!("the files have no Secret {wanted:?} in the namespace {namespace:?}"))
            }
            (None, None) => name.fail(format!("the files have no Secret {wanted:?}")),
        }
    }

    /// An entry's text, and where it stands.
    fn entry(&self, name: &str) -> Result<Option<(String, Field<'a>)>> {
        let (plain, encoded) = (self.0.key("stringData").key(name), self.0.key("data").key(name));
        if let Some(text) = plain.text()? {
            return Ok(Some((text.into(), plain)));
        }
        let Some(text) = encoded.text()? else { return Ok(None) };
        match STANDARD.decode(text.replace(char::is_whitespace, "")).map(String::from_utf8) {
            Ok(Ok(text)) => Ok(Some((text.trim().into(), encoded))),
            _ => {
                encoded.fail("must be text in base64; a Ceph key needs encoding once more, or a place under stringData")
            }
        }
    }

    /// The user that ceph-csi would take from it.
    pub fn user(&self) -> Result<Option<String>> {
        Ok(self.entry("userID")?.or(self.entry("adminId")?).map(|(user, _)| user))
    }

    /// The key, as the in-tree plugin or ceph-csi would take it.
    pub fn key(&self) -> Result<String> {
        let mut names = [self.0.key("stringData").keys()?, self.0.key("data").keys()?].concat();
        names.dedup();
        let only = names.first().filter(|_| names.len() == 1);
        for name in ["key", "userKey"].iter().chain(only) {
            if let Some((text, field)) = self.entry(name)? {
                return bare_key(&text).map_or_else(|| field.fail("must hold one Ceph key and nothing else"), Ok);
            }
        }
        self.0.get("data.key").fail("is missing")
    }
}
