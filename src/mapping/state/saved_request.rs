//! Keeps a mapping's request, with its keys, in the kernel's keyring, so that the daemon can serve the device again
//! after all its processes have died.
//!
//! Only root's user keyring outlasts a container, and root in any other container can read that too. So the request is
//! encrypted with a random secret, which is in the mapping's folder. Neither half is of use without the other.

use std::fs::{self, File};
use std::io::{Cursor, Write};
use std::os::unix::fs::OpenOptionsExt;

use linux_keyutils::{KeyError, KeyRing, KeyRingIdentifier};
use openssl::error::ErrorStack;
use openssl::rand::rand_bytes;
use openssl::symm::{Cipher, decrypt_aead, encrypt_aead};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::{MappingDir, MappingRecord, advise};
use crate::support::error::{Context, Error, Kind, Result, bail};

const SECRET_FILE: &str = "resume";
const SECRET_BYTES: usize = 32;
const FORMAT: u8 = 1;
const NONCE_BYTES: usize = 12;
const TAG_BYTES: usize = 16;
/// What is left of the largest key of the type `user`.
const REQUEST_BYTES_MAX: usize = 32767 - 1 - NONCE_BYTES - TAG_BYTES;

fn keyring_error(error: KeyError) -> Error {
    Error::new(Kind::Io, format_args!("the kernel's keyring says {error}"))
}

fn cipher_error(error: ErrorStack) -> Error {
    Error::new(Kind::Invalid, error)
}

/// Only a thread that possesses a key may read it, and neither a service nor a container starts with this keyring.
fn user_keyring() -> Result<KeyRing, KeyError> {
    KeyRing::from_special_id(KeyRingIdentifier::Thread, true)?.link_keyring_id(KeyRingIdentifier::User)?;
    KeyRing::from_special_id(KeyRingIdentifier::User, true)
}

fn seal(secret: &[u8], request: &impl Serialize) -> Result<Vec<u8>> {
    let mut buffer = Zeroizing::new(vec![0; REQUEST_BYTES_MAX]);
    let mut text = Cursor::new(&mut buffer[..]);
    serde_json::to_writer(&mut text, request).context(|| "its options and ceph.conf are longer than 32 KiB")?;
    let (text, mut nonce, mut tag) = (&text.get_ref()[..text.position() as usize], [0; NONCE_BYTES], [0; TAG_BYTES]);
    let sealed = rand_bytes(&mut nonce)
        .and_then(|()| encrypt_aead(Cipher::aes_256_gcm(), secret, Some(&nonce), &[FORMAT], text, &mut tag));
    Ok([&[FORMAT][..], &nonce, &tag, &sealed.map_err(cipher_error)?].concat())
}

fn unseal<T: DeserializeOwned>(secret: &[u8], sealed: &[u8]) -> Result<T> {
    let Some(([FORMAT, fields @ ..], text)) = sealed.split_at_checked(1 + NONCE_BYTES + TAG_BYTES) else {
        bail!(Unsupported, "it has a format that this release does not know")
    };
    let (nonce, tag) = fields.split_at(NONCE_BYTES);
    let Ok(text) = decrypt_aead(Cipher::aes_256_gcm(), secret, Some(nonce), &[FORMAT], text, tag).map(Zeroizing::new)
    else {
        bail!(Invalid, "it does not belong to this folder")
    };
    // The parser's message could quote a key.
    serde_json::from_slice(&text).or_else(|_| bail!(Unsupported, "this release cannot read it"))
}

impl MappingDir {
    fn key_name(&self) -> String {
        format!("rados-nbd:{}", self.0.file_name().unwrap_or_default().display())
    }

    fn secret(&self) -> Option<Vec<u8>> {
        fs::read(self.0.join(SECRET_FILE)).ok().filter(|secret| secret.len() == SECRET_BYTES)
    }

    fn create_secret(&self) -> Result<Vec<u8>> {
        let (mut secret, path) = (vec![0; SECRET_BYTES], self.0.join(SECRET_FILE));
        rand_bytes(&mut secret).map_err(cipher_error)?;
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&secret)).context(|| path.display()).map_err(advise)?;
        Ok(secret)
    }

    /// Saves the request, in place of any earlier one.
    pub fn save_request(&self, request: &impl Serialize) -> Result<()> {
        let save = || -> Result<()> {
            let sealed = seal(&self.secret().map_or_else(|| self.create_secret(), Ok)?, request)?;
            user_keyring().and_then(|ring| ring.add_key(&self.key_name(), &sealed)).map(drop).map_err(keyring_error)
        };
        save().context(|| "cannot save what the daemon needs to resume the mapping")
    }

    pub fn saved_request<T: DeserializeOwned>(&self) -> Result<T> {
        let load = || {
            let Some(secret) = self.secret() else { bail!(NotFound, "there is none") };
            let sealed = user_keyring().and_then(|ring| ring.search(&self.key_name())?.read_to_vec());
            unseal(&secret, &sealed.map_err(keyring_error)?)
        };
        load().context(|| format!("cannot use the saved request of {}", self.0.display()))
    }

    /// A key that stays behind is useless without the secret.
    pub fn forget_request(&self) {
        if fs::remove_file(self.0.join(SECRET_FILE)).is_ok() {
            let _ = user_keyring().and_then(|ring| ring.search(&self.key_name())?.invalidate());
        }
    }

    /// Whether the daemon may give the device a server, if it has none.
    ///
    /// That is so only after a death. A worker that was told to stop has given up its lock and its watch, so nothing
    /// would show whether another node has used the image since.
    pub fn may_resume(&self, record: &MappingRecord) -> bool {
        self.secret().is_some()
            && self.may_have_server(record)
            && self.fatal_error().is_none()
            && !self.clients().is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_opens_only_whole_and_with_its_secret() {
        let (secret, request) = ([7; SECRET_BYTES], "the key is AQBsecret".to_owned());
        let sealed = seal(&secret, &request).unwrap();
        assert_eq!(unseal::<String>(&secret, &sealed).unwrap(), request);
        assert!(!sealed.windows(6).any(|part| part == b"secret"));
        assert!(unseal::<String>(&[8; SECRET_BYTES], &sealed).is_err());
        assert!(!unseal::<u8>(&secret, &sealed).unwrap_err().to_string().contains("secret"));
        for place in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[place] ^= 1;
            assert!(
                unseal::<String>(&secret, &changed).is_err() && unseal::<String>(&secret, &sealed[..place]).is_err()
            );
        }
        assert_eq!(seal(&secret, &"x".repeat(REQUEST_BYTES_MAX - 2)).unwrap().len(), 32767);
        assert!(seal(&secret, &"x".repeat(REQUEST_BYTES_MAX)).unwrap_err().to_string().contains("32 KiB"));
    }
}
