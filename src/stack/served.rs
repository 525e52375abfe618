//! An image as one export of `nbd serve`.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::warn;

use super::{Config, Stack, budget};
use crate::layers::cache::Slots;
use crate::layers::crypt::Encryption;
use crate::layers::stats::{Exports, StatsSocket};
use crate::nbd::server::{Address, ServedDisk, Stop};
use crate::store::{self, Access, Lookup, StoreClient};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;

const STORE_AGAIN_AFTER: Duration = Duration::from_secs(1);

/// What all exports of a server have in common.
pub struct ExportOptions {
    /// How to open them. Its `spec` is replaced for each.
    pub config: Config,
    /// How to decrypt them.
    pub encryption: Option<Encryption>,
    /// The snapshot from which their changes are counted.
    pub since: Option<String>,
    /// Where `nbd stats` finds them.
    pub stats_folder: Exports,
}

impl ExportOptions {
    /// Opens an image with all its layers.
    pub async fn open(
        &self,
        client: impl Future<Output = Result<StoreClient>>,
        spec: &Spec,
        lookup: Lookup,
    ) -> Result<Stack> {
        let config = Config { spec: spec.clone(), ..self.config.clone() };
        let access = Access { lookup, ..config.access() };
        let (opened, decryption) = store::open_with(client, spec, access, self.encryption.clone()).await?;
        let stack = Stack::over(opened, &config, config.exclusive, |tuning| Slots::anonymous(tuning.bytes)).await?;
        Ok(stack.with_decryption(decryption).complete())
    }

    /// Prepares a snapshot's changes, if they are wanted, and gives the name of their bitmap.
    pub async fn bitmap(&self, stack: &Stack, spec: &Spec) -> Result<Option<String>> {
        let Some(since) = self.since.as_ref().filter(|_| spec.is_snapshot()) else { return Ok(None) };
        let compared = async {
            let Some(header) = &stack.header else { bail!(Unsupported, "the directory store has no snapshots") };
            stack.image.compare_with(header, header.named_snapshot_id(since).await?, stack.identity.snapshot).await
        };
        compared.await.context(|| format!("cannot tell the changes of {spec} since {since:?}"))?;
        Ok(Some(since.clone()))
    }

    /// Makes it ready for the clients of `address` until `stop`. `nbd stats` shows it while the socket is kept.
    pub fn publish(
        &self,
        stack: &Stack,
        spec: &Spec,
        bitmap: Option<String>,
        address: &Address,
        stop: &Stop,
    ) -> (ServedDisk, Option<StatsSocket>) {
        let registered = self.stats_folder.register(stack.sampler(spec, Some(address.to_string())));
        let stats_socket = registered.inspect_err(|error| warn!("`nbd stats` will not show this export: {error}")).ok();
        let remove_limits = stack.qos_remover();
        spawn_local(stop.clone().wait().map(|()| remove_limits()));
        let mut served = ServedDisk::new(spec.to_string(), stack.top.clone(), budget(&stack.cache));
        served.bitmap = bitmap;
        (served, stats_socket)
    }
}

impl Stack {
    /// Stores what has been answered, however often that fails. Its clients have left, and nobody could send it again.
    /// So only a fence or `stop` gives it up.
    pub async fn store_until(&self, stop: &Stop) {
        let stored = async {
            while self.cache.store_answered().await.is_err_and(|error| error.kind() != Kind::Fenced) {
                sleep(STORE_AGAIN_AFTER).await;
            }
        };
        tokio::select! {
            biased;
            () = stop.clone().wait() => {}
            () = stored => {}
        }
    }
}
