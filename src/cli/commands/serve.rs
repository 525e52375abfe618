//! `nbd serve`.

use std::net::ToSocketAddrs;
use std::sync::Arc;

use futures_util::FutureExt;

use crate::cli::args::export::ServeArgs;
use crate::layers::cache::Slots;
use crate::layers::crypt::Encryption;
use crate::layers::stats::Exports;
use crate::nbd::server::{Address, Listener, Stop};
use crate::stack::{Config, Stack, budget, event_loop};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::log;

pub fn serve(store: Store, args: ServeArgs) -> Result<()> {
    let address = match args.socket {
        Some(path) => Address::Unix(path),
        None => tcp_address(&args.listen.unwrap_or_default(), args.allow_remote)?,
    };
    let encryption = args.encryption.resolve()?;
    let (config, log) = args.export.resolve(store, log::Destination::Stderr)?;
    let (_log, exports) = (log::start(&log, &config.spec)?, args.state.exports()?);
    // Log rotation sends SIGHUP, which would end the process and lose its dirty data. There is nothing to reopen, since
    // the log file is opened for each line.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::default())?;
    event_loop(run(&config, encryption, &address, &exports))
}

async fn run(config: &Config, encryption: Option<Encryption>, address: &Address, exports: &Exports) -> Result<()> {
    let stack =
        Stack::open(config, config.access(), encryption, |tuning| Slots::anonymous(tuning.bytes)).await?.complete();
    let mut stats_socket = None;
    let served = async {
        let stop = Stop::on_signal()?;
        let listener = Listener::bind(address).await?;
        let registered = exports.register(stack.sampler(&config.spec, Some(listener.address()?.to_string())));
        stats_socket =
            registered.inspect_err(|error| tracing::warn!("`nbd stats` will not show this export: {error}")).ok();
        tracing::info!("listening on {}", listener.address()?);
        let remove_limits = stack.qos_remover();
        tokio::task::spawn_local(stop.clone().wait().map(|()| remove_limits()));
        listener.serve(config.spec.to_string(), stack.top.clone(), budget(&stack.cache), stop).await;
        Ok(())
    };
    let served = served.await;
    stack.close().await.and(served)
}

fn tcp_address(text: &str, allow_remote: bool) -> Result<Address> {
    let mut found =
        text.to_socket_addrs().context(|| format!("{text:?} is not a HOST:PORT such as 127.0.0.1:10809"))?;
    let Some(address) = found.next() else { bail!(NotFound, "{text:?} has no address") };
    if !allow_remote && !address.ip().to_canonical().is_loopback() {
        bail!(
            Denied,
            "{address} is not a loopback address, and NBD has no login: whoever reaches it could read and write \
             the image; give --allow-remote if you mean that"
        );
    }
    Ok(Address::Tcp(address))
}
