//! Keeps librados's own log off while it logs in, since it quotes a key that it cannot parse.

use std::ffi::CStr;

use super::Librados;
use crate::support::error::Result;

/// The options that send the log somewhere, each with the value that turns it off.
const DESTINATIONS: [(&CStr, &str); 9] = [
    (c"log_file", ""),
    (c"log_to_stderr", "false"),
    (c"err_to_stderr", "false"),
    (c"log_to_syslog", "false"),
    (c"err_to_syslog", "false"),
    (c"log_to_journald", "false"),
    (c"err_to_journald", "false"),
    (c"log_to_graylog", "false"),
    (c"err_to_graylog", "false"),
];

impl Librados {
    /// Runs `login` with the log off. If that fails the log stays off, since its lines are written late.
    pub(super) fn with_log_muted(&self, login: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut muted = Vec::new();
        for (option, off) in DESTINATIONS {
            // Older releases lack some. One that is off is not set, so that the monitors can still turn it on.
            if let Some(value) = self.setting(option).ok().filter(|value| value != off) {
                let option = option.to_string_lossy();
                self.set(&option, off)?;
                muted.push((option, value));
            }
        }
        login()?;
        muted.iter().try_for_each(|(option, value)| self.set(option, value))
    }
}
