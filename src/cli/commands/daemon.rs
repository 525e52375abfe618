//! `nbd daemon`, and the pages that it serves over HTTP.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use tokio::net::TcpListener;
use tracing::{error, info};

use super::stats::{Collector, daemon_metrics};
use crate::cli::args::Cli;
use crate::cli::args::daemon::DaemonArgs;
use crate::cli::args::store::StoreArgs;
use crate::mapping::{Daemon, DaemonOptions, default_memory_budget};
use crate::stack::event_loop;
use crate::support::error::{Result, bail};
use crate::support::http::{self, HttpResponse};
use crate::support::log::{self, RateLimitedLog};

/// The daemon is unhealthy if its last round is older.
const ROUND_AGE_MAX: Duration = Duration::from_secs(30);
const BIND_RETRY_AFTER: Duration = Duration::from_secs(1);

pub fn daemon(store: StoreArgs, args: DaemonArgs) -> Result<()> {
    let DaemonArgs { memory_budget, listen, container, state } = args;
    if store.names_login() {
        bail!(Invalid, "the daemon does not log in to Ceph; give those flags to `map`");
    }
    // Otherwise it would look healthy, and fail each of the shim's commands.
    if let Err(error) = Cli::try_parse_from(["nbd", "map", "image"]) {
        let cause = error.to_string();
        bail!(
            Invalid,
            "one of the NBD_ variables is wrong: {}",
            cause.lines().next().unwrap_or_default().trim_start_matches("error: ")
        );
    }
    let (store, memory_budget) = (store.without_key()?, memory_budget.map_or_else(default_memory_budget, Ok)?);
    let _log = log::start_unnamed(&log::Destination::Stderr)?;
    let daemon = Daemon::start(DaemonOptions { state: state.state_dir()?, memory_budget, in_container: container })?;
    let last_round = Arc::new(Mutex::new(Instant::now()));
    let seen_round = last_round.clone();
    thread::spawn(move || {
        let served = Collector::new(store, state, None).and_then(|collector| {
            let round_age = move || seen_round.lock().expect("a panic aborts").elapsed();
            event_loop(serve(listen, move |path| page(path, &collector, memory_budget, round_age())))
        });
        served.unwrap_or_else(|error| error!("cannot serve metrics: {error}"));
    });
    daemon.run(|| *last_round.lock().expect("a panic aborts") = Instant::now())
}

/// A port that is taken must not end the daemon, and with it the I/O of a whole node.
async fn serve(address: SocketAddr, respond: impl Fn(&str) -> HttpResponse + 'static) -> Result<()> {
    let warnings = RateLimitedLog::default();
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => warnings.warn(format_args!("cannot serve metrics on {address} (--listen) yet: {error}")),
        }
        tokio::time::sleep(BIND_RETRY_AFTER).await;
    };
    info!("serving /metrics and /healthz on http://{}", listener.local_addr()?);
    http::serve(listener, respond).await
}

fn page(path: &str, collector: &Collector, memory_budget: u64, round_age: Duration) -> HttpResponse {
    match path {
        // A mapping's trouble is not the daemon's. A probe that restarted it would pause all the others.
        "/healthz" if round_age < ROUND_AGE_MAX => HttpResponse("200 OK", "ok\n".into()),
        "/healthz" => HttpResponse("503 Service Unavailable", "the daemon is stuck; check the state folder\n".into()),
        "/metrics" => match collector.next().and_then(|servers| daemon_metrics(&servers, memory_budget)) {
            Ok(text) => HttpResponse("200 OK", text),
            Err(error) => HttpResponse("500 Internal Server Error", format!("{error}\n")),
        },
        _ => HttpResponse("404 Not Found", "there are /metrics and /healthz\n".into()),
    }
}
