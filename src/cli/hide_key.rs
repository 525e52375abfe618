//! Keeps a Ceph key out of the process list.

use std::ffi::OsString;

use crate::nbd::kernel::process::blank_command_line;
use crate::support::error::Result;

/// Takes the value of `--key` out of the command line that the kernel shows.
pub fn hide_key(arguments: &[OsString]) -> Result<()> {
    let (mut start, mut previous) = (0, &[][..]);
    for argument in arguments.iter().map(|argument| argument.as_encoded_bytes()) {
        let end = start + argument.len();
        if previous == b"--key" {
            blank_command_line(start..end)?;
        } else if let Some(list) = argument.strip_prefix(b"--") {
            // The key may stand anywhere in one of ceph-csi's comma-separated lists of flags.
            let mut at = start + 2;
            for part in list.split(|byte| *byte == b',') {
                if let Some(key) = part.strip_prefix(b"key=") {
                    blank_command_line(at + part.len() - key.len()..at + part.len())?;
                }
                at += part.len() + 1;
            }
        }
        (start, previous) = (end + 1, argument);
    }
    Ok(())
}
