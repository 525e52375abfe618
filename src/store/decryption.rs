//! Unlocks an image's keys before it is opened, since a recovery or a peer's job may copy up from a parent at once.

use std::rc::Rc;

use crate::layers::crypt::{CipherChain, Encryption, Keys, unlock};
use crate::rados::Librados;
use crate::rbd::Image;
use crate::support::error::{Context, Result};

/// What decrypts an image.
pub struct Decryption {
    /// For the next server, which then needs no passphrase.
    pub keys: Keys,
    /// For the layer above the cache. The image has them too.
    pub ciphers: CipherChain,
}

impl Decryption {
    /// `peek` gives the image with no watch and no lock. It is called only if the headers are needed.
    pub(super) async fn prepare(
        encryption: Option<Encryption>,
        peek: impl AsyncFnOnce() -> Result<Rc<Image>>,
    ) -> Result<Option<Self>> {
        let keys = match encryption {
            None => return Ok(None),
            Some(Encryption::Key(own)) => Keys { own, ancestors: None },
            Some(Encryption::Chain(own, ancestors)) => Keys { own, ancestors: Some(ancestors) },
            Some(Encryption::Passphrases(passphrases)) => {
                let image = peek().await?;
                unlock(&*image, &image.ancestors(), &passphrases).await.context(|| "cannot decrypt it")?
            }
        };
        Ok(Some(Self { ciphers: CipherChain::start(&keys, Librados::major_release())?, keys }))
    }
}
