//! From the user's passphrases to the keys of an image and its ancestors, by librbd's rules.

use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::header::{LuksFormat, LuksHeader};
use super::secret::{Key, Keys, SecretBytes};
use crate::disk::Disk;
use crate::support::error::{Context, Kind, Result, bail};

/// What the user has given for one image of a chain.
#[derive(Clone, Serialize, Deserialize)]
pub struct Passphrase {
    /// Which header to expect.
    pub format: LuksFormat,
    /// The content of the file.
    pub secret: SecretBytes,
}

/// The first passphrase is the image's, the second its parent's, and so on. The last is also tried on all older
/// ancestors. The first of those that has no header is plain, and so are all beyond it.
pub async fn unlock(image: &dyn Disk, ancestors: &[Rc<dyn Disk>], passphrases: &[Passphrase]) -> Result<Keys> {
    let (given, images) = (passphrases.len(), 1 + ancestors.len());
    let Some(last) = passphrases.last().filter(|_| given <= images) else {
        bail!(Invalid, "{given} passphrases are given, but with its ancestors it has only {images} to unlock");
    };
    let mut keys: Vec<Key> = Vec::new();
    for (depth, disk) in [image].into_iter().chain(ancestors.iter().map(Rc::as_ref)).enumerate() {
        let passphrase = passphrases.get(depth).unwrap_or(last);
        // Only the key that this very passphrase has unlocked may stand in for unlocking.
        let child = keys.last().filter(|_| depth >= given || passphrases[depth - 1].secret == passphrase.secret);
        let key =
            match unlock_one(disk, passphrase, child, depth < ancestors.len()).await {
                Ok(None) if depth >= given => break,
                Ok(None) if depth == 0 => {
                    bail!(
                        Invalid,
                        "it has no LUKS header; if it had one, `cryptsetup repair` on a plain mapping may restore it"
                    )
                }
                Ok(None) => bail!(Invalid, "{} is not encrypted; give no passphrase for it", ancestor_name(depth)),
                Ok(Some(key)) => Ok(key),
                Err(error) if depth >= given && matches!(error.kind(), Kind::Denied | Kind::Invalid) => Err(error
                    .advise("repeat the encryption flags for each image of the chain, from the clone to the oldest")),
                Err(error) => Err(error),
            };
        keys.push(if depth == 0 { key } else { key.context(|| ancestor_name(depth)) }?);
    }
    let own = keys.remove(0);
    let is_shared = keys.len() == ancestors.len() && keys.iter().all(|key| key.stores_like(&own));
    Ok(Keys { own, ancestors: (!is_shared).then_some(keys) })
}

/// Returns `None` if the disk has no header. A clone that was never formatted shows its parent's header, and the
/// seconds that a key slot takes are not spent on it twice.
async fn unlock_one(
    disk: &dyn Disk,
    Passphrase { format, secret }: &Passphrase,
    child: Option<&Key>,
    has_parent: bool,
) -> Result<Option<Key>> {
    let Some(header) = LuksHeader::read(disk, has_parent).await? else { return Ok(None) };
    header.check_format(*format)?;
    match child.filter(|key| header.describes(key)) {
        Some(key) => Ok(Some(key.clone())),
        None => header.unlock(disk, secret.clone()).await.map(Some),
    }
}

fn ancestor_name(depth: usize) -> String {
    match depth {
        1 => "its parent".into(),
        2 => "its parent's parent".into(),
        _ => format!("its ancestor {depth} levels up"),
    }
}
