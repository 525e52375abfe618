//! Commands to the monitors: the blocklist, full pools, and their own addresses.

use std::ffi::CStr;
use std::ptr;
use std::time::Duration;

use bytes::Bytes;
use ceph::rados::*;
use serde_json::Value;
use tokio::time::sleep;

use super::client::Librados;
use super::completion::Output;
use super::text;
use crate::support::error::{Context, Kind, Result};

const FOLLOW_AFTER: Duration = Duration::from_secs(2);
const FOLLOW_EVERY: Duration = Duration::from_secs(300);

impl Librados {
    /// Whether our user may change the blocklist. The monitors check that before they find that the address is none.
    pub(super) async fn try_blocklist(&'static self) -> Result<bool> {
        let attempt = self.ask_monitors(cr#"{"prefix": "osd blocklist", "blocklistop": "add", "addr": "nobody/1"}"#);
        Ok(attempt.await.unless(Kind::Invalid).unless(Kind::Denied)?.is_some())
    }

    pub(super) async fn blocklist_has(&'static self, address: &str) -> Result<bool> {
        let listing = self.ask_monitors(cr#"{"prefix": "osd blocklist ls", "format": "json"}"#).await;
        // The listing's shape differs between releases, and in some it is not even one JSON value.
        let listing = text(&listing.context(|| "cannot read the blocklist")?);
        let address = address.trim_start_matches("v1:").trim_start_matches("v2:");
        Ok(listing.contains(&format!("{address}\"")))
    }

    /// Keeps their addresses for a second login. Over months, all that we were given may be replaced.
    pub(super) async fn follow_monitors(&'static self) {
        // Most commands have ended by then.
        sleep(FOLLOW_AFTER).await;
        while self.check(0).is_ok() {
            if let Ok(addresses) = self.monitor_addresses().await {
                *self.monitors.lock().expect("a panic aborts") = addresses;
            }
            sleep(FOLLOW_EVERY).await;
        }
    }

    async fn monitor_addresses(&'static self) -> Result<String> {
        let map: Value =
            serde_json::from_slice(&self.ask_monitors(cr#"{"prefix": "mon dump", "format": "json"}"#).await?)?;
        let spelled = |address: &Value| Some(format!("{}:{}", address["type"].as_str()?, address["addr"].as_str()?));
        let one = |monitor: &Value| {
            let addresses: Vec<String> =
                monitor["public_addrs"]["addrvec"].as_array()?.iter().filter_map(spelled).collect();
            Some(format!("[{}]", addresses.join(",")))
        };
        Ok(map["mons"].as_array().into_iter().flatten().filter_map(one).collect::<Vec<String>>().join(","))
    }

    async fn ask_monitors(&'static self, command: &'static CStr) -> Result<Bytes> {
        let answer = self.blocking(move || {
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
    pub(super) async fn is_full(&'static self, pool: i64) -> Result<bool> {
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
}
