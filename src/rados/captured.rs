//! A copy of the caller's configuration file and variables, for processes that the daemon starts in another container.

use std::env;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Options;
use crate::support::error::{Context, Kind, Result};
use crate::support::limits::DAEMON_CONF_BYTES_MAX;
use crate::support::system::read_input;

/// What librados would have read. It may hold a key, so it has no `Debug`.
#[derive(Clone, Serialize, Deserialize)]
pub struct CapturedConfig {
    /// The text of the configuration file.
    pub(super) conf: String,
    /// The flags that the environment stands for.
    pub(super) arguments: Vec<String>,
}

impl Options {
    /// These options, with a copy of the caller's configuration. They may still name files with keys.
    pub fn with_captured_config(&self) -> Result<Self> {
        let mut options = self.with_environment();
        if options.captured.is_some() {
            return Ok(options);
        }
        let (file, conf) = options.read_conf()?.unzip();
        let mut arguments = Vec::from_iter(env::var("CEPH_KEYRING").map(|path| format!("--keyring={path}")));
        let ceph_args = env::var("CEPH_ARGS").unwrap_or_default();
        let (mut words, mut key_files) = (ceph_args.split_whitespace(), Vec::new());
        while let Some(word) = words.next() {
            // librados would open this file as it parses the flag.
            match word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value))) {
                ("--keyfile" | "-K", attached) => key_files.extend(attached.or_else(|| words.next())),
                _ => arguments.push(word.into()),
            }
        }
        options.settings.splice(..0, key_files.into_iter().map(|path| ("keyfile".into(), path.into())));
        Ok(Self { conf: file, captured: Some(CapturedConfig { conf: conf.unwrap_or_default(), arguments }), ..options })
    }

    /// The file that Ceph would pick, and its text.
    fn read_conf(&self) -> Result<Option<(PathBuf, String)>> {
        let read = |file: PathBuf| {
            let text = read_input(&file, DAEMON_CONF_BYTES_MAX);
            text.context(|| format!("cannot read {} for the daemon", file.display())).map(|text| (file, text))
        };
        if let Some(file) = self.named_file() {
            return read(file).map(Some);
        }
        let name = format!("{}.conf", self.cluster.as_deref().unwrap_or("ceph"));
        let home = env::var_os("HOME").map(|home| PathBuf::from(home).join(".ceph"));
        let folders = [Some("/etc/ceph".into()), home, Some(".".into())].into_iter().flatten();
        folders.filter_map(|folder| read(folder.join(&name)).unless(Kind::NotFound).transpose()).next().transpose()
    }
}
