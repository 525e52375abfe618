//! The flags that open an encrypted image.

use std::path::PathBuf;

use clap::Args;

use crate::layers::crypt::{Encryption, LuksFormat, SecretBytes};
use crate::support::error::{Result, bail};

#[derive(Args)]
pub struct EncryptionArgs {
    /// Decrypt the image, which has this format [default: luks, if there is a passphrase file]
    #[arg(long, value_enum, value_name = "FORMAT")]
    encryption_format: Vec<LuksFormat>,
    /// A file that holds the passphrase. Every byte of it counts, a last newline too
    #[arg(long, value_name = "FILE")]
    encryption_passphrase_file: Vec<PathBuf>,
}

impl EncryptionArgs {
    /// Reads the passphrase file now, since a caller may delete it as soon as we return.
    pub fn resolve(self) -> Result<Option<Encryption>> {
        match (&self.encryption_format[..], &self.encryption_passphrase_file[..]) {
            ([], []) => Ok(None),
            ([_], []) => bail!(Invalid, "--encryption-format needs --encryption-passphrase-file"),
            ([] | [_], [file]) => {
                let format = self.encryption_format.first().copied().unwrap_or(LuksFormat::Luks);
                Ok(Some(Encryption::Passphrase(format, SecretBytes::from_file(file)?)))
            }
            _ => bail!(
                Unsupported,
                "a chain of clones with several keys or formats is not supported; flatten it with librbd, and give one"
            ),
        }
    }
}
