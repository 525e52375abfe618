//! `nbd serve`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::rc::Rc;
use std::sync::Arc;

use crate::cli::args::serve::ServeArgs;
use crate::nbd::server::{Address, ExportTable, Listener, PassedSocket, Service, Stop, Tls};
use crate::stack::{ExportOptions, ExportSelection, OnDemand, event_loop};
use crate::store::{Lookup, Store};
use crate::support::error::{Context, Result, bail};
use crate::support::log;
use crate::support::spec::Spec;

/// Where clients come in.
struct Endpoint {
    socket: SocketSource,
    tls: Option<Tls>,
}

enum SocketSource {
    New(Address),
    Passed(PassedSocket),
}

pub fn serve(store: Store, args: ServeArgs) -> Result<()> {
    let (endpoint, selection) = (Endpoint::of(&args)?, selection(&store, &args)?);
    let first = match &selection {
        Some(ExportSelection::Pool(pool, namespace)) => Spec::of_image(pool, namespace, ""),
        _ => args.specs[0].clone(),
    };
    let encryption = args.encryption.resolve()?;
    let (mut config, log) = args.export.resolve(store, first, log::Destination::Stderr)?;
    config.read_only |= args.pool.is_some() && !args.writable;
    if config.exclusive && config.read_only {
        bail!(Invalid, "--exclusive is for writers, and this is read-only");
    }
    let _log = if selection.is_some() { log::start_unnamed(&log) } else { log::start(&log, &config.spec) }?;
    // Log rotation sends SIGHUP, which would end the process and lose its dirty data. There is nothing to reopen, since
    // the log file is opened for each line.
    signal_hook::flag::register(signal_hook::consts::SIGHUP, Arc::default())?;
    let options = ExportOptions { config, encryption, since: args.since, stats_folder: args.state.exports()? };
    match selection {
        Some(selection) => event_loop(serve_many(options, selection, endpoint)),
        None => event_loop(serve_one(options, endpoint)),
    }
}

/// `None` for a single SPEC.
fn selection(store: &Store, args: &ServeArgs) -> Result<Option<ExportSelection>> {
    if let Some((_, name)) = args.since.as_ref().and_then(|since| since.rsplit_once('@')) {
        bail!(Invalid, "--since takes only a snapshot's name, such as {name:?}");
    }
    if let Some(path) = &args.pool {
        let (pool, namespace) = path.split_once('/').unwrap_or((path, ""));
        if pool.is_empty() || namespace.contains('/') {
            bail!(Invalid, "--pool takes POOL or POOL/NAMESPACE, not {path:?}");
        }
        return Ok(Some(ExportSelection::Pool(pool.into(), namespace.into())));
    }
    if args.writable {
        bail!(Invalid, "--writable is for --pool; an image given as a SPEC is writable unless --read-only is given");
    }
    if let Some(head) = args.specs.iter().find(|spec| !spec.is_snapshot())
        && args.since.is_some()
        && args.export.snap_id.is_none()
    {
        bail!(Invalid, "--since compares two snapshots, so take a new one and serve {head}@SNAP");
    }
    if args.specs.len() == 1 {
        return Ok(None);
    }
    if args.export.snap_id.is_some() {
        bail!(Invalid, "--snap-id is for one SPEC");
    }
    let default_pool = store.default_pool()?;
    let specs = args.specs.iter().map(|spec| spec.clone().in_pool(|| Ok(default_pool.clone())));
    Ok(Some(ExportSelection::Specs(specs.collect::<Result<_>>()?, default_pool)))
}

async fn serve_one(mut options: ExportOptions, endpoint: Endpoint) -> Result<()> {
    let (store, spec) = (options.config.store.clone(), options.config.spec.clone());
    let stack = options.open(store.connect(), &spec, Lookup::default()).await?;
    // The passphrases need not stay in memory.
    options.encryption = None;
    let mut stats_socket = None;
    let served = async {
        let bitmap = options.bitmap(&stack, &spec).await?;
        let stop = Stop::on_signal()?;
        let exports = |address: Address| {
            let served;
            (served, stats_socket) = options.publish(&stack, &spec, bitmap, &address, &stop);
            Rc::new(served) as _
        };
        endpoint.serve(exports, stack.cache.size(), stop.clone()).await?;
        stack.store_until(&stop).await;
        Ok(())
    };
    let served = served.await;
    stack.close().await.and(served)
}

async fn serve_many(options: ExportOptions, selection: ExportSelection, endpoint: Endpoint) -> Result<()> {
    let images = OnDemand::new(options, selection).await?;
    let stop = Stop::on_signal()?;
    let served =
        endpoint.serve(|address| images.table(address, stop.clone()), images.cache_bytes(), stop.clone()).await;
    images.close().await.and(served)
}

impl Endpoint {
    fn of(args: &ServeArgs) -> Result<Self> {
        let socket = match (&args.socket, &args.listen) {
            (Some(path), _) => SocketSource::New(Address::Unix(path.clone())),
            (_, Some(text)) => SocketSource::New(Address::Tcp(tcp_address(text)?)),
            _ => match PassedSocket::take()? {
                Some(socket) => SocketSource::Passed(socket),
                None => bail!(Invalid, "give --socket PATH or --listen HOST:PORT, unless a socket starts this server"),
            },
        };
        let tcp = match &socket {
            SocketSource::New(Address::Tcp(address)) => Some(*address),
            SocketSource::Passed(PassedSocket::Tcp(socket)) => Some(socket.local_addr()?),
            _ => None,
        };
        let is_guarded = args.tls_certificates.is_some() && !args.tls_any_client;
        if let Some(address) =
            tcp.filter(|it| !it.ip().to_canonical().is_loopback() && !is_guarded && !args.allow_remote)
        {
            bail!(
                Denied,
                "{address} is not a loopback address, so whoever reaches it could use the image; require client \
                 certificates with --tls-certificates, or give --allow-remote if you mean that"
            );
        }
        let tls = args.tls_certificates.as_ref().map(|folder| Tls::load(folder, is_guarded)).transpose()?;
        Ok(Self { socket, tls })
    }

    /// Serves the `exports` of its address until `stop`.
    async fn serve(
        self,
        exports: impl FnOnce(Address) -> Rc<dyn ExportTable>,
        cache_bytes: u64,
        stop: Stop,
    ) -> Result<()> {
        let (listener, is_activated) = match self.socket {
            SocketSource::New(address) => (Listener::bind(&address).await?, false),
            SocketSource::Passed(socket) => (Listener::adopt(socket)?, true),
        };
        let service = Service { exports: exports(listener.address()?), tls: self.tls, is_activated };
        if !is_activated {
            tracing::info!("listening on {}", listener.address()?);
        }
        service.serve(listener, cache_bytes, stop).await;
        Ok(())
    }
}

fn tcp_address(text: &str) -> Result<SocketAddr> {
    let mut found =
        text.to_socket_addrs().context(|| format!("{text:?} is not a HOST:PORT such as 127.0.0.1:10809"))?;
    found.next().map_or_else(|| bail!(NotFound, "{text:?} has no address"), Ok)
}
