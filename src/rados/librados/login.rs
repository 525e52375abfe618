//! Logging in, with the cause in plain words if that fails.

use std::ffi::CStr;
use std::path::Path;
use std::{fs, io};

use ceph::rados::*;

use super::client::Librados;
use super::keys;
use crate::rados::{Cluster, Options, ReadPolicy};
use crate::support::error::{Context, Error, Kind, Result, bail};
use crate::support::system::off_loop;

/// Ceph 20 applies it to every read. A replica drops the answer to a notification, which librados sends as one.
const REPLICA_POLICY: &CStr = c"rados_replica_read_policy";

/// The default of `ms_max_backoff`.
const CEPH_BACKOFF_SECONDS_MAX: f64 = 15.0;

fn is_barred(path: impl AsRef<Path>) -> bool {
    fs::File::open(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Why no monitor is known. librados takes a file that it may not open for an empty one.
fn unconfigured(options: &Options) -> Error {
    let cluster = options.cluster.as_deref().unwrap_or("ceph");
    match options.named_file().unwrap_or_else(|| format!("/etc/ceph/{cluster}.conf").into()) {
        file if is_barred(&file) => {
            Error::new(Kind::Denied, format_args!("you may not read {}; use sudo, or give -c FILE", file.display()))
        }
        _ => Error::new(
            Kind::NotFound,
            "no Ceph cluster is configured; give -c FILE or -m MONITORS, or try nbd without one using --store DIR",
        ),
    }
}

/// Makes the paths in a list that are relative absolute.
fn absolute(paths: &str) -> String {
    let one = |path: &str| std::path::absolute(path).map_or(path.into(), |path| path.display().to_string());
    paths.split(',').map(one).collect::<Vec<String>>().join(",")
}

impl Librados {
    /// Connects and logs in, or says within the connect timeout why not. The handle lives until the process ends,
    /// because shutting down one that has operations can wait for ever.
    pub async fn connect(options: &Options) -> Result<&'static dyn Cluster> {
        let mut options = options.with_environment();
        let mut this = Self::log_in_at_either(&mut options).await?;
        if let Ok(policy) = this.setting(REPLICA_POLICY) {
            let (option, policy) = (REPLICA_POLICY.to_string_lossy(), ReadPolicy::named(&policy));
            options.settings.push((option.to_string(), "default".into()));
            if policy != ReadPolicy::Primary {
                // The monitors may have set it, and a client never forgets it.
                drop(tokio::task::spawn_blocking(|| drop(this)));
                this = Self::log_in_soon(&options).await?;
                this.read_policy = policy;
            }
            this.set(&option, "default")?;
        }
        // Two pauses of Ceph's length between attempts to connect would cost a live client its watch.
        if this.setting(c"ms_max_backoff")?.parse() == Ok(CEPH_BACKOFF_SECONDS_MAX) {
            this.set("ms_max_backoff", "1")?;
        }
        // The process may have another working directory by the time of a second login.
        options.conf = options.named_file().map(std::path::absolute).transpose()?;
        for option in [c"keyring", c"keyfile"] {
            options.settings.push((option.to_string_lossy().into(), absolute(&this.setting(option)?)));
        }
        this.options = options;
        let this: &Self = Box::leak(this);
        tokio::spawn(this.report_stalls());
        tokio::spawn(this.follow_monitors());
        Ok(this)
    }

    /// Another client of the same user, which is made on first use. It waits for the monitors for minutes.
    pub(super) async fn log_in_again(&self) -> Result<&'static Self> {
        let log_in = async || {
            let second = Self::configure(&self.options)?;
            second.set("admin_socket", "").and(second.retry_promptly())?;
            if let Some(monitors) = self.monitors() {
                second.set("mon_host", &monitors)?;
            }
            Result::<&'static Self>::Ok(Box::leak(second.log_in(&self.options).await?))
        };
        self.second.get_or_try_init(log_in).await.copied()
    }

    /// Afterwards `options` name the monitors that have answered.
    async fn log_in_at_either(options: &mut Options) -> Result<Box<Self>> {
        if let Some(monitors) = options.last_monitors.take() {
            options.settings.push(("mon_host".into(), monitors));
            match Self::log_in_soon(options).await {
                Ok(this) => return Ok(this),
                Err(_) => drop(options.settings.pop()),
            }
        }
        Self::log_in_soon(options).await
    }

    async fn log_in_soon(options: &Options) -> Result<Box<Self>> {
        let this = Self::configure(options)?;
        let (monitors, time) = (this.setting(c"mon_host")?, options.connect_timeout);
        // Without any key, librados 20 does not give up when the monitors refuse it.
        let advice = if this.has_key_source()? {
            "check the addresses and the network, or raise --connect-timeout".into()
        } else {
            format!("no key for {} was found, so give --keyring or --keyfile, and check the addresses", this.name)
        };
        let Ok(result) = tokio::time::timeout(time, this.log_in(options)).await else {
            let at = if monitors.is_empty() { "" } else { " at " };
            bail!(TimedOut, "no answer from the monitors{at}{monitors} within {time:?}; {advice}");
        };
        result
    }

    fn has_key_source(&self) -> Result<bool> {
        let has_keyring = self.setting(c"keyring")?.split(',').any(|path| Path::new(path).exists());
        Ok(has_keyring || !self.setting(c"key")?.is_empty() || !self.setting(c"keyfile")?.is_empty())
    }

    async fn log_in(self: Box<Self>, options: &Options) -> Result<Box<Self>> {
        let options = options.clone();
        off_loop(move || {
            let monitors = self.setting(c"mon_host")?;
            // SAFETY: the handle is live.
            match self.with_log_muted(|| self.check(unsafe { rados_connect(self.handle) })) {
                Ok(()) => Ok(self),
                Err(_) if monitors.is_empty() => Err(unconfigured(&options)),
                Err(error) => self.explain(error, &monitors),
            }
        })
        .await
    }

    /// Fails with the cause of a login's failure.
    fn explain<T>(&self, error: Error, monitors: &str) -> Result<T> {
        let (name, keyrings) = (&self.name, self.setting(c"keyring")?);
        let key = match (self.setting(c"key")?, self.setting(c"keyfile")?) {
            (key, file) if key.is_empty() && file.is_empty() => None,
            (key, file) if key.is_empty() => Some(fs::read_to_string(&file).context(|| format!("cannot read {file}"))?),
            (key, _) => Some(key),
        };
        match &key {
            Some(key) => keys::check_key(self, key)?,
            None => keys::check_keyrings(self, &keyrings)?,
        }
        match error.kind() {
            Kind::Denied | Kind::NotFound | Kind::Unsupported if key.is_none() => {
                if let Some(path) = keyrings.split(',').find(|path| is_barred(path)) {
                    bail!(Denied, "you may not read the keyring {path}; use sudo, or give --keyring or --keyfile");
                }
                // The caller has read them, if the daemon has started us.
                let keyrings = if keyrings.is_empty() { "your keyring" } else { &keyrings };
                bail!(
                    Denied,
                    "no key for {name} that the monitors accept is in {keyrings}; check --id, or give --keyring or --keyfile"
                )
            }
            Kind::Io if key.is_none() => {
                bail!(Invalid, "Ceph cannot parse the keyring {keyrings}; check its sections and its keys' form")
            }
            Kind::Denied => bail!(Denied, "the monitors refused the key of {name}; check --id and the key"),
            _ => bail!(Invalid, "cannot connect to {monitors} as {name}: {error}; check the addresses"),
        }
    }
}
