//! Reads a command line as Ceph's tools do, and rewrites it into the form that clap takes.
//!
//! Flags stand on either side of the command, `-` and `_` are the same inside their names, and any Ceph option is a
//! flag. librados is asked which options there are, and only about flags that are not ours.

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use clap::{Arg, Command, CommandFactory};

use super::args::Cli;
use crate::rados::Librados;

/// rbd-nbd's commands. Each takes, and ignores, the flags of the others.
const RBD_NBD_COMMANDS: [&str; 5] = ["map", "attach", "unmap", "detach", "list-mapped"];
const BOOLEANS: [&str; 4] = ["true", "false", "1", "0"];

/// A command line without the program's name.
#[derive(Default)]
pub struct CommandLine {
    /// The command, and then its operands.
    pub operands: Vec<OsString>,
    /// Our flags, by their long names.
    flags: Vec<(String, Option<OsString>)>,
    /// Ceph's options.
    pub settings: Vec<(String, String)>,
    /// The names of flags that neither we nor Ceph know. Their values are left out, in case one is a key.
    pub unknown: Vec<String>,
}

impl CommandLine {
    /// The value that a flag was last given.
    pub fn value(&self, flag: &str) -> Option<&str> {
        self.flags.iter().rfind(|(name, _)| name == flag)?.1.as_ref()?.to_str()
    }

    /// Whether a flag was given.
    pub fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|(name, _)| name == flag)
    }

    /// The arguments in the order and spelling that clap takes.
    pub fn for_clap(&self) -> Vec<OsString> {
        if self.has("version") {
            return vec!["--version".into()];
        }
        let (command, operands) = self.operands.split_at(self.operands.len().min(1));
        let flags = self.flags.iter().map(|(name, value)| match value {
            Some(value) => [format!("--{name}=").as_ref(), value.as_os_str()].into_iter().collect(),
            None => format!("--{name}").into(),
        });
        let end = operands.iter().any(|operand| operand.as_bytes().starts_with(b"-")).then(|| "--".into());
        command.iter().cloned().chain(flags).chain(end).chain(operands.iter().cloned()).collect()
    }
}

enum Flag {
    Ours {
        name: String,
        takes_value: bool,
        applies: bool,
    },
    /// A Ceph option. For a boolean one, `implied` is the value that the flag gives when none follows it.
    Ceph {
        option: String,
        implied: Option<bool>,
    },
}

impl Flag {
    fn takes_value(&self) -> bool {
        matches!(self, Self::Ours { takes_value: true, .. } | Self::Ceph { implied: None, .. })
    }
}

/// Separates operands, our flags and Ceph's options.
pub struct Normalizer {
    root: Command,
    ceph: OnceCell<Option<&'static Librados>>,
}

impl Normalizer {
    pub fn new() -> Self {
        let mut root = Cli::command();
        root.build();
        Self { root, ceph: OnceCell::new() }
    }

    fn ceph(&self) -> Option<&'static Librados> {
        *self.ceph.get_or_init(|| Librados::blank().ok())
    }

    /// Whether Ceph takes this value for this option.
    pub fn accepts(&self, option: &str, value: &str) -> bool {
        self.ceph().is_some_and(|ceph| ceph.set(option, value).is_ok())
    }

    pub fn normalize(&self, arguments: &[OsString]) -> CommandLine {
        // What a flag means depends on the command. The first pass finds the command, for which it only needs to know
        // which flags take a value.
        let line = self.normalize_for(None, arguments);
        match line.operands.first().and_then(|name| self.root.find_subcommand(name)) {
            Some(command) => self.normalize_for(Some(command), arguments),
            None => line,
        }
    }

    fn normalize_for(&self, command: Option<&Command>, arguments: &[OsString]) -> CommandLine {
        let (mut line, mut rest) = (CommandLine::default(), arguments.iter().cloned().collect::<VecDeque<_>>());
        while let Some(word) = rest.pop_front() {
            let (name, attached) = match word.as_bytes() {
                b"--" => {
                    line.operands.extend(rest.drain(..));
                    continue;
                }
                [b'-', b'-', list @ ..] => match &self.split_list(command, list)[..] {
                    [_] => split_value(word.as_bytes()),
                    several => {
                        several.iter().rev().for_each(|flag| rest.push_front(OsStr::from_bytes(flag).into()));
                        continue;
                    }
                },
                [b'-', letter, value @ ..] => {
                    let value = (!value.is_empty()).then(|| value.strip_prefix(b"=").unwrap_or(value));
                    (format!("-{}", char::from(*letter)), value.map(|value| OsStr::from_bytes(value).into()))
                }
                _ => {
                    line.operands.push(word);
                    continue;
                }
            };
            let Some(flag) = self.flag(command, &name) else {
                line.unknown.push(name);
                continue;
            };
            let is_boolean = |next: &OsString| BOOLEANS.iter().any(|boolean| next == boolean);
            let takes_next = flag.takes_value()
                || matches!(flag, Flag::Ceph { implied: Some(true), .. }) && rest.front().is_some_and(is_boolean);
            let value = attached.or_else(|| takes_next.then(|| rest.pop_front())?);
            match (flag, value) {
                (Flag::Ours { name, applies, .. }, value) => line.flags.extend(applies.then_some((name, value))),
                (Flag::Ceph { option, implied: None | Some(true) }, Some(value)) => {
                    line.settings.push((option, value.to_string_lossy().into()));
                }
                (Flag::Ceph { option, implied: Some(value) }, None) => line.settings.push((option, value.to_string())),
                _ => line.unknown.push(name),
            }
        }
        line
    }

    /// ceph-csi sends `--a=1,b` for `--a=1 --b`. A comma stays in a value unless a whole flag follows it.
    fn split_list(&self, command: Option<&Command>, list: &[u8]) -> Vec<Vec<u8>> {
        let mut flags: Vec<Vec<u8>> = Vec::new();
        for part in list.split(|byte| *byte == b',') {
            let flag = [b"--", part].concat();
            let (name, value) = split_value(&flag);
            let is_whole = || self.flag(command, &name).is_some_and(|flag| value.is_some() || !flag.takes_value());
            match flags.last_mut() {
                Some(last) if !is_whole() => last.extend([b",", part].concat()),
                _ => flags.push(flag),
            }
        }
        flags
    }

    /// Looks up a flag by its `name`, which includes the leading dashes.
    fn flag(&self, command: Option<&Command>, name: &str) -> Option<Flag> {
        let long = name.strip_prefix("--").map(|long| long.replace('_', "-"));
        let is_named = |arg: &&Arg| match &long {
            Some(long) => {
                arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default()).any(|it| it == long)
            }
            None => {
                let mut letters = arg.get_short().into_iter().chain(arg.get_all_short_aliases().unwrap_or_default());
                letters.any(|letter| name.ends_with(letter))
            }
        };
        let ours = |owner: &Command, applies: bool| {
            let arg = owner.get_arguments().find(is_named)?;
            Some(Flag::Ours { name: arg.get_long()?.into(), takes_value: arg.get_action().takes_values(), applies })
        };
        let mut others: Vec<&Command> = self.root.get_subcommands().collect();
        others.sort_by_key(|other| !RBD_NBD_COMMANDS.contains(&other.get_name()));
        if let Some(command) = command {
            others.retain(|other| [command, other].iter().all(|each| RBD_NBD_COMMANDS.contains(&each.get_name())));
        }
        let found = command.into_iter().chain([&self.root]).find_map(|owner| ours(owner, true));
        found.or_else(|| others.iter().find_map(|other| ours(other, false))).or_else(|| self.ceph_flag(&long.clone()?))
    }

    fn ceph_flag(&self, long: &str) -> Option<Flag> {
        let option = long.replace('-', "_");
        let is_switch = |option: &str| {
            let default = self.ceph()?.setting(&CString::new(option).ok()?).ok()?;
            Some(default == "true" || default == "false")
        };
        if let Some(is_switch) = is_switch(&option) {
            return Some(Flag::Ceph { option, implied: is_switch.then_some(true) });
        }
        let option = option.strip_prefix("no_").filter(|option| is_switch(option) == Some(true))?;
        Some(Flag::Ceph { option: option.into(), implied: Some(false) })
    }
}

fn split_value(word: &[u8]) -> (String, Option<OsString>) {
    let mut halves = word.splitn(2, |byte| *byte == b'=');
    let name = String::from_utf8_lossy(halves.next().unwrap_or_default()).into();
    (name, halves.next().map(|value| OsStr::from_bytes(value).into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What clap gets, then Ceph's options, then the unknown flags.
    fn normalized(text: &str) -> String {
        let line = Normalizer::new().normalize(&text.split(' ').map(Into::into).collect::<Vec<_>>());
        let settings: Vec<_> = line.settings.iter().map(|(option, value)| format!("{option}={value}")).collect();
        let ours = line.for_clap().join(OsStr::new(" "));
        format!("{} | {} | {}", ours.display(), settings.join(" "), line.unknown.join(" "))
    }

    #[test]
    fn flags_stand_anywhere_in_any_spelling() {
        assert_eq!(
            normalized("--user map -m a,b --read_only map -f --nbds_max 4 disk --io-timeout=0 -cx"),
            "map --id=map --mon-host=a,b --read-only --foreground --nbds-max=4 --io-timeout=0 --conf=x disk |  | "
        );
        assert_eq!(normalized("--try-netlink --cookie x unmap disk --format json"), "unmap disk |  | ");
        assert_eq!(normalized("mount -f pv.yaml -- -dir"), "mount --filename=pv.yaml -- -dir |  | ");
        assert_eq!(normalized("map disk -v"), "--version |  | ");
    }

    #[test]
    fn any_ceph_option_is_a_flag() {
        assert_eq!(
            normalized("--rbd-cache map --debug-rbd 0 --rbd_cache false --no-rbd-cache --no_mon_config disk"),
            "map --no-mon-config disk | rbd_cache=true debug_rbd=0 rbd_cache=false rbd_cache=false | "
        );
        assert_eq!(
            normalized("map disk --pool=rbd -i --kee=secret --no-debug-rbd"),
            "map disk |  | --pool -i --kee --no-debug-rbd"
        );
        assert_eq!(normalized("ls --read-only --debug-ms"), "ls |  | --read-only --debug-ms");
    }

    #[test]
    fn a_comma_list_is_split_only_at_whole_flags() {
        assert_eq!(
            normalized("map disk --io-timeout=5,mon_host=a,host,quiesce,rbd_cache=false,notrim"),
            "map --io-timeout=5 --mon-host=a,host --quiesce --notrim disk | rbd_cache=false | "
        );
        assert_eq!(
            normalized("map disk --cookie a,quiesce --cookie=a,b"),
            "map --cookie=a,quiesce --cookie=a,b disk |  | "
        );
    }
}
