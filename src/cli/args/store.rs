//! The flags that choose a store, among them Ceph's own for finding a cluster and logging in.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Args;

use super::values::seconds;
use crate::rados::{Options, bare_key};
use crate::store::Store;
use crate::support::error::{Context, Result, bail};
use crate::support::limits::KEY_FILE_BYTES_MAX;
use crate::support::system::{caller, read_input};

#[derive(Args)]
#[command(next_help_heading = "Store")]
pub struct StoreArgs {
    /// Keep images in this directory, not in Ceph
    #[arg(long, global = true, env = "NBD_STORE", value_name = "DIR")]
    store: Option<PathBuf>,
    /// Ceph's configuration file [default: $CEPH_CONF, or /etc/ceph/ceph.conf]
    #[arg(short, long, global = true, value_name = "FILE")]
    conf: Option<PathBuf>,
    /// Read no configuration file but one given with -c
    #[arg(long, global = true)]
    no_config_file: bool,
    /// Ignore the options that the monitors have
    #[arg(long, global = true)]
    no_mon_config: bool,
    /// The cluster's name, which picks the default files [default: ceph]
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
    /// The monitors' addresses, separated by commas
    #[arg(short, long, global = true, value_name = "ADDRESSES")]
    mon_host: Option<String>,
    /// The Ceph user, without `client.` [default: admin]
    #[arg(long, global = true, visible_alias = "user")]
    id: Option<String>,
    /// The Ceph user's full name, such as client.admin
    #[arg(short, long, global = true, overrides_with = "id")]
    name: Option<String>,
    /// A keyring that has the user's key
    #[arg(short, long, global = true, value_name = "FILE")]
    keyring: Option<String>,
    /// A file that holds only the key; `-` is standard input
    #[arg(short = 'K', long, global = true, value_name = "FILE")]
    keyfile: Option<PathBuf>,
    /// The key itself. Other users can see it for the moment before nbd blanks it
    #[arg(long, global = true, overrides_with = "keyfile")]
    key: Option<String>,
    /// How long the cluster may take to answer for the first time
    #[arg(long, global = true, env = "NBD_CONNECT_TIMEOUT", value_name = "SECONDS", default_value = "10", value_parser = seconds)]
    connect_timeout: Duration,
    /// Ceph's options, where they are given as flags
    #[arg(skip)]
    pub settings: Vec<(String, String)>,
}

impl StoreArgs {
    /// Whether any flag says which cluster to use, or as whom.
    pub fn names_login(&self) -> bool {
        let texts = [&self.cluster, &self.mon_host, &self.id, &self.name, &self.keyring, &self.key];
        texts.iter().any(|text| text.is_some())
            || self.conf.is_some()
            || self.keyfile.is_some()
            || !self.settings.is_empty()
    }

    /// The store without credentials. A command that never logs in must not fail because a key file is gone.
    pub fn without_key(&self) -> Result<Store> {
        if let Some(root) = &self.store {
            return Ok(Store::Directory(std::path::absolute(root)?));
        }
        let monitors = self.mon_host.clone().map(|monitors| ("mon_host".into(), monitors));
        let options = Options {
            name: self.name.clone().or(self.id.as_ref().map(|id| format!("client.{id}"))),
            cluster: self.cluster.clone(),
            conf: self.conf.clone().or(self.no_config_file.then(|| "/dev/null".into())),
            settings: self.settings.iter().cloned().chain(monitors).collect(),
            connect_timeout: self.connect_timeout,
            no_mon_config: self.no_mon_config,
            ..Options::default()
        };
        Ok(Store::Ceph(if caller::is_shim() { options.with_captured_config()? } else { options }))
    }

    /// Reads the key file now, since a caller may delete it as soon as we return.
    pub fn resolve(self) -> Result<Store> {
        let mut store = self.without_key()?;
        let Store::Ceph(options) = &mut store else { return Ok(store) };
        if let Some(id) = self.id.as_ref().and_then(|id| id.strip_prefix("client.")) {
            bail!(Invalid, "--id takes the user without `client.`; give --id {id}, or --name client.{id}");
        }
        if let Some(keyring) = self.keyring.as_ref().filter(|path| !path.contains([',', '$'])) {
            caller::open(keyring.as_ref()).context(|| format!("cannot read the keyring {keyring}"))?;
        }
        let key = self.keyfile.as_deref().map(read_key).transpose()?.or(self.key).map(|key| key.trim().to_owned());
        let credentials = [("keyring", self.keyring), ("key", key)].into_iter();
        options.settings.extend(credentials.filter_map(|(option, value)| Some((option.into(), value?))));
        Ok(store)
    }
}

fn read_key(path: &Path) -> Result<String> {
    let read = || -> Result<String> {
        match bare_key(&read_input(path, KEY_FILE_BYTES_MAX)?) {
            Some(key) => Ok(key),
            None => bail!(Invalid, "it must hold one key and nothing else; give a keyring with --keyring"),
        }
    };
    read().context(|| format!("cannot read the key file {}", path.display()))
}
