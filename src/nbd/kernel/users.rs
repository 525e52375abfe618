//! Finds out who is using a device: the kernel says only that it is busy.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::{Device, process, syscall};

/// How many users a message names.
const NAMED_MAX: usize = 3;

/// A device and its partitions.
struct Nodes {
    paths: Vec<PathBuf>,
    /// As `MAJOR:MINOR`.
    numbers: Vec<String>,
}

impl Nodes {
    /// Whether this is one of them, or a file in a file system on one. No file server is asked, since it may hang.
    fn contain(&self, file: &Path) -> bool {
        syscall::device_number(file).is_ok_and(|(major, minor)| self.numbers.contains(&format!("{major}:{minor}")))
    }

    fn mount_point(&self, pid: u32) -> Option<String> {
        let mounts = fs::read(format!("/proc/{pid}/mountinfo")).ok()?;
        String::from_utf8_lossy(&mounts).lines().find_map(|line| {
            let (mount, file_system) = line.split_once(" - ")?;
            let (fields, source) = (mount.split(' ').collect::<Vec<_>>(), Path::new(file_system.split(' ').nth(1)?));
            // Btrfs gives a number of its own.
            let is_ours = self.numbers.iter().any(|number| fields.get(2) == Some(&&**number))
                || self.paths.iter().any(|path| path == source);
            is_ours.then(|| fields.get(4).map(ToString::to_string))?
        })
    }

    /// This also finds a file system that has been unmounted lazily.
    fn are_open_in(&self, pid: u32) -> bool {
        let others = ["cwd", "root", "exe"].map(|name| PathBuf::from(format!("/proc/{pid}/{name}")));
        entries(format!("/proc/{pid}/fd")).chain(others).any(|file| self.contain(&file))
    }

    /// Device-mapper, RAID and loop devices on top of them, and swap.
    fn kernel_users(&self) -> Vec<String> {
        let stacked = self.paths.iter().flat_map(|path| entries(format!("/sys/class/block/{}/holders", name(path))));
        let loops = entries("/sys/block").filter(|disk| {
            fs::read_to_string(disk.join("loop/backing_file")).is_ok_and(|file| self.contain(file.trim_end().as_ref()))
        });
        let swaps = fs::read_to_string("/proc/swaps").unwrap_or_default();
        let swaps = swaps.lines().filter_map(|line| line.split(' ').next());
        let swaps = swaps.filter(|file| file.starts_with('/') && self.contain(file.as_ref()));
        let devices = stacked.chain(loops).map(|disk| format!("/dev/{} is on top of it", name(&disk)));
        devices.chain(swaps.map(|file| format!("{file} is swap space"))).collect()
    }
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

impl Device {
    /// The nodes of the device and of its partitions.
    pub(super) fn nodes(self) -> Vec<PathBuf> {
        let partitions = entries(self.sysfs("")).filter(|entry| entry.join("partition").exists());
        [self.path()].into_iter().chain(partitions.map(|entry| Path::new("/dev").join(name(&entry)))).collect()
    }

    /// A clause for each user that we can see, other than `server`. One process stands for each mount namespace.
    pub fn users(self, server: Option<u32>) -> Vec<String> {
        let paths = self.nodes();
        let number = |path: &PathBuf| fs::read_to_string(format!("/sys/class/block/{}/dev", name(path))).ok();
        let numbers = paths.iter().filter_map(number).map(|number| number.trim_end().into()).collect();
        let nodes = Nodes { paths, numbers };
        let (mut users, mut namespaces) = (nodes.kernel_users(), HashSet::new());
        for pid in process::all().unwrap_or_default() {
            let is_first = namespaces.insert(fs::read_link(format!("/proc/{pid}/ns/mnt")).ok());
            let usage = match is_first.then(|| nodes.mount_point(pid)).flatten() {
                Some(mount_point) => format!("has it mounted on {mount_point}"),
                None if Some(pid) != server && pid != std::process::id() && nodes.are_open_in(pid) => {
                    "has it open".into()
                }
                None => continue,
            };
            let command = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            users.push(format!("process {pid} ({}) {usage}", command.trim_end().escape_debug()));
        }
        users
    }

    /// The same for a message about a device that is known to be in use.
    pub fn describe_users(self, server: Option<u32>) -> String {
        match &self.users(server)[..] {
            [] => "its user is in the kernel or in another pid namespace".into(),
            users if users.len() <= NAMED_MAX => users.join(", "),
            users => format!("{}, and {} more", users[..NAMED_MAX].join(", "), users.len() - NAMED_MAX),
        }
    }
}
