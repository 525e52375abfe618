//! The flags that open an encrypted image.

use std::path::PathBuf;

use clap::Args;

use crate::layers::crypt::{Encryption, LuksFormat, Passphrase, SecretBytes};
use crate::support::error::{Result, bail};
use crate::support::limits::PASSPHRASE_BYTES_MAX;
use crate::support::spec::human_size;

#[derive(Args)]
pub struct EncryptionArgs {
    /// The format to expect, once for each passphrase file [default: luks]
    #[arg(long, value_enum, value_name = "FORMAT")]
    encryption_format: Vec<LuksFormat>,
    /// Decrypt the image with the passphrase in this file. Every byte of it counts, a last newline too. Repeat it for a
    /// clone's parent, its parent's parent, and so on
    #[arg(long, value_name = "FILE")]
    encryption_passphrase_file: Vec<PathBuf>,
}

impl EncryptionArgs {
    /// Reads the passphrase files now, since a caller may delete them as soon as we return.
    pub fn resolve(self) -> Result<Option<Encryption>> {
        let Self { encryption_format: mut formats, encryption_passphrase_file: files } = self;
        match (formats.len(), files.len()) {
            (0, 0) => return Ok(None),
            (_, 0) => bail!(Invalid, "--encryption-format needs --encryption-passphrase-file"),
            (0, count) => formats = vec![LuksFormat::Luks; count],
            (given, count) if given != count => {
                bail!(
                    Invalid,
                    "give --encryption-format for each of the passphrase files or for none, not for {given} of {count}"
                )
            }
            _ => {}
        }
        let read = |(format, file): (_, PathBuf)| Ok(Passphrase { format, secret: SecretBytes::from_file(&file)? });
        let passphrases = formats.into_iter().zip(files).map(read).collect::<Result<Vec<_>>>()?;
        if passphrases.iter().map(|passphrase| passphrase.secret.length()).sum::<usize>() > PASSPHRASE_BYTES_MAX {
            bail!(Invalid, "together the passphrase files are longer than {}", human_size(PASSPHRASE_BYTES_MAX as u64));
        }
        Ok(Some(Encryption::Passphrases(passphrases)))
    }
}
