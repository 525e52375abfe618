//! Image names and sizes as users type them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::support::error::{Error, Result, bail};

/// `[pool/[namespace/]]image[@snap]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spec {
    /// Empty until [`Spec::in_pool`] fills in the default.
    pub pool: String,
    /// Empty for the default namespace.
    pub namespace: String,
    /// The image's name.
    pub image: String,
    /// Empty for the image itself.
    pub snap: String,
    /// A snapshot by its id, in place of its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snap_id: Option<u64>,
}

impl Spec {
    /// An image, as opposed to a snapshot.
    pub fn of_image(pool: &str, namespace: &str, image: &str) -> Self {
        Self { pool: pool.into(), namespace: namespace.into(), image: image.into(), snap: String::new(), snap_id: None }
    }

    /// Whether it names a snapshot.
    pub fn is_snapshot(&self) -> bool {
        !self.snap.is_empty() || self.snap_id.is_some()
    }

    /// The snapshot's name, or `@` and its id as rbd-nbd shows that, or nothing.
    pub fn snap_label(&self) -> String {
        self.snap_id.map_or_else(|| self.snap.clone(), |id| format!("@{id}"))
    }

    /// This spec, for the snapshot with this id if there is one.
    pub fn with_snap_id(self, snap_id: Option<u64>) -> Result<Self> {
        if self.is_snapshot() && snap_id.is_some() {
            bail!(Invalid, "give either @{} or --snap-id, not both", self.snap);
        }
        Ok(Self { snap_id, ..self })
    }

    /// This spec, with the pool from `default` if it names none.
    pub fn in_pool(mut self, default: impl FnOnce() -> Result<String>) -> Result<Self> {
        if self.pool.is_empty() {
            self.pool = default()?;
        }
        Ok(self)
    }
}

impl FromStr for Spec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (path, snap) = text.split_once('@').map_or((text, None), |(path, snap)| (path, Some(snap)));
        let (pool, namespace, image) = match path.split('/').collect::<Vec<_>>()[..] {
            [image] => (None, "", image),
            [pool, image] => (Some(pool), "", image),
            [pool, namespace, image] => (Some(pool), namespace, image),
            _ => bail!(Invalid, "too many slashes for [pool/[namespace/]]image[@snap]"),
        };
        for (part, name) in [("pool", pool), ("image", Some(image)), ("snapshot", snap)] {
            if name == Some("") {
                bail!(Invalid, "the {part} name is empty; expected [pool/[namespace/]]image[@snap]");
            }
        }
        if snap.is_some_and(|snap| snap.contains(['@', '/'])) {
            bail!(Invalid, "a snapshot name cannot contain '@' or '/'");
        }
        if text.contains(char::is_control) {
            bail!(Invalid, "the name {text:?} contains a control character");
        }
        Ok(Self {
            pool: pool.unwrap_or_default().into(),
            namespace: namespace.into(),
            image: image.into(),
            snap: snap.unwrap_or_default().into(),
            snap_id: None,
        })
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for part in [&self.pool, &self.namespace].into_iter().filter(|part| !part.is_empty()) {
            write!(out, "{part}/")?;
        }
        write!(out, "{}{}{}", self.image, if self.is_snapshot() { "@" } else { "" }, self.snap_label())
    }
}

/// Parses `10G`, `10Gi`, `10GiB`, `1.5T` or `512B`. As in Ceph, every unit is a power of 1024.
/// A bare number counts units of `bare` bytes.
pub fn parse_size(text: &str, bare: u64) -> Result<u64> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start().to_ascii_lowercase();
    let scale = match unit.as_bytes() {
        [] => Some(bare),
        b"b" => Some(1),
        [letter] | [letter, b'b' | b'i'] | [letter, b'i', b'b'] => {
            b"kmgtpe".iter().position(|known| known == letter).map(|power| 1 << (10 * (power + 1)))
        }
        _ => None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let (Some(scale), Ok(digits)) = (scale, format!("{whole}{fraction}").parse::<u128>()) else {
        bail!(Invalid, "{text:?} is not a size such as 512M, 10G or 1.5T");
    };
    let bytes = digits.checked_mul(scale.into()).zip(10u128.checked_pow(fraction.len() as u32));
    match bytes.and_then(|(scaled, divisor)| u64::try_from(scaled.div_ceil(divisor)).ok()) {
        Some(bytes) => Ok(bytes),
        None => bail!(Invalid, "{text:?} is too large"),
    }
}

/// A byte count for people to read, such as `1.5 GiB`.
pub fn human_size(bytes: u64) -> String {
    humansize::format_size(bytes, humansize::BINARY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_print_as_typed() {
        for text in ["disk", "pool/disk", "pool/space/disk", "pool/disk@monday", "my pool/a \"disk\"@é"] {
            assert_eq!(text.parse::<Spec>().unwrap().to_string(), text);
        }
        let spec: Spec = "pool/space/disk@monday".parse().unwrap();
        assert_eq!([&*spec.pool, &spec.namespace, &spec.image, &spec.snap], ["pool", "space", "disk", "monday"]);
    }

    #[test]
    fn bad_specs_say_why() {
        for (text, why) in [
            ("", "image name is empty"),
            ("pool/", "image name is empty"),
            ("/disk", "pool name is empty"),
            ("disk@", "snapshot name is empty"),
            ("a/b/c/d", "too many slashes"),
            ("disk@a@b", "cannot contain"),
            ("disk\r", "control character"),
        ] {
            assert!(text.parse::<Spec>().unwrap_err().to_string().contains(why), "{text:?}");
        }
    }

    #[test]
    fn sizes_are_binary() {
        for text in ["10G", "10g", "10Gi", "10GiB", "10GB", " 10 G\r\n", "10240", "10737418240B"] {
            assert_eq!(parse_size(text, 1 << 20).unwrap(), 10 << 30, "{text:?}");
        }
        assert_eq!(parse_size("1.5T", 1).unwrap(), 3 << 39);
        for text in ["", "G", "-1G", "1X", "1.2.3G", "16E", "1,5G", "1Gii"] {
            assert!(parse_size(text, 1).is_err(), "{text:?}");
        }
    }
}
