//! Who we are to the cluster, and how to find it.

use std::env;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::captured::CapturedConfig;

/// What the command line says about the cluster. It may hold a key, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Options {
    /// Such as `client.admin`.
    pub name: Option<String>,
    /// The cluster's name, which picks the default files.
    pub cluster: Option<String>,
    /// The configuration file.
    pub conf: Option<PathBuf>,
    /// Ceph options that beat the file and the environment.
    pub settings: Vec<(String, String)>,
    /// How long the monitors, and then the OSDs, may take to answer for the first time.
    pub connect_timeout: Duration,
    /// Ignore the options that the monitors have.
    pub no_mon_config: bool,
    /// Whether the OSDs may take any time.
    pub waits_for_osds: bool,
    /// The monitors that an earlier client has known. They are tried before the configured ones, which may be gone.
    #[serde(skip)]
    pub last_monitors: Option<String>,
    /// If it is set, neither a configuration file nor the environment is read.
    pub captured: Option<CapturedConfig>,
}

/// The key in a text that must hold one and nothing else.
pub fn bare_key(text: &str) -> Option<String> {
    let key = text.trim_start_matches('\u{feff}').trim();
    (!key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(&byte)))
        .then(|| key.into())
}

impl Options {
    /// Whether the command line gives any of these options.
    pub fn sets(&self, options: &[&str]) -> bool {
        self.settings.iter().any(|(option, _)| options.contains(&&**option))
    }

    /// Fills in what librados leaves to its caller when it reads `CEPH_ARGS`.
    pub(super) fn with_environment(&self) -> Self {
        let ceph_args = env::var("CEPH_ARGS").ok().filter(|_| self.captured.is_none()).unwrap_or_default();
        let mut found = Self::default();
        let mut words = ceph_args.split_whitespace();
        while let Some(word) = words.next() {
            let (flag, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || attached.or_else(|| words.next());
            match flag {
                "--id" | "--user" => found.name = value().map(|id| format!("client.{id}")),
                "--name" | "-n" => found.name = value().map(Into::into),
                "--cluster" => found.cluster = value().map(Into::into),
                "--conf" | "-c" => found.conf = value().map(Into::into),
                _ => {}
            }
        }
        let Self { name, cluster, conf, .. } = self.clone();
        Self {
            name: name.or(found.name),
            cluster: cluster.or(found.cluster),
            conf: conf.or(found.conf),
            ..self.clone()
        }
    }

    /// The configuration file, unless it is a default one.
    pub(super) fn named_file(&self) -> Option<PathBuf> {
        self.conf.clone().or_else(|| env::var_os("CEPH_CONF").filter(|path| !path.is_empty()).map(Into::into))
    }
}
