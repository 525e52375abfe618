//! What is wrong with a key or a keyring that librados has refused without a word. No message quotes a key.

use std::ffi::{CStr, c_char};
use std::fs;
use std::io::Read;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Buf;
use nix::libc::{RTLD_DEFAULT, dlsym};

use super::client::Librados;
use crate::rados::bare_key;
use crate::support::error::{Result, bail};

const AES256K: u16 = 2;

/// The type of a whole key, which is followed by its time of creation and its secret.
fn type_of(key: &str) -> Option<u16> {
    let bytes = BASE64_STANDARD.decode(key.trim()).ok()?;
    let mut fields = &bytes[..];
    let (kind, _created) = (fields.try_get_u16_le().ok()?, fields.try_get_u64_le().ok()?);
    (usize::from(fields.try_get_u16_le().ok()?) == fields.len()).then_some(kind)
}

/// Ceph's release, as the loaded library knows it. `rados_version` has given 3.0.0 for years.
fn release() -> String {
    // SAFETY: the name is that of `const char *ceph_version_to_str()`, which gives a constant.
    unsafe {
        let function: Option<extern "C" fn() -> *const c_char> =
            std::mem::transmute(dlsym(RTLD_DEFAULT, c"_Z19ceph_version_to_strv".as_ptr()));
        function.map_or("of an unknown release".into(), |version| CStr::from_ptr(version()).to_string_lossy().into())
    }
}

impl Librados {
    /// The number of the loaded library's release, such as 20, if it tells.
    pub fn major_release() -> Option<u32> {
        release().split('.').next()?.parse().ok()
    }

    /// This option came with that type, also to older releases that were given it.
    fn knows_aes256k(&self) -> bool {
        self.setting(c"mon_auth_allow_insecure_key").is_ok()
    }

    /// Which librados is loaded, and which keys it can use.
    pub fn library(&self) -> String {
        let types = if self.knows_aes256k() { "aes and aes256k" } else { "aes, but not aes256k" };
        format!("librados {}, which knows keys of the type {types}", release())
    }
}

fn check_type(cluster: &Librados, kind: Option<u16>, subject: &str) -> Result<()> {
    if kind == Some(AES256K) && !cluster.knows_aes256k() {
        bail!(
            Unsupported,
            "{subject} has the type aes256k, and nbd has loaded {}; install the librados of the cluster's release, or \
             use a key that was made with `--key-type aes`, in a keyring of its own, after \
             `ceph mon set auth_allowed_ciphers aes,aes256k`",
            cluster.library()
        );
    }
    Ok(())
}

pub fn check_key(cluster: &Librados, key: &str) -> Result<()> {
    match type_of(key) {
        None => bail!(Invalid, "that is not a whole Ceph key; check the key's form against `ceph auth get-key`"),
        kind => check_type(cluster, kind, "the key"),
    }
}

/// librados reads the first of these files that exists, and refuses all of it for one key that it cannot read.
pub fn check_keyrings(cluster: &Librados, paths: &str) -> Result<()> {
    let Some((path, text)) = paths.split(',').find_map(|path| Some((path, fs::read_to_string(path).ok()?))) else {
        return Ok(());
    };
    for (_, value) in text.lines().filter_map(|line| line.split_once('=')).filter(|(name, _)| name.trim() == "key") {
        check_type(cluster, type_of(value), &format!("a key in {path}"))?;
    }
    check_keyring_form(path, &text)
}

/// Such a file makes librados 16 abort.
pub fn has_byte_order_mark(file: &Path) -> bool {
    let mut start = [0; 3];
    // Reading a pipe would take its data.
    file.is_file()
        && fs::File::open(file).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == "\u{feff}".as_bytes()
}

/// Refuses what editors and `ceph auth get-key` make, and Ceph does not take for a keyring.
pub fn check_keyring_form(path: &str, text: &str) -> Result<()> {
    let fault = match () {
        () if bare_key(text).is_some() => "it holds only a key, so give it with --keyfile",
        () if text.starts_with('\u{feff}') => "save it without a byte order mark",
        () if !text.is_empty() && !text.ends_with('\n') => "its last line must end in a newline",
        () => return Ok(()),
    };
    bail!(Invalid, "Ceph cannot parse the keyring {path}; {fault}")
}
