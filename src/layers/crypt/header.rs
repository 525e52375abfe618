//! Reads an image's LUKS header, and unlocks its key with a passphrase.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;
use twox_hash::XxHash3_64;
use zeroize::Zeroizing;

use super::cryptsetup;
use super::magic::HeaderFront;
use super::secret::{Key, SecretBytes};
use crate::disk::{Disk, split};
use crate::support::error::{Context, Result, bail};
use crate::support::limits::MIB;
use crate::support::system::off_loop;

/// This is enough for all of a LUKS1 header, and both copies of the largest LUKS2 metadata.
const METADATA_AREA_BYTES: u64 = 8 * MIB;
const HEADER_BYTES_MAX: u64 = 136 * MIB;
/// Where LUKS1 has the digest of its key, and that digest's salt.
const LUKS1_DIGEST: Range<usize> = 112..164;

/// Which header the user expects.
#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum LuksFormat {
    /// Either
    Luks,
    /// LUKS1
    Luks1,
    /// LUKS2
    Luks2,
}

/// What we need of LUKS2's metadata.
#[derive(Deserialize)]
struct Luks2Metadata {
    keyslots: BTreeMap<String, KeySlot>,
    segments: BTreeMap<String, Segment>,
    digests: BTreeMap<String, Digest>,
    config: Value,
}

#[derive(Deserialize)]
struct KeySlot {
    area: Area,
}

#[derive(Deserialize)]
struct Area {
    offset: String,
    size: String,
}

#[derive(Deserialize)]
struct Digest {
    segments: Vec<String>,
    digest: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Segment {
    r#type: String,
    size: String,
    iv_tweak: String,
    sector_size: u64,
    integrity: Option<Value>,
}

/// A header that has been read, and not yet unlocked.
pub struct LuksHeader {
    /// cryptsetup may repair what it reads, so it gets a copy.
    copy: Arc<File>,
    format: LuksFormat,
    sector_bytes: u64,
    first_iv: u64,
    key_slots_end: u64,
    fingerprint: String,
}

fn number(text: &str) -> Result<u64> {
    text.parse().or_else(|_| bail!(Invalid, "the LUKS header is damaged: {text:?} is not a number"))
}

async fn copy(disk: &dyn Disk, range: Range<u64>, file: &File) -> Result<()> {
    for (_, part) in split(&(range.start..range.end.min(disk.geometry().size).max(range.start)), MIB) {
        file.write_all_at(&disk.read(part.clone()).await?, part.start)?;
    }
    Ok(())
}

impl LuksHeader {
    /// Returns `None` if the disk does not begin with a header.
    pub async fn read(disk: &dyn Disk, has_parent: bool) -> Result<Option<Self>> {
        let Some(front) = HeaderFront::read(disk).await? else { return Ok(None) };
        if front.is_clone && !has_parent {
            bail!(
                Unsupported,
                "it has the header of an encrypted clone, and no parent: it was flattened or copied without its \
                 passphrases, or it is a snapshot from before a flatten"
            );
        }
        let (file, mut start) = (File::from(memfd_create("luks-header", MFdFlags::empty())?), [0; 512]);
        file.set_len(disk.geometry().size.max(start.len() as u64))?;
        copy(disk, 0..METADATA_AREA_BYTES, &file).await?;
        for write in front.restoring_writes(disk).await? {
            file.write_all_at(&write.data, write.offset)?;
        }
        file.read_exact_at(&mut start, 0)?;
        let fingerprint = |digest: &[u8]| format!("{:016x}", XxHash3_64::oneshot(digest));
        let luks1 = Self {
            copy: file.into(),
            format: LuksFormat::Luks1,
            sector_bytes: 512,
            first_iv: 0,
            key_slots_end: 0,
            fingerprint: fingerprint(&start[LUKS1_DIGEST]),
        };
        if front.is_luks1 {
            return Ok(Some(luks1));
        }
        let copy = luks1.copy.clone();
        let json = off_loop(move || cryptsetup::metadata(&copy)).await?;
        let Luks2Metadata { keyslots, segments, digests, config } =
            serde_json::from_slice(&json).context(|| "cannot read the LUKS2 metadata")?;
        let (Some((id, segment)), 1, None) = (segments.first_key_value(), segments.len(), config.get("requirements"))
        else {
            bail!(Unsupported, "it is being re-encrypted, or needs a LUKS2 feature that nbd lacks");
        };
        if segment.r#type != "crypt" || segment.integrity.is_some() || segment.size != "dynamic" {
            bail!(Unsupported, "LUKS2 with integrity protection, hardware encryption or a fixed size is not supported");
        }
        let Some(digest) = digests.values().find(|digest| digest.segments.contains(id)) else {
            bail!(Invalid, "the LUKS header is damaged: it has no digest of its key");
        };
        let mut key_slots_end = 0;
        for KeySlot { area } in keyslots.values() {
            key_slots_end = number(&area.offset)?.saturating_add(number(&area.size)?).max(key_slots_end);
        }
        Ok(Some(Self {
            format: LuksFormat::Luks2,
            sector_bytes: segment.sector_size,
            first_iv: number(&segment.iv_tweak)?,
            key_slots_end,
            fingerprint: fingerprint(digest.digest.as_bytes()),
            ..luks1
        }))
    }

    /// Refuses a header that is not the one that the user expects.
    pub fn check_format(&self, expected: LuksFormat) -> Result<()> {
        match (expected, self.format) {
            (LuksFormat::Luks1, LuksFormat::Luks2) => bail!(Invalid, "it is LUKS2; give --encryption-format luks2"),
            (LuksFormat::Luks2, LuksFormat::Luks1) => bail!(Invalid, "it is LUKS1; give --encryption-format luks1"),
            _ => Ok(()),
        }
    }

    /// Whether `key` has come from this header, or from one that differs only in its key slots.
    pub fn describes(&self, key: &Key) -> bool {
        self.fingerprint == key.fingerprint
    }

    /// Opens any key slot. `disk` is the one that the header was read from.
    pub async fn unlock(self, disk: &dyn Disk, passphrase: SecretBytes) -> Result<Key> {
        copy(disk, METADATA_AREA_BYTES..self.key_slots_end.min(HEADER_BYTES_MAX), &self.copy).await?;
        let Self { copy, sector_bytes, first_iv, fingerprint, .. } = self;
        let _turn = DERIVATIONS.acquire().await;
        let cryptsetup::VolumeKey { cipher, offset, key } = off_loop(move || open(&copy, &passphrase.0)).await?;
        if cipher != "aes-xts-plain64" || ![32, 64].contains(&key.0.len()) {
            bail!(
                Unsupported,
                "it uses {cipher} with {} key bits; only aes-xts-plain64 with 256 or 512 works",
                key.0.len() * 8
            );
        }
        // An offset of zero belongs to a header that is kept apart from its data, and the data would overwrite it.
        if offset == 0 || offset > disk.geometry().size || ![512, 1024, 2048, 4096].contains(&sector_bytes) {
            bail!(Invalid, "it holds a LUKS header and no data; the data would begin at byte {offset}");
        }
        Ok(Key { bytes: key, offset, sector_bytes, first_iv, fingerprint })
    }
}

/// Each can take a gibibyte, and the clients of a pool can ask for many images at once.
static DERIVATIONS: Semaphore = Semaphore::const_new(1);

fn open(header: &File, passphrase: &[u8]) -> Result<cryptsetup::VolumeKey> {
    if let Some(opened) = cryptsetup::open(header, passphrase)? {
        return Ok(opened);
    }
    let (other, advice) = match passphrase.strip_suffix(b"\n") {
        Some(line) => (line.strip_suffix(b"\r").unwrap_or(line).to_vec(), "without its last newline; remove that"),
        None => ([passphrase, b"\n"].concat(), "with a newline at its end; add one"),
    };
    if let Ok(Some(_)) = cryptsetup::open(header, &Zeroizing::new(other)) {
        bail!(Denied, "every byte of the passphrase file counts, and this one is right only {advice}");
    }
    bail!(Denied, "the passphrase is wrong: it opens no key slot; every byte of its file counts, also spaces and CRLF");
}
