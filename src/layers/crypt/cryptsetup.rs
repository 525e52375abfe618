//! Runs `cryptsetup` on a copy of a header. It is a separate process, so the memory that Argon2 takes, up to a
//! gibibyte, and its copies of the passphrase are freed when it ends.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::thread;

use zeroize::Zeroizing;

use super::secret::SecretBytes;
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::system::tool::search_path;

/// The largest LUKS2 metadata, once it is indented.
const METADATA_BYTES_MAX: usize = 8 << 20;
const KEY_DUMP_BYTES_MAX: usize = 16 << 10;
const WRONG_PASSPHRASE: i32 = 2;

/// The key from a key slot, and how the data is encrypted with it.
pub struct VolumeKey {
    /// Such as `aes-xts-plain64`.
    pub cipher: String,
    /// Where the data begins, in bytes.
    pub offset: u64,
    pub key: SecretBytes,
}

/// Runs `cryptsetup luksDump`. Returns `None` if `input` is the wrong passphrase.
/// `header` must stay open across `exec`.
fn dump(header: &File, flags: &[&str], input: &[u8], output_max: usize) -> Result<Option<SecretBytes>> {
    let path = format!("/proc/self/fd/{}", header.as_raw_fd());
    let mut command = Command::new("cryptsetup");
    command.args(["luksDump", "--batch-mode"]).args(flags).arg(&path).env("PATH", search_path()).env("LC_ALL", "C");
    command.env_remove("CEPH_ARGS");
    let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let Some(mut child) = spawned.unless(Kind::NotFound).context(|| "cannot run cryptsetup")? else {
        bail!(NotFound, "encryption needs the program cryptsetup, 2.4 or later; install cryptsetup-bin or cryptsetup")
    };
    let (mut stdin, stdout) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
    let (output, ended) = thread::scope(|scope| {
        // A failed write means that cryptsetup has stopped reading, and its exit status says why.
        scope.spawn(move || drop(stdin.write_all(input)));
        let output = scope.spawn(|| SecretBytes::read(stdout, output_max));
        let ended = child.wait_with_output();
        (output.join().expect("a panic ends the process"), ended)
    });
    let ended = ended?;
    let stderr_text = String::from_utf8_lossy(&ended.stderr).replace(&path, "the image").replace('\n', " ");
    match ended.status.code() {
        Some(0) => Ok(Some(output?)),
        Some(WRONG_PASSPHRASE) => Ok(None),
        Some(1 | 4) => {
            bail!(Invalid, "the LUKS header is damaged or cannot be used; cryptsetup says: {}", stderr_text.trim())
        }
        _ => bail!(Unsupported, "cryptsetup has failed ({}): {}", ended.status, stderr_text.trim()),
    }
}

/// The JSON of a LUKS2 header.
pub fn metadata(header: &File) -> Result<Vec<u8>> {
    match dump(header, &["--dump-json-metadata"], &[], METADATA_BYTES_MAX)? {
        Some(json) => Ok(json.0.to_vec()),
        None => bail!(Denied, "cryptsetup may not read the header"),
    }
}

/// Tries the passphrase on every key slot, and returns `None` if it opens none.
pub fn open(header: &File, passphrase: &[u8]) -> Result<Option<VolumeKey>> {
    // The flag's newer name is unknown before 2.5.
    let Some(text) = dump(header, &["--dump-master-key", "--key-file=-"], passphrase, KEY_DUMP_BYTES_MAX)? else {
        return Ok(None);
    };
    match str::from_utf8(&text.0).ok().and_then(parse) {
        None => bail!(Unsupported, "this version of cryptsetup answers in a form that nbd does not know"),
        opened => Ok(opened),
    }
}

fn parse(text: &str) -> Option<VolumeKey> {
    let field = |name: &str| Some(text.lines().find_map(|line| line.strip_prefix(name))?.trim());
    let digits = text.split_once("MK dump:")?.1.split_whitespace();
    let mut key = Zeroizing::new(Vec::with_capacity(digits.clone().count()));
    for pair in digits {
        key.push(u8::from_str_radix(pair, 16).ok()?);
    }
    let cipher = format!("{}-{}", field("Cipher name:")?, field("Cipher mode:")?);
    let offset = field("Payload offset:")?.parse::<u64>().ok()?.checked_mul(512)?;
    (field("MK bits:")?.parse() == Ok(key.len() * 8)).then_some(VolumeKey { cipher, offset, key: SecretBytes(key) })
}
