//! The connection to a cluster.

use std::ffi::{CStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, fs, io, ptr};

use bytes::Bytes;
use ceph::rados::*;
use nix::errno::Errno;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::completion::Output;
use super::{c_string, rados_blocklist_add, rados_getaddrs, text};
use crate::error::{Context, Error, Kind, Result, bail};
use crate::store::rados::{Lane, Options};
use crate::system::off_loop;

/// librados blocks the thread that submits its 1,025th operation or 101st MiB. Each lane stays within 256 operations
/// and 32 MiB, which leaves room for locks, maps and acknowledgements.
const LANE_BYTES: u64 = 32 << 20;
const OPERATION_BYTES_MIN: u64 = LANE_BYTES / 256;

fn with_environment(options: &Options) -> Options {
    options.with_ceph_args(&env::var("CEPH_ARGS").unwrap_or_default())
}

fn named_file(options: &Options) -> Option<PathBuf> {
    options.conf.clone().or_else(|| env::var_os("CEPH_CONF").filter(|path| !path.is_empty()).map(Into::into))
}

fn is_barred(path: impl AsRef<Path>) -> bool {
    fs::File::open(path).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// Why no monitor is known. librados takes a file that it may not open for an empty one.
fn unconfigured(options: &Options) -> Error {
    let cluster = options.cluster.as_deref().unwrap_or("ceph");
    match named_file(options).unwrap_or_else(|| format!("/etc/ceph/{cluster}.conf").into()) {
        file if is_barred(&file) => {
            Error::new(Kind::Denied, format_args!("you may not read {}; use sudo, or give -c FILE", file.display()))
        }
        _ => Error::new(
            Kind::NotFound,
            "no Ceph cluster is configured; give -c FILE or -m MONITORS, or try nbd without one using --store DIR",
        ),
    }
}

/// A cluster handle. It lives until the process ends, because shutting one down can wait for ever on a cluster that
/// is gone, and must not happen on one of librados's own threads.
pub struct Cluster {
    pub(super) handle: rados_t,
    name: String,
    connect_timeout: Duration,
    waits_for_osds: bool,
    lanes: [Semaphore; 3],
    /// Set by the first sign that we are blocklisted. The blocklist entry expires, but this does not.
    fenced: AtomicBool,
}

// SAFETY: the handle is shared with blocking threads, and librados's cluster calls are thread-safe.
unsafe impl Send for Cluster {}
// SAFETY: as above.
unsafe impl Sync for Cluster {}

impl Cluster {
    /// A handle that has read no configuration.
    pub fn blank() -> Result<&'static Self> {
        Self::create(&Options::default())
    }

    fn create(options: &Options) -> Result<&'static Self> {
        let name = options.name.clone().unwrap_or_else(|| "client.admin".into());
        let (cluster, user) = (c_string(options.cluster.as_deref().unwrap_or("ceph"))?, c_string(&*name)?);
        let mut handle = ptr::null_mut();
        // SAFETY: the strings outlive the call, and `handle` is a place for the result.
        if unsafe { rados_create2(&mut handle, cluster.as_ptr(), user.as_ptr(), 0) } < 0 {
            bail!(Invalid, "{name:?} is not a Ceph user name such as client.admin");
        }
        let lanes = [(); 3].map(|()| Semaphore::new(LANE_BYTES as usize));
        let Options { connect_timeout, waits_for_osds, .. } = *options;
        let this: &Self =
            Box::leak(Box::new(Self { handle, name, connect_timeout, waits_for_osds, lanes, fenced: false.into() }));
        // librados quotes a key that it cannot parse.
        this.set("err_to_stderr", "false").map(|()| this)
    }

    /// Reads the configuration as Ceph's tools do: the file, then the environment, then the command line.
    pub fn configure(options: &Options) -> Result<&'static Self> {
        let options = with_environment(options);
        let this = Self::create(&options)?;
        let handle = this.handle;

        let file = named_file(&options);
        // librados would wait for a pipe's writer, and then ignore what it wrote.
        if let Some(pipe) = file.as_ref().filter(|file| fs::metadata(file).is_ok_and(|it| it.file_type().is_fifo())) {
            bail!(Invalid, "Ceph cannot read its configuration from the pipe {}; save it to a file", pipe.display());
        }
        let path = file.as_ref().map(|file| c_string(file.as_os_str().as_bytes())).transpose()?;
        // SAFETY: the handle is live, and the path is null (for the default files) or outlives the call.
        let read =
            this.check(unsafe { rados_conf_read_file(handle, path.as_deref().map_or(ptr::null(), CStr::as_ptr)) });
        match (read, file) {
            (Err(error), None) if error.kind() == Kind::NotFound => {}
            (Err(_), Some(file)) => {
                fs::read(&file).context(|| format!("cannot read {}", file.display()))?;
                bail!(
                    Invalid,
                    "Ceph cannot parse {0}; its last line must end in a newline, and `ceph-conf -c {0} -L` shows other faults",
                    file.display()
                );
            }
            (Err(error), None) if error.kind() == Kind::Denied => {
                bail!(Denied, "you may not read the default ceph.conf; use sudo, or give -c FILE")
            }
            (read, _) => read.context(|| "cannot read the default ceph.conf")?,
        }
        // SAFETY: the handle is live, and null stands for `CEPH_ARGS`.
        this.check(unsafe { rados_conf_parse_env(handle, ptr::null()) }).context(|| "cannot parse CEPH_ARGS")?;
        if options.no_mon_config {
            // It is no option, so only the parser of arguments can set it.
            let mut arguments = [c"nbd".as_ptr(), c"--no-mon-config".as_ptr()];
            // SAFETY: the handle is live, and there are two arguments.
            this.check(unsafe { rados_conf_parse_argv(handle, 2, arguments.as_mut_ptr()) })?;
        }
        options.settings.iter().try_for_each(|(option, value)| this.set(option, value))?;
        Ok(this)
    }

    /// Sets a Ceph option.
    pub fn set(&self, option: &str, value: &str) -> Result<()> {
        let (name, value) = (c_string(option)?, c_string(value)?);
        // SAFETY: the handle is live, and the strings outlive the call.
        let set = self.check(unsafe { rados_conf_set(self.handle, name.as_ptr(), value.as_ptr()) });
        set.context(|| format!("cannot set the Ceph option {option}"))
    }

    /// The value of a Ceph option. After `connect`, this includes what the monitors have set.
    pub fn setting(&self, option: &CStr) -> Result<String> {
        let mut value = vec![0; 64 << 10];
        // SAFETY: the handle is live, and librados writes no more than the length that it is given.
        let got = unsafe { rados_conf_get(self.handle, option.as_ptr(), value.as_mut_ptr().cast(), value.len()) };
        self.check(got).context(|| format!("cannot get the Ceph option {option:?}"))?;
        Ok(text(&value))
    }

    /// Connects and logs in, or says within the connect timeout why not.
    pub async fn connect(options: &Options) -> Result<&'static Self> {
        let this = Self::configure(options)?;
        let (monitors, name) = (this.setting(c"mon_host")?, &this.name);
        // SAFETY: the handle is live.
        let connect = off_loop(move || this.with_log_muted(|| this.check(unsafe { rados_connect(this.handle) })));
        let Ok(connected) = tokio::time::timeout(this.connect_timeout, connect).await else {
            let (time, at) = (this.connect_timeout, if monitors.is_empty() { "" } else { " at " });
            bail!(
                TimedOut,
                "no answer from the monitors{at}{monitors} within {time:?}; check the addresses and the network, or raise --connect-timeout"
            );
        };
        let uses_keyring = this.setting(c"key")?.is_empty() && this.setting(c"keyfile")?.is_empty();
        match connected.map_err(|error| (error.kind(), error)) {
            Ok(()) => Ok(this),
            Err(_) if monitors.is_empty() => Err(unconfigured(&with_environment(options))),
            Err((Kind::Denied | Kind::NotFound | Kind::Unsupported, _)) if uses_keyring => {
                let keyrings = this.setting(c"keyring")?;
                if let Some(path) = keyrings.split(',').find(|path| is_barred(path)) {
                    bail!(Denied, "you may not read the keyring {path}; use sudo, or give --keyring or --keyfile");
                }
                bail!(
                    Denied,
                    "no key for {name} that the monitors accept is in {keyrings}; check --id, or give --keyring or --keyfile"
                )
            }
            Err((Kind::Io, _)) if uses_keyring => bail!(
                Invalid,
                "Ceph cannot parse the keyring {}; its last line must end in a newline",
                this.setting(c"keyring")?
            ),
            Err((Kind::Denied, _)) => bail!(Denied, "the monitors refused the key of {name}; check --id and the key"),
            Err((_, error)) => {
                bail!(
                    Invalid,
                    "cannot connect to {monitors} as {name}: {error}; check the addresses and the key's form"
                )
            }
        }
    }

    /// Bounds the first request to the OSDs, which would otherwise wait for ever if they are down.
    pub async fn first_contact<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let time = if self.waits_for_osds { Duration::MAX } else { self.connect_timeout };
        match tokio::time::timeout(time, request).await {
            Ok(Err(error)) if error.kind() == Kind::Denied => {
                bail!(Denied, "{} may not use this pool; it needs `profile rbd` there", self.name)
            }
            Ok(result) => result,
            Err(_) => bail!(
                TimedOut,
                "no answer from the OSDs within {time:?}; see `ceph status`, or raise --connect-timeout"
            ),
        }
    }

    /// The cluster's unique id.
    pub fn fsid(&self) -> Result<String> {
        let mut id = [0; 64];
        // SAFETY: the handle is connected, and librados writes no more than the length that it is given.
        self.check(unsafe { rados_cluster_fsid(self.handle, id.as_mut_ptr().cast(), id.len()) }).map(|()| text(&id))
    }

    /// Our global id: the N in `client.N`.
    pub fn instance(&self) -> u64 {
        // SAFETY: the handle is live.
        unsafe { rados_get_instance_id(self.handle) }
    }

    /// Looks up a pool by name.
    pub async fn pool_id(&'static self, name: &str) -> Result<i64> {
        let c_name = c_string(name)?;
        // SAFETY: the handle is connected, and the string outlives the call.
        match off_loop(move || Ok(unsafe { rados_pool_lookup(self.handle, c_name.as_ptr()) })).await? {
            id @ 0.. => Ok(id),
            _ => bail!(NotFound, "the cluster has no pool named {name:?}; `ceph osd lspools` lists them"),
        }
    }

    /// Cuts off the client at `address` for the cluster's default time, and waits until we have the map that says so.
    pub async fn blocklist(&'static self, address: &str) -> Result<()> {
        let c_address = c_string(address)?;
        // SAFETY: the handle is connected, and the string outlives the call.
        let added = off_loop(move || self.check(unsafe { rados_blocklist_add(self.handle, c_address.as_ptr(), 0) }));
        added.await.context(|| format!("cannot blocklist {address}"))
    }

    /// Our address, as blocklisting takes it.
    pub fn address(&self) -> Result<String> {
        let mut output = Output::new();
        // SAFETY: the handle is connected. On success librados has allocated a string, which `output` frees.
        unsafe {
            self.check(rados_getaddrs(self.handle, &mut output.data))
                .map(|()| text(CStr::from_ptr(output.data).to_bytes()))
        }
    }

    /// Asks the monitors whether the client at `address` is cut off.
    pub async fn is_blocklisted(&'static self, address: &str) -> Result<bool> {
        let listing = self.ask_monitors(cr#"{"prefix": "osd blocklist ls", "format": "json"}"#).await;
        // The listing's shape differs between releases, and in some it is not even one JSON value.
        let listing = text(&listing.context(|| "cannot read the blocklist")?);
        let address = address.trim_start_matches("v1:").trim_start_matches("v2:");
        Ok(listing.contains(&format!("{address}\"")))
    }

    async fn ask_monitors(&'static self, command: &'static CStr) -> Result<Bytes> {
        let answer = off_loop(move || {
            let (mut command, mut output, none) = (command.as_ptr(), Output::new(), ptr::null_mut());
            let Output { data, length } = &mut output;
            // SAFETY: the handle is connected, there is one command and no input, and the status text is declined.
            let code = unsafe {
                rados_mon_command(self.handle, &mut command, 1, ptr::null(), 0, data, length, none, ptr::null_mut())
            };
            self.check(code).map(|()| output.to_bytes())
        });
        answer.await
    }

    /// Asks the monitors whether a pool takes no writes for lack of space or quota.
    pub async fn is_full(&'static self, pool: i64) -> Result<bool> {
        #[derive(serde::Deserialize)]
        struct Listed {
            pool_id: i64,
            flags_names: String,
        }
        let listing = self.ask_monitors(cr#"{"prefix": "osd pool ls", "detail": "detail", "format": "json"}"#);
        let pools: Vec<Listed> = serde_json::from_slice(&listing.await?)?;
        Ok(pools
            .iter()
            .any(|listed| listed.pool_id == pool && listed.flags_names.split(',').any(|flag| flag == "full")))
    }

    /// Waits for the right to have an operation of `bytes` in flight.
    pub async fn enter(&self, lane: Lane, bytes: u64) -> SemaphorePermit<'_> {
        let permits = bytes.clamp(OPERATION_BYTES_MIN, LANE_BYTES) as u32;
        self.lanes[lane as usize].acquire_many(permits).await.expect("lanes are never closed")
    }

    /// Turns librados's result into ours. Once we are blocklisted, everything is an error.
    pub(super) fn check(&self, code: c_int) -> Result<()> {
        if code == -(Errno::ESHUTDOWN as c_int) {
            self.fenced.store(true, Ordering::Relaxed);
        }
        if self.fenced.load(Ordering::Relaxed) {
            bail!(Fenced, "this client is blocklisted, so another may have taken the image; unmap it and map it again");
        }
        if code >= 0 {
            return Ok(());
        }
        match Error::from(Errno::from_raw(-code)) {
            error if error.kind() == Kind::Denied => {
                Err(error.advise(format_args!("{} needs `profile rbd` on the monitors and on this pool", self.name)))
            }
            error => Err(error),
        }
    }
}
