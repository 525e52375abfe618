//! The kernel's own RBD client. `rbd` maps, since it knows how to hand the kernel a key and the monitors.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::nbd::kernel;
use crate::rados::Options;
use crate::store::{Identity, Store};
use crate::support::error::{Context, Kind, Result, bail};
use crate::support::spec::Spec;
use crate::support::system::{tool, wait_until};

const BUS: &str = "/sys/bus/rbd";
/// How long to wait for whoever has the device open for a moment, such as udev.
const BUSY_TIME_MAX: Duration = Duration::from_secs(5);
/// `rbd` exits with the low byte of an error number. A kernel refuses a key of a newer type for its length, with
/// EINVAL, or for its type, with its own ENOTSUPP.
const KEY_TYPE_UNKNOWN: [i32; 2] = [Errno::EINVAL as i32, 524 % 256];

/// `/dev/rbdN`.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Krbd {
    number: u32,
    /// Tells this mapping from a later one with the same number.
    stamp: Vec<String>,
}

fn attribute(number: u32, name: &str) -> String {
    fs::read_to_string(format!("{BUS}/devices/{number}/{name}")).unwrap_or_default().trim_end().into()
}

/// Why `rbd` has failed, in our words alone: its own can quote the key. We have just logged in with that key.
fn cause(ended: &Output) -> String {
    let text = String::from_utf8_lossy(&[&ended.stderr[..], &ended.stdout].concat()).into_owned();
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| text.contains(phrase));
    let Some(status) = ended.status.code() else { return format!("rbd has died ({})", ended.status) };
    let (errno, is_key_refused) = (Errno::from_raw(status).desc(), says(&["failed to add secret"]));
    if is_key_refused && KEY_TYPE_UNKNOWN.contains(&status) {
        "this kernel does not know the key's type; every kernel takes a key of the type aes".into()
    } else if is_key_refused {
        format!("the kernel's keyring refuses the key: {errno}")
    } else if says(&["failed to decode key", "error setting modifier"]) {
        "the program rbd does not know the key's type; install a newer ceph-common, or use a key of the type aes".into()
    } else if says(&["feature set mismatch"]) {
        "the image has a feature that this kernel lacks; `dmesg` names it".into()
    } else {
        format!("rbd has failed with status {status} ({errno}); `dmesg` or `rbd device map` may tell more")
    }
}

impl Krbd {
    fn at(number: u32) -> Self {
        Self {
            number,
            stamp: ["client_id", "pool_id", "image_id", "snap_id"].map(|name| attribute(number, name)).into(),
        }
    }

    /// The devices that show this image.
    pub fn find(spec: &Spec, identity: &Identity) -> Result<Vec<Self>> {
        let entries = fs::read_dir(format!("{BUS}/devices")).context(|| BUS).unless(Kind::NotFound)?;
        let numbers = entries.into_iter().flatten().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let shows_it = |number: &u32| {
            let has = |name, value: &str| attribute(*number, name) == value;
            has("cluster_fsid", &identity.cluster)
                && has("pool_id", &identity.pool.to_string())
                && has("pool_ns", &identity.namespace)
                && has("snap_id", &identity.snapshot.to_string())
                // Format 1 has no id.
                && (has("image_id", &identity.image) || has("image_id", "(null)") && has("name", &spec.image))
        };
        Ok(numbers.filter(shows_it).map(Self::at).collect())
    }

    /// Maps an image.
    pub fn map(store: &Store, spec: &Spec, read_only: bool) -> Result<Self> {
        let Store::Ceph(Options { name, cluster, conf, settings, .. }) = store else {
            bail!(Unsupported, "it cannot reach a directory store")
        };
        kernel::load_module("rbd", &[]).context(|| "the rbd module is missing")?;
        let mut rbd = Command::new("rbd");
        // Without `noudev` it waits for ever where no udev runs, as in a container.
        rbd.args(["device", "map", "--options=noudev"]).args(read_only.then_some("--read-only"));
        rbd.args(name.iter().map(|name| format!("--name={name}")));
        rbd.args(cluster.iter().map(|cluster| format!("--cluster={cluster}")));
        rbd.args(conf.iter().flat_map(|conf| ["--conf".as_ref(), conf.as_os_str()]));
        let mut key = "";
        for (option, value) in settings {
            match &**option {
                "key" => (key, _) = (value, rbd.arg("--keyfile=-")),
                _ => drop(rbd.arg(format!("--{option}={value}"))),
            }
        }
        // Its log quotes a key that it cannot parse.
        rbd.args(["--log-to-file=false", "--log-to-syslog=false", "--err-to-syslog=false", "--err-to-stderr=true"]);
        let ended = tool::capture(rbd.arg("--").arg(spec.to_string()), key)?;
        if !ended.status.success() {
            bail!(Unsupported, "{}", cause(&ended));
        }
        match String::from_utf8_lossy(&ended.stdout).trim().strip_prefix("/dev/rbd").map(str::parse) {
            Some(Ok(number)) => Ok(Self::at(number)),
            _ => bail!(Io, "rbd has named no device; `rbd device list` shows whether it has mapped one"),
        }
    }

    pub fn path(&self) -> PathBuf {
        format!("/dev/rbd{}", self.number).into()
    }

    pub fn is_mapped(&self) -> bool {
        *self == Self::at(self.number)
    }

    pub fn unmap(&self) -> Result<()> {
        let single = PathBuf::from(format!("{BUS}/remove_single_major"));
        let control = if single.exists() { single } else { format!("{BUS}/remove").into() };
        let mut result = Ok(());
        wait_until(BUSY_TIME_MAX, || {
            result = fs::write(&control, self.number.to_string());
            !matches!(&result, Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy)
        });
        result.context(|| format!("cannot unmap {}", self.path().display()))
    }
}
