//! What a device holds, and making or checking a file system on it.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use crate::support::error::{Context, Kind, Result, bail};
use crate::support::limits::MIB;
use crate::support::system::tool;

/// A device is blank only if this much at each end is zeros: blkid does not know a database's raw data.
const BLANK_BYTES: u64 = 4 * MIB;
const BLKID_FOUND_NOTHING: i32 = 2;

fn blkid(device: &Path) -> Result<tool::ToolOutput> {
    tool::run(Command::new("blkid").args(["--probe", "--output=export"]).arg(device), "", &[0, BLKID_FOUND_NOTHING])
}

/// The type of the device's file system, or `None` if it is blank. Any other content is an error.
pub fn probe(device: &Path) -> Result<Option<String>> {
    let found = blkid(device)?;
    let tag = |name: &str| found.output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    let content = match (tag("USAGE"), tag("TYPE"), tag("PTTYPE")) {
        (Some("filesystem"), Some(kind), None) => return Ok(Some(kind.into())),
        (_, _, Some(kind)) => format!("a {kind} partition table"),
        (_, Some("crypto_LUKS"), _) => {
            bail!(
                Exists,
                "it holds crypto_LUKS, not a file system, and is left alone; give --encryption-passphrase-file"
            )
        }
        (_, Some(kind), _) => kind.into(),
        // blkid also finds nothing on a device that it cannot read.
        _ if found.status == BLKID_FOUND_NOTHING
            && ends_are_zeros(device).context(|| format!("cannot read {}", device.display()))? =>
        {
            return Ok(None);
        }
        _ => "data of no known kind".into(),
    };
    bail!(Exists, "it holds {content}, not a file system, and is left alone; `nbd map` gives its device")
}

fn ends(device: &mut File) -> Result<[std::ops::Range<u64>; 2]> {
    let size = device.seek(SeekFrom::End(0))?;
    Ok([0..size.min(BLANK_BYTES), size.saturating_sub(BLANK_BYTES)..size])
}

fn ends_are_zeros(device: &Path) -> Result<bool> {
    let mut device = File::open(device)?;
    for end in ends(&mut device)? {
        let mut data = vec![0; (end.end - end.start) as usize];
        device.read_exact_at(&mut data, end.start)?;
        if data.is_empty() || data.iter().any(|byte| *byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes a file system on a device that `probe` has found blank. If that fails, one that `is_ours` is left blank.
pub fn make(device: &Path, kind: &str, is_ours: bool) -> Result<()> {
    // There is nothing to discard, and on a large image without an object map that takes long.
    let options: &[&str] = match kind {
        "ext2" | "ext3" | "ext4" => &["-q", "-m0", "-Enodiscard"],
        "xfs" => &["-q", "-K"],
        _ => bail!(Unsupported, "it is blank, and nbd makes only ext4 and xfs, not {kind:?}"),
    };
    let made = tool::run(Command::new(format!("mkfs.{kind}")).args(options).arg(device), "", &[0]).map(drop);
    let blank = || -> Result<()> {
        let mut device = File::options().write(true).custom_flags(nix::libc::O_EXCL).open(device)?;
        for end in ends(&mut device)? {
            device.write_all_at(&vec![0; (end.end - end.start) as usize], end.start)?;
        }
        Ok(device.sync_all()?)
    };
    // mkfs also fails if another program has just made a file system, and that must stay.
    made.inspect_err(|_| {
        drop((is_ours && blkid(device).is_ok_and(|found| found.status == BLKID_FOUND_NOTHING)).then(blank))
    })
}

/// Mends what can be mended without asking. True if there was something.
pub fn check(device: &Path) -> Result<bool> {
    // 1 and 2 both say that errors were corrected.
    let checked = tool::run(Command::new("fsck").args(["-T", "-a"]).arg(device), "", &[0, 1, 2, 3]);
    match checked {
        Err(error) if error.kind() == Kind::NotFound => Err(error),
        checked => {
            Ok(checked.context(|| "its file system needs repair by hand, on the device that `nbd map` gives")?.status
                != 0)
        }
    }
}
