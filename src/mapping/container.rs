//! What differs for the processes that `nbd daemon --container` has started, all of which die with that container.

use std::fs::File;
use std::io::Write;

/// Set in each of them, and by our image for `kubectl exec`. The built-in quiesce hook reads it too.
pub const CONTAINER_VARIABLE: &str = "NBD_INTERNAL_CONTAINER";
const ROOT_CGROUP: &str = "/sys/fs/cgroup/cgroup.procs";

pub fn is_inside() -> bool {
    std::env::var_os(CONTAINER_VARIABLE).is_some()
}

/// For a process that may wait for a device, and cannot be killed meanwhile. The container would not end before it did,
/// so the next one, which is to serve that device, would not start. It needs cgroup v2.
pub fn leave_container() {
    if is_inside() {
        let root = File::options().write(true).open(ROOT_CGROUP);
        let _ = root.and_then(|mut root| root.write_all(b"0"));
    }
}

/// The same for a shell, as the start of its script.
pub fn shell_prelude() -> String {
    if is_inside() { format!("[ ! -e {ROOT_CGROUP} ] || echo 0 >{ROOT_CGROUP}\n") } else { String::new() }
}
