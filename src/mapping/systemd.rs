//! Under systemd, a process that must last leaves the service that started it for a scope of its own.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::support::error::{Result, bail};
use crate::support::system::{tool, wait_until};

const MOVE_TIME_MAX: Duration = Duration::from_secs(10);

/// Moves this process, unless systemd is not there or numbers processes differently, as it does outside a container.
pub fn leave_service(name: &str, description: &str) -> Result<()> {
    if !fs::exists("/run/systemd/system")? || fs::read_to_string("/proc/1/comm")? != "systemd\n" {
        return Ok(());
    }
    let pid = std::process::id().to_string();
    let scope = format!("nbd-{name}-{pid}.scope");
    let mut busctl = Command::new("busctl");
    busctl.args(["call", "--timeout=10", "--", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"]);
    busctl.args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))", &scope, "fail", "4"]);
    busctl.args(["PIDs", "au", "1", &pid, "Description", "s", &description.replace('%', "%%")]);
    // Without these dependencies nothing stops it at shutdown, so it is there until all has been unmounted.
    busctl.args(["DefaultDependencies", "b", "false", "CollectMode", "s", "inactive-or-failed", "0"]);
    tool::run(&mut busctl, "", &[0])?;
    if !wait_until(MOVE_TIME_MAX, || {
        fs::read_to_string("/proc/self/cgroup").is_ok_and(|groups| groups.contains(&scope))
    }) {
        bail!(TimedOut, "systemd did not start {scope}");
    }
    Ok(())
}
