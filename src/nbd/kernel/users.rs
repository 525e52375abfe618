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
    fn of(device: Device) -> Self {
        let paths = device.nodes();
        let number = |path: &PathBuf| fs::read_to_string(format!("/sys/class/block/{}/dev", name(path))).ok();
        Self { numbers: paths.iter().filter_map(number).map(|number| number.trim_end().into()).collect(), paths }
    }

    /// Whether this is one of them, or a file in a file system on one. No file server is asked, since it may hang.
    fn contain(&self, file: &Path) -> bool {
        number_of(file).is_some_and(|number| self.numbers.contains(&number))
    }

    fn mount_point(&self, mounts: &[SeenMount]) -> Option<String> {
        // Btrfs gives a number of its own.
        let is_ours = |mount: &&SeenMount| self.numbers.contains(&mount.number) || self.paths.contains(&mount.source);
        mounts.iter().find(is_ours).map(|mount| mount.point.clone())
    }

    /// This also finds a file system that has been unmounted lazily.
    fn are_open_in(&self, pid: u32) -> bool {
        files_of(pid).any(|file| self.contain(&file))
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

/// A line of a process's mount table.
struct SeenMount {
    number: String,
    /// For a node that is bound to another place, as Kubernetes does for a block volume, it is that node.
    source: PathBuf,
    point: String,
}

fn mounts_of(pid: u32) -> Vec<SeenMount> {
    let parse = |line: &str| {
        let (mount, file_system) = line.split_once(" - ")?;
        let [_, _, number, root, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let source = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["devtmpfs", ..] => format!("/dev{root}").into(),
            [_, source, ..] => source.into(),
            _ => return None,
        };
        Some(SeenMount { number: number.into(), source, point: point.into() })
    };
    let table = fs::read(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

fn files_of(pid: u32) -> impl Iterator<Item = PathBuf> {
    let others = ["cwd", "root", "exe"].map(|name| PathBuf::from(format!("/proc/{pid}/{name}")));
    entries(format!("/proc/{pid}/fd")).chain(others)
}

fn number_of(file: &Path) -> Option<String> {
    syscall::device_number(file).ok().map(|(major, minor)| format!("{major}:{minor}"))
}

/// Those of these devices that have no user that we can see, other than the server beside each.
///
/// It never opens a device. An exclusive open would make a `mount` at that moment fail.
pub fn unused_devices(devices: &[(Device, Option<u32>)]) -> Vec<Device> {
    let mut unused: Vec<_> = devices.iter().map(|(device, server)| (*device, *server, Nodes::of(*device))).collect();
    let (pids, mut namespaces) = (process::all().unwrap_or_default(), HashSet::new());
    for pid in &pids {
        if !unused.is_empty() && namespaces.insert(fs::read_link(format!("/proc/{pid}/ns/mnt")).ok()) {
            let mounts = mounts_of(*pid);
            unused.retain(|(_, _, nodes)| nodes.mount_point(&mounts).is_none());
        }
    }
    // This is the slow part, and a node whose devices are all mounted is spared it.
    for pid in pids {
        if !unused.is_empty() {
            let open: HashSet<String> = files_of(pid).filter_map(|file| number_of(&file)).collect();
            unused
                .retain(|(_, server, nodes)| *server == Some(pid) || !nodes.numbers.iter().any(|it| open.contains(it)));
        }
    }
    unused.into_iter().filter(|(_, _, nodes)| nodes.kernel_users().is_empty()).map(|(device, ..)| device).collect()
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
        let nodes = Nodes::of(self);
        let (mut users, mut namespaces) = (nodes.kernel_users(), HashSet::new());
        for pid in process::all().unwrap_or_default() {
            let is_first = namespaces.insert(fs::read_link(format!("/proc/{pid}/ns/mnt")).ok());
            let usage = match is_first.then(|| nodes.mount_point(&mounts_of(pid))).flatten() {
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
